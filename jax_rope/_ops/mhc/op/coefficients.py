"""From the streams to their statistics, and from those to the three mappings.

A token's statistics are its projection, and then its mean square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import angles as _maths
from jax_rope._ops.mhc.op.mixing import Pass
from jax_rope._runtime import dispatch as _fusion
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime.dispatch import Arrays, widened
from shared_specs._backends import Obstacle
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules

_EXACT = jax.lax.Precision.HIGHEST


@jax.custom_jvp
def _divided(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's own derivative squares `b`, which underflows if that is a small eps."""
    return a / b


_divided.defjvp(lambda ab, tangents: (out := _divided(*ab), (tangents[0] - out * tangents[1]) / ab[1]))


@dataclass(frozen=True)
class Sinkhorn(_fusion.Step):
    """With a gradient after the logits, it is its own backward pass."""

    spec: MhcSpec

    def portable(self, logits: jax.Array, grad: jax.Array | None) -> Arrays:
        if grad is not None:
            return list(jax.vjp(lambda logits: self.portable(logits, None)[0], logits)[1](grad))

        def normalised(matrix: jax.Array, axis: int) -> jax.Array:
            return _divided(matrix, matrix.sum(axis, keepdims=True) + self.spec.sinkhorn_eps)

        @jax.checkpoint
        def iterate(logits: jax.Array) -> jax.Array:
            matrix = normalised(jax.nn.softmax(widened(logits)) + self.spec.sinkhorn_eps, -2)
            matrix = jax.lax.fori_loop(
                1, self.spec.iterations, lambda _, it: normalised(normalised(it, -1), -2), matrix
            )
            return jnp.astype(matrix, logits.dtype)

        return [iterate(logits)]

    def kernel(self, logits: jax.Array, grad: jax.Array | None, interpret: bool) -> Arrays:
        from jax_rope._ops.mhc.kernel import sinkhorn

        return [sinkhorn.run(logits, grad, self.spec, interpret)]

    def obstacle(self, logits: Any, grad: Any) -> Obstacle | None:
        return mhc_rules.obstacle(logits.shape[-1], self.spec.iterations)

    def labels(self, logits: Any, grad: Any) -> tuple[Any, Sequence[str]]:
        (dims,) = mhc_rules.labels(logits.ndim - 2, 2)
        return (dims, None if grad is None else dims), [dims]

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        return *self.bind(saved[0], *grads, backend=backend), None


@dataclass(frozen=True)
class Project(_fusion.Step):
    def portable(self, x: jax.Array, weight: jax.Array) -> Arrays:
        flat = widened(jax.lax.collapse(x, x.ndim - 2))
        projection = jnp.einsum("...k,qk->...q", flat, weight.astype(flat.dtype), precision=_EXACT)
        return [jnp.concatenate([projection, jnp.square(flat).mean(-1, keepdims=True)], -1)]

    def kernel(self, x: jax.Array, weight: jax.Array, interpret: bool) -> Arrays:
        from jax_rope._ops.mhc.kernel import project

        return [project.forward(x, weight, interpret)]

    def obstacle(self, x: Any, *_: Any) -> Obstacle | None:
        return mhc_rules.obstacle(x.shape[-2])

    def labels(self, x: Any, weight: Any) -> tuple[Any, Sequence[str]]:
        streams, line = mhc_rules.labels(x.ndim - 2, 2, 1)
        return (streams, ".."), [line]

    def backward(self, saved: Any, grads: Arrays, backend: str, mixing: Any = None) -> Sequence[Any]:
        x, weight = saved
        by_logit, flat, tokens = grads[0][..., :-1], jax.lax.collapse(x, x.ndim - 2), list(range(x.ndim - 2))
        # XLA's product reads bfloat16 streams at the speed of memory, if the other side is bfloat16 too.
        parts = _maths.bfloat16_parts(by_logit) if x.dtype == jnp.bfloat16 else [by_logit]
        left = jnp.concatenate(parts, -1)
        options: dict[str, Any] = {"precision": _EXACT, "preferred_element_type": by_logit.dtype}
        product = jax.lax.dot_general(left, flat.astype(left.dtype), ((tokens, tokens), ((), ())), **options)
        weight_grad = product.reshape(len(parts), *weight.shape).sum(0).astype(weight.dtype)
        return *ProjectBackward().bind(x, weight, *grads, mixing, backend=backend), weight_grad


@dataclass(frozen=True)
class ProjectBackward(_fusion.Step):
    """The gradient of `x`. Any `mixing` holds those of the mixed and gathered streams, `h_pre` and `h_res`."""

    def portable(self, x: jax.Array, weight: jax.Array, grad: jax.Array, mixing: Any) -> Arrays:
        total = jax.vjp(lambda x: Project().portable(x, weight)[0], widened(x))[1](grad)[0]
        if mixing:
            mixed, line, h_pre, h_res = map(widened, mixing)
            total += Pass("mixed", flipped=True).portable({"x": mixed, "matrix": h_res, "spread": h_pre, "line": line})[
                0
            ]
        return [total.astype(x.dtype)]

    def kernel(self, x: jax.Array, weight: jax.Array, grad: jax.Array, mixing: Any, interpret: bool) -> Arrays:
        from jax_rope._ops.mhc.kernel import project

        return [project.backward(x, weight, grad, mixing, interpret)]

    def obstacle(self, x: Any, *_: Any) -> Obstacle | None:
        return Project().obstacle(x)

    def labels(self, x: Any, weight: Any, grad: Any, mixing: Any) -> tuple[Any, Sequence[str]]:
        streams, line = mhc_rules.labels(x.ndim - 2, 2, 1)
        return (streams, "..", line, mixing and (streams, line, line, streams)), [streams]


def mappings(
    statistics: jax.Array,
    alpha: jax.Array,
    bias: jax.Array,
    n: int,
    spec: MhcSpec,
    backend: str,
    run: Callable[..., Arrays] = Sinkhorn.__call__,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """XLA fuses all of this but Sinkhorn."""
    projection, square = statistics[..., :-1], statistics[..., -1:]
    if spec.eps_inside_root:
        root = jnp.sqrt(square + spec.norm_eps)
    else:  # An all-zero token has a gradient of zero.
        root = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square))) + spec.norm_eps
    alpha, bias = (_sharding.retyped(each, each, jax.sharding.PartitionSpec()) for each in (alpha, bias))
    scales = jnp.concatenate([jnp.broadcast_to(alpha[group], size) for group, size in enumerate((n, n, n * n))])
    scales, bias = (jnp.expand_dims(each.astype(root.dtype), range(root.ndim - 1)) for each in (scales, bias))
    pre, post, res = jnp.split(scales * _divided(projection, root) + bias, [n, 2 * n], -1)
    (matrix,) = run(Sinkhorn(spec), res.reshape(*res.shape[:-1], n, n), None, backend=backend)
    h_res = matrix if spec.transposed else matrix.mT
    return jax.nn.sigmoid(pre) + spec.pre_eps, jax.nn.sigmoid(post) * spec.post_scale, h_res
