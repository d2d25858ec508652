"""Runs an op on this rank's tensors: its kernel, or what stands in for it."""

import functools

import torch

from torch_rope._runtime import announcing, calls, compat, compiled_writes, mutation, operators, repeats
from torch_rope._runtime.calls import Call
from torch_rope._runtime.op import Given, Op, Tensors, flatten, overwritten
from torch_rope._runtime.repeats import Route


@repeats.repeatable
def run(op: Op[Given], given: Given, backend: str) -> Tensors:
    tensors = flatten(given)
    uses_kernel = op.uses_kernel(given, backend)
    if op.overwrites:  # Transforms, exports and other tracers follow only torch's own writes.
        can_write = compat.has_memory(tensors) or compiled_writes.can_record(op, given)
        uses_kernel &= can_write and not compat.transforms_active()
    if uses_kernel:
        return operators.kernel(op, given)
    return repeats.take(Route(functools.partial(_fallback, Call.of(op, given), backend), is_kernel=False), tensors)


def _fallback(call: Call, backend: str, tensors: Tensors) -> Tensors:
    op, given = call.op, call.operands(tensors)
    if op.overwrites:
        mutation.refuse(op, given)
        announcing.announce(overwritten(op, given), backend)
    with compat.without_autocast(tensors[0].device):
        return op.fallback(given, backend)


def run_text(tensors: Tensors, text: str, backend: str) -> list[torch.Tensor]:
    call = calls.decode(text)
    return list(run(call.op, call.operands(tensors), backend))
