"""DeepSeek V3's attention, whose queries rotate their trailing channels with no split and no concatenation."""

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.models.deepseek_v3.attention import DeepSeekMLAAttention

from torch_rope.integrations.torchtitan._rotary import KernelComplexRoPE, rotary_obstacle
from torch_rope.integrations.torchtitan._stock import Stock, can_run

_LAYER = Stock().watch(DeepSeekMLAAttention, "_apply_rope_to_q_and_k_pe")


class KernelMLAAttention(DeepSeekMLAAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(DeepSeekMLAAttention.Config):
        pass

    def _apply_rope_to_q_and_k_pe(self, q: torch.Tensor, k_pe: torch.Tensor, positions: Any) -> Any:
        if not can_run(
            self, _LAYER.replaced() or rotary_obstacle(self.rope, q, self.qk_rope_head_dim, KernelComplexRoPE)
        ):
            return super()._apply_rope_to_q_and_k_pe(q, k_pe, positions)
        return self.rope.rotate((q, k_pe.unsqueeze(1)), positions, "trailing")
