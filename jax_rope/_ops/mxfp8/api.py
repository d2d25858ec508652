"""`mxfp8.quantize`, and the `Mxfp8` that it returns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device.quantize import dequantize
from jax_rope._ops.mxfp8.op import Quantize, Unquantised
from jax_rope._runtime import arguments, dispatch, sharding
from shared_specs import _layouts, stored
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK


@dataclasses.dataclass(frozen=True, eq=False)
class Mxfp8(mxfp8_rules.Fields):
    """A quantised array, and a pytree. Its fields have no gradient, and those of a direction not asked for are None.

    Attributes:
        rowwise, columnwise: `float8_e4m3fn` codes, in the array's own shape.
        rowwise_scales, columnwise_scales: `float8_e8m0fnu` powers of two, one for each block.
        scale_layout: `"plain"` scales lie as their blocks do. `"blocked"` ones are flat, in the order of a GEMM.
    """

    _witness: Any  # the array without its channels, which takes no memory and shows whether it is differentiated
    _source: Callable[[], jax.Array] | None = None  # Not a leaf, or a jitted function would have to return the array.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stored.with_typed_scales(state, lambda scales: scales.view(jnp.float8_e8m0fnu)))

    def dequantize(self, which: str = "rowwise") -> jax.Array:
        """The values, in the dtype that they came from. Their gradient goes straight through the quantisation."""
        codes, scales, axis = self._pick(which)
        scales = scales.view(jnp.uint8)
        if self.scale_layout == "blocked":
            scales = _plain(scales, codes.shape, self._axis, axis - codes.ndim)
        values = _dequantized(codes, scales, axis, self._witness.dtype)
        return _guarded(values, self._witness) if self._source is None else dispatch.attached(values, self._source())


jax.tree_util.register_pytree_node(
    Mxfp8,
    lambda it: (
        (it.rowwise, it.rowwise_scales, it.columnwise, it.columnwise_scales, it._witness),
        (it._axis, it.scale_layout),
    ),
    lambda static, leaves: Mxfp8(*leaves[:4], static[0], leaves[4], scale_layout=static[1]),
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


@arguments.unwrapping
def quantize(
    x: Any, which: str = "rowwise", *, axis: int | None = None, scale_layout: str = "plain", backend: str = "auto"
) -> Mxfp8:
    """Quantises `x`, bit for bit as the reference does.

    Args:
        which: `"rowwise"` blocks run along the last dimension, which must be a multiple of 32. `"columnwise"` ones
            run along `axis`, and the last may be short. `"both"` makes each from `x`.
        axis: The dimension of the tokens. By default that of `[tokens, width]`, `"thd"` or `"bshd"`.
        scale_layout: `"blocked"` writes the scales as cuBLAS reads them, for the matrix of tokens by channels if they
            are rowwise, and for its transpose if they are columnwise.
    """
    arguments.check_arrays(backend, x=x)
    op = Quantize(which, mxfp8_rules.check("x", x, which, axis), scale_layout=scale_layout)
    blocked_scales.check_quantize(x, which, axis, op.axis, scale_layout)
    return assembled(op, _run(jax.lax.stop_gradient(x), op, backend), jnp.asarray(x)[..., :0], lambda: x)


def assembled(op: Quantize, parts: Sequence[jax.Array], witness: jax.Array, source: Callable[[], jax.Array]) -> Mxfp8:
    # The axis counts from the end, so that `vmap` can add one in front.
    private = op.axis - witness.ndim, witness, source if isinstance(witness, jax.core.Tracer) else None
    typed = [each.view(jnp.float8_e8m0fnu) if at % 2 else each for at, each in enumerate(parts)]
    return Mxfp8(*mxfp8_rules.fields(op.which, typed), *private, scale_layout=op.scale_layout)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _run(x: jax.Array, op: Quantize, backend: str) -> list[jax.Array]:
    def local(x: jax.Array) -> list[jax.Array]:
        return op.unblocked(dispatch.bind(op, Unquantised(op.blocked(x, op.axis)), backend), x.shape[op.axis])

    dims = _layouts.leading_labels(x.ndim)
    return sharding.on_typed_shards(local, x, dims, op.result_labels(dims, x), op.multiples(dims))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _plain(scales: jax.Array, shape: tuple[int, ...], token_axis: int, axis: int) -> jax.Array:
    """From blocked scales, for codes of `shape`. Axes count from the end, since `vmap` adds dimensions in front."""
    shape = shape[scales.ndim - 1 :]
    return scales[..., blocked_scales.offsets(shape, token_axis + len(shape), axis + len(shape), jnp.arange)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _dequantized(codes: jax.Array, scales: jax.Array, axis: int, dtype: Any) -> jax.Array:
    def local(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        codes, scales = operands
        spread = jax.lax.slice_in_dim(jnp.repeat(scales, BLOCK, axis), 0, codes.shape[axis], axis=axis)
        # A finite value may have been rounded up to a code that `dtype` cannot hold.
        values, largest = dequantize(codes, spread), float(jnp.finfo(dtype).max)
        return jnp.where(spread < mxfp8_rules.INFINITE_SCALE, values.clip(-largest, largest), values).astype(dtype)

    dims, operands = _layouts.leading_labels(codes.ndim), jax.lax.stop_gradient((codes, scales))
    return sharding.on_typed_shards(local, operands, (dims, dims), dims, {dims[axis]: BLOCK})
