"""Runs an op on this rank's tensors: its kernel, or what stands in for it."""

import torch

from torch_rope._runtime import compat, compiled_writes, mutation, operators
from torch_rope._runtime.op import Given, Op, Tensors, decode, flatten


def run(op: Op[Given], given: Given, backend: str) -> Tensors:
    uses_kernel = op.uses_kernel(given, backend)
    if op.overwrites:
        mutation.refuse(op, given)
        # Transforms, exports and other tracers follow only torch's own writes.
        can_write = compat.has_memory(flatten(given)) or compiled_writes.can_record(op, given)
        uses_kernel &= can_write and not compat.transforms_active()
    if uses_kernel:
        return operators.kernel(op, given)
    with compat.without_autocast(flatten(given)[0].device):
        return op.fallback(given, backend)


def run_text(tensors: Tensors, text: str, backend: str) -> list[torch.Tensor]:
    op = decode(text)
    return list(run(op, op.operands(tensors), backend))
