"""From the streams, or from those of the layer before and its output, to a layer's input and the mappings."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.reduce import widened
from jax_rope._ops.mhc.op.coefficients import Logits, Project, Sinkhorn, Unprojected, before_sinkhorn, mappings
from jax_rope._ops.mhc.op.gradient import ProjectionGradient, project_backward
from jax_rope._ops.mhc.op.mixing import Pass, Streams
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from shared_specs._backends import Obstacle
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules


class Seam(NamedTuple):
    x: jax.Array
    weight: jax.Array
    alpha: jax.Array
    bias: jax.Array
    gain: Any = None
    gather: Any = None  # in place of `h_pre`
    h_res: Any = None  # With the last three, `x` is mixed first.
    h_post: Any = None
    branch: Any = None


class Entered(NamedTuple):
    line: Any  # the layer's input
    streams: Any
    h_pre: Any
    h_post: Any
    h_res: Any
    statistics: Any  # Its gradient is ignored.


class _Unmixed(NamedTuple):
    x: jax.Array
    weight: jax.Array
    matrix: jax.Array
    spread: jax.Array
    line: jax.Array


@dataclass(frozen=True)
class _MixAndProject(Op):
    """Gives the statistics of the mixed streams, and those streams."""

    def portable(self, given: _Unmixed) -> tuple[jax.Array, jax.Array]:
        terms = Streams(given.x, matrix=given.matrix, spread=given.spread, line=given.line)
        mixed = Pass("mixed").portable(terms)["mixed"]
        return Project().portable(Unprojected(mixed, given.weight)), mixed

    def kernel(self, given: _Unmixed, interpret: bool) -> Any:
        from jax_rope._ops.mhc.kernel import project

        return project.forward(given.x, given.weight, given, interpret)

    def obstacle(self, given: _Unmixed) -> Obstacle | None:
        return mhc_rules.obstacle(given.x.shape[-2])

    def labels(self, given: _Unmixed) -> Labels:
        matrix, line = mhc_rules.labels(given.x.ndim - 2, 2, 1)
        return {"x": matrix, "weight": "..", "matrix": matrix, "spread": line, "line": line}, (line, matrix)


class Ungathered(NamedTuple):
    x: jax.Array
    gather: jax.Array
    gain: jax.Array | None
    logits: jax.Array


@dataclass(frozen=True)
class _Gather(Op):
    """Gives the layer's input, and Sinkhorn's matrix."""

    spec: MhcSpec
    eps: float

    def portable(self, given: Ungathered) -> tuple[jax.Array, jax.Array]:
        line = Pass("gathered").portable(Streams(widened(given.x), gather=given.gather))["gathered"]
        if given.gain is not None:
            scale = jax.lax.rsqrt(jnp.square(line).mean(-1, keepdims=True) + self.eps)
            line *= scale * jnp.expand_dims(widened(given.gain), range(line.ndim - 1))
        return line.astype(given.x.dtype), Sinkhorn(self.spec).portable(Logits(given.logits))

    def kernel(self, given: Ungathered, interpret: bool) -> Any:
        from jax_rope._ops.mhc.kernel import gather

        return gather.run(given, self.spec, self.eps, interpret)

    def obstacle(self, given: Ungathered) -> Obstacle | None:
        return Sinkhorn(self.spec).obstacle(given)

    def labels(self, given: Ungathered) -> Labels:
        matrix, line = mhc_rules.labels(given.x.ndim - 2, 2, 1)
        return {"x": matrix, "gather": line, "gain": ".", "logits": matrix}, (line, matrix)


@dataclass(frozen=True)
class Enter(Op):
    spec: MhcSpec
    eps: float

    saves: ClassVar[tuple[str, ...]] = (*Seam._fields, "streams", "h_pre", "statistics")

    def composed(self, given: Seam, backend: str) -> Entered:
        x = given.x
        if given.branch is None:
            statistics = dispatch.bind(Project(), Unprojected(x, given.weight), backend)
        else:
            unmixed = _Unmixed(x, given.weight, given.h_res, given.h_post, given.branch)
            statistics, x = dispatch.bind(_MixAndProject(), unmixed, backend)
        h_pre, h_post, logits, _ = before_sinkhorn(statistics, given.alpha, given.bias, x.shape[-2], self.spec)
        terms = Ungathered(x, h_pre if given.gather is None else given.gather, given.gain, logits)
        line, matrix = dispatch.bind(_Gather(self.spec, self.eps), terms, backend)
        return Entered(line, x, h_pre, h_post, matrix if self.spec.transposed else matrix.mT, statistics)

    def labels(self, given: Seam) -> Labels:
        matrix, line = mhc_rules.labels(given.x.ndim - 2, 2, 1)
        operands = Seam(matrix, "..", ".", ".", ".", line, matrix, line, line)  # type: ignore[arg-type]
        return operands._asdict(), Entered(line, matrix, line, line, matrix, line)

    def backward(self, saved: Seam, results: Entered, grads: Entered, backend: str) -> Gradients:
        gather = results.h_pre if saved.gather is None else saved.gather
        gather_grad, factors = self._gather_backward(results.streams, gather, saved.gain, grads.line, backend)
        pre_grad = grads.h_pre + gather_grad if saved.gather is None else grads.h_pre
        statistics, alpha, bias = self.mappings_backward(
            saved, results.statistics, (pre_grad, grads.h_post, grads.h_res), backend
        )
        terms = ProjectionGradient(
            results.streams,
            saved.weight,
            statistics,
            mixed=grads.streams,
            line=grads.line,
            h_pre=gather,
            gain=saved.gain,
            factors=factors,
        )
        if saved.branch is not None:
            terms = terms._replace(
                earlier=saved.x, earlier_res=saved.h_res, earlier_post=saved.h_post, branch=saved.branch
            )
        found = {**project_backward(terms, backend), "alpha": alpha, "bias": bias, "gather": gather_grad}
        return {name: found[name].astype(array.dtype) for name, array in saved._asdict().items() if array is not None}

    def mappings_backward(self, saved: Seam, statistics: jax.Array, grads: Any, backend: str) -> Any:
        """From the gradients of the three mappings to those of the statistics, `alpha` and `bias`."""
        forward = functools.partial(mappings, n=saved.x.shape[-2], spec=self.spec, backend=backend)
        return jax.vjp(forward, statistics, saved.alpha, saved.bias)[1](grads)

    def _gather_backward(self, x: jax.Array, gather: Any, gain: Any, grad: jax.Array, backend: str) -> Any:
        """The gradient of `gather`, and with a `gain` the factors of a `ProjectionGradient`."""
        if gain is None:
            return dispatch.bind(Pass("line_dots"), Streams(x, line=grad), backend)["line_dots"], None
        terms = Streams(x, gather=gather, line=grad, gain=gain)
        dots = dispatch.bind(Pass("line_dots gathered_dots"), terms, backend)
        with_gathered, square = jnp.split(dots["gathered_dots"], [x.shape[-2]], -1)
        scale = jax.lax.rsqrt(square / x.shape[-1] + self.eps)
        slope = (gather * dots["line_dots"]).sum(-1, keepdims=True) * scale * scale * scale / x.shape[-1]
        return scale * dots["line_dots"] - slope * with_gathered, jnp.concatenate([scale, slope], -1)
