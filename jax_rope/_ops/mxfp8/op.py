"""MXFP8 quantisation, after a rotation if there is one."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device import quantize
from jax_rope._device.angles import Angles
from jax_rope._ops.rotate.portable import rotate
from jax_rope._runtime import sharding
from jax_rope._runtime.op import Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._rotation import Rotation


class Unquantised(NamedTuple):
    """After `Quantize.blocked`. Any tables have a row for each token."""

    x: jax.Array
    sources: Sources | None = None


def _quantized(x: jax.Array, axis: int) -> list[jax.Array]:
    scales = quantize.scale(quantize.magnitude(x).max(axis, keepdims=True))
    return [quantize.codes(x, scales, lambda each: each, flushes=True), scales.astype(jnp.uint8)]


def _in_gemm_order(scales: jax.Array, shape: tuple[int, ...], token_axis: int, axis: int) -> jax.Array:
    size = blocked_scales.size(*blocked_scales.grid(shape, token_axis, axis))
    if not jax.export.is_symbolic_dim(size) and size >= 2**31:  # Every backend traces this, for the results' shapes.
        raise ValueError(f"blocked scales of {size} bytes are beyond JAX's 32-bit offsets; quantise the array in parts")
    offsets = blocked_scales.offsets(shape, token_axis, axis, jnp.arange)
    return jnp.zeros(size, scales.dtype).at[offsets.ravel()].set(scales.ravel(), unique_indices=True)


@dataclasses.dataclass(frozen=True)
class Quantize(Op):
    """Gives the codes and the scales of each direction in `which`. `axis` is that of the tokens."""

    which: str
    axis: int
    rotation: Rotation | None = None
    layout: str = "bshd"
    scale_layout: str = "plain"

    @property
    def count(self) -> int:
        return 4 if self.which == "both" else 2

    def result_labels(self, dims: str, operands: Any) -> list[str]:
        """The blocked scales of a shard are no slice of the whole matrix's, so `operands` may then not be split."""
        if self.scale_layout == "plain":
            return [dims] * self.count
        for x in jax.tree.leaves(operands):
            if any(sharding.explicit_shards(x, dim) > 1 for dim in range(x.ndim)):
                raise ValueError(
                    f"an argument is split as {jax.typeof(x).sharding.spec}, but scale_layout='blocked' describes one "
                    "device's matrix; make the call inside shard_map"
                )
        return [dims, "."] * (self.count // 2)

    def multiples(self, dims: str) -> dict[str, int]:
        return {} if self.which == "rowwise" else {dims[self.axis]: BLOCK}

    def padded(self, x: jax.Array, axis: int) -> jax.Array:
        """Repeats the last token, which changes no scale."""
        missing = 0 if self.which == "rowwise" else -x.shape[axis] % BLOCK
        padding = [(0, missing * (dim == axis)) for dim in range(x.ndim)]
        return jnp.pad(x, padding, "edge" if x.size else "constant") if missing else x

    def blocked(self, x: jax.Array, axis: int) -> jax.Array:
        """Gives columnwise blocks a dimension of their own, which no mesh splits."""
        x = self.padded(x, axis)
        blocks = (*x.shape[:axis], x.shape[axis] // BLOCK, BLOCK, *x.shape[axis + 1 :])
        return x if self.which == "rowwise" else x.reshape(blocks)

    def _merged(self, x: jax.Array, axis: int) -> jax.Array:
        return x if self.which == "rowwise" else jax.lax.collapse(x, axis, axis + 2)

    def _shape(self, x: jax.Array) -> tuple[int, ...]:
        """That of `x` once it is `_merged`."""
        shape, axis = x.shape, self.axis
        return shape if self.which == "rowwise" else (*shape[:axis], shape[axis] * BLOCK, *shape[axis + 2 :])

    def _axes(self, x: jax.Array) -> list[int]:
        """Along which the blocks of each direction then run."""
        return mxfp8_rules.block_axes(self.which, len(self._shape(x)), self.axis)

    def unblocked(self, parts: list[jax.Array], tokens: int) -> list[jax.Array]:
        """Undoes `blocked` on the results."""

        def trimmed(part: jax.Array) -> jax.Array:
            merged = self._merged(part, self.axis)
            return merged if self.which == "rowwise" else jax.lax.slice_in_dim(merged, 0, tokens, axis=self.axis)

        found: list[jax.Array] = []
        for codes, scales, axis in zip(map(trimmed, parts[::2]), parts[1::2], self._axes(parts[0]), strict=True):
            if self.scale_layout == "blocked":
                scales = quantize.zero_padding(scales, *blocked_scales.grid(codes.shape, self.axis, axis))
            else:
                scales = self._merged(scales, self.axis) if axis == self.axis else trimmed(scales)
            found += codes, scales
        return found

    def portable(self, given: Unquantised) -> list[jax.Array]:
        x = rotate(given.x, given.sources, self.rotation) if self.rotation and given.sources else given.x
        x = x.astype(jnp.float32)
        parts: list[jax.Array] = []
        if self.which != "columnwise":
            codes, scales = _quantized(x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK), x.ndim)
            parts += [codes.reshape(x.shape), scales[..., 0]]
        if self.which != "rowwise":
            parts += _quantized(x, self.axis + 1)
        if self.scale_layout == "blocked":
            pairs = zip(parts[1::2], self._axes(x), strict=True)
            parts[1::2] = [_in_gemm_order(scales, self._shape(x), self.axis, axis) for scales, axis in pairs]
        return parts

    def kernel(self, given: Unquantised, interpret: bool) -> list[jax.Array]:
        from jax_rope._ops.mxfp8 import kernel

        x, blocked = self._merged(given.x, self.axis), self.scale_layout == "blocked"
        if self.rotation and given.sources:
            sources = given.sources.map(lambda part: self._merged(part, self.axis + 1))
            if self.layout == "thd":
                x, sources = x[None], sources.map(lambda part: part[:, None])
            angles = Angles.of(self.rotation, sources)
            parts = kernel.quantize_heads(x, angles, self.layout.replace("t", "bs"), self.which, blocked, interpret)
        elif blocked:
            parts = kernel.quantize_matrices(
                x.reshape(1, *blocked_scales.matrix(x.shape, self.axis)), self.which, blocked, interpret
            )
        else:
            axis = x.ndim - 2 if self.which == "rowwise" else self.axis
            outer = 1 if self.which == "rowwise" else math.prod(x.shape[:axis])
            parts = kernel.quantize_matrices(
                x.reshape(outer, -1, math.prod(x.shape[axis + 1 :])), self.which, blocked, interpret
            )
        return [
            part.reshape(like.shape) for part, like in zip(parts, jax.eval_shape(self.portable, given), strict=True)
        ]

    def obstacle(self, given: Unquantised) -> Obstacle | None:
        if self.rotation is None:
            return None
        pairs, width = BLOCK // (1 + self.rotation.writes_adjacent), given.x.shape[-1]
        if self.rotation.pairs % pairs or width % BLOCK:
            return Obstacle(f"the kernel rotates and quantises in runs of {BLOCK} channels")
        return None

    def labels(self, given: Unquantised) -> Labels:
        dims = _layouts.leading_labels(given.x.ndim)
        dims = dims if self.which == "rowwise" else dims.replace(dims[self.axis + 1], ".")
        results = [dims] * self.count
        if self.scale_layout == "blocked":  # The compiler gathers what Auto axes have split.
            dims = "." * given.x.ndim
            results = [dims, "."] * (self.count // 2)
        return {"x": dims, "sources": given.sources and given.sources.labels(dims)}, results
