"""The rules of `apply`, which every operation that rotates follows too."""

from collections.abc import Mapping, Sequence
from typing import Any

from shared_specs._checks import check_float
from shared_specs._layouts import LAYOUTS, batch_and_length, check_rank
from shared_specs._rotation import NO_ROTATION
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs._values import choice, flag

_Shape = tuple[int, ...]


def rotation_key(spec: RopeSpec | Tables | None, inverse: bool, optional: bool = False, per_head: bool = False) -> str:
    """The last two say whether the call takes None, and tables for each head."""
    if spec is None and optional:
        return NO_ROTATION
    if isinstance(spec, Tables) and spec._form.per_head and not per_head:
        raise ValueError("tables with per_head=True are for apply and rms_norm_apply; rotate q and k with those")
    if not isinstance(spec, (RopeSpec, Tables)):
        raise TypeError(
            f"spec must be a RopeSpec, got {type(spec).__name__}; the order is apply(x, spec, positions), "
            "and your own cos and sin go in as Tables(cos, sin, rotary_dim=...)"
        )
    return spec._key(flag("inverse", inverse))


def rotary_dim(spec: RopeSpec | Tables | None) -> int:
    return 0 if spec is None else spec.rotary_dim


def check_alike(members: Mapping[str, Any], layout: str, advice: str = "") -> None:
    """Arrays of heads, which must all hold the same tokens."""
    choice("layout", layout, LAYOUTS)
    for name, member in members.items():
        check_float(name, member)
        check_rank(name, member, layout)
        if batch_and_length(member.shape, layout) != tokens(members, layout):
            first = next(iter(members))
            raise ValueError(
                f"{name} has shape {tuple(member.shape)} and {first} has {tuple(members[first].shape)}, which are "
                f"different tokens in layout={layout!r}{advice}"
            )


def check_members(members: Mapping[str, Any], rotary_dim: int, layout: str) -> None:
    check_alike(members, layout, "; check the layout, or rotate them in separate calls")
    for name, member in members.items():
        if member.shape[-1] < rotary_dim:
            raise ValueError(
                f"{name} has shape {tuple(member.shape)}, so its heads are narrower than rotary_dim={rotary_dim}; "
                f"use a rotary_dim of at most {member.shape[-1]}"
            )


def tokens(members: Mapping[str, Any], layout: str) -> tuple[int, int]:
    """The batch size and the length."""
    return batch_and_length(members[next(iter(members))].shape, layout)


def check_shape(
    name: str, shape: _Shape, allowed: Sequence[_Shape], members: Mapping[str, Any], layout: str, hint: str
) -> None:
    for option in allowed:
        if len(shape) == len(option) and shape == option:
            return
    options = " or ".join(dict.fromkeys(str(option) for option in allowed))
    first = next(iter(members))
    raise ValueError(
        f"{name} has shape {shape}, but {first} {tuple(members[first].shape)} in layout={layout!r} needs "
        f"{options}{hint}"
    )
