"""An op that overwrites, as a call that torch.compile runs in place.

Given a view to write to, the compiler rebuilds it from the offset that it had while tracing, and so writes to the wrong
place in an argument that starts inside its storage. So the operator takes the tensors that were viewed, and where each
view lies relative to its own. Those must be dense from the start of their storage, or Inductor copies them wrongly.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shared_specs._checks import dtype_name
from torch_rope._runtime import calls, compat, mutation, overlap, places, plans, repeats
from torch_rope._runtime.calls import Call
from torch_rope._runtime.op import LIBRARY, TAGS, Op, Tensors, flatten, overwritten


def _base(x: torch.Tensor) -> Any:
    place = places.of(x)
    return compat.compiled_base(x if place is None or place.whole.dtype == x.dtype else place.whole)


def can_record(op: Op[Any], given: Any) -> bool:
    pairs = [(x, _base(x)) for x in overwritten(op, given)]
    return all(
        base is not None and overlap.is_dense(base) and places.storage_offset(x) is not None for x, base in pairs
    )


def record(op: Op[Any], given: Any) -> Tensors:
    """The results are made here, because the compiler reuses the memory only of an operator that returns no list."""
    from torch_rope._runtime.compat import inductor

    inductor.add_writer(torch.ops.rope_kernels._overwrite.default)
    targets, outs = overwritten(op, given), op.outputs(given)
    bases: dict[int, Any] = {}
    views = []
    for x in targets:
        base = bases.setdefault(storage := compat.storage_number(x), _base(x))
        views += [list(bases).index(storage), x.ndim, places.storage_offset(x), *x.shape, *x.stride(), *base.stride()]
    dtypes, others = " ".join(map(dtype_name, targets)), flatten(given)[len(targets) :]
    text = calls.text(op, given) + places.comment(targets[0])
    torch.ops.rope_kernels._overwrite([*bases.values()], views, dtypes, others, outs, text)
    torch.autograd.graph.increment_version(targets)
    return outs


def _overwrite(bases: Tensors, views: Sequence[int], dtypes: str, others: Tensors, outs: Tensors, text: str) -> None:
    numbers, targets = iter(views), []
    for name in dtypes.split():
        base, ndim, offset = bases[next(numbers)], next(numbers), next(numbers)
        shape, strides, expected = ([next(numbers) for _ in range(count)] for count in (ndim, ndim, base.ndim))
        if not places.has_strides(base, expected):
            raise RuntimeError("the compiler changed the strides of a tensor that is overwritten; use inplace=False")
        targets.append(places.view(base, getattr(torch, name), offset, shape, strides))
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
