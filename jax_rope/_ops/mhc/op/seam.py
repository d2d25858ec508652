"""From the streams, or from those of the layer before and its output, to a layer's input and the mappings."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.reduce import widened
from jax_rope._ops.mhc.op.coefficients import Project, Sinkhorn, before_sinkhorn, mappings
from jax_rope._ops.mhc.op.gradient import project_backward
from jax_rope._ops.mhc.op.mixing import OnStreams, Pass, Streams
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients
from shared_specs import MhcSpec
from shared_specs._backends import Obstacle
from shared_specs._ops.mhc_operands import Logits, Projected, ProjectionGradient, Seam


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
class _MixAndProject(OnStreams):
    """Gives the statistics of the mixed streams, and those streams."""

    def portable(self, given: _Unmixed) -> tuple[jax.Array, jax.Array]:
        terms = Streams(given.x, matrix=given.matrix, spread=given.spread, line=given.line)
        mixed = Pass("mixed").portable(terms)["mixed"]
        return Project().portable(Projected(mixed, given.weight)), mixed

    def kernel(self, given: _Unmixed, interpret: bool) -> Any:
        from jax_rope._ops.mhc.kernel import project

        return project.forward(given.x, given.weight, given, interpret)

    def results(self, given: _Unmixed) -> tuple[str, str]:
        return "statistics", "mixed"


class Ungathered(NamedTuple):
    x: jax.Array
    gather: jax.Array
    gain: jax.Array | None
    logits: jax.Array


@dataclass(frozen=True)
class _Gather(OnStreams):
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

    def results(self, given: Ungathered) -> tuple[str, str]:
        return "line", "matrix"


@dataclass(frozen=True)
class Enter(OnStreams):
    spec: MhcSpec
    eps: float

    saves: ClassVar[tuple[str, ...]] = (*Seam._fields, "streams", "h_pre", "statistics")

    def composed(self, given: Seam, backend: str) -> Entered:
        x = given.x
        if given.branch is None:
            statistics = dispatch.bind(Project(), Projected(x, given.weight), backend)
        else:
            unmixed = _Unmixed(x, given.weight, given.h_res, given.h_post, given.branch)
            statistics, x = dispatch.bind(_MixAndProject(), unmixed, backend)
        h_pre, h_post, logits, _ = before_sinkhorn(statistics, given.alpha, given.bias, x.shape[-2], self.spec)
        terms = Ungathered(x, h_pre if given.gather is None else given.gather, given.gain, logits)
        line, matrix = dispatch.bind(_Gather(self.spec, self.eps), terms, backend)
        return Entered(line, x, h_pre, h_post, matrix if self.spec.transposed else matrix.mT, statistics)

    def results(self, given: Seam) -> Entered:
        return Entered(*Entered._fields)

    def backward(self, saved: Seam, results: Entered, grads: Entered, backend: str) -> Gradients:
        gather = results.h_pre if saved.gather is None else saved.gather
        gather_grad, factors = self._gather_backward(results.streams, gather, saved.gain, grads.line, backend)
        pre_grad = grads.h_pre + gather_grad if saved.gather is None else grads.h_pre
        mapping_grads = pre_grad, grads.h_post, grads.h_res
        statistics, alpha, bias = self.mappings_backward(saved, results.statistics, mapping_grads, backend)
        terms = ProjectionGradient(results.streams, saved.weight, statistics, grads.streams, grads.line, gather)
        found = project_backward(terms.across(saved, factors), backend)
        found |= {"alpha": alpha, "bias": bias, "gather": gather_grad}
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
