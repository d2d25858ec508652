"""Whole training and decoding steps of transformers and Megatron-Core: unpatched, patched, and at their best."""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import megatron_gpt
from benchmarks.steps import compared
from benchmarks.workload import Contender, until_timed
from torch_rope._commands import language, steps
from torch_rope._commands.language import LAYERS, VOCABULARY, random_tokens
from torch_rope.integrations import megatron, transformers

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


def _model(family: str) -> Any:
    from transformers import AutoConfig

    torch.compiler.reset()
    kind, sizes = _FAMILIES[family]
    common = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "num_key_value_heads": 8, "head_dim": 128}
    return language.build(AutoConfig.for_model(kind, **common | sizes), _DEVICE)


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


def _exact(model: Any, step: Callable[[Any], steps.Step]) -> torch.Tensor | None:
    """The step in float32, for DeepSeek-V4. It rounds its mappings to bfloat16, which makes it a poor reference."""
    if model.config.model_type != "deepseek_v4":
        return None
    wide = copy.deepcopy(model).float()
    wide.set_experts_implementation("eager")
    return step(wide)()


def transformers_training(
    family: str, batch: int, length: int, compiled: bool = False, liger: bool = False, target: float = 1.0
) -> list[Contender]:
    tokens, positions = random_tokens(batch, length, _DEVICE), torch.arange(length, device=_DEVICE).expand(batch, -1)
    if family == "qwen3-vl":
        positions = torch.stack([positions, positions // 8, positions // 15])

    def train(model: Any) -> steps.Step:
        return language.training(model, tokens, compiled, positions)

    model = _model(family)
    exact = _exact(model, lambda wide: language.training(wide, tokens, False, positions))
    both = {"unpatched": train(model), "patched": train(_patched(steps.twin(model)))}
    return compared(both | (_beside_liger(model, train) if liger else {}), 1.0 if compiled else target, exact)


def _decoding(family: str, batch: int, length: int, compiled: bool, backend: str, target: float) -> list[Contender]:
    model, prompt = _model(family).eval(), random_tokens(batch, length, _DEVICE)
    # Among so few tokens, one that rounding sends to another expert would decide the check. So the choice is fixed.
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.copy_(64 * torch.arange(len(bias)))
    both = {"unpatched": model, "patched": _patched(steps.twin(model), backend)}
    exact = _exact(model, lambda wide: language.decoding(wide, prompt, False))
    return compared({name: language.decoding(each, prompt, compiled) for name, each in both.items()}, target, exact)


def transformers_decoding(family: str, batch: int, length: int, compiled: bool = False) -> list[Contender]:
    """Compiled, it has a static cache and a CUDA graph, as in `generate`, and the patch has its default backend."""
    return _decoding(family, batch, length, compiled, "auto" if compiled else "triton", 1.01 if compiled else 1.0)


def stateful_decoding(family: str, batch: int, length: int, target: float, compiled: bool = False) -> list[Contender]:
    """For a model whose cache can be neither static nor cropped."""
    return _decoding(family, batch, length, compiled, "auto", 1.0 if compiled else target)


def megatron_training(batch: int, length: int, qk_norm: bool = False, compiled: bool = False) -> list[Contender]:
    """With `qk_norm`, the patched model has `fused_single_qkv_rope`, and so has one on Megatron's own kernel."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import attention

    until_timed.enter_context(megatron_gpt.one_rank())
    torch.compiler.reset()
    options: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16, "gradient_accumulation_fusion": False}
    options |= {"qk_layernorm": True, "normalization": "RMSNorm"} if qk_norm else {}
    model: Any = megatron_gpt.build(length, VOCABULARY, "rope", num_layers=LAYERS, **_MEGATRON, **options)
    tokens, positions = random_tokens(batch, length, _DEVICE), torch.arange(length, device=_DEVICE).expand(batch, -1)
    model.to(_DEVICE, torch.bfloat16)
    if compiled:  # Dynamo deadlocks in Megatron's switch of random generators, which only dropout needs.
        until_timed.enter_context(mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()))

    def loss(model: Any) -> torch.Tensor:
        return megatron_gpt.loss(model, tokens, positions)

    def train(fused: bool) -> steps.Step:
        return mock.patch.object(model.config, "fused_single_qkv_rope", fused)(steps.training(model, loss, compiled))

    # Undoing the patch searches every module, which is too slow for a timed step.
    names = "apply_rotary_pos_emb", "fused_qkv_qknorm_rope"
    unpatched = mock.patch.multiple(attention, **{name: getattr(attention, name) for name in names})
    until_timed.enter_context(megatron.patch(backend="triton"))
    both = {"unpatched": unpatched(train(False)), "patched": train(qk_norm)}
    if qk_norm and not compiled:  # Inductor cannot compile its backward pass.
        both["Megatron's kernel"] = unpatched(train(True))
    return compared(both)
