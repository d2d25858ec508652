"""The pass that ends a backward pass, and writes the streams' whole gradient."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.mma import bfloat16_parts
from jax_rope._device.reduce import widened
from jax_rope._ops.mhc.op.mixing import Pass, Streams
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from shared_specs._backends import Obstacle
from shared_specs._ops import mhc as mhc_rules

EXACT = jax.lax.Precision.HIGHEST
_MATRICES = ("x", "mixed", "h_res", "earlier", "earlier_res")  # They have two dimensions after the tokens.


class ProjectionGradient(NamedTuple):
    """All that reaches the streams `x`. The groups after the first are optional, and the last two need the second."""

    x: jax.Array
    weight: jax.Array
    grad: jax.Array  # of the statistics

    mixed: Any = None  # the gradient of the streams that `h_res` made, or without that of `x` itself
    line: Any = None  # the gradient of the layer's input
    h_pre: Any = None
    h_res: Any = None

    gain: Any = None  # With it, the gathered streams' gradient is `scale * gain * line - slope * gathered`.
    factors: Any = None  # `scale` and `slope`

    earlier: Any = None  # What `x` was mixed from. The gradient then goes on to these four.
    earlier_res: Any = None
    earlier_post: Any = None
    branch: Any = None


@dataclass(frozen=True)
class _ProjectBackward(Op):
    """Gives the gradients by the names of a `Seam`, but for the weight's."""

    def portable(self, given: ProjectionGradient) -> Gradients:
        wide, found = jax.tree.map(widened, given), {}
        projected = jnp.einsum("...q,qk->...k", wide.grad[..., :-1], wide.weight, precision=EXACT)
        total = projected.reshape(wide.x.shape) + wide.grad[..., -1:, None] * (2 / wide.weight.shape[1]) * wide.x
        line = wide.line
        if given.gain is not None:
            gathered = Pass("gathered").portable(Streams(wide.x, gather=wide.h_pre))["gathered"]
            scale, slope = jnp.split(wide.factors, 2, -1)
            found["gain"] = (scale * line * gathered).sum(range(line.ndim - 1))
            line = scale * line * jnp.expand_dims(wide.gain, range(line.ndim - 1)) - slope * gathered
        if given.mixed is not None:
            terms = Streams(wide.mixed, matrix=wide.h_res, spread=wide.h_pre, line=line)
            total += Pass("mixed", flipped=True).portable(terms)["mixed"]
            total += wide.mixed if given.h_res is None else 0
        if given.branch is not None:
            terms = Streams(total, wide.earlier, wide.earlier_res, gather=wide.earlier_post, line=wide.branch)
            sums = Pass("mixed other_dots line_dots gathered", flipped=True).portable(terms)
            total, branch = sums["mixed"], sums["gathered"].astype(given.branch.dtype)
            found |= {"h_res": sums["other_dots"], "h_post": sums["line_dots"], "branch": branch}
        return {**found, "x": total.astype(given.x.dtype)}

    def kernel(self, given: ProjectionGradient, interpret: bool) -> Gradients:
        from jax_rope._ops.mhc.kernel import project_backward

        return project_backward.run(given, interpret)

    def obstacle(self, given: ProjectionGradient) -> Obstacle | None:
        return mhc_rules.obstacle(given.x.shape[-2])

    def labels(self, given: ProjectionGradient) -> Labels:
        matrix, line = mhc_rules.labels(given.x.ndim - 2, 2, 1)
        operands = {name: matrix if name in _MATRICES else line for name in given._fields}
        results = {"x": matrix}
        if given.gain is not None:
            results["gain"] = "."
        if given.branch is not None:
            results |= {"h_res": matrix, "h_post": line, "branch": line}
        return operands | {"weight": "..", "gain": "."}, results


def project_backward(given: ProjectionGradient, backend: str) -> Gradients:
    x, by_logit = given.x, given.grad[..., :-1]
    flat, tokens = jax.lax.collapse(x, x.ndim - 2), list(range(x.ndim - 2))
    # XLA's product reads bfloat16 streams at the speed of memory, if the other side is bfloat16 too.
    parts = bfloat16_parts(by_logit) if x.dtype == jnp.bfloat16 else [by_logit]
    left = jnp.concatenate(parts, -1)
    options: dict[str, Any] = {"precision": EXACT, "preferred_element_type": by_logit.dtype}
    product = jax.lax.dot_general(left, flat.astype(left.dtype), ((tokens, tokens), ((), ())), **options)
    weight_grad = product.reshape(len(parts), *given.weight.shape).sum(0).astype(given.weight.dtype)
    return {**dispatch.bind(_ProjectBackward(), given, backend), "weight": weight_grad}
