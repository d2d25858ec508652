"""The rules of `rms_norm_apply`, and of a `QkNorm`."""

from collections.abc import Mapping, Sequence
from typing import Any

from shared_specs import _checks, _layouts
from shared_specs._backends import Obstacle
from shared_specs._members import Members

MAX_WIDTH, MAX_ROW = 8192, 16384  # channels of a head and of a token, which a kernel's block holds whole


def weights_by_name(weight: Any, count: int) -> dict[str, Any]:
    """One for each of the `count` members of x. None stands for no gain."""
    weights = tuple(weight) if isinstance(weight, (tuple, list)) else (weight,) * (count if weight is None else 1)
    if len(weights) != count:
        raise ValueError(f"weight has {len(weights)} members and x has {count}; pass one for each member of x")
    return _checks.by_name(weights, "weight")


def present(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: weight for name, weight in weights.items() if weight is not None}


def check_weights(weights: Mapping[str, Any], members: Sequence[Any], layout: str, across_heads: bool) -> None:
    for (name, weight), member in zip(weights.items(), members, strict=True):
        if weight is None:
            continue
        _checks.check_float(name, weight)
        heads, width = member.shape[layout.index("h")], member.shape[-1]
        shape, wanted = tuple(weight.shape), (heads * width if across_heads else width,)
        if shape == wanted:
            continue
        if across_heads:
            problem = f"a norm across {heads} heads of {width} channels needs {wanted}"
        else:
            problem = f"heads of {width} channels need {wanted}: each head is normalised by itself"
        remedy = ""
        if shape == (width,):
            remedy = ". To normalise each head by itself, pass across_heads=False"
        elif shape == (heads * width,):
            remedy = ". If the model takes one mean over all heads, as OLMo 2 does, pass across_heads=True"
        elif shape == (heads, width):
            remedy = ". A weight for each head is not supported: normalise first, and pass the result without a norm"
        raise ValueError(f"{name} has shape {shape}, but {problem}{remedy}")


def obstacle(members: Members, shapes: Sequence[Sequence[int]], layout: str) -> Obstacle | None:
    """For a kernel that holds whole heads of these members."""
    for member, shape in zip(members, shapes, strict=True):
        if shape[-1] > MAX_WIDTH:
            return Obstacle(f"the kernel takes heads of at most {MAX_WIDTH} channels")
        if member.across_heads and shape[layout.index("h")] * shape[-1] > MAX_ROW:
            return Obstacle(f"the kernel normalises across at most {MAX_ROW} channels")
    return None


def labels(layout: str, across_heads: bool) -> str:
    """A mesh may not split the heads that one mean runs over."""
    return _layouts.labels(layout).replace("h", "." if across_heads else "h")


def axes(layout: str, across_heads: bool) -> tuple[int, ...]:
    """Those of the mean."""
    return (layout.index("h"), len(layout) - 1) if across_heads else (len(layout) - 1,)


def gain_shape(shape: Sequence[int], layout: str, across_heads: bool) -> list[int]:
    """The shape in which a weight broadcasts against its member."""
    return [size if dim in axes(layout, across_heads) else 1 for dim, size in enumerate(shape)]
