"""Qwen3.5's mRoPE, and its attention, which rotates the leading channels with no split and no concatenation."""

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.distributed.local_compile import local_compile
from torchtitan.models.qwen3_5.model import Qwen35Attention
from torchtitan.models.qwen3_5.rope import MRoPE

from torch_rope import Tables
from torch_rope.integrations.torchtitan._rotary import OnKernel, cos_sin_tables, rotary_obstacle
from torch_rope.integrations.torchtitan._stock import Stock, can_run

_LAYER = Stock().watch(Qwen35Attention, "_partial_rope")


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

    def _partial_rope(self, q: torch.Tensor, k: torch.Tensor, positions: Any) -> Any:
        if not can_run(self, _LAYER.replaced() or rotary_obstacle(self.rope, q, self.rotary_dim, KernelMRoPE)):
            return super()._partial_rope(q, k, positions)
        return self._rotate(q, k, positions)

    # The compiler makes one kernel of the many steps that gather a token's row.
    @local_compile("partial_rope", batch_invariant=True)
    def _rotate(self, q: torch.Tensor, k: torch.Tensor, positions: Any) -> Any:
        return self.rope.rotate((q, k), positions)
