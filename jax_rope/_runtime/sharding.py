"""Running a kernel on each device's own shard. Only a weight's gradient is communicated."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_rope._device.angles import Frequencies
from jax_rope._runtime import compat as _compat
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts

Arrays = Sequence[jax.Array]
Local = Callable[[jax.Array, Sources, Frequencies], jax.Array]


def _specs(spec: Any, x: Any, sources: Sources) -> tuple[PartitionSpec, PartitionSpec]:
    """How x and the positions must be sharded, given that x arrives as `spec`: a head stays on one device."""
    tokens = [*spec, *[None] * x.ndim][: x.ndim - 1]
    shared = [None if size == 1 else axes for axes, size in zip(tokens, sources.token_shape, strict=True)]
    return PartitionSpec(*tokens, None), PartitionSpec(None, *shared)


def _like(x: jax.Array, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(jax.typeof(x).sharding.mesh, spec)


def retyped(x: jax.Array, on_mesh: jax.Array, spec: PartitionSpec) -> jax.Array:
    """x split as `spec`, if the mesh of `on_mesh` has Explicit axes."""
    return jax.sharding.reshard(x, _like(on_mesh, spec)) if jax.typeof(on_mesh).sharding.mesh.explicit_axes else x


def with_matching_types(
    rotate: Callable[[Sequence[jax.Array], Sources], list[jax.Array]], xs: Sequence[jax.Array], sources: Sources
) -> list[jax.Array]:
    """Calls `rotate` with operands whose types agree on Manual and Explicit mesh axes, on all members if it can."""
    explicit = any(any(jax.typeof(part).sharding.spec) for part in (*xs, *sources.leaves))
    kinds = {(jax.typeof(x).manual_axis_type.varying, jax.typeof(x).sharding.mesh) for x in xs}
    if len(xs) > 1 and (explicit or len(kinds) > 1):
        return [with_matching_types(rotate, [x], sources)[0] for x in xs]
    xs, sources = varying_alike((xs, sources))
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
    dims = _layouts.leading_labels(x.ndim)
    labels = jax.tree.leaves((dims, angle_labels(sources, table, dims)))
    return partitioned(lambda *leaves: [local(*jax.tree.unflatten(structure, leaves))], labels, [dims])(*operands)[0]


def angle_labels(sources: Sources, table: Frequencies | None, dims: str) -> tuple[Sources, Any]:
    """For the sources and frequencies of an array with the labels `dims`."""
    tokens = "".join("." if size == 1 else letter for letter, size in zip(dims, sources.token_shape, strict=False))
    return sources.map(lambda part: f".{tokens}."[: part.ndim], lambda _: "..."), jax.tree.map(lambda _: ".", table)


def partitioned(
    local: Callable[..., Arrays], labels: Sequence[str], out_labels: Sequence[str]
) -> Callable[..., Arrays]:
    """`local`, on whichever shards the compiler chooses for the operand with the most letters.

    A label has a letter for each dimension that may be split, and otherwise a dot. That operand has every letter.
    A result is summed over the shards of the letters that it lacks.
    """
    lead = max(range(len(labels)), key=lambda index: len(labels[index].replace(".", "")))
    first, names = labels[lead], (f"whole{number}" for number in itertools.count())

    summed = [[dim for dim, letter in enumerate(first) if letter not in f".{label}"] for label in out_labels]

    def shardings(shapes: Any, labels: Sequence[str]) -> tuple[Any, ...]:
        # The compiler pads uneven shards, and a sum would take in the padding.
        given, counts = shapes[lead].sharding, _compat.shard_counts(shapes[lead].sharding, len(first))
        whole = "".join(first[dim] for dims in summed for dim in dims if shapes[lead].shape[dim] % counts[dim])
        splits = [[None if letter in f".{whole}" else first.index(letter) for letter in label] for label in labels]
        return tuple(_compat.split_like(given, len(first), split) for split in splits)

    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        chosen = shardings(shapes, labels)

        def run(*operands: jax.Array) -> Arrays:
            return tuple(
                jax.lax.psum(out, "all", axis_index_groups=_compat.shard_groups(chosen[lead], len(first), dims))
                if dims
                else out
                for out, dims in zip(local(*operands), summed, strict=True)
            )

        return _compat.flat_mesh(chosen[lead], "all"), run, shardings(shapes, out_labels), chosen

    rules = [[next(names) if letter == "." else letter for letter in label] for label in (*labels, *out_labels)]
    text = [" ".join(rule) for rule in rules]
    function = custom_partitioning(lambda *operands: tuple(local(*operands)))
    function.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, shapes, _: shardings(shapes, out_labels),
        decode_shardings=False,
        sharding_rule=f"{', '.join(text[: len(labels)])} -> {', '.join(text[len(labels) :])}",
        need_replication_factors=tuple(name for rule in rules for name in rule if len(name) > 1),
    )
    return lambda *operands: function(*map(jax.numpy.asarray, operands))


def varying_alike(operands: Any) -> Any:
    """Inside `shard_map`, makes every array vary over the mesh axes that any does."""
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(operands)]

    def vary(leaf: jax.Array) -> jax.Array:
        missing = tuple(frozenset().union(*axes) - jax.typeof(leaf).manual_axis_type.varying)
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, operands)


def on_typed_shards(
    local: Callable[..., Arrays],
    operands: tuple[Any, ...],
    labels: tuple[Any, ...],
    out_labels: Sequence[str],
    multiples: Mapping[str, int] | None = None,
) -> Arrays:
    """Calls `local` with Explicit mesh axes made Manual. Labels are as in `partitioned`, and results have every letter.

    A letter is split as in the first operand that splits it, unless that breaks its entry in `multiples`.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(operands)]
    mesh = next((each.sharding.mesh for each in types if each.sharding.mesh.explicit_axes), None)
    names = frozenset(() if mesh is None else mesh.explicit_axes) - _compat.mapped_mesh_axes()
    if mesh is None or not names:
        return local(*varying_alike(operands))
    splits: dict[str, tuple[Any, ...]] = {".": ()}
    for each, label in zip(types, jax.tree.leaves(labels), strict=True):
        for letter, axes, size in zip(label, each.sharding.spec, each.shape, strict=True):
            axes = axes if isinstance(axes, tuple) else (axes,) if axes else ()
            whole = size % (math.prod(mesh.shape[axis] for axis in axes) * (multiples or {}).get(letter, 1)) == 0
            if axes and whole and not set(axes) & {axis for taken in splits.values() for axis in taken}:
                splits.setdefault(letter, axes)

    def spec(label: str) -> PartitionSpec:
        return PartitionSpec(*(splits.get(letter) or None for letter in label))

    operands = jax.tree.map(
        lambda x, label: jax.sharding.reshard(x, NamedSharding(mesh, spec(label))), operands, labels
    )
    per_shard = jax.shard_map(
        lambda *operands: list(local(*varying_alike(operands))),
        mesh=mesh,
        in_specs=jax.tree.map(spec, labels),
        out_specs=[spec(label) for label in out_labels],
        axis_names=names,
    )
    return list(per_shard(*operands))
