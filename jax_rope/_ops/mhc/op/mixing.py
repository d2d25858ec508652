"""Gathering the streams into a layer's input, and mixing its output back in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.reduce import widened
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from shared_specs._backends import Obstacle
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import label

_Named = dict[str, jax.Array]


class OnStreams(Op):
    """Its first operand is the streams, `x`."""

    def results(self, given: Any) -> Any:
        """A tree like the results, of their names."""
        raise NotImplementedError

    def obstacle(self, given: Any) -> Obstacle | None:
        return mhc_rules.obstacle(given.x.shape[-2])

    def labels(self, given: Any) -> Labels:
        names = {name: name for name in given._fields}, self.results(given)
        return jax.tree.map(lambda name: label(name, given.x.ndim - 2), names)


class Streams(NamedTuple):
    """The terms of `Pass`. Those that no wanted result needs are None."""

    x: jax.Array
    other: Any = None
    matrix: Any = None
    spread: Any = None
    gather: Any = None
    line: Any = None
    bias: Any = None
    gain: Any = None  # It multiplies `line`.

    def present(self) -> _Named:
        return {name: array for name, array in self._asdict().items() if array is not None}


@dataclass(frozen=True)
class Pass(OnStreams):
    """One pass over the streams `x`. It makes a dict of the results that `wanted` names:

        mixed[i] = sum_j matrix[j, i] x[j] + spread[i] (line + bias)      other_dots[j, i] = <x[j], other[i]>
        gathered = sum_j gather[j] x[j]                                   line_dots[j] = <x[j], line + bias>

    `gathered_dots` are the products of `gathered` with each stream, and then with itself.
    `flipped` transposes `matrix` and `other_dots`. The dots stay wide, and `gathered` has the dtype of any `line`.
    """

    wanted: str
    flipped: bool = False

    def portable(self, given: Streams) -> _Named:
        wide, dtype = jax.tree.map(widened, given), given.x.dtype
        x, line = wide.x, jax.tree.map(lambda line: line[..., None, :], wide.line)
        if wide.bias is not None:
            line += jnp.expand_dims(wide.bias, range(x.ndim - 1))
        if wide.gain is not None:
            line *= jnp.expand_dims(wide.gain, range(x.ndim - 1))

        def gathered() -> jax.Array:
            return (wide.gather[..., None] * x).sum(-2, keepdims=True)

        def flip(matrix: jax.Array) -> jax.Array:
            return matrix.mT if self.flipped else matrix

        def mixed() -> jax.Array:
            total = 0 if wide.spread is None else wide.spread[..., None] * line
            for j in range(0 if wide.matrix is None else x.shape[-2]):
                total += flip(wide.matrix)[..., j, :, None] * x[..., j : j + 1, :]
            return jnp.astype(total, dtype)

        makers = {
            "mixed": mixed,
            "gathered": lambda: gathered().squeeze(-2).astype(getattr(given.line, "dtype", dtype)),
            "gathered_dots": lambda: (jnp.concatenate([x, gathered()], -2) * gathered()).sum(-1),
            "line_dots": lambda: (x * line).sum(-1),
            "other_dots": lambda: flip((x[..., None, :] * wide.other[..., None, :, :]).sum(-1)),
        }
        return {name: makers[name]() for name in self.wanted.split()}

    def kernel(self, given: Streams, interpret: bool) -> _Named:
        from jax_rope._ops.mhc.kernel import streams

        types = jax.eval_shape(self.portable, given)
        wanted = {name: types[name] for name in self.wanted.split()}
        return streams.run(given.present(), wanted, self.flipped, interpret)

    def results(self, given: Streams) -> dict[str, str]:
        return {name: name for name in self.wanted.split()}


@dataclass(frozen=True)
class Aggregate(Pass):
    wanted: str = "gathered"

    saves = ("x", "gather")

    def backward(self, saved: Streams, results: None, grads: _Named, backend: str) -> Gradients:
        given = Streams(saved.x, spread=saved.gather, line=grads["gathered"])
        found = dispatch.bind(Pass("mixed line_dots"), given, backend)
        return {"x": found["mixed"], "gather": found["line_dots"].astype(saved.gather.dtype)}


@dataclass(frozen=True)
class Combine(Pass):
    wanted: str = "mixed"

    saves = ("x", "matrix", "spread", "line", "bias")

    def backward(self, saved: Streams, results: None, grads: _Named, backend: str) -> Gradients:
        given = saved._replace(x=grads["mixed"], other=saved.x, spread=None, gather=saved.spread)
        outs = dispatch.bind(Pass("mixed other_dots line_dots gathered", flipped=True), given, backend)
        found = {
            "x": outs["mixed"],
            "matrix": outs["other_dots"],
            "spread": outs["line_dots"],
            "line": outs["gathered"],
        }
        found["bias"] = widened(found["line"]).sum(range(saved.line.ndim - 1))
        return {name: found[name].astype(array.dtype) for name, array in saved.present().items()}
