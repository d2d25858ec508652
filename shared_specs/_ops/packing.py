"""Where q, k, v and a gate lie in a packed array."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shared_specs import _layouts
from shared_specs._members import Member, Members, Window
from shared_specs._values import choice, constant, flag, integer

ORDERS = ("blocked", "grouped")
GATES = ("per_head", "per_group")
_Q, _K, _V, _GATE = range(4)  # The members, in the order of a call's results.


class Packing(NamedTuple):
    """A token is a run of groups: each has queries, any gates, keys, and as many values. Blocked, it is one group.

    It holds no count of the groups, so it describes a shard of whole groups as well as the whole array.
    """

    queries: int
    keys: int
    width: int
    v_width: int
    gate: str | None = None
    k_is_v: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it has q, k and v, with heads of one width, and no more."""
        return self.v_width == self.width and self.gate is None and not self.k_is_v

    @property
    def rows(self) -> list[int]:
        """A group's channels of q with its gates, of k, and of any v: what separate weights would make."""
        rows = [self.queries * self.width * (1 if self.gate is None else 2), self.keys * self.width]
        return rows if self.k_is_v else [*rows, self.keys * self.v_width]

    @property
    def channels(self) -> int:
        """Of a group."""
        return sum(self.rows)

    def members(self, steps: Members) -> Members:
        """q, k and v with these `steps`, and then any gate."""
        in_channels = self.gate == "per_head" or self.v_width != self.width
        unit = 1 if in_channels else self.width
        q_step = 2 * self.width if self.gate == "per_head" else self.width
        keys, values = self.rows[0], self.rows[0] + (0 if self.k_is_v else self.rows[1])
        places = [(0, self.queries, q_step), (keys, self.keys, self.width), (values, self.keys, self.v_width)]
        if self.gate is not None:
            places.append((self.width * (1 if self.gate == "per_head" else self.queries), self.queries, q_step))
        windows = [
            Window(at // unit, size, self.channels // unit, step // unit, in_channels) for at, size, step in places
        ]
        return self._placed(steps, range(len(windows)), windows)

    def sources(self, steps: Members, count: int) -> list[tuple[list[int], Members]]:
        """For each of `count` products: which members it holds, and those with their windows in it."""
        if count == 1:
            members = self.members(steps)
            return [(list(range(len(members))), members)]
        whole, run = Window(0, 1, 1), self.queries if self.gate == "per_group" else 1
        gated = {_Q: Window(0, run, 2 * run), _GATE: Window(run, run, 2 * run)}
        held = [{_Q: whole} if self.gate is None else gated]
        held += [{_K: whole, _V: whole}] if self.k_is_v else [{_K: whole}, {_V: whole}]
        return [([*each], self._placed(steps, [*each], [*each.values()])) for each in held]

    def _placed(self, steps: Members, which: Sequence[int], windows: Sequence[Window]) -> Members:
        every, widths = (*steps, Member()), (self.width, self.width, self.v_width, self.width)
        return tuple(
            [every[at].changed(window=each, width=widths[at]) for at, each in zip(which, windows, strict=True)]
        )

    def shapes(self, packed_shape: Any, layout: str) -> list[tuple[int, ...]]:
        """Of q and k."""
        groups = packed_shape[-1] // self.channels
        return [_layouts.query_shape(packed_shape, layout, groups * count, self.width) for count in self[:2]]


def checked(
    subject: str,
    channels: int | None,
    rotary_dim: int,
    *,
    heads: Any,
    kv_heads: Any,
    head_dim: Any,
    v_dim: Any,
    gate: Any,
    k_is_v: Any,
    order: Any,
) -> Packing:
    """Of so many `channels`, which `subject` has a place for. Without them, the sizes alone decide."""
    heads, kv_heads = integer("heads", heads, least=1), integer("kv_heads", kv_heads, least=1)
    gate, k_is_v = None if gate is None else choice("gate", gate, GATES), flag("k_is_v", k_is_v)
    if v_dim is not None and head_dim is None:
        raise ValueError("v_dim is given, so the width of q and k cannot be inferred; pass head_dim too")
    counts = f"heads={heads} and kv_heads={kv_heads}" + ("" if gate is None else ", with a gate for each query,")
    counts += " without value heads" if k_is_v else ""
    if head_dim is not None:
        width = integer("head_dim", head_dim, least=1)
    elif channels is None:
        width = rotary_dim
    else:
        width = _inferred(subject, constant(channels), counts, Packing(heads, kv_heads, 1, 1, gate, k_is_v).channels)
    v_width = width if v_dim is None else integer("v_dim", v_dim, least=1)
    if k_is_v and v_width != width:
        raise ValueError(f"with k_is_v=True, v is as wide as k, but v_dim={v_width} and head_dim={width}; leave it out")
    whole = Packing(heads, kv_heads, width, v_width, gate, k_is_v)
    found = subject.format(whole.channels if channels is None else constant(channels))
    if channels is not None and channels != whole.channels:
        widths = f"head_dim={width}" + ("" if v_dim is None else f" and v_dim={v_width}")
        raise ValueError(f"{found}, but {counts} at {widths} make {whole.channels}; {_remedy(whole, channels)}")
    if width < max(rotary_dim, 1):
        raise ValueError(
            f"{found}, so {counts} make heads of {width}, which is narrower than rotary_dim={rotary_dim}; "
            "check the counts and head_dim"
        )
    if choice("order", order, ORDERS) == "blocked":
        return whole
    if heads % kv_heads:
        raise ValueError(
            f"order='grouped' gives each key head the same number of queries, so heads={heads} must be a multiple of "
            f"kv_heads={kv_heads}; check the counts, or pass order='blocked'"
        )
    return Packing(heads // kv_heads, 1, width, v_width, gate, k_is_v)


def _inferred(subject: str, channels: int, counts: str, total: int) -> int:
    if channels % total:
        raise ValueError(
            f"{subject.format(channels)}, which {counts} cannot share as {total} heads of one width; "
            "pass the counts that this array holds, which for a shard are its own"
        )
    return channels // total


def _remedy(packing: Packing, channels: int) -> str:
    gates, values = packing.queries * packing.width, packing.keys * packing.v_width
    if packing.gate is None and channels == packing.channels + gates:
        return "if it holds a gate for each query, pass gate='per_head' or 'per_group'"
    if packing.gate is not None and channels == packing.channels - gates:
        return "if it holds no gates, leave gate out"
    if not packing.k_is_v and channels == packing.channels - values:
        return "if it holds no values, pass k_is_v=True"
    return "pass the counts and widths that this array holds, which for a shard are its own"


def packed_members(members: Members, counts: Sequence[int], width: int) -> Members:
    """`members`, side by side in groups that have so many heads of each."""
    windows = [Window(sum(counts[:at]), size, sum(counts)) for at, size in enumerate(counts)]
    return tuple([member.changed(window=window, width=width) for member, window in zip(members, windows, strict=True)])


def unpacked_members(members: Members) -> Members:
    """For a product with a weight for each."""
    return tuple([member.changed(window=None) for member in members])


def shares_heads(members: Members, at: int) -> bool:
    """Whether a member reads the heads of an earlier one, so that their gradients add up."""
    return members[at].window is not None and members[at].window in [each.window for each in members[:at]]


class Span(NamedTuple):
    """The channels of a group that hold a member, as `count` slots of `step`. Its heads are `offset` into each."""

    first: int
    count: int  # type: ignore[assignment]
    step: int
    offset: int

    @classmethod
    def of(cls, member: Any) -> "Span":
        first, step = member.window.first * member.unit, member.window.step * member.unit
        offset = first % step if step > member.width else 0  # Only queries and gates share slots, and they come first.
        return cls(first - offset, member.window.size, step, offset)


def cut(members: Sequence[Any], groups: Any, split: Callable[[Any, list[int]], Sequence[Any]]) -> list[Any]:
    """From `[..., groups, channels]` to each member as `[..., groups, heads, width]`.

    `split` cuts a last dimension into these sizes. Unlike a slice's, its backward pass writes the gradient once.
    """
    spans = [Span.of(member) for member in members]
    runs = sorted({span[:3] for span in spans})
    slots = {
        first: piece.reshape(*piece.shape[:-1], count, step)
        for (first, count, step), piece in zip(
            runs, split(groups, [count * step for _, count, step in runs]), strict=True
        )
    }
    widths = {span.first: member.width for span, member in zip(spans, members, strict=True)}
    heads = {
        first: [each] if each.shape[-1] == widths[first] else split(each, [widths[first]] * 2)
        for first, each in slots.items()
    }
    return [heads[span.first][span.offset > 0] for span in spans]
