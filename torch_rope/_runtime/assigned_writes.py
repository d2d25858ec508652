"""An op that overwrites one tensor, in a form that any tracer follows: the tensor is assigned a copy that was written.

This serves where `compiled_writes` cannot. Inductor skips the copy for a whole input, but not for a view of one, so a
view is written as a part of its whole.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_rope._runtime import calls, compiled_writes, overlap, places
from torch_rope._runtime.op import LIBRARY, TAGS, Op, flatten, is_tracked


def record(op: Op[Any], given: Any) -> None:
    """The op must have no results."""
    from torch_rope._runtime.compat import inductor

    operators, (target, *others) = torch.ops.rope_kernels, flatten(given)
    inductor.run_in_place(operators._written.default, operators._written_.default, operators._write.default)
    place = places.of(target)
    if place is None or is_tracked([place.whole]) or overlap.repeats_memory(place.whole):
        place = places.Place(target, 0, target.stride(), target.stride())
    where = (target.dtype, place.offset, target.shape, place.strides)
    text = calls.text(op, given) + places.comment(target)
    place.whole.copy_(operators._written(place.whole, place.whole_strides, *where, others, text))


def _like(whole: torch.Tensor, whole_strides: Sequence[int], *_: Any) -> torch.Tensor:
    return whole.new_empty_strided(whole.shape, whole_strides)


def _write(whole: torch.Tensor, whole_strides: Sequence[int], *rest: Any) -> None:
    *where, others, text = rest
    if places.has_strides(whole, whole_strides):
        compiled_writes.launch([places.view(whole, *where)], others, [], text)
    else:  # It is no longer the input, but a copy that the compiler laid out anew.
        whole.copy_(_written(whole, whole_strides, *rest))


def _written(whole: torch.Tensor, whole_strides: Sequence[int], *rest: Any) -> torch.Tensor:
    copy = _like(whole, whole_strides).copy_(whole)
    _write(copy, whole_strides, *rest)
    return copy


_REST = (
    "SymInt[] whole_strides, ScalarType dtype, SymInt offset, SymInt[] shape, SymInt[] strides, Tensor[] others, str op"
)
LIBRARY.define(f"_write(Tensor(a!) whole, {_REST}) -> ()")
LIBRARY.define(f"_written(Tensor whole, {_REST}) -> Tensor", tags=TAGS)
LIBRARY.define(f"_written_(Tensor(a!) whole, {_REST}) -> Tensor(a!)")
LIBRARY.impl("_write", _write, "CompositeExplicitAutograd")
LIBRARY.impl("_written", _written, "CompositeExplicitAutograd")
torch.library.register_fake("rope_kernels::_write", lambda *_: None, lib=LIBRARY)
torch.library.register_fake("rope_kernels::_written", _like, lib=LIBRARY)
torch.library.register_fake("rope_kernels::_written_", lambda whole, *_: whole, lib=LIBRARY)
