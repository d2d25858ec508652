"""An op that overwrites one tensor, in a form that any tracer follows: the tensor is assigned a copy that was written.

This serves where `compiled_writes` cannot. Inductor skips the copy wherever it would for `target[index] = rows`.
"""

from typing import Any

import torch

from torch_rope._runtime import calls, compat, compiled_writes
from torch_rope._runtime.op import LIBRARY, TAGS, Op, Tensors, flatten


def record(op: Op[Any], given: Any) -> None:
    """The op must have no results."""
    operators, (target, *others) = torch.ops.rope_kernels, flatten(given)
    compat.run_in_place(operators._written.default, operators._written_.default, operators._write.default)
    allocated = compiled_writes.as_allocated(target)
    allocated.copy_(operators._written(allocated, target.dtype, others, calls.text(op, given)))


def _like(target: torch.Tensor, *_: Any) -> torch.Tensor:
    return target.new_empty_strided(target.shape, target.stride())


def _write(target: torch.Tensor, dtype: torch.dtype, others: Tensors, text: str) -> None:
    compiled_writes.launch([target.view(dtype)], others, [], text)


def _written(target: torch.Tensor, dtype: torch.dtype, others: Tensors, text: str) -> torch.Tensor:
    copy = _like(target).copy_(target)
    _write(copy, dtype, others, text)
    return copy


_REST = "ScalarType dtype, Tensor[] others, str op"
LIBRARY.define(f"_write(Tensor(a!) target, {_REST}) -> ()")
LIBRARY.define(f"_written(Tensor target, {_REST}) -> Tensor", tags=TAGS)
LIBRARY.define(f"_written_(Tensor(a!) target, {_REST}) -> Tensor(a!)")
LIBRARY.impl("_write", _write, "CompositeExplicitAutograd")
LIBRARY.impl("_written", _written, "CompositeExplicitAutograd")
torch.library.register_fake("rope_kernels::_write", lambda *_: None, lib=LIBRARY)
torch.library.register_fake("rope_kernels::_written", _like, lib=LIBRARY)
torch.library.register_fake("rope_kernels::_written_", lambda target, *_: target, lib=LIBRARY)
