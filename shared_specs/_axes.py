"""Which position axis each pair follows, in multimodal and vision models."""

from collections.abc import Sequence
from typing import Any

from shared_specs._scaling import geometric
from shared_specs._values import choice, entries, integer, positive


def mrope_axes(sections: Sequence[int], order: str = "chunked") -> tuple[int, ...]:
    """The `axes` of a multimodal spec, from the number of pairs that follow each position axis.

    `"chunked"` (Qwen2-VL) gives each axis one run of pairs. `"interleaved"` (Qwen3-VL) deals the pairs to the
    axes in turn, and gives axis 0 the turns of an axis that has had its share. As in transformers, a later
    axis therefore never gets more than its turns, even if its section asks for more.
    """
    choice("order", order, ("chunked", "interleaved"))
    sections = [integer("sections", size, least=0) for size in entries("sections", sections)]
    if not any(sections):
        raise ValueError(f"sections must hold at least one pair, got {sections}")
    if order == "chunked":
        return tuple(axis for axis, size in enumerate(sections) for _ in range(size))
    turns = (divmod(pair, len(sections)) for pair in range(sum(sections)))
    return tuple(axis if lap < sections[axis] else 0 for lap, axis in turns)


def axial(dims: Sequence[int], theta: float) -> dict[str, Any]:
    """The arguments of the spec that `RopeSpec.axial` describes."""
    dims = [integer("dims", dim, least=0) for dim in entries("dims", dims)]
    if not any(dims) or any(dim % 2 for dim in dims):
        raise ValueError(f"dims must hold an even number of channels for each axis, got {dims}")
    frequencies = [value for dim in dims for value in geometric(dim, positive("theta", theta))]
    axes = mrope_axes([dim // 2 for dim in dims])
    return {"rotary_dim": sum(dims), "theta": theta, "axes": axes, "frequencies": frequencies}
