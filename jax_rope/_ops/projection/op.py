"""MLA's query from one kernel. The Op has no derivative of its own: `api` lends it that of the two steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles
from jax_rope._ops.mxfp8.op import Quantize, Unquantised
from jax_rope._ops.rotate.portable import rotate_differentiably
from jax_rope._runtime import products
from jax_rope._runtime.op import Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._members import Member, Members, Window
from shared_specs._ops import gemm as gemm_rules
from shared_specs._rotation import Rotation


class Factors(NamedTuple):
    """After any `Quantize.blocked`."""

    x: jax.Array
    weight: jax.Array  # `[heads, width, depth]`
    sources: Sources


@dataclass(frozen=True)
class ProjectQ(Op):
    """Its results have their heads last. They are the query, or those of `quantize`."""

    rotation: Rotation
    quantize: Quantize | None

    def portable(self, given: Factors) -> list[jax.Array]:
        query = jnp.tensordot(given.x, given.weight, (-1, -1))
        if self.quantize is None:
            return [rotate_differentiably(query, given.sources, self.rotation)]
        return self.quantize.portable(Unquantised(query, given.sources))

    def _members(self, given: Factors) -> Members:
        return (Member(Window(0, 1, 1), given.weight.shape[1], rotates=True),)

    def kernel(self, given: Factors, interpret: bool) -> list[jax.Array]:
        from jax_rope._ops.product import kernel

        members, weight = self._members(given), jax.lax.collapse(given.weight, 0, 2)
        angles = Angles.of(self.rotation, given.sources)
        if self.quantize is None:
            outs = kernel.project(members, given.x, [weight], None, [None], angles, [], interpret)
        else:
            scales = self.quantize.which, self._has_blocked_scales
            outs = kernel.project_to_mxfp8(members, given.x, weight, angles, *scales, interpret)
        return [out.reshape(like.shape) for out, like in zip(outs, jax.eval_shape(self.portable, given), strict=True)]

    @property
    def _has_blocked_scales(self) -> bool:
        return self.quantize is not None and self.quantize.scale_layout == "blocked"

    def obstacle(self, given: Any) -> Obstacle | None:
        tokens, members = given.x.size // max(given.x.shape[-1], 1), self._members(given)
        if self.quantize is None:
            return products.obstacle(given.x, members, self.rotation)
        if self._has_blocked_scales and (tokens % 8 or tokens < gemm_rules.ROWS):
            return Obstacle("the fused product does not pad blocked scales", expected=True)
        query = Unquantised(jax.ShapeDtypeStruct(given.weight.shape[:2], given.x.dtype), given.sources)  # type: ignore[arg-type]
        return self.quantize.obstacle(query) or products.obstacle(given.x, members, self.rotation, is_quantised=True)

    def labels(self, given: Factors) -> Labels:
        query = jax.ShapeDtypeStruct((*given.x.shape[:-1], *given.weight.shape[:2]), given.x.dtype)
        dims, results = _layouts.leading_labels(query.ndim), None
        if self.quantize is not None:
            labels, results = self.quantize.labels(Unquantised(query, None))  # type: ignore[arg-type]
            dims = labels["x"]
        return {"x": dims[:-2] + ".", "weight": dims[-2] + "..", "sources": given.sources.labels(dims)}, results or [
            dims
        ]
