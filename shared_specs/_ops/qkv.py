"""The rules of `qkv.split` and `qkv.project`. Their `sizes` are the keywords of `packing.checked`."""

from collections.abc import Mapping
from typing import Any

from shared_specs import _checks, _layouts
from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops.packing import Packing
from shared_specs._qk_norm import QkNorm
from shared_specs._values import constant, flag, integer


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


def initial_bound(features: int) -> float:
    """Of a module's uniform weights, as in `torch.nn.Linear`."""
    return float(features**-0.5)


def module_norm(qk_norm: Any, eps: Any, zero_centered: Any, across_heads: Any, values: Any, gains: Any) -> QkNorm:
    """A module's options, which must not describe a norm or weights that it lacks."""
    norm = QkNorm(None, None, eps=eps, zero_centered=zero_centered, across_heads=across_heads, values=values)
    described = [f"{name}=True" for name in ("zero_centered", "across_heads", "values") if getattr(norm, name)]
    described += [] if flag("gains", gains) else ["gains=False"]
    if described and not flag("qk_norm", qk_norm):
        raise ValueError(f"{described[0]} describes a norm, but qk_norm is False; pass qk_norm=True, or leave it out")
    if norm.zero_centered and not gains:
        raise ValueError("zero_centered=True describes the norm's weights, but gains is False; leave one of them out")
    return norm


def module_width(spec: Any, head_dim: Any) -> Any:
    if spec is None and head_dim is None:
        raise ValueError("spec is None, so it cannot give the width of a head; pass head_dim")
    return spec.rotary_dim if head_dim is None else head_dim


def _module_sizes(module: Any) -> dict[str, Any]:
    return sizes(module.heads, module.kv_heads, module.head_dim, module.v_dim, module.gate, module.k_is_v, module.order)


def module_shapes(features: Any, module: Any) -> tuple[tuple[int, int], list[tuple[int]]]:
    """Of a `QkvProjection`'s weight, and of its two gains."""
    rotary_dim = rotate_rules.rotary_dim(module.spec)
    packing = packing_rules.checked("the weight has {} rows", None, rotary_dim, **_module_sizes(module))
    gains = [(packing.width * (count if module.across_heads else 1),) for count in (module.heads, module.kv_heads)]
    return (module.kv_heads // packing.keys * packing.channels, integer("features", features, least=1)), gains


def module_keywords(module: Any) -> dict[str, Any]:
    """What a `QkvProjection`'s settings and gains say to `project`, or to `split`."""
    norm = None
    if module.q_weight is not None or module.is_norm_bare:
        options = {name: getattr(module, name) for name in ("eps", "zero_centered", "across_heads", "values")}
        norm = QkNorm(module.q_weight, module.k_weight, **options)
    return _module_sizes(module) | {"norm": norm, "layout": module.layout, "backend": module.backend}
