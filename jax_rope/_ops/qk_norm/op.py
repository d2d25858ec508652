"""QK-norm with the rotation, and its backward pass."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles
from jax_rope._device.reduce import widened
from jax_rope._ops.rotate.op import head_obstacle
from jax_rope._ops.rotate.portable import rotate_differentiably
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._rotation import Rotation


class Unnormalised(NamedTuple):
    x: Any
    weight: jax.Array
    sources: Sources


class _WithGradient(NamedTuple):
    grad: jax.Array
    x: Any
    weight: jax.Array
    sources: Sources


@dataclass(frozen=True)
class Norm(Op):
    rotation: Rotation
    layout: str
    eps: float
    zero_centered: bool

    saves = Unnormalised._fields

    def portable(self, given: Unnormalised) -> jax.Array:
        x = widened(given.x)
        gain = jnp.expand_dims(given.weight.astype(x.dtype) + int(self.zero_centered), range(x.ndim - 1))
        unit = x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps)
        return rotate_differentiably(unit * gain, given.sources, self.rotation).astype(given.x.dtype)

    def kernel(self, given: Unnormalised, interpret: bool) -> jax.Array:
        from jax_rope._ops.qk_norm import kernel

        angles = Angles.of(self.rotation, given.sources)
        return kernel.forward(given.x, given.weight, angles, self.eps, self.zero_centered, interpret)

    def obstacle(self, given: Any) -> Obstacle | None:
        return head_obstacle(given.x.shape[-1], self.rotation)

    def labels(self, given: Any) -> Labels:
        dims = _layouts.labels(self.layout)
        return {"x": dims, "weight": ".", "sources": given.sources.labels(dims)}, dims

    def sliceable(self, given: Any) -> tuple[str, ...]:
        return ("x",) if self.layout.endswith("hd") else ()

    def backward(self, saved: Unnormalised, results: None, grads: jax.Array, backend: str) -> Gradients:
        op = _NormBackward(self.rotation, self.layout, self.eps, self.zero_centered)
        x, weight = dispatch.bind(op, _WithGradient(grad=grads, **saved._asdict()), backend)
        return {"x": x, "weight": weight.astype(saved.weight.dtype)}


class _NormBackward(Norm):
    """The gradients of x and of the weight, which stays wide until all shards are added."""

    def portable(self, given: Any) -> Any:
        def forward(x: jax.Array, weight: jax.Array) -> jax.Array:
            return Norm.portable(self, Unnormalised(x, weight, given.sources))

        return jax.vjp(forward, given.x, widened(given.weight))[1](given.grad)

    def kernel(self, given: Any, interpret: bool) -> Any:
        from jax_rope._ops.qk_norm import kernel

        angles = Angles.of(self.rotation.transposed, given.sources)
        return kernel.backward(given.grad, given.x, given.weight, angles, self.eps, self.zero_centered, interpret)

    def labels(self, given: Any) -> Labels:
        labels, dims = super().labels(given)
        return {**labels, "grad": dims}, (dims, ".")
