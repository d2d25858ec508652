"""From the streams to their statistics, and from those to the three mappings.

A token's statistics are its projection, and then its mean square.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.mma import bfloat16_parts
from jax_rope._device.reduce import widened
from jax_rope._ops.mhc.op.mixing import Pass, Streams
from jax_rope._runtime import dispatch, sharding
from jax_rope._runtime.op import Gradients, Labels, Op
from shared_specs._backends import Obstacle
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules

_EXACT = jax.lax.Precision.HIGHEST


@jax.custom_jvp
def _divided(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's own derivative squares `b`, which underflows if that is a small eps."""
    return a / b


_divided.defjvp(lambda ab, tangents: (out := _divided(*ab), (tangents[0] - out * tangents[1]) / ab[1]))


class Logits(NamedTuple):
    logits: jax.Array


class _LogitsWithGradient(NamedTuple):
    logits: jax.Array
    grad: jax.Array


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
        (dims,) = mhc_rules.labels(given.logits.ndim - 2, 2)
        return dict.fromkeys(given._fields, dims), dims

    def backward(self, saved: Logits, results: None, grads: jax.Array, backend: str) -> Gradients:
        return {
            "logits": dispatch.bind(_SinkhornBackward(self.spec), _LogitsWithGradient(saved.logits, grads), backend)
        }


class _SinkhornBackward(Sinkhorn):
    def portable(self, given: Any) -> jax.Array:
        return jax.vjp(Sinkhorn(self.spec).portable, Logits(given.logits))[1](given.grad)[0].logits

    def kernel(self, given: Any, interpret: bool) -> jax.Array:
        from jax_rope._ops.mhc.kernel import sinkhorn

        return sinkhorn.Kernels(given.logits.shape[-1], self.spec, interpret).backward(given.logits, given.grad)


class Unprojected(NamedTuple):
    x: jax.Array
    weight: jax.Array


class _UnprojectedWithGradient(NamedTuple):
    x: jax.Array
    weight: jax.Array
    grad: jax.Array
    mixing: Streams | None  # the terms of a flipped `Pass`, whose mixed streams are added to the result


@dataclass(frozen=True)
class Project(Op):
    saves = ("x", "weight")

    def portable(self, given: Unprojected) -> jax.Array:
        flat = widened(jax.lax.collapse(given.x, given.x.ndim - 2))
        projection = jnp.einsum("...k,qk->...q", flat, given.weight.astype(flat.dtype), precision=_EXACT)
        return jnp.concatenate([projection, jnp.square(flat).mean(-1, keepdims=True)], -1)

    def kernel(self, given: Unprojected, interpret: bool) -> jax.Array:
        from jax_rope._ops.mhc.kernel import project

        return project.forward(given.x, given.weight, interpret)

    def obstacle(self, given: Any) -> Obstacle | None:
        return mhc_rules.obstacle(given.x.shape[-2])

    def labels(self, given: Unprojected) -> Labels:
        streams, line = mhc_rules.labels(given.x.ndim - 2, 2, 1)
        return {"x": streams, "weight": ".."}, line

    def backward(
        self, saved: Unprojected, results: None, grads: jax.Array, backend: str, mixing: Streams | None = None
    ) -> Gradients:
        x, weight = saved
        by_logit, flat, tokens = grads[..., :-1], jax.lax.collapse(x, x.ndim - 2), list(range(x.ndim - 2))
        # XLA's product reads bfloat16 streams at the speed of memory, if the other side is bfloat16 too.
        parts = bfloat16_parts(by_logit) if x.dtype == jnp.bfloat16 else [by_logit]
        left = jnp.concatenate(parts, -1)
        options: dict[str, Any] = {"precision": _EXACT, "preferred_element_type": by_logit.dtype}
        product = jax.lax.dot_general(left, flat.astype(left.dtype), ((tokens, tokens), ((), ())), **options)
        weight_grad = product.reshape(len(parts), *weight.shape).sum(0).astype(weight.dtype)
        x_grad = dispatch.bind(_ProjectBackward(), _UnprojectedWithGradient(x, weight, grads, mixing), backend)
        return {"x": x_grad, "weight": weight_grad}


class _ProjectBackward(Project):
    """The gradient of `x`."""

    def portable(self, given: Any) -> jax.Array:
        total = jax.vjp(lambda x: Project().portable(Unprojected(x, given.weight)), widened(given.x))[1](given.grad)[0]
        if given.mixing:
            total += Pass("mixed", flipped=True).portable(jax.tree.map(widened, given.mixing))["mixed"]
        return total.astype(given.x.dtype)

    def kernel(self, given: Any, interpret: bool) -> jax.Array:
        from jax_rope._ops.mhc.kernel import project

        return project.backward(given.x, given.weight, given.grad, given.mixing, interpret)

    def labels(self, given: Any) -> Labels:
        labels, line = super().labels(given)
        mixing = given.mixing and Streams(**Pass("mixed").labels(given.mixing)[0])
        return {**labels, "grad": line, "mixing": mixing}, labels["x"]


def mappings(
    statistics: jax.Array,
    alpha: jax.Array,
    bias: jax.Array,
    n: int,
    spec: MhcSpec,
    backend: str,
    run: Callable[[Op, Any, str], jax.Array] = dispatch.call,
    raw: bool = False,
) -> tuple[jax.Array, ...]:
    """XLA fuses all of this but Sinkhorn."""
    projection, square = statistics[..., :-1], statistics[..., -1:]
    rms = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))  # At zero, its gradient is zero.
    root = jnp.sqrt(square + spec.norm_eps) if spec.eps_inside_root else rms + spec.norm_eps
    alpha, bias = (sharding.resharded(each, jax.sharding.PartitionSpec()) for each in (alpha, bias))
    scales = jnp.concatenate([jnp.broadcast_to(alpha[group], size) for group, size in enumerate((n, n, n * n))])
    scales, bias = (jnp.expand_dims(each.astype(root.dtype), range(root.ndim - 1)) for each in (scales, bias))
    pre, post, res = jnp.split(scales * _divided(projection, root) + bias, [n, 2 * n], -1)
    logits = res.reshape(*res.shape[:-1], n, n)
    matrix = logits if raw else run(Sinkhorn(spec), Logits(logits), backend)
    h_res = matrix if spec.transposed else matrix.mT
    found = jax.nn.sigmoid(pre) + spec.pre_eps, jax.nn.sigmoid(post) * spec.post_scale, h_res
    return (*found, rms) if raw else found
