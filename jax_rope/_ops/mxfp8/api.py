"""MXFP8: E4M3 codes, with one power-of-two scale for each block of 32."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import quantize as _scales
from jax_rope._ops.rotate import portable as _native
from jax_rope._runtime import arguments as _arguments
from jax_rope._runtime import dispatch as _fusion
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime.dispatch import Arrays
from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._rotation import Rotation


@dataclasses.dataclass(frozen=True, eq=False)
class Mxfp8(mxfp8_rules.Fields):
    """A quantised array, and a pytree. Its fields have no gradient, and those of a direction not asked for are None.

    Attributes:
        rowwise, columnwise: `float8_e4m3fn` codes, in the array's own shape.
        rowwise_scales, columnwise_scales: `uint8` exponents with a bias of 127, one for each block.
    """

    _witness: Any  # the array without its channels, which takes no memory and shows whether it is differentiated
    _source: Callable[[], jax.Array] | None = None  # Not a leaf, or a jitted function would have to return the array.

    def dequantize(self, which: str = "rowwise") -> jax.Array:
        """The values, in the dtype that they came from. Their gradient goes straight through the quantisation."""
        codes, scales, axis = self._pick(which)
        values = _dequantized(codes, scales, axis, self._witness.dtype)
        return _guarded(values, self._witness) if self._source is None else _fusion.attached(values, self._source())


jax.tree_util.register_pytree_node(
    Mxfp8,
    lambda it: ((it.rowwise, it.rowwise_scales, it.columnwise, it.columnwise_scales, it._witness), it._axis),
    lambda axis, leaves: Mxfp8(*leaves[:4], axis, leaves[4]),
)


@jax.custom_jvp
def _guarded(values: jax.Array, witness: jax.Array) -> jax.Array:
    return values


@_guarded.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "this Mxfp8 has left the function that made it, so its gradient is lost; "
        "call dequantize() on the same side of jit, scan or checkpoint, or use jax.lax.stop_gradient"
    )


def quantize(x: Any, which: str = "rowwise", *, axis: int | None = None, backend: str = "auto") -> Mxfp8:
    """Quantises `x`, bit for bit as the reference does.

    Args:
        which: `"rowwise"` blocks run along the last dimension, which must be a multiple of 32. `"columnwise"` ones
            run along `axis`, and the last may be short. `"both"` makes each from `x`.
        axis: The dimension of the tokens. By default that of `[tokens, width]`, `"thd"` or `"bshd"`.
    """
    _arguments.check_arrays(backend, x=x)
    step = Quantize(which, mxfp8_rules.check("x", x, which, axis))
    return assembled(step, _run(jax.lax.stop_gradient(x), step, backend), jnp.asarray(x)[..., :0], lambda: x)


def assembled(step: "Quantize", parts: Arrays, witness: jax.Array, source: Callable[[], jax.Array]) -> Mxfp8:
    # The axis counts from the end, so that `vmap` can add one in front.
    arguments = step.axis - witness.ndim, witness, source if isinstance(witness, jax.core.Tracer) else None
    return Mxfp8(*mxfp8_rules.fields(step.which, parts), *arguments)  # type: ignore[call-arg]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _run(x: jax.Array, step: "Quantize", backend: str) -> Arrays:
    def local(x: jax.Array) -> Arrays:
        return step.unblocked(step.bind(step.blocked(x, step.axis), None, backend=backend), x.shape[step.axis])

    dims = _layouts.leading_labels(x.ndim)
    return _sharding.on_typed_shards(local, (x,), (dims,), [dims] * step.count, step.multiples(dims))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _dequantized(codes: jax.Array, scales: jax.Array, axis: int, dtype: Any) -> jax.Array:
    def local(codes: jax.Array, scales: jax.Array) -> Arrays:
        spread = jax.lax.slice_in_dim(jnp.repeat(scales, BLOCK, axis), 0, codes.shape[axis], axis=axis)
        return [_scales.values(codes, spread).astype(dtype)]

    dims, operands = _layouts.leading_labels(codes.ndim), jax.lax.stop_gradient((codes, scales))
    return _sharding.on_typed_shards(local, operands, (dims, dims), [dims], {dims[axis]: BLOCK})[0]


def _quantized(x: jax.Array, axis: int) -> Arrays:
    scales = _scales.scale(_scales.magnitude(x).max(axis, keepdims=True))
    return _scales.codes(x, scales, lambda each: each, flushes=True), scales.astype(jnp.uint8)


@dataclasses.dataclass(frozen=True)
class Quantize(_fusion.Step):
    """Takes x after `blocked`, and the sources and frequencies as a pair if it is to be rotated first."""

    which: str
    axis: int
    rotation: Rotation | None = None
    layout: str = "bshd"

    @property
    def count(self) -> int:
        return 4 if self.which == "both" else 2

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

    def unblocked(self, parts: Arrays, tokens: int) -> Arrays:
        parts = [self._merged(part, self.axis) for part in parts]
        if self.which == "rowwise":
            return parts
        return [*(jax.lax.slice_in_dim(part, 0, tokens, axis=self.axis) for part in parts[:-1]), parts[-1]]

    def portable(self, x: jax.Array, angles: Any) -> Arrays:
        x = x.astype(jnp.float32)
        x = _native.rotate(x, angles[0], angles[1], self.rotation) if self.rotation else x
        parts: list[jax.Array] = []
        if self.which != "columnwise":
            codes, scales = _quantized(x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK), x.ndim)
            parts += [codes.reshape(x.shape), scales[..., 0]]
        return parts if self.which == "rowwise" else [*parts, *_quantized(x, self.axis + 1)]

    def kernel(self, x: jax.Array, angles: Any, interpret: bool) -> Arrays:
        from jax_rope._ops.mxfp8 import kernel as mxfp8

        shapes = [part.shape for part in jax.eval_shape(self.portable, x, angles)]
        x = self._merged(x, self.axis)
        if angles:
            sources = angles[0].map(lambda part: self._merged(part, self.axis + 1))
            if self.layout == "thd":
                x, sources = x[None], sources.map(lambda part: part[:, None])
            parts = mxfp8.quantize(
                x, (sources, angles[1]), self.rotation, self.layout.replace("t", "bs"), self.which, interpret
            )
        else:
            axis = x.ndim - 2 if self.which == "rowwise" else self.axis
            x = x.reshape(
                1 if self.which == "rowwise" else math.prod(x.shape[:axis]), -1, math.prod(x.shape[axis + 1 :])
            )
            parts = mxfp8.quantize_matrices(x, self.which, interpret)
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def obstacle(self, x: Any, angles: Any) -> Obstacle | None:
        if self.rotation is None:
            return None
        pairs, width = BLOCK // (1 + self.rotation.writes_adjacent), x.shape[-1]
        if self.rotation.pairs % pairs or width % BLOCK:
            return Obstacle(f"the kernel rotates and quantises in runs of {BLOCK} channels")
        return None

    def labels(self, x: Any, angles: Any) -> tuple[Any, Sequence[str]]:
        dims = _layouts.leading_labels(x.ndim)
        dims = dims if self.which == "rowwise" else dims.replace(dims[self.axis + 1], ".")
        return (dims, angles and _sharding.angle_labels(angles[0], angles[1], dims)), [dims] * self.count
