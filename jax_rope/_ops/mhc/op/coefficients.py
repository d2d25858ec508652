"""From the streams to their statistics, and from those to the three mappings.

A token's statistics are its projection, and then its mean square.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device.reduce import widened
from jax_rope._ops.mhc.op.gradient import EXACT, project_backward
from jax_rope._ops.mhc.op.mixing import OnStreams
from jax_rope._runtime import dispatch, sharding
from jax_rope._runtime.op import Gradients, Labels, Op
from shared_specs import MhcSpec
from shared_specs._backends import Obstacle
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import Logits, Projected, ProjectionGradient, label


@jax.custom_jvp
def _divided(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's own derivative squares `b`, which underflows if that is a small eps."""
    return a / b


_divided.defjvp(lambda ab, tangents: (out := _divided(*ab), (tangents[0] - out * tangents[1]) / ab[1]))


@dataclass(frozen=True)
class Sinkhorn(Op):
    spec: MhcSpec

    saves = ("logits",)

    def portable(self, given: Logits) -> jax.Array:
        def normalised(matrix: jax.Array, axis: int) -> jax.Array:
            return _divided(matrix, matrix.sum(axis, keepdims=True) + self.spec.sinkhorn_eps)

        @jax.checkpoint
        def iterate(logits: jax.Array) -> jax.Array:
            matrix = normalised(jax.nn.softmax(widened(logits)) + self.spec.sinkhorn_eps, -2)
            matrix = jax.lax.fori_loop(
                1, self.spec.iterations, lambda _, it: normalised(normalised(it, -1), -2), matrix
            )
            return jnp.astype(matrix, logits.dtype)

        return iterate(given.logits)

    def kernel(self, given: Logits, interpret: bool) -> jax.Array:
        from jax_rope._ops.mhc.kernel import sinkhorn

        return sinkhorn.Kernels(given.logits.shape[-1], self.spec, interpret).forward(given.logits)

    def obstacle(self, given: Any) -> Obstacle | None:
        return mhc_rules.obstacle(given.logits.shape[-1], self.spec.iterations)

    def labels(self, given: Any) -> Labels:
        dims = label("logits", given.logits.ndim - 2)
        return dict.fromkeys(given._fields, dims), dims

    def backward(self, saved: Logits, results: None, grads: jax.Array, backend: str) -> Gradients:
        return {"logits": dispatch.bind(_SinkhornBackward(self.spec), Logits(saved.logits, grads), backend)}


class _SinkhornBackward(Sinkhorn):
    def portable(self, given: Any) -> jax.Array:
        return jax.vjp(Sinkhorn(self.spec).portable, Logits(given.logits))[1](given.grad)[0].logits

    def kernel(self, given: Any, interpret: bool) -> jax.Array:
        from jax_rope._ops.mhc.kernel import sinkhorn

        return sinkhorn.Kernels(given.logits.shape[-1], self.spec, interpret).backward(given.logits, given.grad)


@dataclass(frozen=True)
class Project(OnStreams):
    saves = ("x", "weight")

    def portable(self, given: Projected) -> jax.Array:
        flat = widened(jax.lax.collapse(given.x, given.x.ndim - 2))
        projection = jnp.einsum("...k,qk->...q", flat, given.weight.astype(flat.dtype), precision=EXACT)
        return jnp.concatenate([projection, jnp.square(flat).mean(-1, keepdims=True)], -1)

    def kernel(self, given: Projected, interpret: bool) -> jax.Array:
        from jax_rope._ops.mhc.kernel import project

        return project.forward(given.x, given.weight, None, interpret)[0]

    def results(self, given: Projected) -> str:
        return "statistics"

    def backward(self, saved: Projected, results: None, grads: jax.Array, backend: str) -> Gradients:
        return project_backward(ProjectionGradient(*saved, grads), backend)


def before_sinkhorn(
    statistics: jax.Array, alpha: jax.Array, bias: jax.Array, n: int, spec: MhcSpec
) -> tuple[jax.Array, ...]:
    """`h_pre`, `h_post`, Sinkhorn's logits and the root mean square. XLA fuses all of this."""
    projection, square = statistics[..., :-1], statistics[..., -1:]
    rms = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))  # At zero, its gradient is zero.
    root = jnp.sqrt(square + spec.norm_eps) if spec.eps_inside_root else rms + spec.norm_eps
    alpha, bias = (sharding.resharded(each, jax.sharding.PartitionSpec()) for each in (alpha, bias))
    scales = jnp.concatenate([jnp.broadcast_to(alpha[group], size) for group, size in enumerate((n, n, n * n))])
    scales, bias = (jnp.expand_dims(each.astype(root.dtype), range(root.ndim - 1)) for each in (scales, bias))
    pre, post, res = jnp.split(scales * _divided(projection, root) + bias, [n, 2 * n], -1)
    logits = res.reshape(*res.shape[:-1], n, n)
    return jax.nn.sigmoid(pre) + spec.pre_eps, jax.nn.sigmoid(post) * spec.post_scale, logits, rms


def mappings(
    statistics: jax.Array, alpha: jax.Array, bias: jax.Array, n: int, spec: MhcSpec, backend: str, raw: bool = False
) -> tuple[jax.Array, ...]:
    h_pre, h_post, logits, rms = before_sinkhorn(statistics, alpha, bias, n, spec)
    matrix = logits if raw else dispatch.call(Sinkhorn(spec), Logits(logits), backend)
    found = h_pre, h_post, matrix if spec.transposed else matrix.mT
    return (*found, rms) if raw else found
