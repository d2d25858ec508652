"""Calling an Op, and what JAX's transformations make of the call. `lowering` then chooses the backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching

from jax_rope._runtime import backends, sharding
from jax_rope._runtime.lowering import op_p
from jax_rope._runtime.op import Batched, Gradients, Op, apart, grouped, labels_of
from jax_rope._runtime.tangents import LinearMap


def call(op: Op, given: Any, backend: str) -> Any:
    """The results, with their derivatives, on any mesh."""
    return _on_mesh(_with_backward, op, given, backend)


def bind(op: Op, given: Any, backend: str) -> Any:
    """`call` for use inside another Op: the operands' mesh types already agree, and `backward` is not used."""
    if op.is_composed:
        return op.composed(given, backend)
    if backend == backends.PORTABLE and not op.linear:
        return op.portable(given)
    if backend == backends.INTERPRET:  # The interpreter has side effects, which the primitive cannot hold.
        backends.refuse_to_interpret(op, given)
        return backends.on_kernel(op, given, interpret=True)
    return _primitive(op, given, backend, uses_backward=False)


def _with_backward(op: Op, given: Any, backend: str) -> Any:
    """`bind`, with the Op's own derivative. Inside a `custom_jvp`, lowering could not see what made the operands."""
    if backend == backends.INTERPRET:
        return (bind if op.overwrites else _with_custom_jvp)(op, given, backend)
    if op.linear or (backend == backends.PORTABLE and not op.overwrites):
        return bind(op, given, backend)
    if op.is_composed or backend == backends.PORTABLE:
        return _with_custom_jvp(op, given, backend)
    return _primitive(op, given, backend, uses_backward=True)


def _primitive(op: Op, given: Any, backend: str, uses_backward: bool) -> Any:
    leaves, tree = jax.tree.flatten(given)
    outs = op_p.bind(*leaves, op=op, tree=tree, backend=backend, uses_backward=uses_backward)
    return jax.tree.unflatten(jax.tree.structure(op.labels(given)[1]), outs)


def _on_mesh(run: Callable[[Op, Any, str], Any], op: Op, given: Any, backend: str) -> Any:
    def local(given: Any) -> Any:
        return run(op, given, backend)

    if not op.per_member:
        return sharding.on_typed_shards(local, given, *labels_of(op, given), alike=op.unwritten)

    def alike(kind: Any, given: Any) -> list[jax.Array]:
        if not op.linear:
            return sharding.on_typed_shards(local, given, *labels_of(op, given))
        if kind is None:  # XLA can crash on an empty member in a `shard_map`.
            return list(given.members)
        outs = sharding.on_typed_shards(local, given, *labels_of(op, given), like_first=True)
        return [sharding.resharded(out, kind[0].spec) for out in outs]

    types = map(jax.typeof, given.members)
    kinds = [None if 0 in each.shape else (each.sharding, each.manual_axis_type.varying) for each in types]
    return grouped(op, given, kinds, alike)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 2))
def _with_custom_jvp(op: Op, given: Any, backend: str) -> Any:
    return bind(op, given, backend)


@functools.partial(_with_custom_jvp.defjvp, symbolic_zeros=True)
def _with_tangents(op: Op, backend: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Reverse mode runs the Op's own backward pass, and forward mode differentiates its portable form."""
    (given,) = primals
    results = (_with_backward if op.linear else bind)(op, given, backend)
    types = jax.tree.map(jax.typeof, given)
    outs, out_tree = jax.tree.flatten(results)
    saved, saved_tree = jax.tree.flatten((_saved(op, given), _saved(op, results)))
    leaves = jax.tree.leaves(tangents, is_leaf=lambda each: isinstance(each, ad.Zero))
    moving = [at for at, each in enumerate(leaves) if not isinstance(each, (SymbolicZero, ad.Zero))]

    def forward(saved: Sequence[jax.Array], along: Sequence[jax.Array]) -> list[jax.Array]:
        return _forward(op, jax.tree.unflatten(saved_tree, saved)[0], types, dict(zip(moving, along, strict=True)))

    def backward(saved: Sequence[jax.Array], grads: Sequence[jax.Array]) -> list[jax.Array | None]:
        operands, kept = jax.tree.unflatten(saved_tree, saved)
        found = _per_leaf(_backward(op, operands, kept, jax.tree.unflatten(out_tree, grads), backend), types)
        return [found[at] for at in moving]

    linear_map = LinearMap(forward, backward, len(saved), tuple(jax.typeof(out).to_tangent_aval() for out in outs))
    return results, jax.tree.unflatten(out_tree, linear_map(*saved, *[leaves[at] for at in moving]))


def _saved(op: Op, named: Any) -> Any:
    """The operands or the results, with None for those that the Op does not save."""
    if not hasattr(named, "_fields"):
        return None
    return named._make(each if name in op.saves else None for name, each in named._asdict().items())


def _per_leaf(partial: Any, whole: Any) -> list[Any]:
    """An entry for each leaf of `whole`, from a tree like it in which None may stand for any part."""
    tree: Any
    parts, tree = jax.tree.flatten(partial, is_leaf=lambda each: each is None)
    return [part for part, rest in zip(parts, tree.flatten_up_to(whole), strict=True) for _ in jax.tree.leaves(rest)]


def _forward(op: Op, saved: Any, types: Any, along: dict[int, jax.Array]) -> list[jax.Array]:
    """The results are linear in what was not saved, so any value serves for that."""
    if op.overwrites:
        raise op.no_derivative()
    pairs = zip(_per_leaf(saved, types), jax.tree.leaves(types), strict=True)
    leaves = [jnp.zeros(kind.shape, kind.dtype) if each is None else each for each, kind in pairs]
    leaves, _ = sharding.varying_alike((leaves, along))

    def results(moved: dict[int, jax.Array]) -> list[jax.Array]:
        given = jax.tree.unflatten(jax.tree.structure(types), [moved.get(at, leaf) for at, leaf in enumerate(leaves)])
        return jax.tree.leaves(bind(op, given, backends.PORTABLE))

    return jax.jvp(results, [{at: leaves[at] for at in along}], [along])[1]


def _backward(op: Op, saved: Any, results: Any, grads: Any, backend: str) -> Any:
    found = _linear_backward(op, saved, grads, backend) if op.linear else op.backward(saved, results, grads, backend)
    if not op.linear and getattr(saved, "sources", None) and saved.sources.tables:
        found["sources"] = _table_gradients(op, saved, grads)
    return saved._make(map(found.get, saved._fields))


def _table_gradients(op: Op, saved: Any, grads: Any) -> Any:
    """The compiler drops them unless they are wanted. Rows are picked in float32, so that they are summed in it."""

    def forward(tables: Sequence[jax.Array]) -> Any:
        wide = tuple(table.astype(table.dtype if table.dtype.itemsize > 2 else jnp.float32) for table in tables)
        return op.portable(saved._replace(sources=saved.sources._replace(tables=wide)))

    return saved.sources._replace(
        tables=jax.vjp(forward, saved.sources.tables)[1](grads)[0], positions=None, factor=None
    )


def _linear_backward(op: Op, saved: Any, grads: Any, backend: str) -> Gradients:
    others = {} if saved.members is None else jax.vjp(op.differentiable, saved)[1](grads)[0]._asdict()
    return {**others, "members": tuple(call(op.transposed(), saved._replace(members=tuple(grads)), backend))}


def _abstract(*avals: Any, op: Op, tree: Any, **_: Any) -> list[Any]:
    if op.linear:
        return list(tree.unflatten(avals).members)
    bare = tree.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])
    whole = avals[0].sharding.update(spec=jax.sharding.PartitionSpec())
    outs = jax.tree.leaves(jax.eval_shape(op.portable, bare))
    return [avals[0].update(shape=out.shape, dtype=out.dtype, weak_type=False, sharding=whole) for out in outs]


def _unless_zero(op: Op, given: Any, members: Sequence[Any], backend: str) -> list[Any]:
    """A linear Op on other members, some of which may be symbolic zeros."""
    given, zeros = given._replace(members=members), [isinstance(member, ad.Zero) for member in members]
    return grouped(op, given, zeros, lambda zero, given: given.members if zero else bind(op, given, backend))


@functools.partial(jax.jit, static_argnums=0)
def _differentiable(op: Op, given: Any) -> Any:
    return op.differentiable(given)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, tree: Any, backend: str, uses_backward: bool
) -> Any:
    if uses_backward:
        results, along = _with_tangents(op, backend, [tree.unflatten(primals)], tangents)
        return jax.tree.leaves(results), jax.tree.leaves(along)
    if not op.linear:  # Only higher derivatives come here.
        along = [ad.instantiate_zeros(tangent) for tangent in tangents]
        return jax.jvp(lambda *leaves: jax.tree.leaves(op.portable(tree.unflatten(leaves))), list(primals), along)
    given = tree.unflatten(primals)
    count = len(given.members)
    outs = _unless_zero(op, given, tangents[:count], backend)
    if moving := {at: each for at, each in enumerate(tangents) if at >= count and not isinstance(each, ad.Zero)}:

        def moved(values: dict[int, jax.Array]) -> Any:
            return _differentiable(op, tree.unflatten([values.get(at, each) for at, each in enumerate(primals)]))

        _, terms = jax.jvp(moved, [{at: primals[at] for at in moving}], [moving])
        outs = [term if isinstance(out, ad.Zero) else out + term for out, term in zip(outs, terms, strict=True)]
    return bind(op, given, backend), outs


def _transpose(grads: Sequence[Any], *operands: Any, op: Op, tree: Any, backend: str, **_: Any) -> list[Any]:
    found = _unless_zero(op.transposed(), tree.unflatten(operands), grads, backend)
    return [found[index] if ad.is_undefined_primal(operand) else None for index, operand in enumerate(operands)]


def _batch(
    axis: Any,
    leaves: Sequence[Any],
    dims: Sequence[int | None],
    *,
    op: Op,
    tree: Any,
    backend: str,
    uses_backward: bool,
) -> Any:
    def run(is_mapped: bool, given: Any) -> Any:
        chosen, operands = op.mapped(given) if is_mapped else (op, jax.tree.map(lambda each: each.array, given))
        return _on_mesh(_with_backward if uses_backward else bind, chosen, operands, backend)

    given = tree.unflatten([Batched(leaf, dim, axis) for leaf, dim in zip(leaves, dims, strict=True)])
    mapped = [any(leaf.dim is not None for leaf in jax.tree.leaves(each)) for each in apart(op, given)]
    results = grouped(op, given, mapped, run)
    pairs = zip(mapped, results if op.per_member else [results], strict=True)
    return jax.tree.leaves(results), [0 if each else None for each, outs in pairs for _ in jax.tree.leaves(outs)]


op_p.def_abstract_eval(_abstract)
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.fancy_primitive_batchers[op_p] = _batch


@jax.custom_jvp
def attached(value: jax.Array, anchor: jax.Array) -> jax.Array:
    """`value`, whose gradient also goes to `anchor`. A compiler never computes the anchor."""
    return value


@functools.partial(attached.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> Any:
    """Zeros that were added would be saved for the backward pass."""
    moving = [each for each in tangents if not isinstance(each, SymbolicZero)]
    return attached(*primals), functools.reduce(jax.lax.add, moving) if moving else tangents[0]
