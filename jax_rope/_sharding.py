"""Running a kernel on each device's own shard. Tokens and heads are independent, so nothing is communicated."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_rope import _compat
from jax_rope._maths import Frequencies, Positions

Local = Callable[[jax.Array, Positions, Frequencies], jax.Array]


def _specs(spec: Any, x: Any, whole: Any) -> tuple[PartitionSpec, PartitionSpec]:
    """How x and the positions must be sharded, given that x arrives as `spec`: a head stays on one device."""
    tokens = [*spec, *[None] * x.ndim][: x.ndim - 1]
    shared = [None if size == 1 else axes for axes, size in zip(tokens, whole.shape[1:], strict=True)]
    return PartitionSpec(*tokens, None), PartitionSpec(None, *shared)


def _like(x: jax.Array, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(jax.typeof(x).sharding.mesh, spec)


def with_matching_types(
    rotate: Callable[[jax.Array, Positions], jax.Array], x: jax.Array, positions: Positions
) -> jax.Array:
    """Calls `rotate` with operands whose types agree on Manual and Explicit mesh axes."""
    varying = frozenset().union(*(jax.typeof(part).manual_axis_type.varying for part in (x, *positions.parts)))

    def vary(part: jax.Array) -> jax.Array:
        missing = tuple(varying - jax.typeof(part).manual_axis_type.varying)
        return jax.lax.pcast(part, missing, to="varying") if missing else part

    x, positions = vary(x), positions.map(vary)
    if not any(any(jax.typeof(part).sharding.spec) for part in (x, *positions.parts)):
        return rotate(x, positions)
    arrives = jax.typeof(x).sharding.spec
    on_mesh = positions.whole if jax.typeof(x).sharding.mesh.empty else x
    x_spec, position_spec = _specs(arrives, x, positions.whole)
    positions = positions.map(lambda part: jax.sharding.reshard(part, _like(on_mesh, position_spec)))
    out = rotate(jax.sharding.reshard(x, _like(on_mesh, x_spec)), positions)
    return jax.sharding.reshard(out, _like(on_mesh, arrives))


def on_each_shard(local: Local, x: jax.Array, positions: Positions, table: Frequencies) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return _partitioned_by_compiler(local, x, positions, table)
    x_spec, position_spec = _specs(sharding.spec, x, positions.whole)
    in_specs = (x_spec, position_spec, PartitionSpec())
    per_shard = jax.shard_map(local, mesh=sharding.mesh, in_specs=in_specs, out_specs=x_spec, check_vma=False)
    return per_shard(x, positions, table)


def _partitioned_by_compiler(local: Local, x: jax.Array, positions: Positions, table: Frequencies) -> jax.Array:
    operands, structure = jax.tree.flatten((x, positions, table))
    position_count, row_count = len(positions.parts), len(jax.tree.leaves(table))

    def flat(*leaves: jax.Array) -> jax.Array:
        return local(*jax.tree.unflatten(structure, leaves))

    def shardings(shapes: Any) -> list[Any]:
        tokens = range(x.ndim - 1)
        shared = [None if positions.whole.shape[dim + 1] == 1 else dim for dim in tokens]
        splits: list[list[int | None]] = [[*tokens, None]]
        splits += [[None, *shared]] * position_count + [[None]] * row_count
        return [_compat.split_like(shapes[0].sharding, x.ndim, dims) for dims in splits]

    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        chosen = shardings(shapes)
        return mesh, flat, chosen[0], tuple(chosen)

    dims = [f"d{dim}" for dim in range(x.ndim - 1)]
    position_dims = [
        f"one_{dim}" if size == 1 else dim for dim, size in zip(dims, positions.whole.shape[1:], strict=True)
    ]
    x_rule, position_rule = " ".join([*dims, "channel"]), " ".join(["axis", *position_dims])
    partitioned = custom_partitioning(flat)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, shapes, _: shardings(shapes)[0],
        decode_shardings=False,
        sharding_rule=", ".join([x_rule, *[position_rule] * position_count, *["pair"] * row_count]) + f" -> {x_rule}",
        need_replication_factors=("channel", "axis", "pair"),
    )
    out: jax.Array = partitioned(*map(jax.numpy.asarray, operands))
    return out
