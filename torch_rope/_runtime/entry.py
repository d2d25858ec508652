"""Where checked arguments go in, in eager mode and under Dynamo.

Dynamo cannot follow dispatch, with its caches, locks and warning. It records one call instead, which the
compiler's next stage opens up: into the kernel's operator, or into plain torch that it can fuse.
"""

from typing import Any

import torch

from shared_specs._values import choice
from torch_rope._ops.rotate import op as _ops
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import mutation as _inplace
from torch_rope._runtime import op as _fusion

_ARGUMENTS = "Tensor[] sources, str key, str layout, str backend"
_library = torch.library.Library("rope_kernels", "FRAGMENT")
_library.define(f"_apply(Tensor[] xs, {_ARGUMENTS}) -> Tensor[]")
_library.define(f"_apply_(Tensor(a!)[] xs, {_ARGUMENTS}) -> ()")
_library.define("_run(Tensor[] tensors, str step, str backend) -> Tensor[]")
_library.impl("_run", _fusion.run, "CompositeImplicitAutograd")
_library.impl("_apply", lambda *arguments: list(_ops.rotate(*arguments)), "CompositeImplicitAutograd")
_library.impl("_apply_", _inplace.rotate, "CompositeImplicitAutograd")


def _operators_serve() -> bool:
    """An operator cannot hold an `autograd.Function` under a transform, or a constant in an export."""
    return not (torch.compiler.is_exporting() or _compat.func_transforms())


def rotate(xs: Tensors, sources: Tensors, key: str, layout: str, backend: str, inplace: bool) -> Tensors:
    functional, overwrite = _ops.rotate, _inplace.rotate
    if torch.compiler.is_dynamo_compiling():
        if not _operators_serve():
            from torch_rope._runtime.opaque import functional, overwrite
        else:  # Unlike an opaque function, an operator leaves the graph fit for the compiler's disk cache.
            functional, overwrite = torch.ops.rope_kernels._apply, torch.ops.rope_kernels._apply_
    if not inplace:
        return functional(list(xs), list(sources), key, layout, backend)
    overwrite(list(xs), list(sources), key, layout, backend)
    return xs


def fused(step: type[_fusion.Step], settings: tuple[Any, ...], tensors: Tensors, backend: str) -> Tensors:
    choice("backend", backend, _dispatch.BACKENDS)
    run = _fusion.run
    if torch.compiler.is_dynamo_compiling():
        if not _operators_serve():
            from torch_rope._runtime.opaque import run
        else:
            run = torch.ops.rope_kernels._run
    return run(list(tensors), _fusion.encode(step, *settings), backend)
