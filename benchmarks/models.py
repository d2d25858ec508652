"""Whole training and decoding steps of transformers and Megatron-Core: unpatched, patched, and at their best."""

import atexit
import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import megatron_gpt, steps
from benchmarks.workload import Contender
from torch_rope.integrations import megatron, transformers

_LAYERS, _VOCABULARY = 4, 8192
_DEVICE = "cuda"
# Each one's type in transformers, and where it differs from that type's defaults.
_FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "llama": ("llama", {"intermediate_size": 14336}),
    "qwen3": ("qwen3", {"intermediate_size": 12288}),
    "qwen3-vl": ("qwen3_vl_text", {"intermediate_size": 12288}),
    "qwen3-0.6b": ("qwen3", {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}),
    "qwen3-moe": ("qwen3_moe", {"num_key_value_heads": 4}),
    "deepseek-v4": ("deepseek_v4", {"num_key_value_heads": 1, "head_dim": 512, "n_routed_experts": 16}),
}
_MEGATRON = {"hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32, "num_query_groups": 8}

_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (batch, length), device=_DEVICE)


def _model(family: str) -> Any:
    from transformers import AutoConfig, AutoModel

    torch.compiler.reset()
    kind, sizes = _FAMILIES[family]
    common = {"num_hidden_layers": _LAYERS, "vocab_size": _VOCABULARY, "num_key_value_heads": 8, "head_dim": 128}
    with torch.device(_DEVICE):
        model = AutoModel.from_config(AutoConfig.for_model(kind, **common | sizes), dtype=torch.bfloat16)
    for name, module in model.named_modules():  # DeepSeek-V4's, as a checkpoint has them.
        if name.endswith("_hc"):
            module.float()
        if hasattr(module, "tid2eid"):
            module.tid2eid.copy_(torch.rand(_VOCABULARY, module.num_experts).topk(module.top_k).indices)
    return model


def _patched(model: Any, backend: str = "triton") -> Any:
    if (handle := transformers.patch(model, backend=backend)).skipped:
        raise AssertionError(handle.report())
    return model


def _liger_twin(model: Any) -> Any:
    """With Liger's norms and feed-forward layers. What Liger changes for all models is put back."""
    import liger_kernel.transformers as liger

    apply = getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        apply(model=(twin := steps.twin(model)), fused_linear_cross_entropy=False)
    return twin


def _beside_liger(model: Any, train: Callable[[Any], steps.Step]) -> dict[str, steps.Step]:
    from liger_kernel.transformers import liger_rotary_pos_emb

    rotating = mock.patch.object(sys.modules[type(model).__module__], "apply_rotary_pos_emb", liger_rotary_pos_emb)
    mixed = _liger_twin(model)
    for layer in mixed.layers:  # The QK-norms get their own code back, for the patch to fuse.
        del layer.self_attn.q_norm.forward, layer.self_attn.k_norm.forward
    return {"Liger": rotating(train(_liger_twin(model))), "Liger, patched": train(_patched(mixed))}


def transformers_training(
    family: str, batch: int, length: int, compiled: bool = False, liger: bool = False, target: float = 1.0
) -> list[Contender]:
    tokens, positions = _tokens(batch, length), torch.arange(length, device=_DEVICE).expand(batch, -1)
    if family == "qwen3-vl":
        positions = torch.stack([positions, positions // 8, positions // 15])

    def loss(model: Any) -> torch.Tensor:
        hidden = model(tokens, position_ids=positions, use_cache=False).last_hidden_state
        logits = hidden.flatten(0, 1) @ model.embed_tokens.weight.T
        return torch.nn.functional.cross_entropy(logits.float(), tokens.roll(-1, 1).flatten())

    def train(model: Any) -> steps.Step:
        return steps.training(model, loss, compiled)

    model, exact = _model(family), None
    if family == "deepseek-v4":  # It rounds its mappings to bfloat16.
        wide = copy.deepcopy(model).float()
        wide.set_experts_implementation("eager")
        exact = steps.training(wide, loss, compiled=False)()
        del wide
    both = {"unpatched": train(model), "patched": train(_patched(steps.twin(model)))}
    return steps.compared(both | (_beside_liger(model, train) if liger else {}), 1.0 if compiled else target, exact)


def transformers_decoding(family: str, batch: int, length: int, compiled: bool = False) -> list[Contender]:
    """Compiled, it has a static cache and a CUDA graph, as in `generate`, and the patch has its default backend."""
    from transformers import DynamicCache, StaticCache

    prompt, token = _tokens(batch, length), _tokens(batch, 1)

    def forward(model: Any, cache: Any) -> torch.Tensor:
        return model(token, past_key_values=cache, use_cache=True).last_hidden_state

    @torch.no_grad()
    def prepare(model: Any) -> steps.Step:
        cache: Any = StaticCache(model.config, length + 64) if compiled else DynamicCache()
        model(prompt, past_key_values=cache, use_cache=True)
        run = steps.compiled_apart(forward, mode="reduce-overhead") if compiled else forward

        @torch.no_grad()
        def step() -> torch.Tensor:
            hidden = run(model, cache)
            for layer in cache.layers:  # The next step decodes the same token.
                layer.cumulative_length.fill_(length) if compiled else layer.crop(-1)
            return hidden

        return step

    model = _model(family).eval()
    patched = _patched(steps.twin(model), "auto" if compiled else "triton")
    return steps.compared({"unpatched": prepare(model), "patched": prepare(patched)}, 1.01 if compiled else 1.0)


def stateful_decoding(family: str, batch: int, length: int, target: float, compiled: bool = False) -> list[Contender]:
    """For a model whose cache can be neither static nor cropped. Each step starts from a shallow copy of it."""
    prompt, token = _tokens(batch, length), _tokens(batch, 1)

    def forward(model: Any, cache: Any) -> torch.Tensor:
        return model(token, past_key_values=cache, use_cache=True).last_hidden_state

    @torch.no_grad()
    def prepare(model: Any) -> steps.Step:
        cache = model(prompt, use_cache=True).past_key_values
        run, states = steps.compiled_apart(forward) if compiled else forward, [{**vars(it)} for it in cache.layers]

        @torch.no_grad()
        def step() -> torch.Tensor:
            for layer, state in zip(cache.layers, states, strict=True):
                vars(layer).update({name: {**it} if isinstance(it, dict) else it for name, it in state.items()})
            return run(model, cache)

        return step

    model = _model(family).eval()
    both = {"unpatched": prepare(model), "patched": prepare(_patched(steps.twin(model), "auto"))}
    return steps.compared(both, 1.0 if compiled else target)


def megatron_training(batch: int, length: int, qk_norm: bool = False, compiled: bool = False) -> list[Contender]:
    """With `qk_norm`, the patched model has `fused_single_qkv_rope`, and so has one on Megatron's own kernel."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import attention

    _until_exit.close()
    _until_exit.enter_context(megatron_gpt.one_rank())
    torch.compiler.reset()
    options: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16, "gradient_accumulation_fusion": False}
    options |= {"qk_layernorm": True, "normalization": "RMSNorm"} if qk_norm else {}
    model: Any = megatron_gpt.build(length, _VOCABULARY, "rope", num_layers=_LAYERS, **_MEGATRON, **options)
    tokens, positions = _tokens(batch, length), torch.arange(length, device=_DEVICE).expand(batch, -1)
    model.to(_DEVICE, torch.bfloat16)
    if compiled:  # Dynamo deadlocks in Megatron's switch of random generators, which only dropout needs.
        _until_exit.enter_context(mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()))

    def loss(model: Any) -> torch.Tensor:
        return megatron_gpt.loss(model, tokens, positions)

    def train(fused: bool) -> steps.Step:
        return mock.patch.object(model.config, "fused_single_qkv_rope", fused)(steps.training(model, loss, compiled))

    # Undoing the patch searches every module, which is too slow for a timed step.
    names = "apply_rotary_pos_emb", "fused_qkv_qknorm_rope"
    unpatched = mock.patch.multiple(attention, **{name: getattr(attention, name) for name in names})
    _until_exit.enter_context(megatron.patch(backend="triton"))
    both = {"unpatched": unpatched(train(False)), "patched": train(qk_norm)}
    if qk_norm and not compiled:  # Inductor cannot compile its backward pass.
        both["Megatron's kernel"] = unpatched(train(True))
    return steps.compared(both)
