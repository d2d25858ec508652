"""QK-norm and the rotation in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_rope._device import angles as _maths
from jax_rope._device.angles import Frequencies
from jax_rope._ops.rotate import portable as _native
from jax_rope._runtime import arguments as _arguments
from jax_rope._runtime import backends as _dispatch
from jax_rope._runtime import dispatch as _fusion
from jax_rope._runtime import lowering as _lowering
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime import slices as _slices
from jax_rope._runtime.dispatch import Arrays
from jax_rope._runtime.sources import Sources
from shared_specs import _checks, _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._rotation import Rotation
from shared_specs._spec import RopeSpec

_Arrays = TypeVar("_Arrays")


def rms_norm_apply(
    x: _Arrays,
    weight: Any,
    spec: RopeSpec,
    positions: Any,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    layout: str = "bshd",
    backend: str = "auto",
) -> _Arrays:
    """Normalises each head by its root mean square, multiplies it by `weight`, and rotates it as `apply` does.

    Args:
        weight: One `[width]` array for each member of `x`, of any float dtype.
        eps: Added to the mean square.
        zero_centered: Multiplies by `1 + weight`, as Gemma does.
    """
    members, rotation, positions = _arguments.with_positions(x, spec, positions, layout, False, backend)
    weights = qk_norm_rules.norm_weights(weight, members, _arguments.ARRAYS, _arguments.NOUN)
    _arguments.refuse_narrowing(("weight", each) for each in weights)
    step = _RmsNorm(rotation, layout, *qk_norm_rules.norm_options(eps, zero_centered))
    return cast(_Arrays, _checks.repack(x, _run(members, weights, positions, step, backend)))


@_lowering.jit_showing_slices
def _run(members: Arrays, weights: Arrays, positions: Any, step: "_RmsNorm", backend: str) -> Arrays:
    sources = _arguments.sources(positions, (), step.rotation, step.layout)
    return [
        step(
            *map(jnp.asarray, pair), sources, _maths.frequencies(step.rotation, sources, pair[0].dtype), backend=backend
        )[0]
        for pair in zip(members, weights, strict=True)
    ]


@dataclass(frozen=True)
class _RmsNorm(_fusion.Step):
    rotation: Rotation
    layout: str
    eps: float
    zero_centered: bool

    def portable(self, x: jax.Array, weight: jax.Array, sources: Sources, table: Frequencies) -> Arrays:
        wide = _fusion.widened(x)
        gain = jnp.expand_dims(weight.astype(wide.dtype) + int(self.zero_centered), range(x.ndim - 1))
        unit = wide / jnp.sqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return [_native.rotate_differentiably(unit * gain, sources, table, self.rotation).astype(x.dtype)]

    def kernel(
        self, x: _slices.Heads, weight: jax.Array, sources: Sources, table: Frequencies, interpret: bool
    ) -> Arrays:
        from jax_rope._ops.qk_norm import kernel as norm

        return norm.forward(x, weight, sources, table, self.rotation, self.eps, self.zero_centered, interpret)

    def sliceable(self) -> Sequence[int]:
        return [0] if self.layout.endswith("hd") else []

    def obstacle(self, x: Any, *_: Any) -> Obstacle | None:
        return _dispatch.array_obstacle(x, (), self.rotation)

    def labels(self, x: Any, weight: Any, sources: Sources, table: Frequencies) -> tuple[Any, Sequence[str]]:
        dims = _layouts.labels(self.layout)
        return (dims, ".", *_sharding.angle_labels(sources, table, dims)), [dims]

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        x_grad, weight_grad = _RmsNormBackward(self).bind(*grads, *saved, backend=backend)
        return x_grad, weight_grad.astype(saved[1].dtype), None, None


@dataclass(frozen=True)
class _RmsNormBackward(_fusion.Step):
    """The weight's gradient stays wide until all shards are added."""

    of: _RmsNorm

    def portable(
        self, grad: jax.Array, x: jax.Array, weight: jax.Array, sources: Sources, table: Frequencies
    ) -> Arrays:
        _, back = jax.vjp(lambda x, weight: self.of.portable(x, weight, sources, table)[0], x, _fusion.widened(weight))
        return list(back(grad))

    def kernel(
        self,
        grad: jax.Array,
        x: _slices.Heads,
        weight: jax.Array,
        sources: Sources,
        table: Frequencies,
        interpret: bool,
    ) -> Arrays:
        from jax_rope._ops.qk_norm import kernel as norm

        of = self.of
        return norm.backward(grad, x, weight, sources, table, of.rotation, of.eps, of.zero_centered, interpret)

    def sliceable(self) -> Sequence[int]:
        return [1 + index for index in self.of.sliceable()]

    def obstacle(self, grad: Any, *operands: Any) -> Obstacle | None:
        return self.of.obstacle(*operands)

    def labels(self, grad: Any, *operands: Any) -> tuple[Any, Sequence[str]]:
        labels, (dims,) = self.of.labels(*operands)
        return (dims, *labels), [dims, "."]
