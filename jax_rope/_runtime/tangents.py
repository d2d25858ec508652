"""A linear map whose transpose is given, so that forward mode and reverse mode can each have code of their own.

`jax.custom_vjp` refuses forward mode, and `linear_call` has no rule for `vmap`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Arrays = Sequence[jax.Array]


@dataclass(frozen=True)  # Newer JAX holds a callable parameter by a weak reference, which a tuple refuses.
class LinearMap:
    """Both functions take the saved arrays first."""

    forward: Callable[[_Arrays, _Arrays], _Arrays]  # from the operands' tangents to those of the results
    backward: Callable[[_Arrays, _Arrays], Sequence[jax.Array | None]]  # its transpose, with None for zeros
    saved: int  # how many arrays are
    types: tuple[Any, ...]  # of the results' tangents

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        """Of the saved arrays, and then the tangents."""
        return _tangent_p.bind(*arrays, linear_map=self)


def _evaluate(*arrays: jax.Array, linear_map: LinearMap) -> _Arrays:
    return linear_map.forward(arrays[: linear_map.saved], arrays[linear_map.saved :])


def _jvp(primals: _Arrays, tangents: Sequence[Any], *, linear_map: LinearMap) -> Any:
    along = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *arrays: _evaluate(*arrays, linear_map=linear_map), list(primals), along)


def _transpose(grads: Sequence[Any], *operands: Any, linear_map: LinearMap) -> list[Any]:
    found = linear_map.backward(operands[: linear_map.saved], list(map(ad.instantiate_zeros, grads)))
    pairs = zip(found, operands[linear_map.saved :], strict=True)
    return [None] * linear_map.saved + [grad if ad.is_undefined_primal(operand) else None for grad, operand in pairs]


def _batch(axis: Any, arrays: _Arrays, dims: Sequence[int | None], *, linear_map: LinearMap) -> Any:
    if all(dim is None for dim in dims):
        return linear_map(*arrays), [None] * len(linear_map.types)
    count = linear_map.saved

    def mapped(function: Callable[[_Arrays, _Arrays], Any]) -> Callable[[_Arrays, _Arrays], Any]:
        each = jax.vmap(function, (list(dims[:count]), 0), spmd_axis_name=axis.spmd_name)
        return lambda saved, values: each(list(saved), values)

    def widened(each: Any) -> Any:
        spec = jax.P(axis.explicit_mesh_axis, *each.sharding.spec)
        return each.update(shape=(axis.size, *each.shape), sharding=each.sharding.update(spec=spec))

    pairs = zip(arrays[count:], dims[count:], strict=True)
    tangents = [batching.bdim_at_front(each, dim, axis.size, axis.explicit_mesh_axis) for each, dim in pairs]
    types = tuple(map(widened, linear_map.types))
    outs = LinearMap(mapped(linear_map.forward), mapped(linear_map.backward), count, types)(*arrays[:count], *tangents)
    return outs, [0] * len(outs)


_tangent_p = Primitive("rope_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *_, linear_map: linear_map.types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
