"""What a call does to each kind of head, as a value that the ops and kernels of both frameworks follow.

Exported torch programs hold these values by the names of their classes and fields. A new field needs a default.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from shared_specs._qk_norm import Options, QkNorm

_Value = TypeVar("_Value")


class Window(NamedTuple):
    """Of every `total` heads in a row, `size` from `first` on, `step` apart.

    Where heads differ in width or take turns, it counts `in_channels`, but for its `size`.
    """

    first: int
    size: int
    total: int
    step: int = 1
    in_channels: bool = False

    def heads(self, of: Any) -> Any:
        """How many it holds, `of` so many in the whole row."""
        return of // self.total * self.size


class Row(NamedTuple):
    """A member's place in the rows of a cache."""

    cache: int  # which of the call's caches
    first_channel: int


class Member(NamedTuple):
    """One kind of head, such as the queries: where its heads lie, the steps that each takes, and where they go.

    Attributes:
        window: Where its heads lie in a packed source. None if it has a source of its own.
        width: The channels of a head, where the source has no dimension for them.
        norm: The first step, if there is one. A call has a weight or None for each member.
        rotates: Whether the call's rotation is the second step.
        scale, has_factor: The last step multiplies it by this number, and by one for each token if it has those.
        is_copied: Whether it goes through the kernel even if it takes no step.
        is_returned: Whether it is a result. In torch, a result that takes no step is a view of its source.
        row: Where a cache stores it, if one does.
    """

    window: Window | None = None
    width: int | None = None
    norm: Options | None = None
    rotates: bool = False
    scale: float = 1.0
    has_factor: bool = False
    is_copied: bool = False
    is_returned: bool = True
    row: Row | None = None

    @property
    def at_most_rotates(self) -> bool:
        return self.norm is None and self.scale == 1 and not self.has_factor

    @property
    def has_steps(self) -> bool:
        return self.rotates or self.is_copied or not self.at_most_rotates

    @property
    def needs_source(self) -> bool:
        """Whether its gradient depends on its values."""
        return self.norm is not None

    @property
    def across_heads(self) -> bool:
        """Whether a step takes all of a token's heads at once."""
        return self.norm is not None and self.norm.across_heads

    @property
    def unit(self) -> Any:
        """The channels of what its window counts."""
        return 1 if self.window is not None and self.window.in_channels else self.width

    @property
    def group_channels(self) -> Any:
        """Of one group of its packed source, with every member's heads."""
        window: Any = self.window
        return window.total * self.unit

    def channels(self, packed: Any) -> Any:
        """How many are its own, of so many in its `packed` source."""
        window: Any = self.window
        return window.heads(packed // self.unit) * self.width

    @property
    def steps(self) -> "Member":
        """Without its source and destination. Members that are then equal can share their code."""
        return self.changed(window=None, width=None, is_returned=True, row=None)

    def changed(self, **fields: Any) -> "Member":
        """`_replace`, whose result Dynamo would not take for a constant in torch 2.11."""
        current: dict[str, Any] = dict(zip(self._fields, self, strict=True))
        return Member(**(current | fields))


Members = tuple[Member, ...]


def of_attention(norm: QkNorm | None, rotates: bool, scale: float = 1.0, has_factor: bool = False) -> Members:
    """The steps of q, k and v. The last two arguments are q's."""
    k = Member(norm=None if norm is None else norm._options, rotates=rotates)
    v = Member(norm=Options(norm.eps, False, False)) if norm is not None and norm.values else Member()
    return k.changed(scale=scale, has_factor=has_factor), k, v


def weights_of_attention(norm: QkNorm | None) -> tuple[Any, ...]:
    """One for each of those members."""
    return (None, None, None) if norm is None else (norm.q_weight, norm.k_weight, None)


def weights_of(which: Sequence[int], norm: QkNorm | None) -> tuple[Any, ...]:
    """For some of q, k, v and a gate, by their numbers."""
    every = (*weights_of_attention(norm), None)
    return tuple([every[at] for at in which])


def at_most_rotate(members: Members) -> bool:
    """Such a call takes the rotation's own kernel."""
    return all(member.at_most_rotates for member in members)


def across_heads(members: Members) -> bool:
    return any(member.across_heads for member in members)


def with_steps(members: Members, values: Iterable[_Value]) -> tuple[_Value, ...]:
    """Of one value for each member, those of the members that take a step."""
    return tuple([value for member, value in zip(members, values, strict=True) if member.has_steps])


def without_steps(members: Members, values: Iterable[_Value]) -> tuple[_Value, ...]:
    return tuple([value for member, value in zip(members, values, strict=True) if not member.has_steps])


def in_order(members: Members, values: Sequence[_Value]) -> list[_Value]:
    """One value for each member, from those `with_steps` followed by those `without_steps`."""
    indices = range(len(members))
    order = [*with_steps(members, indices), *without_steps(members, indices)]
    return [values[order.index(at)] for at in indices]
