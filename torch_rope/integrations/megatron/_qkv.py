"""Megatron-Core's `fused_single_qkv_rope`, with or without QK-norm, as a call of `qkv.split`.

The attention layer calls one of two fused functions, and tells neither of them about pairing or YaRN. Only its
`_can_fuse_qk_norm_rope` sees the layer, so the patch has that method decide for both.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from shared_specs._changes import Changes
from shared_specs._stock import home, is_defined_as
from torch_rope import QkNorm, Tables, qkv
from torch_rope._runtime import compat
from torch_rope.integrations import _norms
from torch_rope.integrations._stock import Stock
from torch_rope.integrations.megatron import _gated
from torch_rope.integrations.megatron._route import parts, warn

_PLAIN, _NORMED, _GATE = "apply_fused_qkv_rotary_pos_emb", "fused_qkv_qknorm_rope", "_can_fuse_qk_norm_rope"
_Split = tuple[torch.Tensor, ...]


class _NormStock(Stock):
    def _is_hooked(self, module: Any) -> bool:
        """Megatron's own hooks gather a module's weight, which the layer sees to itself."""
        return compat.is_hooked(module) and not all(home(hook).startswith("megatron.") for hook in compat.hooks(module))


_NORMS = (_norms.kind(torch.nn.RMSNorm, _NormStock()),)


def obstacle(attention: ModuleType) -> str | None:
    """Why the option has to stay as it is in this release's `attention` module."""
    gate = getattr(attention.Attention, _GATE, None)
    if gate is None or not hasattr(attention, "HAVE_FUSED_QKV_ROPE"):
        return "with this option, Transformer Engine rotates the packed QKV"
    for function in filter(None, (gate, getattr(attention, _PLAIN, None), getattr(attention, _NORMED, None))):
        if not is_defined_as(function, ["megatron.core.*", "transformer_engine.*"]):
            return "other code has replaced one of its functions, and the kernel would discard that change"
    return None


class Option:
    """What the option is made of before any patch."""

    def __init__(self, attention: ModuleType) -> None:
        self.attention = attention
        self.gate = getattr(attention.Attention, _GATE)
        self.takes_output_gates = _gated.is_possible(attention)
        self.functions: dict[str, Any] = {name: getattr(attention, name, None) for name in (_PLAIN, _NORMED)}
        self.skipped = {
            name: parts(sys.modules[function.__module__], "^_?FusedQKV|^_freqs_2d") if function else Stock()
            for name, function in self.functions.items()
        }

    def guarded(self, name: str, ours: Callable[..., _Split]) -> Callable[..., _Split]:
        def call(*args: Any, **kwargs: Any) -> _Split:
            if reason := self.skipped[name].replaced():
                warn(f"rope-kernels is leaving a call to Megatron's own {name}: {reason}")
            return (self.functions[name] if reason else ours)(*args, **kwargs)

        return call


def reroute(option: Option, changes: Changes, backend: str) -> dict[str, Stock]:
    """Returns the names of the two functions, each with what it stands in for."""
    attention = option.attention

    def plain(mixed_qkv: torch.Tensor, q_freqs: torch.Tensor, k_freqs: torch.Tensor, widths: list[int]) -> _Split:
        return _split(mixed_qkv, q_freqs, k_freqs, widths[0] // widths[1], None, backend=backend)

    def normed(
        mixed_qkv: torch.Tensor,
        q_freqs: torch.Tensor,
        k_freqs: torch.Tensor | None,
        q_weight: torch.Tensor,
        k_weight: torch.Tensor,
        num_query_heads_per_group: int,
        eps: float,
        zero_centered_gamma: bool = False,
    ) -> _Split:
        norm = QkNorm(q_weight, k_weight, eps=eps, zero_centered=zero_centered_gamma)
        return _split(mixed_qkv, q_freqs, k_freqs, num_query_heads_per_group, norm, backend=backend)

    def can_fuse(layer: Any) -> bool:
        """Megatron asks at every call. To a no, it would raise an error that gives no reason."""
        if not layer.config.fused_single_qkv_rope:
            return False
        # Megatron itself fuses Transformer Engine's norms, and takes no notice of their hooks and code.
        if (reason := _unfusable(layer)) and not option.gate(layer):
            raise ValueError(
                f"fused_single_qkv_rope would change this layer's results: {reason}. Set fused_single_qkv_rope=False; "
                "the rotation then still runs on rope-kernels"
            )
        return True

    changes.set(attention, _PLAIN, option.guarded(_PLAIN, plain))  # Without Transformer Engine, this name is new.
    changes.set(attention, _NORMED, option.guarded(_NORMED, normed))
    changes.set(attention, "HAVE_FUSED_QKV_ROPE", False)  # True would let a layer without norms pass unasked.
    changes.set(attention.Attention, _GATE, can_fuse)
    if option.takes_output_gates:
        _gated.reroute(attention, changes, functools.partial(_split, backend=backend))
    return {f"{attention.__name__}.{name}": stock for name, stock in option.skipped.items()}


def _unfusable(layer: Any) -> str | None:
    config = layer.config
    if config.rotary_interleaved or config.multi_latent_attention:
        return "Megatron does not pass on the pairing of rotary_interleaved or multi_latent_attention"
    if layer._yarn_concentration_factor != 1:
        return "Megatron does not pass on YaRN's concentration factor"
    if config.num_query_groups < layer.world_size:
        return "with fewer query groups than tensor-parallel ranks, Megatron does not pick out this rank's queries"
    for name in ("q_layernorm", "k_layernorm") if layer._has_qk_norm() else ():
        norm = getattr(layer, name)
        if isinstance(found := _norms.match(norm, name, _NORMS), str):
            return found
        # Megatron reads the weight from the module, but the settings from the config.
        if norm.weight is None or norm.eps != config.layernorm_epsilon or config.layernorm_zero_centered_gamma:
            return f"{name} lacks a weight, or the config's layernorm_epsilon or zero-centring"
    return None


def _split(
    mixed: torch.Tensor,
    q_freqs: torch.Tensor,
    k_freqs: Any,
    queries: int,
    norm: QkNorm | None,
    gate: str | None = None,
    *,
    backend: str,
) -> _Split:
    """`mixed` is `[tokens, batch, groups, channels]`, and a group has `queries` heads of q."""
    length, _, groups, _ = mixed.shape
    heads: dict[str, Any] = {"heads": groups * queries, "kv_heads": groups, "order": "grouped", "layout": "sbhd"}

    def by(freqs: torch.Tensor) -> _Split:
        return qkv.split(mixed.flatten(2), _tables(freqs, length), norm=norm, gate=gate, backend=backend, **heads)

    q, k, *others = by(q_freqs)
    # No model of Megatron's gives k angles of its own, so that case may take a second pass.
    return q, (k if k_freqs is None or k_freqs is q_freqs else by(k_freqs)[1]), *others


def _tables(freqs: torch.Tensor, length: int) -> Tables:
    """Under context parallelism, Megatron has already cut `freqs` to this rank's tokens."""
    if freqs.ndim != 4 or freqs.shape[2] != 1:
        raise ValueError(
            f"freqs has shape {tuple(freqs.shape)}, but fused_single_qkv_rope needs [tokens, 1 or batch, 1, channels]; "
            "set fused_single_qkv_rope=False"
        )
    angles = freqs[:length, :, 0].transpose(0, 1)
    return Tables.from_angles(angles if angles.itemsize >= 4 else angles.float(), rotary_dim=angles.shape[-1])
