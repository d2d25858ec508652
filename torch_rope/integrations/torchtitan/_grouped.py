"""Grouped-query attention on `qkv.split`.

The product stays with torchtitan's linear layer, which owns the tensor-parallel gather, a checkpointing region, LoRA
and quantisation. `qkv.project` would pass them by.
"""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torchtitan.models.common.attention import FlexInnerAttention, GQAttention, QKVLinear, VarlenInnerAttention
from torchtitan.models.common.decoder_sharding import attention_activation_placement
from torchtitan.models.common.nn_modules import RMSNorm

from torch_rope import QkNorm, qkv
from torch_rope.integrations import _norms
from torch_rope.integrations.torchtitan._rotary import KernelComplexRoPE, KernelCosSinRoPE, rotary_obstacle
from torch_rope.integrations.torchtitan._stock import Stock, can_run

_LAYER = Stock().watch(GQAttention, "forward")
_PROJECTION = Stock().watch(QKVLinear, "__call__", "forward")
_NORMS = (_norms.kind(RMSNorm, Stock()),)
# These follow v's strides. Others need not: vLLM's reads it as contiguous memory.
_TAKE_A_VIEW = (FlexInnerAttention, VarlenInnerAttention)


class KernelGQAttention(GQAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(GQAttention.Config):
        pass

    def forward(self, x_TD: torch.Tensor, attention_metadata: Any, positions: Any = None) -> torch.Tensor:
        # Sharding configs know the arguments by these names, and checkpointing policies the region.
        if not can_run(self, self._obstacle(x_TD)):
            return super().forward(x_TD, attention_metadata, positions)
        q, k, v = self._split(self.qkv_linear.wqkv(x_TD), positions)
        region = "inner_attention"
        attend = remat.region(
            self.inner_attention, self.remat_region_name(region), recompute=self.remat_should_recompute(region)
        )
        out = attend(q, k, v, attention_metadata=attention_metadata, scale=self.scaling, enable_gqa=self.enable_gqa)
        remat.recompute_needs_tensor(out)
        return self.wo(out.contiguous().flatten(1))

    def _obstacle(self, x: torch.Tensor) -> str | None:
        if type(self.qkv_linear) is not QKVLinear:
            return f"qkv_linear is a {type(self.qkv_linear).__name__}, which the kernel does not stand for"
        return (
            _LAYER.replaced()
            or rotary_obstacle(self.rope, x, self.qkv_linear.head_dim, KernelComplexRoPE, KernelCosSinRoPE)
            or _PROJECTION.obstacle(self.qkv_linear, "qkv_linear")
            or self._norm_obstacle()
        )

    def _norm_obstacle(self) -> str | None:
        if self.q_norm is None and self.k_norm is None:
            return None
        if found := _norms.obstacle(self, ("q_norm", "k_norm"), _NORMS):
            return found
        per_head = self.q_norm.normalized_shape == self.k_norm.normalized_shape == (self.qkv_linear.head_dim,)
        return None if per_head else "q_norm and k_norm do not both run over one head"

    def _split(self, packed: torch.Tensor, positions: Any) -> tuple[torch.Tensor, ...]:
        remat.recompute_needs_tensor(packed)
        # Under tensor parallelism, `packed` holds only this rank's groups.
        group, width = self.qkv_linear.heads_per_kv, self.qkv_linear.head_dim
        kv_heads = packed.shape[-1] // ((group + 2) * width)
        norm = None if self.q_norm is None else QkNorm(self.q_norm.weight, self.k_norm.weight, eps=self.q_norm.eps)
        with spmd.no_typecheck():
            q, k, v = qkv.split(
                packed,
                *self.rope.tables(packed, positions, "leading"),
                heads=group * kv_heads,
                kv_heads=kv_heads,
                norm=norm,
                order="grouped",
                layout="thd",
                backend=self.rope.config.backend,
            )
            v = v if type(self.inner_attention) in _TAKE_A_VIEW else v.contiguous()
        if spmd.is_type_checking():
            for each in (q, k, v):
                spmd.assert_type(each, attention_activation_placement())
        return q, k, v
