"""Megatron-Core's fused MLA functions, on our kernels and with its cos and sin."""

from collections.abc import Callable
from typing import Any

import torch

from torch_rope import ContextParallel, Tables, apply, make_positions, mla
from torch_rope._runtime import compat
from torch_rope.integrations.megatron._route import Route

# Each function, with a pattern for the names of what it calls.
NAMES = {
    "fused_apply_mla_rope_for_q": "mla_?rope_?inplace|RotaryEmbQ",
    "fused_apply_mla_rope_for_kv": "mla_?rope_?kv_?split$|RotaryEmbKV",
    "fused_mla_rope_inplace": "MLARoPEInplace",
    "fused_mla_rope_out_of_place": "mla_?rope_?inplace",
    "fused_mla_rope_kv_split": "MLARoPEKVSplit",
}
_SYNONYMS = {
    "kv": "t",
    "qk_head_dim": "nope_dim",
    "k_dim": "nope_dim",
    "cu_seqlens_q": "cu_seqlens",
    "cu_seqlens_kv": "cu_seqlens",
}
_REQUIRED = ("t", "cos", "sin", "nope_dim", "emb_dim")
# Every other argument that we know, with its meaning for the functions that lack it.
_OPTIONS: dict[str, Any] = {
    "k_pos_emb": None,
    "v_dim": None,
    "cu_seqlens": None,
    "cp_rank": 0,
    "cp_size": 1,
    "rotary_interleaved": False,
    "inverse": False,
    "remove_interleaving": False,
    "position_ids": None,
}


class ReroutedMla(Route):
    def __init__(self, name: str, original: Callable[..., Any], backend: str) -> None:
        super().__init__(name, original, backend)
        self._known = {name for name in self._names if _SYNONYMS.get(name, name) in (*_REQUIRED, *_OPTIONS)}
        self._known_defaults = {name: value for name, value in self._defaults.items() if name in self._known}

    def _run(self, given: dict[str, Any], backend: str) -> Any:
        call = _OPTIONS | {_SYNONYMS.get(name, name): value for name, value in (self._known_defaults | given).items()}
        obstacle = self._unknown(given, self._known) or _obstacle(**call)
        if obstacle is not None:
            return self._leave(given, obstacle)

        t, width, rows = call["t"], call["emb_dim"], _rows(**call)
        cos, sin = _table(call["cos"], **call), _table(call["sin"], **call)
        pairing = "adjacent" if call["remove_interleaving"] else "adjacent_to_half"
        tables = Tables(cos, sin, rotary_dim=width, pairing=pairing, placement="trailing")
        if call["inverse"]:  # In Megatron it only negates the angles.
            tables = tables.conjugate()
        options: dict[str, Any] = {"layout": "sbhd" if call["cu_seqlens"] is None else "thd", "backend": backend}
        if call["k_pos_emb"] is not None:
            k_rope = call["k_pos_emb"].reshape(*t.shape[:-2], 1, width)
            return mla.split_kv(t, k_rope, tables, rows, v_dim=call["v_dim"], **options)
        overwrites = self._name != "fused_mla_rope_out_of_place"
        if overwrites and not torch.compiler.is_compiling():
            with compat.without_saved_tensor_hooks():  # Under them, `inplace=True` is refused.
                return apply(_Alias.apply(t), tables, rows, inplace=True, **options)
        out = apply(t, tables, rows, **options)
        if overwrites:  # The compiler drops this call unless something reads `t` again.
            apply(t.detach(), tables, rows, inplace=True, **options)
        return out


class _Alias(torch.autograd.Function):
    """The same memory, which autograd takes for a new tensor. It would refuse a write to the views Megatron passes."""

    @staticmethod
    def forward(ctx: Any, t: torch.Tensor) -> torch.Tensor:
        return t.data

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _obstacle(
    t: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, k_pos_emb: torch.Tensor | None, emb_dim: int, **rest: Any
) -> str | None:
    if torch.jit.is_tracing():
        return "torch.jit is tracing it"
    if rest["rotary_interleaved"]:
        return "it has rotary_interleaved"
    if rest["position_ids"] is not None and rest["cu_seqlens"] is None:
        return "it has position_ids without cu_seqlens"
    if t.shape[-1] != rest["nope_dim"] + (emb_dim if k_pos_emb is None else rest["v_dim"]):
        return "the widths that it names do not add up to a head"
    if k_pos_emb is not None and rest["inverse"]:
        return "it has both k_pos_emb and inverse"
    if k_pos_emb is not None and k_pos_emb.dtype != t.dtype:
        return "kv and k_pos_emb differ in dtype"
    if any(table.shape[-1] != emb_dim or table.numel() != table.shape[0] * emb_dim for table in (cos, sin)):
        return "cos or sin is not [rows, 1, 1, emb_dim]"
    return None


def _table(table: torch.Tensor, t: torch.Tensor, cu_seqlens: Any, remove_interleaving: bool, **_: Any) -> torch.Tensor:
    """Megatron's tables are in half layout whatever the output's is, and get no gradient."""
    table = table.detach().flatten(0, -2)
    if cu_seqlens is None:
        table = table[: t.shape[0]]
    return torch.stack(table.chunk(2, -1), -1).flatten(1) if remove_interleaving else table


def _rows(
    t: torch.Tensor, cos: torch.Tensor, cu_seqlens: Any, cp_rank: int, cp_size: int, position_ids: Any, **_: Any
) -> torch.Tensor | None:
    if cu_seqlens is None or position_ids is not None:
        return position_ids
    rows = make_positions(t.shape[0], cu_seqlens=cu_seqlens, cp=ContextParallel(cp_size, cp_rank), device=t.device)
    # A sequence's padding may reach past the table, where NaN would spread.
    return rows.clamp_max(cos.shape[0] - 1)
