"""Calls that differ from an earlier one only in their tensors' values.

In eager mode, checks, dispatch and planning take longer than a small kernel, and their outcome is the same at every
step. That outcome is a `Route`, and a `repeatable` function goes straight to the one that it took before.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch

from shared_specs import MhcSpec, QkNorm, RopeSpec, Tables
from shared_specs._tables import Form
from torch_rope._runtime import bounded, compat
from torch_rope._runtime.calls import Call
from torch_rope._runtime.op import Op, Tensors, is_tracked

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Repeat = Callable[[Sequence[Any], Tensors], Any]  # of the arguments, and the tensors in them
_Finisher = Callable[[Sequence[Any], Tensors, Tensors], Any]  # of those, and the route's results

_CAPACITY = 4096
_LONGEST = 512  # entries of a signature, which a list of positions would otherwise grow without bound
_SETTINGS = frozenset([type(None), bool, int, float, MhcSpec, Form, Call])
# For each value that holds tensors, what gets all its fields.
_FIELDS = {kind: operator.attrgetter(*[each.name for each in dataclasses.fields(kind)]) for kind in (QkNorm, Tables)}


class Route(NamedTuple):
    """What runs one op, on any tensors of one geometry that autograd tracks alike."""

    run: Callable[[Tensors], Tensors]
    by_address: bool = False  # whether it takes, for any tensor, another that starts at the same place
    is_kernel: bool = True


class _Taken(NamedTuple):
    route: Route
    tensors: Tensors
    results: Tensors


@dataclasses.dataclass
class _Lesson:
    """What the first call of a kind has done."""

    taken: list[_Taken] = dataclasses.field(default_factory=list)
    has_read_values: bool = False
    unused: list[torch.Tensor] = dataclasses.field(default_factory=list)


_repeats: dict[Hashable, _Repeat | None] = {}  # None for calls that have to go the long way
_lesson: ContextVar[_Lesson | None] = ContextVar("lesson", default=None)


def take(route: Route, tensors: Tensors) -> Tensors:
    """Runs it, and tells the call that is being learned."""
    if (lesson := _lesson.get()) is None:
        return route.run(tensors)
    results = _within(None, route.run, tensors)
    lesson.taken.append(_Taken(route, tensors, results))
    return results


def note_values_read() -> None:
    """A check has looked at a tensor on the CPU, and later calls need that too. A kernel there is only a test."""
    if (lesson := _lesson.get()) is not None:
        lesson.has_read_values = True


def note_unused(tensor: torch.Tensor) -> None:
    """The call is given this tensor, and needs only its geometry."""
    if not torch.compiler.is_compiling() and (lesson := _lesson.get()) is not None:
        lesson.unused.append(tensor)


def _within(lesson: _Lesson | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _lesson.set(lesson)
    try:
        return function(*args, **kwargs)
    finally:
        _lesson.reset(token)


def repeatable(function: _Function) -> _Function:
    """For a function whose every step follows from its settings and its tensors' geometry.

    If a call does no more than take one route with its arguments, and return some of those and of the results, then
    later ones do only that.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compat.is_watched() or _lesson.get() is not None:
            return function(*args, **kwargs)
        values = (*args, *kwargs.values())
        signature = [function, torch.is_grad_enabled(), len(args), *kwargs]
        tensors: list[torch.Tensor] = []
        if not _describe(values, signature, tensors):
            return function(*args, **kwargs)
        if tensors and compat.is_any_autocast():  # It changes the dtype of a product.
            signature.append(compat.autocast_dtype(tensors[0].device))
        key = tuple(signature)
        repeat = _repeats.get(key)
        if repeat is None and (sharing := _sharing(tensors)):
            key += sharing
            repeat = _repeats.get(key)
        if repeat is not None:
            return repeat(values, tensors)
        if key in _repeats:
            return function(*args, **kwargs)
        result = _within(lesson := _Lesson(), function, *args, **kwargs)
        bounded.remember(_repeats, key, _learned(lesson, values, tensors, result), _CAPACITY)
        return result

    # Dynamo counts its recompiles for each code object, and would give all of these functions one allowance.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(call))


def _describe(values: Sequence[Any], signature: list[Any], tensors: list[torch.Tensor]) -> bool:
    """Adds to the two lists. False if the call has to go the long way."""
    for value in values:
        kind = type(value)
        if kind is str:
            signature.append(value)
        elif kind in compat.PLAIN:
            if compat.is_cpp_fake(value):
                return False
            try:
                address = value.data_ptr()
                signature += value.shape, value.stride(), value.dtype, value.device, address % 16, value.requires_grad
            except RuntimeError:  # It is sparse or nested.
                return False
            if not address or value.is_neg():
                return False
            tensors.append(value)
        elif kind in _SETTINGS:
            signature += kind, value
        elif kind is RopeSpec:
            signature.append(value._keys)
        elif kind in _FIELDS:
            signature.append(kind)
            if not _describe(_FIELDS[kind](value), signature, tensors):
                return False
        elif isinstance(value, (tuple, list)) and len(signature) + len(value) < _LONGEST:
            signature += kind, len(value)
            if not _describe(value, signature, tensors):
                return False
        elif isinstance(value, Op):
            signature.append(value)
        else:
            return False
    return True


def _sharing(tensors: Tensors) -> tuple[Any, ...]:
    """Which tensors are one, or start together. Such a call teaches nothing about calls where they are apart."""
    starts, objects = [each.data_ptr() for each in tensors], list(map(id, tensors))
    return () if len(set(starts)) == len(starts) else (*map(starts.index, starts), *map(objects.index, objects))


def _learned(lesson: _Lesson, values: Sequence[Any], tensors: Tensors, result: Any) -> _Repeat | None:
    if len(lesson.taken) != 1:
        return None
    route, taken, results = lesson.taken[0]
    if lesson.has_read_values and not route.is_kernel:
        return None
    pick = _picker(taken, tensors, lesson.unused, route.by_address)
    finish = _finisher(result, values, tensors, results)
    if pick is None or finish is None:
        return None
    run = route.run
    return lambda values, tensors: finish(values, tensors, run(pick(tensors)))


def _picker(taken: Tensors, tensors: Tensors, unused: Tensors, by_address: bool) -> Callable[[Tensors], Tensors] | None:
    """What makes a route's tensors from a call's, if each was one of those or a view that starts with it."""
    starts = {(each.data_ptr(), each.dtype): place for place, each in enumerate(tensors)}
    objects = {id(each): place for place, each in enumerate(tensors)}
    places: list[Any] = [objects.get(id(each), starts.get((each.data_ptr(), each.dtype))) for each in taken]
    # The host may have read the values of one that is left over.
    if {*places, *[objects.get(id(each)) for each in unused]} != set(objects.values()):
        return None
    views = {}
    for at, (each, place) in enumerate(zip(taken, places, strict=True)):
        if each is not tensors[place] and not by_address:
            if is_tracked([each, tensors[place]]):
                return None
            views[at] = each.shape, each.stride()

    def pick(tensors: Tensors) -> Tensors:
        picked = [tensors[place] for place in places]
        for at, geometry in views.items():
            picked[at] = picked[at].as_strided(*geometry)
        return picked

    return pick if views or places != list(range(len(tensors))) else tuple


def _finisher(result: Any, values: Sequence[Any], tensors: Tensors, results: Tensors) -> _Finisher | None:
    """What makes a result like this one from a call's arguments, the tensors in those, and a route's results."""
    if result is None:
        return lambda *_: None
    for source, candidates in enumerate((values, tensors, results)):
        for place, candidate in enumerate(candidates):
            if candidate is result:
                return lambda *sources: sources[source][place]
    if not isinstance(result, (tuple, list)):
        return None
    build = getattr(type(result), "_make", type(result))
    if list(map(id, result)) == list(map(id, results)):
        return lambda values, tensors, results: build(results)
    parts: list[Any] = [_finisher(each, values, tensors, results) for each in result]
    return None if None in parts else lambda *sources: build([part(*sources) for part in parts])
