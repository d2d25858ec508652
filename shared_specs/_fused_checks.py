"""The argument checks and shape rules of `rms_norm_apply` and `mla`, for every framework."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shared_specs import _checks, _mxfp8
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag, integer, normal


class _Unmade(NamedTuple):
    """What the checks need of an array that does not exist yet."""

    shape: tuple[int, ...]
    dtype: Any


def norm_weights(weight: Any, members: Sequence[Any], array_types: tuple[type, ...], noun: str) -> tuple[Any, ...]:
    weights = _checks.unpack(weight, array_types, noun, "weight")
    if len(weights) != len(members):
        raise ValueError(f"weight has {len(weights)} members and x has {len(members)}; pass one for each member of x")
    for index, (each, member) in enumerate(zip(weights, members, strict=True)):
        name = "weight" if len(weights) == 1 else f"weight[{index}]"
        _checks.check_float(name, each)
        if tuple(each.shape) != (member.shape[-1],):
            raise ValueError(
                f"{name} has shape {tuple(each.shape)}, but heads of {member.shape[-1]} channels need "
                f"({member.shape[-1]},): each head is normalised by itself"
            )
    return weights


def norm_options(eps: Any, zero_centered: Any) -> tuple[float, bool]:
    return normal("eps", eps), flag("zero_centered", zero_centered)


def mla_key(spec: RopeSpec) -> str:
    key = _checks.rotation_key(spec, False)
    if spec.placement != "trailing":
        raise ValueError("spec has placement='leading', but MLA rotates a head's last channels; use 'trailing'")
    return key


def check_split(kv: Any, k_rope: Any, rotary_dim: int, v_dim: Any, layout: str) -> int:
    """Returns `v_dim`."""
    choice("layout", layout, _checks.LAYOUTS)
    _checks.check_float("kv", kv)
    _checks.check_rank("kv", kv, layout)
    shape = tuple(kv.shape)
    wanted = resized(shape, layout, 1, rotary_dim)
    if tuple(k_rope.shape) != wanted:
        raise ValueError(
            f"k_rope has shape {tuple(k_rope.shape)}, but kv {shape} in layout={layout!r} needs {wanted}: "
            "the same tokens, and one head of rotary_dim channels"
        )
    _check_same_dtype("k_rope", k_rope, "kv", kv)
    if integer("v_dim", v_dim, least=0) > shape[-1]:
        raise ValueError(f"v_dim is {v_dim}, but the heads of kv have only {shape[-1]} channels for key and value")
    return int(v_dim)


def check_projection(
    x: Any, weight: Any, spec: RopeSpec, positions: Any, heads: Any, quantize: Any, layout: str
) -> int:
    """Returns the width of a head."""
    choice("layout", layout, _checks.LAYOUTS)
    _checks.check_float("x", x)
    _check_same_dtype("weight", weight, "x", x)
    if x.ndim != len(layout) - 1:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but layout={layout!r} without its heads needs {len(layout) - 1} dimensions"
        )
    heads = integer("heads", heads, least=1)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1] or weight.shape[0] % heads:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but x {tuple(x.shape)} and heads={heads} need "
            f"({heads} * head_dim, {x.shape[-1]})"
        )
    width = weight.shape[0] // heads
    if width < spec.rotary_dim:
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} gives {heads} heads of {width} channels, "
            f"which is narrower than rotary_dim={spec.rotary_dim}; check heads"
        )
    query = _Unmade(query_shape(x.shape, layout, heads, width), x.dtype)
    _checks.check_call([query], spec, positions, layout)
    if quantize is not None:
        _mxfp8.check("the query", query, choice("quantize", quantize, _mxfp8.WHICH), token_axis(layout))
    return int(width)


def _check_same_dtype(name: str, array: Any, other_name: str, other: Any) -> None:
    if array.dtype != other.dtype:
        raise TypeError(
            f"{name} has dtype {_checks.dtype_name(array)} and {other_name} has {_checks.dtype_name(other)}; "
            "cast them to one dtype"
        )


def resized(shape: Sequence[int], layout: str, heads: int, width: int) -> tuple[int, ...]:
    """The shape for the same tokens, with other heads."""
    at = layout.index("h")
    return (*shape[:at], heads, *shape[at + 1 : -1], width)


def query_shape(x_shape: Sequence[int], layout: str, heads: int, width: int) -> tuple[int, ...]:
    at = layout.index("h")
    return (*x_shape[:at], heads, *x_shape[at:-1], width)


def token_axis(layout: str) -> int:
    return 0 if layout == "thd" else layout.index("s")


def labels(layout: str) -> str:
    """A letter for each dimension that a mesh may split, and otherwise a dot."""
    return layout.replace("d", ".")


def leading_labels(ndim: int) -> str:
    return "".join([chr(ord("A") + dim) for dim in range(ndim - 1)]) + "."
