"""`qkv.join`."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _layouts
from shared_specs._ops import join as join_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from torch_rope._ops.join.op import JoinStreams, Streams
from torch_rope._ops.qk_norm.api import rms_norm_apply
from torch_rope._ops.qk_norm.op import without_gain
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
    if repeats.is_learning() and all(each is not None for each in spec):
        repeats.next_time(_unchecked)
    xs, specs = [(each.q, each.k) for each in found], [each.spec for each in found]
    op, given = _call(xs, specs, [each.positions for each in found], norm, layout)
    if sharding.among(flatten(given)):  # A rank's share of the joined tokens is not its share of each stream.
        return join_rules.in_steps(found, rms_norm_apply, _concatenate, layout, backend=backend)
    q, k = entry.run(op, given, backend)
    return q, k, _concatenate([each.v for each in found], _layouts.token_axis(layout))


def _call(
    xs: Sequence[Any], specs: Sequence[Any], positions: Sequence[Any], norms: Sequence[QkNorm], layout: str
) -> tuple[JoinStreams, Streams]:
    keys = [str(rotate_rules.rotation_key(spec, False)) for spec in specs]
    sources = [
        arguments.sources(join_rules.rotated(at, *xs[at]), specs[at], positions[at], layout, name=f"positions[{at}]")
        for at in range(len(xs))
    ]
    weights = [(norm.q_weight, norm.k_weight) for norm in norms]
    op = JoinStreams(
        layout,
        tuple(keys),
        tuple([tuple(norm._options) for norm in norms]),  # type: ignore[misc]
        tuple([without_gain(each) for each in weights]),
        tuple([len(flatten(each)) for each in sources]),
    )
    return op, Streams(xs, weights, sources)


def _unchecked(
    streams: Any, spec: Any, positions: Any = None, *, norm: Any, layout: str = "bshd", backend: str = "auto"
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Only a call that is nothing but a launch can be repeated, so v stays out of it."""
    q, k = _launch(backend, [each[:2] for each in streams], spec, positions or [None] * len(spec), norm, layout)
    return q, k, _concatenate([each[2] for each in streams], _layouts.token_axis(layout))


@repeats.repeatable
def _launch(backend: str, *given: Any) -> Sequence[torch.Tensor]:
    return entry.run(*_call(*given), backend)


def _zeros(near: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=near.device)


def _concatenate(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    """Autocast would have `cat` refuse the 16-bit dtype that is not its own."""
    if torch.compiler.is_compiling():
        return torch.cat(parts, axis)
    with compat.without_autocast(parts[0].device):
        return torch.cat(parts, axis)
