"""`Enter` and `Combine` for `hyper_connect`, whose caller never sees the carry. That saves the backward pass a write.

The mixed streams belong to the first half, but only the second computes them. The first returns their anchor, whose
value is never used, and through which their gradient comes back. So one kernel can write the streams' whole gradient.
"""

from dataclasses import dataclass

import jax

from jax_rope._ops.mhc.op.gradient import project_backward
from jax_rope._ops.mhc.op.mixing import Pass, Streams
from jax_rope._ops.mhc.op.seam import Enter, Entered
from jax_rope._runtime import backends, dispatch
from jax_rope._runtime.op import Gradients
from shared_specs._ops.mhc_operands import ProjectionGradient, Seam


@dataclass(frozen=True)
class Open(Enter):
    """Its `streams` are the anchor, and its `h_pre` and `h_res` are constants."""

    eps: float = 0.0

    saves = (*Seam._fields, "h_pre", "statistics")

    def composed(self, given: Seam, backend: str) -> Entered:
        found = super().composed(given, backend)
        anchor = dispatch.bind(Pass("mixed"), Streams(given.x, matrix=found.h_res), backends.PORTABLE)["mixed"]
        return found._replace(streams=anchor)

    def backward(self, saved: Seam, results: Entered, grads: Entered, backend: str) -> Gradients:
        given = Streams(saved.x, other=grads.streams, line=grads.line)
        dots = dispatch.bind(Pass("line_dots other_dots"), given, backend)
        mapping_grads = dots["line_dots"], grads.h_post, dots["other_dots"]
        statistics, alpha, bias = self.mappings_backward(saved, results.statistics, mapping_grads, backend)
        mixing = grads.streams, grads.line, results.h_pre, results.h_res
        found = project_backward(ProjectionGradient(saved.x, saved.weight, statistics, *mixing), backend)
        return {**found, "alpha": alpha, "bias": bias}


@dataclass(frozen=True)
class Close(Pass):
    """`Combine`, with no gradient for `x` and `matrix`."""

    wanted: str = "mixed"

    saves = ("spread", "line")

    def backward(self, saved: Streams, results: None, grads: dict[str, jax.Array], backend: str) -> Gradients:
        given = Streams(grads["mixed"], gather=saved.spread, line=saved.line)
        found = dispatch.bind(Pass("line_dots gathered"), given, backend)
        return {"spread": found["line_dots"].astype(saved.spread.dtype), "line": found["gathered"]}
