"""Where a checked call enters the runtime.

Dynamo cannot follow dispatch, with its caches, locks and warning. It records one call instead, which the
compiler's next stage opens up: into the kernel's operator, or into plain torch that it can fuse.
"""

import torch

from shared_specs._values import choice
from torch_rope._runtime import backends, compat, dispatch, sharding
from torch_rope._runtime.op import LIBRARY, Given, Op, Tensors, flatten, overwritten

LIBRARY.define("_run(Tensor[] tensors, str op, str backend) -> Tensor[]")
LIBRARY.define("_run_(Tensor(a!)[] targets, Tensor[] others, str op, str backend) -> Tensor[]")
LIBRARY.impl("_run", dispatch.run_text, "CompositeImplicitAutograd")
LIBRARY.impl("_run_", lambda first, rest, *call: dispatch.run_text(first + rest, *call), "CompositeImplicitAutograd")


def run(op: Op[Given], given: Given, backend: str) -> Tensors:
    """The results of `op`, on the right backend."""
    choice("backend", backend, backends.BACKENDS)
    tensors = flatten(given)
    if sharding.among(tensors):
        return sharding.on_shards(op, given, lambda local: run(op, local, backend))
    if not torch.compiler.is_dynamo_compiling():
        return dispatch.run(op, given, backend)
    # An operator cannot hold an `autograd.Function` under a transform, or a constant in an export.
    if torch.compiler.is_exporting() or compat.func_transforms():
        from torch_rope._runtime import opaque

        return opaque.run_text(tensors, op.text, backend)[1:]
    # Unlike an opaque function, an operator leaves the graph fit for the compiler's disk cache.
    if op.overwrites:
        targets = overwritten(op, given)
        return torch.ops.rope_kernels._run_(targets, tensors[len(targets) :], op.text, backend)
    return torch.ops.rope_kernels._run(tensors, op.text, backend)
