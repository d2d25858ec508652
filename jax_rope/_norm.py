"""QK-norm and the rotation in one pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_rope import _arguments, _dispatch, _fusion, _maths, _native, _sharding
from jax_rope._fusion import Arrays
from shared_specs import _checks, _fused_checks
from shared_specs._backends import Obstacle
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
    weights = _fused_checks.norm_weights(weight, members, _arguments.ARRAYS, _arguments.NOUN)
    _arguments.refuse_narrowing(("weight", each) for each in weights)
    step = _RmsNorm(rotation, layout, *_fused_checks.norm_options(eps, zero_centered))
    return cast(_Arrays, _checks.repack(x, _run(members, weights, positions, step, backend)))


@functools.partial(jax.jit, static_argnums=(3, 4))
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
    """Takes x, its weight, the sources and the frequencies."""

    rotation: Rotation
    layout: str
    eps: float
    zero_centered: bool

    def portable(self, *operands: Any) -> Arrays:
        x, weight, sources, table = operands
        wide = _fusion.widened(x)
        gain = jnp.expand_dims(weight.astype(wide.dtype) + int(self.zero_centered), range(x.ndim - 1))
        unit = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return [_native.rotate_differentiably(unit * gain, sources, table, self.rotation).astype(x.dtype)]

    def kernel(self, *operands: Any, interpret: bool) -> Arrays:
        from jax_rope._kernels import norm

        return norm.forward(*operands, self.rotation, self.eps, self.zero_centered, interpret)

    def obstacle(self, *operands: Any) -> Obstacle | None:
        return _dispatch.array_obstacle(operands[0], (), self.rotation)

    def labels(self, *operands: Any) -> tuple[Any, Sequence[str]]:
        dims = _fused_checks.labels(self.layout)
        return (dims, ".", *_sharding.angle_labels(*operands[-2:], dims)), [dims]

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        step = _RmsNormBackward(self.rotation, self.layout, self.eps, self.zero_centered)
        x_grad, weight_grad = step.bind(*grads, *saved, backend=backend)
        return x_grad, weight_grad.astype(saved[1].dtype), None, None


class _RmsNormBackward(_RmsNorm):
    """Takes the gradient first. The weight's gradient stays wide until all shards are added."""

    def portable(self, *operands: Any) -> Arrays:
        grad, x, weight, *angles = operands
        forward = super().portable
        return list(jax.vjp(lambda *arrays: forward(*arrays, *angles)[0], x, _fusion.widened(weight))[1](grad))

    def kernel(self, *operands: Any, interpret: bool) -> Arrays:
        from jax_rope._kernels import norm

        return norm.backward(*operands, self.rotation, self.eps, self.zero_centered, interpret)

    def labels(self, *operands: Any) -> tuple[Any, Sequence[str]]:
        labels, (dims,) = super().labels(*operands)
        return (dims, *labels), [dims, "."]
