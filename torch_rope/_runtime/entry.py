"""Where a checked call enters the runtime.

Dynamo cannot follow dispatch, with its caches, locks and warning. It records one call instead, which the
compiler's next stage opens up: into the kernel's operator, or into plain torch that it can fuse.
"""

from collections.abc import Sequence

import torch

from shared_specs import __version__
from shared_specs._values import choice
from torch_rope._runtime import backends, calls, compat, dispatch, places, sharding
from torch_rope._runtime.op import LIBRARY, Given, Op, Tensors, flatten, overwritten


def _run(tensors: Tensors, text: str, backend: str, version: str) -> list[torch.Tensor]:
    """The compiler's disk cache knows an operator by its arguments, so `version` keeps other releases' code out."""
    return dispatch.run_text(tensors, text, backend)


def _overwrite(
    targets: Tensors,
    others: Tensors,
    text: str,
    backend: str,
    version: str,
    offsets: Sequence[int] = (),
    wholes: Sequence[torch.Tensor | None] | None = None,
    numbers: Sequence[int] = (),
    key: str = "",
) -> list[torch.Tensor]:
    """As `_run`. `placing` and `tracing` add the last four arguments to the recorded call."""
    if wholes:
        places.note(targets, offsets, wholes, numbers, key)
    return dispatch.run_text([*targets, *others], text, backend)


LIBRARY.define("_run(Tensor[] tensors, str op, str backend, str version) -> Tensor[]")
LIBRARY.define(
    "_run_(Tensor(a!)[] targets, Tensor[] others, str op, str backend, str version, SymInt[] offsets=[], "
    'Tensor?[]? wholes=None, SymInt[] numbers=[], str key="") -> Tensor[]'
)
LIBRARY.impl("_run", _run, "CompositeImplicitAutograd")
LIBRARY.impl("_run_", _overwrite, "CompositeImplicitAutograd")


def run(op: Op[Given], given: Given, backend: str) -> Tensors:
    """The results of `op`, on the right backend."""
    choice("backend", backend, backends.BACKENDS)
    tensors = flatten(given)
    if sharding.among(tensors):
        return sharding.on_shards(op, given, lambda local: run(op, local, backend))
    if not torch.compiler.is_dynamo_compiling():
        return dispatch.run(op, given, backend)
    from torch_rope._runtime import placing, tracing

    text = calls.text(op, given)
    is_exporting = tracing.is_exporting()
    if op.overwrites and not is_exporting:
        tracing.watch_writes()
    # An operator cannot hold an `autograd.Function` under a transform, or a constant in an export.
    if is_exporting or compat.func_transforms():
        return tracing.run_text(tensors, text, backend)[1:]
    # Unlike an opaque function, an operator leaves the graph fit for the compiler's disk cache.
    if op.overwrites:
        targets = overwritten(op, given)
        outs = torch.ops.rope_kernels._run_(targets, tensors[len(targets) :], text, backend, __version__)
        placing.place_last_write()
        return outs
    return torch.ops.rope_kernels._run(tensors, text, backend, __version__)
