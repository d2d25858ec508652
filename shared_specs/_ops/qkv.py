"""The rules of `qkv.split` and `qkv.project`, and where q, k and v lie in a packed array."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shared_specs import _checks, _layouts, _members
from shared_specs._backends import Obstacle
from shared_specs._members import Members, Window
from shared_specs._ops import gemm as gemm_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._rotation import Rotation
from shared_specs._values import choice, constant, flag, integer

ORDERS = ("blocked", "grouped")


class Packing(NamedTuple):
    """A token is a run of groups, each with its queries, then its keys, then as many values. Blocked, it is one group.

    It holds no count of the groups, so it describes a shard of whole groups as well as the whole array.
    """

    queries: int
    keys: int
    width: int

    @property
    def counts(self) -> tuple[int, int, int]:
        """A group's heads of q, of k and of v."""
        return self.queries, self.keys, self.keys

    @property
    def channels(self) -> int:
        """Of a group."""
        return sum(self.counts) * self.width

    def members(self, norm: QkNorm | None) -> Members:
        """q, k and v."""
        return packed_members(_members.of_attention(norm), self.counts, self.width)

    def shapes(self, packed_shape: Any, layout: str) -> list[tuple[int, ...]]:
        """Of q, k and v."""
        groups = packed_shape[-1] // self.channels
        return [_layouts.query_shape(packed_shape, layout, groups * count, self.width) for count in self.counts]


def packed_members(members: Members, counts: Sequence[int], width: int) -> Members:
    """`members`, side by side in groups that have so many heads of each."""
    windows = [Window(sum(counts[:at]), size, sum(counts)) for at, size in enumerate(counts)]
    return tuple([member.changed(window=window, width=width) for member, window in zip(members, windows, strict=True)])


def unpacked_members(members: Members) -> Members:
    """For a product with a weight for each."""
    return tuple([member.changed(window=None) for member in members])


def check_packed(packed: Any, rotary_dim: int, heads: Any, kv_heads: Any, order: Any, layout: str) -> Packing:
    _checks.check_float("packed", packed)
    _layouts.check_rank_without_heads("packed", packed, layout)
    return _packing("packed has {} channels", packed.shape[-1], rotary_dim, heads, kv_heads, order)


def factors_by_name(weight: Any, bias: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The one weight or the three, and a bias or None for each."""
    if not isinstance(weight, (tuple, list)):
        return {"weight": weight}, {"bias": bias}
    biases = (None,) * 3 if bias is None else bias
    for name, given in (("weight", weight), ("bias", biases)):
        if not isinstance(given, (tuple, list)) or len(given) != 3:
            raise ValueError(f"weight is a tuple, so {name} must hold three entries: those of q, k and v")
    return _checks.by_name(weight, "weight"), _checks.by_name(biases, "bias")


def check_factors(
    x: Any,
    weights: Mapping[str, Any],
    biases: Mapping[str, Any],
    rotary_dim: int,
    heads: Any,
    kv_heads: Any,
    order: Any,
    layout: str,
) -> tuple[_checks.Unmade, Packing]:
    """Returns the product, as `check_members` takes it, and its packing."""
    _checks.check_float("x", x)
    _layouts.check_rank_without_heads("x", x, layout)
    for (name, weight), (bias_name, bias) in zip(weights.items(), biases.items(), strict=True):
        _checks.check_same_dtype(name, weight, "x", x)
        if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}, but x {tuple(x.shape)} needs (channels, {x.shape[-1]}), "
                "as torch.nn.Linear keeps it; transpose a weight that is kept the other way"
            )
        if bias is not None:
            _checks.check_same_dtype(bias_name, bias, "x", x)
            if tuple(bias.shape) != (weight.shape[0],):
                raise ValueError(f"{bias_name} has shape {tuple(bias.shape)}, but {name} needs ({weight.shape[0]},)")
    rows = [constant(weight.shape[0]) for weight in weights.values()]
    packing = _packing("weight has {} rows", sum(rows), rotary_dim, heads, kv_heads, order)
    if len(rows) == 3 and order != "blocked":
        raise ValueError(f"order={order!r} describes one packed weight; with three weights, leave it out")
    if len(rows) == 3 and rows != (wanted := [count * packing.width for count in packing.counts]):
        raise ValueError(
            f"weight has {rows} rows, but heads={heads} and kv_heads={kv_heads} need {wanted}; check the counts"
        )
    return _checks.Unmade((*x.shape[:-1], sum(rows)), x.dtype), packing


def _packing(subject: str, channels: int, rotary_dim: int, heads: Any, kv_heads: Any, order: Any) -> Packing:
    heads, kv_heads = integer("heads", heads, least=1), integer("kv_heads", kv_heads, least=1)
    channels, total = constant(channels), heads + 2 * kv_heads
    if channels % total:
        raise ValueError(
            f"{subject.format(channels)}, which heads={heads} and kv_heads={kv_heads} cannot share as {total} "
            "heads of one width; pass the counts that this array holds, which for a shard are its own"
        )
    if channels // total < rotary_dim:
        raise ValueError(
            f"{subject.format(channels)}, so heads={heads} and kv_heads={kv_heads} make heads of "
            f"{channels // total}, which is narrower than rotary_dim={rotary_dim}; check the counts"
        )
    if choice("order", order, ORDERS) == "blocked":
        return Packing(heads, kv_heads, channels // total)
    if heads % kv_heads:
        raise ValueError(
            f"order='grouped' gives each key head the same number of queries, so heads={heads} must be a multiple of "
            f"kv_heads={kv_heads}; check the counts, or pass order='blocked'"
        )
    return Packing(heads // kv_heads, 1, channels // total)


def norm_weights(norm: Any) -> dict[str, Any]:
    """By the names that a message calls them."""
    if norm is not None and not isinstance(norm, QkNorm):
        raise TypeError(f"norm must be a QkNorm or None, got {type(norm).__name__}; use QkNorm(q_weight, k_weight)")
    q_weight, k_weight = (None, None) if norm is None else (norm.q_weight, norm.k_weight)
    return {"norm.q_weight": q_weight, "norm.k_weight": k_weight}


def check_members(packed: Any, packing: Packing, norm: QkNorm | None, layout: str) -> dict[str, _checks.Unmade]:
    """Returns q and k, against which to check the positions."""
    members = [_checks.Unmade(shape, packed.dtype) for shape in packing.shapes(packed.shape, layout)[:2]]
    qk_norm_rules.check_weights(norm_weights(norm), members, layout, norm is not None and norm.across_heads)
    return {"the resulting q": members[0], "the resulting k": members[1]}


def fusion_obstacle(x: Any, members: Members, rotation: Rotation) -> Obstacle | None:
    """What keeps the norm and the rotation out of the product's epilogue. Two steps are then no surprise."""
    if {member.width for member in members} not in ({64}, {128}, {256}):
        return Obstacle("the fused projection takes heads of 64, 128 or 256 channels", expected=True)
    if _members.across_heads(members):
        return Obstacle("the fused projection sees too few heads at once for a norm across them", expected=True)
    return gemm_rules.obstacle(x, rotation)


def initial_bound(features: int) -> float:
    """Of a module's uniform weights, as in `torch.nn.Linear`."""
    return float(features**-0.5)


def module_norm(qk_norm: Any, eps: Any, zero_centered: Any, across_heads: Any) -> tuple[float, bool, bool]:
    """A module's options, which must not describe a norm that it lacks."""
    options = Options.checked(eps, zero_centered, across_heads)
    for name in ("zero_centered", "across_heads") if not flag("qk_norm", qk_norm) else ():
        if getattr(options, name):
            raise ValueError(f"{name}=True describes a norm, but qk_norm is False; pass qk_norm=True, or leave it out")
    return options.eps, options.zero_centered, options.across_heads


def module_shapes(
    features: Any, heads: Any, kv_heads: Any, width: Any, rotary_dim: int, order: Any, across_heads: bool
) -> tuple[tuple[int, int], list[tuple[int]]]:
    """Of a module's weight, and of its two gains."""
    sizes = {"features": features, "heads": heads, "kv_heads": kv_heads, "head_dim": width}
    features, heads, kv_heads, width = (integer(name, size, least=1) for name, size in sizes.items())
    _packing("the weight has {} rows", (heads + 2 * kv_heads) * width, rotary_dim, heads, kv_heads, order)
    gains = [(count * width if across_heads else width,) for count in (heads, kv_heads)]
    return ((heads + 2 * kv_heads) * width, features), gains
