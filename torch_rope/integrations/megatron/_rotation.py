"""Megatron-Core's `apply_rotary_pos_emb`, as a call of `apply`."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch

from torch_rope import ContextParallel, Tables, apply, make_positions
from torch_rope.integrations.megatron._route import Route, warn

# Every optional argument that we know, with its meaning in the releases from before it was added.
_OPTIONS: dict[str, Any] = {
    "cu_seqlens": None,
    "mscale": 1.0,
    "cp_group": None,
    "mla_rotary_interleaved": None,
    "inverse": False,
    "mla_output_remove_interleaving": False,
    "max_seqlen": None,
}
PARTS = "^_apply_rotary_pos_emb|^fused_apply_rotary|^_rotate_half|^_get_thd_freqs"
_REQUIRED = ("t", "freqs", "config")


class Rerouted(Route):
    def __init__(self, original: Callable[..., Any], version: str, has_engine: bool, backend: str) -> None:
        super().__init__("apply_rotary_pos_emb", original, backend)
        self._options = {name: self._defaults.get(name, old) for name, old in _OPTIONS.items()}
        self._known = frozenset(self._names) & {*_REQUIRED, *_OPTIONS}
        self._has_engine, self._release = has_engine, [int(part) for part in re.findall(r"\d+", version)[:2]]

    def _run(self, given: dict[str, Any], backend: str) -> Any:
        call = self._options | given
        if call["mla_rotary_interleaved"] is None:
            call["mla_rotary_interleaved"] = call["config"].multi_latent_attention
        obstacle = self._unknown(given, self._known) or _obstacle(**call)
        return self._leave(given, obstacle) if obstacle else self._rotate(backend, **call)

    def _leave(self, given: dict[str, Any], reason: str) -> Any:
        if given["config"].apply_rope_fusion and not self._has_engine:
            given["config"] = copy.copy(given["config"])
            given["config"].apply_rope_fusion = False
        return super()._leave(given, reason)

    def _rotate(
        self,
        backend: str,
        t: torch.Tensor,
        freqs: torch.Tensor,
        config: Any,
        cu_seqlens: torch.Tensor | None,
        mscale: float,
        cp_group: Any,
        mla_rotary_interleaved: bool,
        inverse: bool,
        mla_output_remove_interleaving: bool,
        max_seqlen: Any,
    ) -> torch.Tensor:
        angles = freqs.flatten(1, -2) if freqs.itemsize >= 4 else freqs.flatten(1, -2).float()
        pairing = "adjacent" if config.rotary_interleaved else "half"
        if mla_rotary_interleaved and mla_output_remove_interleaving:
            pairing, angles = "adjacent", torch.stack(angles.chunk(2, -1), -1).flatten(-2)
        elif mla_rotary_interleaved:
            pairing = "adjacent_to_half"

        fused = self._has_engine and config.apply_rope_fusion
        unusual = mscale != 1 or mla_rotary_interleaved or inverse
        if cu_seqlens is None:
            dropped = unusual and self._release < [0, 15]
        else:
            dropped = (unusual and self._release < [0, 20]) or (config.rotary_interleaved and self._release < [0, 18])
        if fused and dropped:
            warn(
                "rope-kernels applies mscale, MLA's pairing and rotary_interleaved, which this Megatron can drop "
                "when it calls Transformer Engine. Results follow apply_rope_fusion=False."
            )
        if cu_seqlens is None:
            x, layout, rows = t if t.ndim == 4 else t[:, :, None], "sbhd", None
            angles = angles.transpose(0, 1).expand(-1, t.shape[0], -1)
        else:
            x, layout, angles = t, "thd", angles[:, 0]
            packed = self._is_packed(angles.shape[0], cu_seqlens, max_seqlen, fused, unusual)
            rows = _rows(t, angles.shape[0], cu_seqlens, cp_group, packed)
        tables = Tables.from_angles(angles, rotary_dim=angles.shape[-1], pairing=pairing, amplitude=mscale)
        # In Megatron, `inverse` only negates the angles.
        out = apply(x, tables.conjugate() if inverse else tables, rows, layout=layout, backend=backend)
        return (out if x is t else out[:, :, 0]).contiguous()

    def _is_packed(self, rows: int, cu_seqlens: torch.Tensor, max_seqlen: Any, fused: bool, unusual: bool) -> Any:
        """Whether this release takes `freqs` to have a row for each token of the pack, and not for each position."""
        by_engine = fused and (self._release < [0, 20] or not unusual)
        if max_seqlen is not None and (self._release >= [0, 21] or not by_engine):
            return rows > max_seqlen
        return self._release >= [0, 15] and not by_engine and cu_seqlens[-1] == rows


def _obstacle(
    t: torch.Tensor, freqs: torch.Tensor, config: Any, cu_seqlens: Any, mscale: Any, **rest: Any
) -> str | None:
    if torch.jit.is_tracing():
        return "torch.jit is tracing it"
    if not isinstance(mscale, (int, float)):
        return "mscale is not a Python number"
    if rest["mla_rotary_interleaved"] and config.rotary_interleaved:
        return "it has both MLA's pairing and rotary_interleaved"
    if cu_seqlens is not None:
        fits = t.ndim == 3 and freqs.ndim == 4 and freqs.shape[1] == 1
    else:
        fits = 3 <= t.ndim <= freqs.ndim <= 4 and all(freqs.shape[dim] in (1, t.shape[dim]) for dim in (0, 1))
    if not fits or (freqs.ndim == 4 and freqs.shape[2] != 1):
        return "freqs is not [tokens, 1 or batch, 1, channels]"
    return None


def _rows(t: torch.Tensor, count: int, cu_seqlens: torch.Tensor, group: Any, packed: Any) -> torch.Tensor:
    """Each local token's row of `freqs`. `packed` may be a tensor, which keeps the question on the device."""
    if group is None:
        from megatron.core import parallel_state

        group = parallel_state.get_context_parallel_group(check_initialized=False)
    if isinstance(packed, torch.Tensor):
        starts: Any = cu_seqlens[:-1] * packed.to(cu_seqlens.device)
    else:
        starts = cu_seqlens[:-1] if packed else 0
    cp = ContextParallel.from_group(group)
    rows = make_positions(t.shape[0], offset=starts, cu_seqlens=cu_seqlens, cp=cp, device=t.device)
    # A sequence's padding may reach past the table. Megatron gives it the last row, where NaN would spread.
    return rows.clamp_max(count - 1)
