"""Tells Inductor that one of torch's own assignments stands in for a kernel, so that it gets the same care.

The operator does nothing. `compat.versions` reads it and takes it out, so the assignment still fuses with its value.
An export holds it too, since that may go to Inductor later. No other compiler sees it.
"""

import torch

from torch_rope._runtime import backends, compat, places
from torch_rope._runtime.op import LIBRARY, Tensors, is_tracked


def announce(targets: Tensors, backend: str) -> None:
    """Marks the targets as about to be assigned."""
    for x in targets:
        for part in _at_risk(compat.unwrapped(x), backend):
            torch.ops.rope_kernels._announce(part, places.comment(x))


def _at_risk(x: torch.Tensor, backend: str) -> list[torch.Tensor]:
    if compat.is_recording_export():  # The portable backend promises torch's operators alone.
        return [x] if backend != backends.PORTABLE and compat.lies_in_a_recorded_input(x) else []
    if not compat.is_for_inductor() or is_tracked([x]):  # A tracked input is written outside the graph.
        return []
    return list(filter(compat.is_functional, compat.parts(x)))


def _trace(target: torch.Tensor, comment: str) -> None:
    """Prepares Inductor. `announce` cannot: a backward pass may be compiled after a forward one came from the disk."""
    from torch_rope._runtime.compat import inductor

    inductor.add_announcer(torch.ops.rope_kernels._announce.default)


LIBRARY.define("_announce(Tensor target, str comment) -> ()")
LIBRARY.impl("_announce", torch.library.fallthrough_kernel, "Autograd")
LIBRARY.impl("_announce", lambda *_: None, "CompositeExplicitAutograd")
torch.library.register_fake("rope_kernels::_announce", _trace, lib=LIBRARY)
torch.fx.node.has_side_effect(torch.ops.rope_kernels._announce.default)
