"""The two halves of `hyper_connect`, on either side of its layer.

The mixed streams belong to the first half, but only the second computes them. The first returns their anchor, whose
value is never used, and through which their gradient comes back. So one kernel can write the streams' whole gradient.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_rope._ops.mhc.op.coefficients import Project, Unprojected, mappings
from jax_rope._ops.mhc.op.mixing import Pass, Streams
from jax_rope._runtime import backends, dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules


class Unopened(NamedTuple):
    x: jax.Array
    weight: jax.Array
    alpha: jax.Array
    bias: jax.Array


class Opened(NamedTuple):
    gathered: Any
    h_post: Any
    anchor: Any
    h_res: Any  # From here on they are constants.
    h_pre: Any
    statistics: Any


@dataclass(frozen=True)
class Open(Op):
    spec: MhcSpec

    saves = (*Unopened._fields, "h_res", "h_pre", "statistics")

    def composed(self, given: Unopened, backend: str) -> Opened:
        x, n = given.x, given.x.shape[-2]
        statistics = dispatch.bind(Project(), Unprojected(x, given.weight), backend)
        h_pre, h_post, h_res = mappings(statistics, given.alpha, given.bias, n, self.spec, backend, dispatch.bind)
        gathered = dispatch.bind(Pass("gathered"), Streams(x, gather=h_pre), backend)["gathered"]
        anchor = dispatch.bind(Pass("mixed"), Streams(x, matrix=h_res), backends.PORTABLE)["mixed"]
        return Opened(gathered, h_post, anchor, h_res, h_pre, statistics)

    def labels(self, given: Unopened) -> Labels:
        streams, line = mhc_rules.labels(given.x.ndim - 2, 2, 1)
        return {"x": streams, "weight": "..", "alpha": ".", "bias": "."}, Opened(
            line, line, streams, streams, line, line
        )

    def backward(self, saved: Unopened, results: Opened, grads: Opened, backend: str) -> Gradients:
        given = Streams(saved.x, other=grads.anchor, line=grads.gathered)
        dots = dispatch.bind(Pass("line_dots other_dots"), given, backend)
        forward = functools.partial(mappings, n=saved.x.shape[-2], spec=self.spec, backend=backend)
        _, back = jax.vjp(forward, results.statistics, saved.alpha, saved.bias)
        statistics, alpha, bias = back((dots["line_dots"], grads.h_post, dots["other_dots"]))
        mixing = Streams(grads.anchor, matrix=results.h_res, spread=results.h_pre, line=grads.gathered)
        found = Project().backward(Unprojected(saved.x, saved.weight), None, statistics, backend, mixing)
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
