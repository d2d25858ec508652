"""A few layers of a transformers language model, and their steps of training and decoding."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_rope._commands import steps
from torch_rope._commands.steps import Step

LAYERS, VOCABULARY = 4, 8192


def shortened(values: Mapping[str, Any]) -> Any:
    """The language model's config, with a small vocabulary, and few layers that include one of each type."""
    import transformers

    if (kind := values["model_type"]) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model of type {kind!r}, "
            "and code from a model's repository is never run"
        )
    config = transformers.AutoConfig.for_model(**values).get_text_config(decoder=True)
    if not hasattr(config, "vocab_size"):
        raise ValueError(f"a model of type {kind!r} has no language model to time")
    types, whole = list(getattr(config, "layer_types", None) or ()), config.num_hidden_layers
    layers = min(whole, max([LAYERS, *(types.index(each) + 1 for each in types)]))
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == whole and "section" not in name:
            setattr(config, name, value[:layers])
    config.update({"num_hidden_layers": layers, "vocab_size": VOCABULARY, "pad_token_id": None})
    if getattr(config, "num_kv_shared_layers", 0):  # Those are Gemma's last layers, which are gone.
        config.num_kv_shared_layers = 0
    return config


def build(config: Any, device: str) -> Any:
    from transformers import AutoModel

    with torch.device(device):
        model = AutoModel.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    for name, module in model.named_modules():  # DeepSeek-V4's, as a checkpoint has them.
        if name.endswith("_hc"):
            module.float()
        if hasattr(module, "tid2eid"):
            module.tid2eid.copy_(torch.rand(VOCABULARY, module.num_experts).topk(module.top_k).indices)
    return model


def random_tokens(batch: int, length: int, device: str) -> torch.Tensor:
    return torch.randint(VOCABULARY, (batch, length), device=device)


def training(model: Any, tokens: torch.Tensor, compiled: bool, positions: torch.Tensor | None = None) -> Step:
    head = model.get_input_embeddings().weight
    if positions is None:
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)

    def loss(model: Any) -> torch.Tensor:
        hidden = model(tokens, position_ids=positions, use_cache=False).last_hidden_state
        logits = hidden.flatten(0, 1) @ head.T
        return torch.nn.functional.cross_entropy(logits.float(), tokens.roll(-1, 1).flatten())

    return steps.training(model, loss, compiled)


@torch.no_grad()
def decoding(model: Any, prompt: torch.Tensor, compiled: bool) -> Step:
    """One token after the prompt, the same at every step.

    Compiled, a model with only full attention has a static cache and a CUDA graph, as in `generate`.
    Other models' caches can be neither static nor cropped, so each step starts from a shallow copy.
    """
    from transformers import DynamicCache, DynamicLayer, StaticCache

    token, length = prompt[:, :1].clone(), prompt.shape[1]
    cache: Any = DynamicCache(config=model.config)
    is_plain = all(type(layer) is DynamicLayer for layer in cache.layers)
    if is_plain and compiled:
        cache = StaticCache(model.config, length + 64)
    cache = model(prompt, past_key_values=cache if is_plain else None, use_cache=True).past_key_values
    states = [] if is_plain else [{**vars(layer)} for layer in cache.layers]

    def forward(model: Any, cache: Any) -> torch.Tensor:
        return model(token, past_key_values=cache, use_cache=True).last_hidden_state

    run = steps.compiled_apart(forward, mode="reduce-overhead" if is_plain else None) if compiled else forward

    def plain_step() -> torch.Tensor:
        hidden = run(model, cache)
        for layer in cache.layers:
            layer.cumulative_length.fill_(length) if compiled else layer.crop(-1)
        return hidden

    def stateful_step() -> torch.Tensor:
        for layer, state in zip(cache.layers, states, strict=True):
            vars(layer).update({name: {**it} if isinstance(it, dict) else it for name, it in state.items()})
        return run(model, cache)

    return torch.no_grad()(plain_step if is_plain else stateful_step)
