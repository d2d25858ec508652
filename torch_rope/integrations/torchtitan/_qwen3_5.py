"""Qwen3.5's mRoPE, and its attention, which normalises and rotates in one pass, and reads q between its gates."""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
from torchtitan.distributed.local_compile import local_compile
from torchtitan.models.qwen3_5.model import OffsetRMSNorm, Qwen35Attention
from torchtitan.models.qwen3_5.rope import MRoPE

from shared_specs._stock import call_method
from torch_rope import Tables, rms_norm_apply
from torch_rope.integrations import _norms
from torch_rope.integrations._overlay import Overlaid
from torch_rope.integrations.torchtitan._rotary import OnKernel, cos_sin_tables, rotary_obstacle
from torch_rope.integrations.torchtitan._stock import Stock, can_run

_LAYER = Stock().watch(Qwen35Attention, "_partial_rope")
_FORWARD = Stock().watch(Qwen35Attention, "forward")
_NORMS = (_norms.kind(OffsetRMSNorm, Stock()),)


class KernelMRoPE(OnKernel, MRoPE):
    @dataclass(kw_only=True, slots=True)
    class Config(MRoPE.Config):
        backend: str = "auto"

    def tables(self, x: torch.Tensor, positions: torch.Tensor | None, placement: str) -> tuple[Tables, Any]:
        if positions is not None and positions.ndim == 1:
            return cos_sin_tables(self.cache, placement), positions
        # With a position for each axis, a token's row is made from three, and torchtitan makes it.
        return cos_sin_tables(self._reshape_cache(x, positions).squeeze(1), placement), None


class KernelQwen35Attention(Qwen35Attention):
    @dataclass(kw_only=True, slots=True)
    class Config(Qwen35Attention.Config):
        pass

    def forward(self, x_TD: torch.Tensor, attention_metadata: Any, positions: Any = None) -> torch.Tensor:
        layer: Any = self
        if not (self._obstacle(x_TD) or self._norm_obstacle()):  # Otherwise, the rotation may still take the kernel.
            layer = Overlaid(self, q_norm=_unchanged, k_norm=_unchanged, _partial_rope=self._normalise_and_rotate)
        return call_method(Qwen35Attention, "forward", layer, x_TD, attention_metadata, positions)

    def _obstacle(self, x: torch.Tensor) -> str | None:
        return _LAYER.replaced() or rotary_obstacle(self.rope, x, self.rotary_dim, KernelMRoPE)

    def _norm_obstacle(self) -> str | None:
        return _OURS.overridden(self) or _FORWARD.replaced() or _norms.obstacle(self, ("q_norm", "k_norm"), _NORMS)

    @local_compile("partial_rope", batch_invariant=True)
    def _normalise_and_rotate(self, q: torch.Tensor, k: torch.Tensor, positions: Any) -> Any:
        options: dict[str, Any] = {"eps": self.q_norm.eps, "layout": "thd", "backend": self.rope.config.backend}
        with spmd.no_typecheck():
            weights, by = (self.q_norm.weight, self.k_norm.weight), self.rope.tables(q, positions, "leading")
            outs = rms_norm_apply((q, k), weights, *by, zero_centered=True, **options)
        if spmd.is_type_checking():
            for out, x in zip(outs, (q, k), strict=True):
                spmd.assert_type_like(out, x)
        return outs

    def _partial_rope(self, q: torch.Tensor, k: torch.Tensor, positions: Any) -> Any:
        if not can_run(self, self._obstacle(q)):
            return super()._partial_rope(q, k, positions)
        return self._rotate(q, k, positions)

    # The compiler makes one kernel of the many steps that gather a token's row.
    @local_compile("partial_rope", batch_invariant=True)
    def _rotate(self, q: torch.Tensor, k: torch.Tensor, positions: Any) -> Any:
        return self.rope.rotate((q, k), positions)


_OURS = Stock().watch(KernelQwen35Attention, "_partial_rope")


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x
