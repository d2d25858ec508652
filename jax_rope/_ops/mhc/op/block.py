"""The two halves of `hyper_connect`, on either side of its layer.

The mixed streams belong to the first half, but only the second computes them. The first returns their anchor, whose
value is never used, and through which their gradient comes back. So one kernel can write the streams' whole gradient.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_rope._ops.mhc.op.coefficients import Project, mappings
from jax_rope._ops.mhc.op.mixing import Combine, Pass
from jax_rope._runtime import backends as _dispatch
from jax_rope._runtime import dispatch as _fusion
from jax_rope._runtime.dispatch import Arrays
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules


@dataclass(frozen=True)
class Open(_fusion.Step):
    """Gives the layer's input, `h_post` and the anchor; and `h_res`, `h_pre` and the statistics, as constants."""

    spec: MhcSpec

    def portable(self, *operands: Any) -> Arrays:
        return self.bind(*operands, backend=_dispatch.PORTABLE)

    def bind(self, *operands: Any, backend: str) -> list[jax.Array]:
        x, weight, alpha, bias = operands
        (statistics,) = Project().bind(x, weight, backend=backend)
        h_pre, h_post, h_res = mappings(statistics, alpha, bias, x.shape[-2], self.spec, backend, _fusion.Step.bind)
        (gathered,) = Pass("gathered").bind({"x": x, "gather": h_pre}, backend=backend)
        (anchor,) = Pass("mixed").bind({"x": x, "matrix": h_res}, backend=_dispatch.PORTABLE)
        return [gathered, h_post, anchor, h_res, h_pre, statistics]

    def labels(self, x: Any, *_: Any) -> tuple[Any, Sequence[str]]:
        return (*mhc_rules.labels(x.ndim - 2, 2), "..", ".", "."), mhc_rules.labels(x.ndim - 2, 1, 1, 2, 2, 1, 1)

    def saved(self, operands: Sequence[Any], outs: Arrays) -> Any:
        return *operands, *outs[3:]

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        (x, weight, alpha, bias, h_res, h_pre, statistics), (line, post_grad, mixed) = saved, grads[:3]
        pre_grad, res_grad = Pass("line_dots other_dots").bind({"x": x, "line": line, "other": mixed}, backend=backend)
        forward = functools.partial(mappings, n=x.shape[-2], spec=self.spec, backend=backend)
        grad, *others = jax.vjp(forward, statistics, alpha, bias)[1]((pre_grad, post_grad, res_grad))
        return *Project().backward((x, weight), [grad], backend, (mixed, line, h_pre, h_res)), *others


class Close(Combine):
    """`Combine`, with no gradient for `x` and `matrix`."""

    def saved(self, operands: Sequence[Any], outs: Arrays) -> Any:
        return operands[0]["spread"], operands[0]["line"]

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        dots, line = Pass("line_dots gathered").bind(
            {"x": grads[0], "gather": saved[0], "line": saved[1]}, backend=backend
        )
        return ({"x": None, "matrix": None, "spread": dots.astype(saved[0].dtype), "line": line},)
