"""Tells Inductor that one of torch's own assignments stands in for a kernel, so that it gets the same care.

The operator does nothing. `compat.versions` reads it and takes it out, so the assignment still fuses with its value.
No other compiler sees it.
"""

import torch

from torch_rope._runtime import compat, places
from torch_rope._runtime.op import LIBRARY, Tensors, is_tracked


def announce(targets: Tensors) -> None:
    """Marks the targets as about to be assigned. Not a tracked one: as an input, that is written outside the graph."""
    for x in targets if compat.is_for_inductor() else ():
        if not is_tracked([inner := compat.unwrapped(x)]):
            for part in filter(compat.is_functional, compat.parts(inner)):
                torch.ops.rope_kernels._announce(part, places.comment(x))


def _trace(target: torch.Tensor, comment: str) -> None:
    """Prepares Inductor. `announce` cannot: a backward pass may be compiled after a forward one came from the disk."""
    from torch_rope._runtime.compat import inductor

    inductor.add_announcer(torch.ops.rope_kernels._announce.default)


LIBRARY.define("_announce(Tensor target, str comment) -> ()")
LIBRARY.impl("_announce", torch.library.fallthrough_kernel, "Autograd")
LIBRARY.impl("_announce", lambda *_: None, "CompositeExplicitAutograd")
torch.library.register_fake("rope_kernels::_announce", _trace, lib=LIBRARY)
torch.fx.node.has_side_effect(torch.ops.rope_kernels._announce.default)
