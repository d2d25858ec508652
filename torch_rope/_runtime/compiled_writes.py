"""An op that overwrites, as a call that torch.compile runs in place.

Given a view to write to, the compiler rebuilds it from the offset that it had while tracing, and so writes to the wrong
place in an argument that starts inside its storage. So the operator takes the tensors that were viewed, and where each
view lies relative to its own. Those must be dense from the start of their storage, or Inductor copies them wrongly.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from shared_specs._backends import warn_once
from shared_specs._checks import dtype_name
from torch_rope._runtime import calls, compat, mutation, overlap, plans, repeats
from torch_rope._runtime.calls import Call
from torch_rope._runtime.op import LIBRARY, TAGS, Op, Tensors, flatten, overwritten

# For a traced view whose dtype is another than that of its memory, the tensor that it was made from.
_allocations = WeakTensorKeyDictionary()


def note_allocations(targets: Tensors, allocations: Tensors) -> None:
    for x, allocation in zip(targets, allocations, strict=True):
        if allocation is not x:
            _allocations[x] = allocation


def as_allocated(x: torch.Tensor) -> torch.Tensor:
    """The same elements, as the tensor that they are a view of if possible. A write to a view of that copies it."""
    allocation = _allocations.get(x, x)
    if allocation.itemsize == x.itemsize and _geometry(allocation) == _geometry(x):
        x = allocation
    if x in _allocations or ((base := compat.compiled_base(x)) is not None and base is not x):
        warn_once(
            "rope-kernels cannot keep torch.compile from copying a cache at each step: it is cut from a larger tensor "
            "outside the compiled function, and cut or viewed again inside. Do both in the same place."
        )
    return x


def _geometry(x: torch.Tensor) -> list[tuple[int, ...]]:
    return [compat.examples(sizes) for sizes in (x.shape, x.stride(), [x.storage_offset()])]


def _base(x: torch.Tensor) -> Any:
    return compat.compiled_base(_allocations.get(x, x))


def can_record(op: Op[Any], given: Any) -> bool:
    pairs = [(x, _base(x)) for x in overwritten(op, given)]
    return all(base is not None and _is_dense(base) and _offset(x, base) is not None for x, base in pairs)


def _offset(x: torch.Tensor, base: torch.Tensor) -> Any:
    """In whole strides of `base`, or None. Inductor would read a view's own symbolic offset from a copy, and get 0."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if isinstance(offset := x.storage_offset(), int):
        return offset
    (rest,), steps, found = compat.examples([offset]), compat.examples(base.stride()), 0
    for dim in sorted((dim for dim, step in enumerate(steps) if step), key=lambda dim: -steps[dim]):
        count, rest = divmod(rest, steps[dim])
        found += count * base.stride(dim)
    return found if statically_known_true(found == offset) else None


def _is_dense(base: torch.Tensor) -> bool:
    shape, strides, (offset,) = _geometry(base)
    return offset == 0 and overlap.span(shape, strides) == math.prod(shape) and not overlap.repeats_memory(base)


def record(op: Op[Any], given: Any) -> Tensors:
    """The results are made here, because the compiler reuses the memory only of an operator that returns no list."""
    targets, outs = overwritten(op, given), op.outputs(given)
    bases: dict[int, Any] = {}
    views = []
    for x in targets:
        base = bases.setdefault(storage := compat.storage_number(x), _base(x))
        views += [list(bases).index(storage), x.ndim, _offset(x, base), *x.shape, *x.stride(), *base.stride()]
    dtypes, others = " ".join(map(dtype_name, targets)), flatten(given)[len(targets) :]
    torch.ops.rope_kernels._overwrite([*bases.values()], views, dtypes, others, outs, calls.text(op, given))
    torch.autograd.graph.increment_version(targets)
    return outs


def _overwrite(bases: Tensors, views: Sequence[int], dtypes: str, others: Tensors, outs: Tensors, text: str) -> None:
    numbers, targets = iter(views), []
    for name in dtypes.split():
        base, ndim, offset = bases[next(numbers)], next(numbers), next(numbers)
        shape, strides, expected = ([next(numbers) for _ in range(count)] for count in (ndim, ndim, base.ndim))
        if any(size > 1 and a != b for size, a, b in zip(base.shape, base.stride(), expected, strict=True)):
            raise RuntimeError("the compiler changed the strides of a tensor that is overwritten; use inplace=False")
        if base.dtype != (dtype := getattr(torch, name)):
            base = base.as_strided([base.nbytes // dtype.itemsize * dtype.itemsize // base.itemsize], [1]).view(dtype)
        targets.append(base.as_strided(shape, strides, base.storage_offset() + offset))
    launch(targets, others, outs, text)


@repeats.repeatable
def launch(targets: Tensors, others: Tensors, outs: Tensors, text: str) -> None:
    call, operands = calls.decode(text), [*targets, *others]
    checked = functools.partial(_launch_checked, call, len(targets), len(operands))
    repeats.take(plans.guarded(call, operands, outs, checked), [*operands, *outs])


def _launch_checked(call: Call, targets: int, operands: int, tensors: Tensors) -> Tensors:
    """The compiler drops a clone that it takes for needless, as that of `write(q, k, k.clone(), inplace=True)`."""
    given, outs = list(tensors[:operands]), tensors[operands:]
    for at in range(targets, operands):
        if any(overlap.share_memory(given[at], target, real=True) for target in given[:targets]):
            given[at] = given[at].clone()
    mutation.refuse_overlap(call.op, call.operands(given))
    return plans.route(call, given, outs).run([*given, *outs])


_SCHEMA = "_overwrite(Tensor(a!)[] bases, SymInt[] views, str dtypes, Tensor[] others, Tensor(b!)[] outs, str op) -> ()"
LIBRARY.define(_SCHEMA, tags=TAGS)
LIBRARY.impl("_overwrite", torch.library.fallthrough_kernel, "Autograd")
LIBRARY.impl("_overwrite", _overwrite, "CompositeExplicitAutograd")
torch.library.register_fake("rope_kernels::_overwrite", lambda *_: None, lib=LIBRARY)
