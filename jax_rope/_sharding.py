"""Running a kernel on each device's own shard. Tokens and heads are independent, so nothing is communicated."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_rope import _compat
from jax_rope._maths import Frequencies
from jax_rope._sources import Sources

Local = Callable[[jax.Array, Sources, Frequencies], jax.Array]


def _specs(spec: Any, x: Any, sources: Sources) -> tuple[PartitionSpec, PartitionSpec]:
    """How x and the positions must be sharded, given that x arrives as `spec`: a head stays on one device."""
    tokens = [*spec, *[None] * x.ndim][: x.ndim - 1]
    shared = [None if size == 1 else axes for axes, size in zip(tokens, sources.token_shape, strict=True)]
    return PartitionSpec(*tokens, None), PartitionSpec(None, *shared)


def _like(x: jax.Array, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(jax.typeof(x).sharding.mesh, spec)


def with_matching_types(
    rotate: Callable[[Sequence[jax.Array], Sources], list[jax.Array]], xs: Sequence[jax.Array], sources: Sources
) -> list[jax.Array]:
    """Calls `rotate` with operands whose types agree on Manual and Explicit mesh axes, on all members if it can."""
    explicit = any(any(jax.typeof(part).sharding.spec) for part in (*xs, *sources.leaves))
    kinds = {(jax.typeof(x).manual_axis_type.varying, jax.typeof(x).sharding.mesh) for x in xs}
    if len(xs) > 1 and (explicit or len(kinds) > 1):
        return [with_matching_types(rotate, [x], sources)[0] for x in xs]
    varying = frozenset().union(*(jax.typeof(part).manual_axis_type.varying for part in (*xs, *sources.leaves)))

    def vary(part: jax.Array) -> jax.Array:
        missing = tuple(varying - jax.typeof(part).manual_axis_type.varying)
        return jax.lax.pcast(part, missing, to="varying") if missing else part

    xs, sources = [vary(x) for x in xs], sources.map(vary, vary)
    if not explicit:
        return rotate(xs, sources)
    (x,) = xs
    arrives = jax.typeof(x).sharding.spec
    on_mesh = next(part for part in (x, *sources.leaves) if not jax.typeof(part).sharding.mesh.empty)
    x_spec, position_spec = _specs(arrives, x, sources)
    sources = sources.map(
        lambda part: jax.sharding.reshard(part, _like(on_mesh, position_spec)),
        lambda table: jax.sharding.reshard(table, _like(on_mesh, PartitionSpec())),
    )
    (out,) = rotate([jax.sharding.reshard(x, _like(on_mesh, x_spec))], sources)
    return [jax.sharding.reshard(out, _like(on_mesh, arrives))]


def on_each_shard(
    kernel: Callable[..., list[jax.Array]], x: jax.Array, sources: Sources, table: Frequencies
) -> jax.Array:
    def local(x: jax.Array, sources: Sources, table: Frequencies) -> jax.Array:
        return kernel([x], sources, table)[0]

    sharding = jax.typeof(x).sharding
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return _partitioned_by_compiler(local, x, sources, table)
    x_spec, position_spec = _specs(sharding.spec, x, sources)
    in_specs = (x_spec, sources.map(lambda _: position_spec, lambda _: PartitionSpec()), PartitionSpec())
    per_shard = jax.shard_map(local, mesh=sharding.mesh, in_specs=in_specs, out_specs=x_spec, check_vma=False)
    return per_shard(x, sources, table)


def _partitioned_by_compiler(local: Local, x: jax.Array, sources: Sources, table: Frequencies) -> jax.Array:
    operands, structure = jax.tree.flatten((x, sources, table))

    def flat(*leaves: jax.Array) -> jax.Array:
        return local(*jax.tree.unflatten(structure, leaves))

    # Each dimension of each operand: the number of the dimension of x that it follows, or else a name.
    tokens = [f"one{dim}" if size == 1 else dim for dim, size in enumerate(sources.token_shape)]
    labels = sources.map(lambda part: ["axis", *tokens, "entry"][: part.ndim], lambda _: ["plane", "row", "entry"])
    dims = [[*range(x.ndim - 1), "channel"], *labels.leaves, *[["pair"]] * len(jax.tree.leaves(table))]

    def shardings(shapes: Any) -> list[Any]:
        splits = [[dim if isinstance(dim, int) else None for dim in operand] for operand in dims]
        return [_compat.split_like(shapes[0].sharding, x.ndim, split) for split in splits]

    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        chosen = shardings(shapes)
        return mesh, flat, chosen[0], tuple(chosen)

    rules = [" ".join(f"d{dim}" if isinstance(dim, int) else dim for dim in operand) for operand in dims]
    whole = [dim for operand in dims for dim in operand if isinstance(dim, str) and dim not in tokens]
    partitioned = custom_partitioning(flat)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, shapes, _: shardings(shapes)[0],
        decode_shardings=False,
        sharding_rule=f"{', '.join(rules)} -> {rules[0]}",
        need_replication_factors=tuple(dict.fromkeys(whole)),
    )
    out: jax.Array = partitioned(*map(jax.numpy.asarray, operands))
    return out
