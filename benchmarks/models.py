"""Whole steps of real models, unpatched and patched. They have real widths, few layers and random weights."""

import atexit
import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import megatron_gpt
from benchmarks.workload import Contender
from torch_rope.integrations import megatron, transformers

_LAYERS, _VOCABULARY = 4, 8192
_DEVICE = "cuda"
_TOLERANCE = 0.05  # of the result's norm, for bfloat16 rounding through the layers

_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)


def _pair(unpatched: Callable[[], Any], patched: Callable[[], Any]) -> list[Contender]:
    wanted = unpatched().float()

    def check(result: torch.Tensor) -> None:
        if not (error := float((result.float() - wanted).norm() / wanted.norm())) <= _TOLERANCE:
            raise AssertionError(f"the patched model's result differs by {error:.3g} of its norm")

    return [Contender("unpatched", unpatched, check), Contender("patched", patched, check, 1.0)]


def _training_step(model: torch.nn.Module, loss: Callable[[Any], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """It returns the first layer's gradient, which has passed every rotation. The weights do not move."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=True)
    first = next(weight for name, weight in model.named_parameters() if "q_proj" in name or "linear_qkv" in name)

    def step() -> Any:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        return first.grad

    return step


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (batch, length), device=_DEVICE)


def megatron_training(batch: int, length: int) -> list[Contender]:
    from megatron.core.transformer import attention

    _until_exit.enter_context(megatron_gpt.one_rank())
    sizes = {"hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32, "num_query_groups": 8}
    options = {"bf16": True, "params_dtype": torch.bfloat16, "gradient_accumulation_fusion": False}
    model = megatron_gpt.build(length, _VOCABULARY, "rope", num_layers=_LAYERS, **sizes, **options)
    positions = torch.arange(length, device=_DEVICE).expand(batch, -1)
    loss = functools.partial(megatron_gpt.loss, tokens=_tokens(batch, length), positions=positions)
    step = _training_step(model.to(_DEVICE, torch.bfloat16), loss)
    original = attention.apply_rotary_pos_emb
    _until_exit.enter_context(megatron.patch(backend="triton"))
    # Undoing the patch searches every module, which is too slow for a timed step.
    return _pair(mock.patch.object(attention, "apply_rotary_pos_emb", original)(step), step)


def _both(family: str) -> tuple[Any, Any]:
    from transformers import AutoModel, LlamaConfig, Qwen3Config, Qwen3VLTextConfig

    config_class: Any = {"llama": LlamaConfig, "qwen3-vl": Qwen3VLTextConfig}.get(family, Qwen3Config)
    sizes = {"intermediate_size": 14336 if family == "llama" else 12288}
    if family == "qwen3-0.6b":
        sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
    config = config_class(num_hidden_layers=_LAYERS, vocab_size=_VOCABULARY, num_key_value_heads=8, **sizes)
    with torch.device(_DEVICE):
        model = AutoModel.from_config(config, dtype=torch.bfloat16)
    twin = copy.deepcopy(model)
    transformers.patch(twin, backend="triton")
    return model, twin


def transformers_training(family: str, batch: int, length: int, compiled: bool = False) -> list[Contender]:
    tokens, positions = _tokens(batch, length), torch.arange(length, device=_DEVICE).expand(batch, -1)
    if family == "qwen3-vl":
        positions = torch.stack([positions, positions // 8, positions // 15])

    def loss(model: Any) -> torch.Tensor:
        hidden = model(tokens, position_ids=positions, use_cache=False).last_hidden_state
        logits = hidden.flatten(0, 1) @ model.embed_tokens.weight.T
        return torch.nn.functional.cross_entropy(logits.float(), tokens.roll(-1, 1).flatten())

    if compiled:
        torch.compiler.reset()
    # Two functions, so that neither model's call first fails the other's guards.
    losses = (lambda model: loss(model)), (lambda model: loss(model))
    pairs = zip(_both(family), losses, strict=True)
    return _pair(*(_training_step(model, torch.compile(each, disable=not compiled)) for model, each in pairs))


def transformers_decoding(family: str, batch: int, length: int) -> list[Contender]:
    prompt, token = _tokens(batch, length), _tokens(batch, 1)

    @torch.no_grad()
    def prepare(model: Any) -> Callable[[], torch.Tensor]:
        cache = model.eval()(prompt, use_cache=True).past_key_values

        @torch.no_grad()
        def step() -> torch.Tensor:
            hidden = model(token, past_key_values=cache, use_cache=True).last_hidden_state
            cache.crop(-1)
            return hidden

        return step

    return _pair(*map(prepare, _both(family)))
