"""The pass that ends a backward pass, and writes the streams' whole gradient."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device.mma import bfloat16_parts
from jax_rope._device.reduce import widened
from jax_rope._ops.mhc.op.mixing import OnStreams, Pass, Streams
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients
from shared_specs._ops.mhc_operands import ProjectionGradient

EXACT = jax.lax.Precision.HIGHEST


@dataclass(frozen=True)
class _ProjectBackward(OnStreams):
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

    def results(self, given: ProjectionGradient) -> dict[str, str]:
        names = ["x"] if given.gain is None else ["x", "gain"]
        names += [] if given.branch is None else ["h_res", "h_post", "branch"]
        return {name: name for name in names}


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
