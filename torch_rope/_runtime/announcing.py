"""Tells the compiler that one of torch's own assignments stands in for a kernel, so that it gets the same care.

The operator does nothing. `compat.versions` reads it and takes it out, so the assignment still fuses with its value.
"""

import torch

from torch_rope._runtime import compat, places
from torch_rope._runtime.op import LIBRARY, Tensors, is_tracked


def announce(targets: Tensors) -> None:
    """A tracked input needs none: torch overwrites that outside the compiled program."""
    for x in targets:
        if compat.is_compiled(inner := compat.unwrapped(x)) and not is_tracked([inner]):
            torch.ops.rope_kernels._announce(inner, places.comment(x))


def _trace(target: torch.Tensor, comment: str) -> None:
    """Here, since a backward pass may be compiled in a process that took its forward pass from the disk cache."""
    from torch_rope._runtime.compat import inductor

    inductor.add_announcer(torch.ops.rope_kernels._announce.default)


LIBRARY.define("_announce(Tensor target, str comment) -> ()")
LIBRARY.impl("_announce", torch.library.fallthrough_kernel, "Autograd")
LIBRARY.impl("_announce", lambda *_: None, "CompositeExplicitAutograd")
torch.library.register_fake("rope_kernels::_announce", _trace, lib=LIBRARY)
torch.fx.node.has_side_effect(torch.ops.rope_kernels._announce.default)
