"""Gathering the streams into a layer's input, and mixing its output back in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._runtime import dispatch as _fusion
from jax_rope._runtime.dispatch import Arrays, widened
from shared_specs._backends import Obstacle
from shared_specs._ops import mhc as mhc_rules

_Named = dict[str, jax.Array]
_RANKS = {"x": 2, "other": 2, "matrix": 2, "mixed": 2, "other_dots": 2}  # after the tokens. The others have 1.


@dataclass(frozen=True)
class Pass(_fusion.Step):
    """One pass over the streams `x`. It takes a dict of arrays, and makes those that `wanted` names:

        mixed[i] = sum_j matrix[j, i] x[j] + spread[i] (line + bias)      other_dots[j, i] = <x[j], other[i]>
        gathered = sum_j gather[j] x[j]                                   line_dots[j] = <x[j], line + bias>

    `flipped` transposes `matrix` and `other_dots`. The dots stay wide, and `gathered` has the dtype of any `line`.
    """

    wanted: str
    flipped: bool = False

    def portable(self, given: _Named) -> Arrays:
        wide, dtype = {name: widened(array) for name, array in given.items()}, given["x"].dtype
        x = wide["x"]
        line: Any = wide["line"][..., None, :] if "line" in wide else None
        if "bias" in wide:
            line += jnp.expand_dims(wide["bias"], range(x.ndim - 1))

        def flip(matrix: jax.Array) -> jax.Array:
            return matrix.mT if self.flipped else matrix

        def mixed() -> jax.Array:
            total: Any = wide["spread"][..., None] * line if "spread" in wide else 0
            for j in range(x.shape[-2] if "matrix" in wide else 0):
                total += flip(wide["matrix"])[..., j, :, None] * x[..., j : j + 1, :]
            return jnp.astype(total, dtype)

        makers = {
            "mixed": mixed,
            "gathered": lambda: (wide["gather"][..., None] * x).sum(-2).astype(given.get("line", given["x"]).dtype),
            "line_dots": lambda: (x * line).sum(-1),
            "other_dots": lambda: flip((x[..., None, :] * wide["other"][..., None, :, :]).sum(-1)),
        }
        return [makers[name]() for name in self.wanted.split()]

    def kernel(self, given: _Named, interpret: bool) -> Arrays:
        from jax_rope._ops.mhc.kernel import streams

        wanted = dict(zip(self.wanted.split(), jax.eval_shape(self.portable, given), strict=True))
        return streams.run(given, wanted, self.flipped, interpret)

    def obstacle(self, given: _Named) -> Obstacle | None:
        return mhc_rules.obstacle(given["x"].shape[-2])

    def labels(self, given: _Named) -> tuple[Any, Sequence[str]]:
        def label(name: str) -> str:
            return "." if name == "bias" else mhc_rules.labels(given["x"].ndim - 2, _RANKS.get(name, 1))[0]

        return ({name: label(name) for name in given},), [label(name) for name in self.wanted.split()]


@dataclass(frozen=True)
class Aggregate(Pass):
    """Takes `x` and `gather`."""

    wanted: str = "gathered"

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        x, h_pre = saved[0]["x"], saved[0]["gather"]
        x_grad, dots = Pass("mixed line_dots").bind({"x": x, "spread": h_pre, "line": grads[0]}, backend=backend)
        return ({"x": x_grad, "gather": dots.astype(h_pre.dtype)},)


@dataclass(frozen=True)
class Combine(Pass):
    """Takes `x`, `matrix`, `spread`, `line` and perhaps `bias`."""

    wanted: str = "mixed"

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        (given,) = saved
        renamed = {{"x": "other", "spread": "gather"}.get(name, name): array for name, array in given.items()}
        outs = Pass("mixed other_dots line_dots gathered", flipped=True).bind(
            {"x": grads[0], **renamed}, backend=backend
        )
        found = dict(zip(("x", "matrix", "spread", "line"), outs, strict=True))
        found["bias"] = widened(outs[-1]).sum(range(outs[-1].ndim - 1))
        return ({name: found[name].astype(array.dtype) for name, array in given.items()},)
