"""Runs an op on this rank's tensors: its kernel, or what stands in for it."""

import torch

from torch_rope._runtime import compat, mutation, operators
from torch_rope._runtime.op import Given, Op, Tensors, decode, flatten, overwritten


def run(op: Op[Given], given: Given, backend: str) -> Tensors:
    uses_kernel = op.uses_kernel(given, backend)
    if op.overwrites:
        mutation.refuse(op, given)
        # A transform follows only torch's own writes, and a lazily negated tensor holds the opposite of its values.
        uses_kernel &= not compat.transforms_active() and not any(x.is_neg() for x in overwritten(op, given))
    if uses_kernel:
        return operators.kernel(op, given)
    with compat.without_autocast(flatten(given)[0].device):
        return op.fallback(given, backend)


def run_text(tensors: Tensors, text: str, backend: str) -> list[torch.Tensor]:
    op = decode(text)
    return list(run(op, op.operands(tensors), backend))
