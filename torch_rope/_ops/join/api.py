"""`qkv.join`."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import QkNorm, RopeSpec, Tables, _members
from shared_specs._ops import join as join_rules
from shared_specs._ops import rotate as rotate_rules
from torch_rope._ops.heads.api import rms_norm_apply
from torch_rope._ops.join.op import Join, Streams
from torch_rope._runtime import arguments, compat, entry, repeats, sharding
from torch_rope._runtime.op import flatten


@repeats.repeatable
def join(
    streams: Sequence[Sequence[torch.Tensor]],
    spec: Sequence[RopeSpec | Tables | None],
    positions: Sequence[Any] | None = None,
    *,
    norm: Sequence[QkNorm],
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Normalises and rotates the q and k of several streams, such as text and image, and joins them into one sequence.

    The kernel writes the q and k of each stream straight to their place, so only v is concatenated.

    Args:
        streams: A `(q, k, v)` in `layout` for each stream, in the order in which they join. Only their lengths differ.
        spec, positions: One entry for each stream, as in `apply`. A stream whose spec is None does not rotate.
        norm: One for each stream.

    Returns:
        q, k and v in `layout`.
    """
    found = join_rules.checked(streams, spec, positions, norm, layout, arguments.check_tensors, _zeros)
    keys = [str(rotate_rules.rotation_key(each.spec, False)) for each in found]
    sources = join_rules.check_rotations(found, layout, arguments.sources)
    given = Streams(streams, [_members.weights_of_attention(each) for each in norm], sources)
    if sharding.among(flatten(given)):  # A rank's share of the joined tokens is not its share of each stream.
        return join_rules.in_steps(found, rms_norm_apply, _concatenate, layout, backend=backend)
    op = Join(layout, tuple(keys), tuple([_members.of_attention(each, rotates=True) for each in norm]))
    q, k, v = entry.run(op, given, backend)
    return q, k, v


def _zeros(near: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=near.device)


def _concatenate(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    """Autocast would have `cat` refuse the 16-bit dtype that is not its own."""
    if torch.compiler.is_compiling():
        return torch.cat(parts, axis)
    with compat.without_autocast(parts[0].device):
        return torch.cat(parts, axis)
