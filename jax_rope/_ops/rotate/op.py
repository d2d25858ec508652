"""The rotation as a JAX primitive.

It is linear in x, so its derivative is itself and its transpose is another rotation: no activation is saved.
Only the derivative with respect to a table needs x, and XLA computes it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_rope._device import angles as _maths
from jax_rope._device.angles import Frequencies
from jax_rope._ops.rotate import portable as _native
from jax_rope._runtime import backends as _dispatch
from jax_rope._runtime import lowering as _lowering
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime import slices as _slices
from jax_rope._runtime.slices import Heads
from jax_rope._runtime.sources import Positions, Sources
from shared_specs._rotation import Rotation

_rotate_p = Primitive("rope_rotate")  # Its operands are `count` members, then the sources' leaves.
_rotate_p.multiple_results = True

_Arrays = Sequence[jax.Array]


def rotate(xs: _Arrays, sources: Sources, rotation: Rotation, backend: str) -> list[jax.Array]:
    if backend == _dispatch.INTERPRET:
        for x in xs:
            _dispatch.refuse_to_interpret(_dispatch.array_obstacle(x, sources.tables, rotation))
        return _interpreted(list(xs), sources, rotation)

    def bind(xs: _Arrays, sources: Sources) -> list[jax.Array]:
        return list(_rotate_p.bind(*xs, *sources.leaves, count=len(xs), rotation=rotation, backend=backend))

    return _sharding.with_matching_types(bind, xs, sources)


def _kernel(
    xs: Sequence[Heads], sources: Sources, table: Frequencies, rotation: Rotation, interpret: bool = False
) -> list[jax.Array]:
    from jax_rope._ops.rotate import kernel  # Slow to import, and impossible on an old JAX.

    return kernel.rotate(xs, sources, table, rotation, interpret=interpret)


# The interpreter has side effects, which the primitive cannot hold.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _interpreted(xs: _Arrays, sources: Sources, rotation: Rotation) -> list[jax.Array]:
    return _kernel(xs, sources, _maths.frequencies(rotation, sources, jnp.float32), rotation, interpret=True)


def _interpreted_forward(xs: _Arrays, sources: Sources, rotation: Rotation) -> tuple[list[jax.Array], Any]:
    return _interpreted(xs, sources, rotation), (xs if sources.tables else None, sources)


def _interpreted_backward(rotation: Rotation, saved: Any, grads: _Arrays) -> tuple[list[jax.Array], Sources | None]:
    xs, sources = saved
    x_grads = _interpreted(grads, sources, rotation.transposed)
    if not sources.tables:
        return x_grads, None
    _, back = jax.vjp(functools.partial(_native.parts_from_tables, xs, sources, rotation), sources.tables)
    return x_grads, Sources(back(grads)[0], sources.positions and Positions(None))


_interpreted.defvjp(_interpreted_forward, _interpreted_backward)


def _on_chosen(function: Callable[[Any], Any], values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """`values`, with the chosen ones put through `function` together."""
    results = iter(function(list(itertools.compress(values, chosen))) if any(chosen) else ())
    return [next(results) if choice else value for value, choice in zip(values, chosen, strict=True)]


def _rotate_nonzero(values: Sequence[Any], sources: Sources, rotation: Rotation, backend: str) -> list[Any]:
    nonzero = [not isinstance(value, ad.Zero) for value in values]
    return _on_chosen(lambda xs: rotate(xs, sources, rotation, backend), values, nonzero)


_parts_from_tables = jax.jit(_native.parts_from_tables, static_argnums=2)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, count: int, rotation: Rotation, backend: str) -> Any:
    xs, sources = primals[:count], Sources.of(primals[count:], rotation)
    out_tangents = _rotate_nonzero(tangents[:count], sources, rotation, backend)
    table_tangents = tangents[count : count + rotation.tables]
    if any(moving := [not isinstance(tangent, ad.Zero) for tangent in table_tangents]):

        def parts(*tables: jax.Array) -> list[jax.Array]:
            return _parts_from_tables(xs, sources, rotation, _on_chosen(lambda _: tables, sources.tables, moving))

        at, along = (list(itertools.compress(each, moving)) for each in (sources.tables, table_tangents))
        _, terms = jax.jvp(parts, at, along)
        pairs = zip(out_tangents, terms, strict=True)
        out_tangents = [term if isinstance(tangent, ad.Zero) else tangent + term for tangent, term in pairs]
    return rotate(xs, sources, rotation, backend), out_tangents


def _transpose(grads: Sequence[Any], *operands: Any, count: int, rotation: Rotation, backend: str) -> list[Any]:
    x_grads = _rotate_nonzero(grads, Sources.of(operands[count:], rotation), rotation.transposed, backend)
    return [x_grads[index] if ad.is_undefined_primal(operand) else None for index, operand in enumerate(operands)]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, count: int, rotation: Rotation, backend: str
) -> tuple[list[jax.Array], list[int | None]]:
    def at_front(pair: tuple[Any, int | None]) -> Any:
        return batching.bdim_at_front(*pair, axis.size, mesh_axis=axis.explicit_mesh_axis)

    def after_axes(pair: tuple[Any, int | None]) -> Any:
        return jnp.swapaxes(at_front(pair), 0, 1)

    pairs = list(zip(operands, dims, strict=True))
    if all(dim is None for dim in dims[count:]):
        shared, mapped = Sources.of(operands[count:], rotation), [dim is not None for dim in dims[:count]]
        xs = _on_chosen(lambda xs: rotate(xs, shared, rotation, backend), operands[:count], [not m for m in mapped])
        xs = [at_front(pair) if is_mapped else x for x, pair, is_mapped in zip(xs, pairs, mapped, strict=False)]
        outs = _on_chosen(lambda xs: rotate(xs, shared.map(lambda part: part[:, None]), rotation, backend), xs, mapped)
        return outs, [0 if is_mapped else None for is_mapped in mapped]
    sources = Sources.of(pairs[count:], rotation)
    if all(dim is None for _, dim in sources.tables):
        sources = sources.map(after_axes, lambda pair: pair[0])
    else:
        sources = _with_stacked_rows(sources.map(after_axes, after_axes))
    return rotate([at_front(pair) for pair in pairs[:count]], sources, rotation, backend), [0] * count


def _with_stacked_rows(sources: Sources) -> Sources:
    """Stacks a batch of tables into one, and moves each member's rows to its own part."""
    if sources.positions is None:
        return sources
    rows, (axes, size, count, width) = sources.positions.whole, sources.tables[0].shape
    moved = rows + jax.lax.broadcasted_iota(jnp.int32, rows.shape, 1) * count
    tables = tuple(table.reshape(axes, size * count, width) for table in sources.tables)
    return Sources(tables, Positions(jnp.where((rows >= 0) & (rows < count), moved, -1)))


def _sliceable(*operands: Any, count: int, rotation: Rotation, backend: str) -> range:
    """The members, if their heads come last."""
    return range(count if Sources.of(operands[count:], rotation).token_shape[-1] == 1 else 0)


def _lower(ctx: Any, *operands: Any, platform: str, windows: Any, count: int, rotation: Rotation, backend: str) -> Any:
    tables = ctx.avals_in[count : count + rotation.tables]
    obstacles = [_dispatch.obstacle(member, tables, rotation, platform) for member in ctx.avals_in[:count]]
    chosen = [_lowering.uses_kernel(ctx, obstacle, backend) for obstacle in obstacles]

    def run(*operands: jax.Array) -> list[jax.Array]:
        members, sources = _slices.through(windows, operands)[:count], Sources.of(operands[count:], rotation)

        def portable(x: jax.Array) -> jax.Array:
            return _native.rotate(x, sources, _maths.frequencies(rotation, sources, x.dtype), rotation)

        def fused(xs: _Arrays) -> list[jax.Array]:
            table = _maths.frequencies(rotation, sources, jnp.float32)
            kernel = functools.partial(_kernel, rotation=rotation)
            if _lowering.is_local(ctx):
                return kernel(xs, sources, table)
            # Members may be sharded differently, and then each needs its own share of the sources.
            return [_sharding.on_each_shard(kernel, x, sources, table) for x in xs]

        pairs = zip(_on_chosen(fused, members, chosen), chosen, strict=True)
        return [x if done else portable(_slices.copied(x)) for x, done in pairs]

    return mlir.lower_fun(run, multiple_results=True)(_lowering.bare(ctx, any(chosen)), *operands)


_rotate_p.def_abstract_eval(lambda *operands, count, **_: operands[:count])
ad.primitive_jvps[_rotate_p] = _jvp
ad.primitive_transposes[_rotate_p] = _transpose
batching.fancy_primitive_batchers[_rotate_p] = _batch
_lowering.register(_rotate_p, _lower, _sliceable)
