"""The rules of `qkv.join`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shared_specs import _checks, _layouts
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._tables import Tables
from shared_specs._values import choice, constant


class Stream(NamedTuple):
    """One entry of each argument."""

    q: Any
    k: Any
    v: Any
    spec: Any
    positions: Any
    norm: QkNorm

    @property
    def weights(self) -> tuple[Any, Any]:
        return self.norm.q_weight, self.norm.k_weight


def checked(
    streams: Any,
    spec: Any,
    positions: Any,
    norm: Any,
    layout: str,
    check_arrays: Callable[..., None],
    zeros: Callable[[Any, tuple[int, int]], Any],
) -> list[Stream]:
    """Checks all but the rotations. A stream that has none gets angles of zero.

    Args:
        check_arrays: Refuses, by name, what is not an array of the framework.
        zeros: Makes float32 zeros of a shape, beside an array.
    """
    choice("layout", layout, _layouts.LAYOUTS)
    if not _is_sequence(streams) or not streams or not all(_is_sequence(each) and len(each) == 3 for each in streams):
        raise TypeError("streams must be a tuple or list with a (q, k, v) for each stream, such as (text, image)")
    positions = [None] * len(streams) if positions is None else positions
    for name, entries in (("spec", spec), ("positions", positions), ("norm", norm)):
        _check_entries(name, entries, len(streams))
    found = []
    for at, (q, k, v) in enumerate(streams):
        if not isinstance(norm[at], QkNorm):
            raise TypeError(f"norm[{at}] must be a QkNorm, got {type(norm[at]).__name__}")
        if norm[at].values:
            raise ValueError(f"norm[{at}] has values=True, but join copies v as it is; normalise v before this call")
        members = {**rotated(at, q, k), f"streams[{at}]'s v": v}
        weights = {f"norm[{at}].q_weight": norm[at].q_weight, f"norm[{at}].k_weight": norm[at].k_weight}
        check_arrays(**{"streams[0]'s q": streams[0][0], **members, **qk_norm_rules.present(weights)})
        rotate_rules.check_alike(members, layout)
        for (name, member), first in zip(members.items(), streams[0], strict=True):
            _check_member(name, member, first, layout)
        qk_norm_rules.check_weights(weights, (q, k), layout, norm[at].across_heads)
        rotation = spec[at]
        if rotation is None:
            if positions[at] is not None:
                raise ValueError(f"positions[{at}] is given, but spec[{at}] is None, so that stream does not rotate")
            pairs = constant(min(q.shape[-1], k.shape[-1])) // 2
            rotation = Tables.from_angles(zeros(q, (q.shape[_layouts.token_axis(layout)], pairs)), rotary_dim=2 * pairs)
        found.append(Stream(q, k, v, rotation, positions[at], norm[at]))
    return found


def rotated(at: int, q: Any, k: Any) -> dict[str, Any]:
    """The q and k of a stream, under the names that a message calls them by."""
    return {f"streams[{at}]'s q": q, f"streams[{at}]'s k": k}


def check_rotations(streams: Sequence[Stream], layout: str, check_sources: Callable[..., Any]) -> list[Any]:
    """Returns what `check_sources` does for each. The calls of `in_steps` would give the arguments other names."""
    return [
        check_sources(rotated(at, each.q, each.k), each.spec, each.positions, layout, name=f"positions[{at}]")
        for at, each in enumerate(streams)
    ]


def in_steps(
    streams: Sequence[Stream], rms_norm_apply: Callable[..., Any], concatenate: Any, layout: str, **options: Any
) -> tuple[Any, Any, Any]:
    """What `join` means, in a framework's own functions."""
    finished = []
    for each in streams:
        settings = each.norm._options._asdict() | options
        q, k = rms_norm_apply((each.q, each.k), each.weights, each.spec, each.positions, layout=layout, **settings)
        finished.append((q, k, each.v))
    q, k, v = [concatenate(list(parts), _layouts.token_axis(layout)) for parts in zip(*finished, strict=True)]
    return q, k, v


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def _check_entries(name: str, entries: Any, count: int) -> None:
    if not _is_sequence(entries):
        raise TypeError(f"{name} must be a tuple or list with an entry for each stream, got {type(entries).__name__}")
    if len(entries) != count:
        raise ValueError(f"{name} has {len(entries)} entries and streams has {count}; pass one for each stream")


def _check_member(name: str, member: Any, first: Any, layout: str) -> None:
    """Against its counterpart in the `first` stream."""
    shape, axis = tuple(member.shape), _layouts.token_axis(layout)
    if (*shape[:axis], *shape[axis + 1 :]) != (*first.shape[:axis], *first.shape[axis + 1 :]):
        raise ValueError(
            f"{name} has shape {shape} and that of streams[0] has {tuple(first.shape)}; in layout={layout!r}, "
            f"streams may differ only in dimension {axis}"
        )
    _checks.check_same_dtype(name, member, "that of streams[0]", first)
