"""`Op`: what an operation declares. The runtime derives its derivatives, `vmap`, meshes and backends from that."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import batching

from shared_specs._backends import Obstacle

Labels = tuple[dict[str, Any], Any]
Gradients = dict[str, Any]


class Op:
    """A frozen dataclass of settings.

    Its methods are `given` the operands as a NamedTuple of arrays, trees of arrays and None. The results are any tree.
    """

    @property
    def linear(self) -> bool:
        """Whether the first operand is a tuple of `members`, and the results a list of a linear function of each.

        A result has the type of its member.
        """
        return False

    @property
    def per_member(self) -> tuple[str, ...]:
        """The operands that are tuples with an entry for each member. The results are then a list with one too.

        Members are sharded, mapped and given a backend one by one, and those that agree share a launch.
        """
        return ("members",) if self.linear else ()

    @property
    def saves(self) -> tuple[str, ...]:
        """The operands and results that `backward` needs. In their NamedTuples it finds the others as None.

        The results must be linear in the operands that are not saved.
        """
        return ()

    @property
    def overwrites(self) -> tuple[str, ...]:
        """The operands that become the results of the same names, in the same buffers if those are donated.

        `kernel` is given them as references to write to, and returns None in their place. There is no derivative.
        """
        return ()

    @property
    def unwritten(self) -> str:
        """The letters of `labels` that no write needs, so a mesh may split them though no target has them."""
        return ""

    def portable(self, given: Any) -> Any:
        """The results, in plain JAX."""
        raise NotImplementedError

    def kernel(self, given: Any, interpret: bool) -> Any:
        """No operand is empty. Import the kernel here: Pallas is slow to import, and missing from an old JAX."""
        raise NotImplementedError

    def obstacle(self, given: Any) -> Obstacle | None:
        """What keeps operands of these shapes and dtypes from the kernel."""
        return None

    def labels(self, given: Any) -> Labels:
        """How a mesh may split the work: the labels of each operand by name, and a tree of them like the results.

        A label has a letter for each dimension that may be split, and otherwise a dot. One array has every letter.
        """
        raise NotImplementedError

    def backward(self, saved: Any, results: Any, grads: Any, backend: str) -> Gradients:
        """The operands' gradients by name, made of plain JAX and other Ops. A linear Op has `transposed` instead.

        Those of the tables in `sources` are derived from `portable`, so with tables the Op saves all its operands.
        """
        raise self.no_derivative()

    def no_derivative(self) -> TypeError:
        return TypeError(f"{type(self).__name__} is not differentiable; use jax.lax.stop_gradient on its arguments")

    def transposed(self) -> "Op":
        raise NotImplementedError

    def differentiable(self, given: Any) -> Any:
        """What JAX differentiates for a linear Op's other operands. It may leave out terms that lack them."""
        return self.portable(given)

    def sliceable(self, given: Any) -> tuple[str, ...]:
        """The operands that `kernel` also takes as `Sliced`."""
        return ()

    def mapped(self, given: Any) -> tuple["Op", Any]:
        """From `Batched` operands, an Op and operands whose results have the dimension of `vmap` in front."""
        return _Mapped(self), jax.tree.map(Batched.in_front, given)

    def composed(self, given: Any, backend: str) -> Any:
        """An Op that has a backward pass of its own, but no kernel, binds other Ops here."""
        raise NotImplementedError

    @property
    def is_composed(self) -> bool:
        return type(self).composed is not Op.composed


@dataclass(frozen=True)
class Batched:
    """An array under `vmap`, which maps its dimension `dim`, or none."""

    array: Any
    dim: int | None
    axis: Any

    def in_front(self) -> jax.Array:
        return batching.bdim_at_front(self.array, self.dim, self.axis.size, self.axis.explicit_mesh_axis)


def _forwarded(name: str) -> Any:
    return property(lambda mapped: getattr(mapped.op, name))


@dataclass(frozen=True)
class _Mapped(Op):
    """`op`, with one more dimension in front of every array."""

    op: Op

    linear = _forwarded("linear")
    per_member = _forwarded("per_member")
    saves = _forwarded("saves")
    overwrites = _forwarded("overwrites")
    unwritten = _forwarded("unwritten")

    def portable(self, given: Any) -> Any:
        return jax.vmap(self.op.portable)(given)

    def kernel(self, given: Any, interpret: bool) -> Any:
        return jax.vmap(lambda each: self.op.kernel(each, interpret))(given)

    def obstacle(self, given: Any) -> Obstacle | None:
        return self.op.obstacle(_unmapped(given))

    def labels(self, given: Any) -> Labels:
        labels = self.op.labels(_unmapped(given))
        letter = min(set("zyxwvutsrqponm") - set("".join(jax.tree.leaves(labels))))
        return jax.tree.map(lambda label: letter + label, labels)

    def backward(self, saved: Any, results: Any, grads: Any, backend: str) -> Gradients:
        return jax.vmap(functools.partial(self.op.backward, backend=backend))(saved, results, grads)

    def no_derivative(self) -> TypeError:
        return self.op.no_derivative()

    def transposed(self) -> Op:
        return _Mapped(self.op.transposed())

    def differentiable(self, given: Any) -> Any:
        return jax.vmap(self.op.differentiable)(given)

    def sliceable(self, given: Any) -> tuple[str, ...]:
        return self.op.sliceable(_unmapped(given))


def _unmapped(given: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), given)


def labels_of(op: Op, given: Any) -> tuple[list[str], Any]:
    """The labels of the operands' leaves, and of the results. Every copy of an overwritten operand sees every write."""
    by_name, results = op.labels(given)
    labels = jax.tree.leaves(
        [_present(by_name[name], each) for name, each in given._asdict().items() if each is not None]
    )
    letters = set("".join(labels)) - set(op.unwritten)
    whole = {ord(letter): "." for name in op.overwrites for letter in letters - set(by_name[name])}
    return jax.tree.map(lambda label: label.translate(whole), (labels, results))


def _present(labels: Any, operand: Any) -> Any:
    """Without those of a tuple's entries that are None."""
    if type(operand) is not tuple:
        return labels
    return [label for label, each in zip(labels, operand, strict=True) if each is not None]


def apart(op: Op, given: Any) -> list[Any]:
    """The smallest calls that make up this one."""
    return [_of_members(op, given, [index]) for index in range(len(given.members))] if op.per_member else [given]


def _of_members(op: Op, given: Any, indices: Sequence[int]) -> Any:
    return given._replace(**{name: tuple(getattr(given, name)[index] for index in indices) for name in op.per_member})


def grouped(op: Op, given: Any, keys: Sequence[Hashable], run: Callable[[Any, Any], Any]) -> Any:
    """The results of `run(key, operands)`. `keys` has one for each call `apart`, and those with equal keys are one."""
    if not op.per_member:
        return run(keys[0], given)
    results: dict[int, Any] = {}
    for key in dict.fromkeys(keys):
        group = [index for index, each in enumerate(keys) if each == key]
        results.update(zip(group, run(key, _of_members(op, given, group)), strict=True))
    return [results[index] for index in range(len(keys))]
