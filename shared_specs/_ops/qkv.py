"""The rules of `qkv.split` and `qkv.project`. Their `sizes` are the keywords of `packing.checked`."""

from collections.abc import Mapping
from typing import Any

from shared_specs import _checks, _layouts
from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops.packing import Packing
from shared_specs._qk_norm import QkNorm
from shared_specs._values import constant


def sizes(heads: Any, kv_heads: Any, head_dim: Any, v_dim: Any, gate: Any, k_is_v: Any, order: Any) -> dict[str, Any]:
    named = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "v_dim": v_dim}
    return named | {"gate": gate, "k_is_v": k_is_v, "order": order}


def check_packed(packed: Any, spec: Any, sizes: Mapping[str, Any], layout: str) -> Packing:
    _checks.check_float("packed", packed)
    _layouts.check_rank_without_heads("packed", packed, layout)
    return packing_rules.checked("packed has {} channels", packed.shape[-1], rotate_rules.rotary_dim(spec), **sizes)


def factors_by_name(weight: Any, bias: Any, k_is_v: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The one weight or the separate ones, and a bias or None for each."""
    if not isinstance(weight, (tuple, list)):
        return {"weight": weight}, {"bias": bias}
    count, wanted = (2, "two entries: those of q and k") if k_is_v else (3, "three entries: those of q, k and v")
    biases = (None,) * count if bias is None else bias
    for name, given in (("weight", weight), ("bias", biases)):
        if not isinstance(given, (tuple, list)) or len(given) != count:
            raise ValueError(f"weight is a tuple and k_is_v={k_is_v}, so {name} must hold {wanted}")
    return _checks.by_name(weight, "weight"), _checks.by_name(biases, "bias")


def check_factors(
    x: Any, weights: Mapping[str, Any], biases: Mapping[str, Any], spec: Any, sizes: Mapping[str, Any], layout: str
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
    packing = packing_rules.checked("weight has {} rows", sum(rows), rotate_rules.rotary_dim(spec), **sizes)
    if len(rows) > 1 and sizes["order"] != "blocked":
        raise ValueError(f"order={sizes['order']!r} describes one packed weight; with separate weights, leave it out")
    if len(rows) > 1 and rows != packing.rows:
        gates = "" if packing.gate is None else ", of which the first holds a gate for each query"
        raise ValueError(
            f"weight has {rows} rows, but heads={sizes['heads']} and kv_heads={sizes['kv_heads']} need "
            f"{packing.rows}{gates}; check the counts"
        )
    return _checks.Unmade((*x.shape[:-1], sum(rows)), x.dtype), packing


def norm_weights(norm: Any) -> dict[str, Any]:
    """By the names that a message calls them."""
    if norm is not None and not isinstance(norm, QkNorm):
        raise TypeError(f"norm must be a QkNorm or None, got {type(norm).__name__}; use QkNorm(q_weight, k_weight)")
    q_weight, k_weight = (None, None) if norm is None else (norm.q_weight, norm.k_weight)
    return {"norm.q_weight": q_weight, "norm.k_weight": k_weight}


def check_members(packed: Any, packing: Packing, norm: QkNorm | None, layout: str) -> dict[str, _checks.Unmade]:
    """Returns q and k, against which to check the positions."""
    members = [_checks.Unmade(shape, packed.dtype) for shape in packing.shapes(packed.shape, layout)]
    qk_norm_rules.check_weights(norm_weights(norm), members, layout, norm is not None and norm.across_heads)
    return {"the resulting q": members[0], "the resulting k": members[1]}
