"""Calls that differ from an earlier one only in their tensors' values.

In eager decoding, checks, dispatch and planning take longer than the kernel, and their outcome is the same at every
step. So `launch` keeps each op's plan, and `repeatable` takes a whole call straight to it.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch

from shared_specs import MhcSpec, QkNorm, RopeSpec, Tables
from torch_rope._runtime import bounded, compat, mutation
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Op, Tensors, overwritten

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Repeat = Callable[[Sequence[Any], Tensors, Sequence[int]], Any]  # of the arguments, their tensors, and the addresses
_Finisher = Callable[[Sequence[Any], Tensors, Tensors], Any]

_CAPACITY = 4096
_LONGEST = 512  # entries of a signature, which a list of positions would otherwise grow without bound
_SETTINGS = frozenset([type(None), bool, int, float, MhcSpec])
_REFUSED = object()


class _Launch(NamedTuple):
    plan: Plan
    tensors: Tensors
    overwritten: int  # how many of the first tensors
    outs: Tensors


class _Shortcut(NamedTuple):
    function: Callable[..., Any]


_plans = dict[Hashable, tuple[Plan, int]]()
_repeats = dict[Hashable, _Repeat | _Shortcut]()
_launches: ContextVar[list[Any] | None] = ContextVar("launches", default=None)  # of the call being learned


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    bounded.remember(cache, key, value, _CAPACITY)


def launch(op: Op[Any], tensors: Tensors, outs: Tensors = ()) -> list[torch.Tensor]:
    """Launches the kernel on tensors that have memory. It makes the results, unless they are given as `outs`."""
    every = [*tensors, *outs]
    addresses = [each.data_ptr() for each in every]
    key = op, *[(x.shape, x.stride(), x.dtype, x.device, at % 16) for x, at in zip(every, addresses, strict=True)]
    if (found := _plans.get(key)) is None:
        given, plan = op.operands(tensors), Plan(every)
        results = plan.tensors[len(tensors) :] or [plan.result(out) for out in op.outputs(given)]
        op.kernel(plan, op.operands(plan.tensors[: len(tensors)]), results)
        _remember(_plans, key, found := (plan, len(overwritten(op, given))))
    plan, count = found
    made = plan(every, addresses)
    if count:
        torch.autograd.graph.increment_version(every[:count])
    if (launches := _launches.get()) is not None:
        launches.append(_Launch(plan, every, count, made))
    return made


def repeatable(function: _Function) -> _Function:
    """For a function whose every step follows from its settings and its tensors' geometry.

    If a call does no more than launch one op on its arguments and return the results, perhaps with arguments or
    views of its first operand, then later ones do only that.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compat.is_watched() or _launches.get() is not None:
            return function(*args, **kwargs)
        values, signature, tensors, addresses = (*args, *kwargs.values()), [function, len(args), *kwargs], [], []  # type: ignore[var-annotated]
        if not _describe(values, signature, tensors, addresses):
            return function(*args, **kwargs)
        if tensors and compat.is_any_autocast():  # It changes the dtype of a product.
            signature.append(compat.autocast_dtype(tensors[0].device))
        if (repeat := _repeats.get(key := tuple(signature))) is not None:
            if isinstance(repeat, _Shortcut):
                return repeat.function(*args, **kwargs)
            result = repeat(values, tensors, addresses)
            return function(*args, **kwargs) if result is _REFUSED else result
        token = _launches.set(launches := list[Any]())
        try:
            result = function(*args, **kwargs)
        finally:
            _launches.reset(token)
        if launches and isinstance(launches[0], _Shortcut):
            _remember(_repeats, key, launches[0])
        elif len(set(addresses)) == len(addresses):  # Otherwise there is no telling which argument the kernel took.
            learned = _learn(launches, values, dict(zip(addresses, tensors, strict=True)), result)
            _remember(_repeats, key, learned or (lambda *_: _REFUSED))
        return result

    # Dynamo counts its recompiles for each code object, and would give all of these functions one allowance.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(call))


def is_learning() -> bool:
    """Whether the `repeatable` call that is running will be remembered."""
    return not torch.compiler.is_compiling() and _launches.get() is not None


def next_time(function: Callable[..., Any]) -> None:
    """Has later calls like the one that `is_learning` go to `function`, which takes the same arguments unchecked."""
    cast(list[Any], _launches.get()).append(_Shortcut(function))


def _describe(values: Sequence[Any], signature: list[Any], tensors: list[torch.Tensor], addresses: list[int]) -> bool:
    """Adds to the three lists. False if the call has to go the long way."""
    for value in values:
        kind = type(value)
        if kind is str:
            signature.append(value)
        elif kind in compat.PLAIN:
            if compat.is_cpp_fake(value):
                return False
            try:
                address = value.data_ptr()
                signature += value.shape, value.stride(), value.dtype, value.device, address % 16
            except RuntimeError:  # It is sparse or nested.
                return False
            if not address or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                return False
            tensors.append(value)
            addresses.append(address)
        elif kind is RopeSpec:
            signature.append(value._keys)
        elif kind is Tables:
            signature.append(value._form)
            if not _describe(value._tables, signature, tensors, addresses):
                return False
        elif kind is QkNorm:
            signature += kind, value.eps, value.zero_centered, value.across_heads
            if not _describe((value.q_weight, value.k_weight), signature, tensors, addresses):
                return False
        elif kind in _SETTINGS:
            signature += kind, value
        elif isinstance(value, (tuple, list)) and len(signature) + len(value) < _LONGEST:
            signature += kind, len(value)
            if not _describe(value, signature, tensors, addresses):
                return False
        else:
            return False
    return True


def _learn(launches: list[_Launch], values: Sequence[Any], at: dict[int, torch.Tensor], result: Any) -> _Repeat | None:
    """A plan takes addresses, so it can have an argument wherever the op had a view that starts with it."""
    if len(launches) != 1:
        return None
    plan, taken, count, made = launches[0]
    if not all(each.data_ptr() in at and at[each.data_ptr()].dtype == each.dtype for each in taken):
        return None
    places = [list(at).index(each.data_ptr()) for each in taken]
    if len(set(places)) != len(at):  # The host may have read the values of the others.
        return None
    reordered = places != list(range(len(at)))
    allows = mutation.permission(taken, count) if count else None
    if (finish := _finisher(result, values, made, taken)) is None:
        return None

    def repeat(values: Sequence[Any], tensors: Tensors, addresses: Sequence[int]) -> Any:
        if reordered:
            tensors, addresses = [tensors[place] for place in places], [addresses[place] for place in places]
        if allows is not None:
            if not allows(tensors, addresses):
                return _REFUSED
            torch.autograd.graph.increment_version(tensors[:count])
        return finish(values, plan(tensors, addresses), tensors)

    return repeat


def _finisher(result: Any, values: Sequence[Any], made: Tensors, taken: Tensors) -> _Finisher | None:
    """What makes a result like this one from a call's arguments, the kernel's results and the kernel's operands."""
    if result is None:
        return lambda values, made, taken: None
    for place, value in enumerate(values):
        if value is result:
            return lambda values, made, taken: values[place]
    for place, value in enumerate(made):
        if value is result:
            return lambda values, made, taken: made[place]
    if isinstance(result, torch.Tensor):
        if result.dtype != taken[0].dtype or not _shares(result, taken[0]):
            return None
        shape, strides, offset = result.shape, result.stride(), result.storage_offset() - taken[0].storage_offset()
        return lambda values, made, taken: taken[0].as_strided(shape, strides, taken[0].storage_offset() + offset)
    if not isinstance(result, (tuple, list)):
        return None
    build = getattr(type(result), "_make", type(result))
    if list(map(id, result)) == list(map(id, made)):
        return lambda values, made, taken: build(made)
    parts: list[Any] = [_finisher(each, values, made, taken) for each in result]
    return None if None in parts else lambda values, made, taken: build([part(values, made, taken) for part in parts])


def _shares(x: torch.Tensor, other: torch.Tensor) -> bool:
    return x.untyped_storage() is other.untyped_storage()
