"""A config as the arguments of a `RopeSpec`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from shared_specs._axes import axial, mrope_axes
from shared_specs._hf import layers, rules
from shared_specs._hf.models import INEXPRESSIBLE, MODELS, TOWER_ORDERS, Model
from shared_specs._hf.section import COUNT, FLAG, NUMBER, POSITIVE, WHOLES, Section
from shared_specs._rotation import PAIRINGS
from shared_specs._scaling import geometric

_Spec = TypeVar("_Spec")

_MAX_ROTARY_DIM = 2**16
_ALWAYS_INTERLEAVED = ("deepseek_v32", "glm_moe_dsa")  # Their code does not read `rope_interleave`.
_COMMON_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")


def model_of(root: Section, layer_type: str | None, pairing: str | None) -> tuple[Section, Model]:
    """The section that describes the layers, with its model's defaults behind it."""
    config, model_type = layers.tower(root, layer_type)
    if model_type in INEXPRESSIBLE:
        raise config.error("model_type", f"is {model_type!r}, which has no spec: {INEXPRESSIBLE[model_type]}")
    model = MODELS.get(model_type or "")
    if layer_type == layers.VISION and (model is None or model.order not in TOWER_ORDERS):
        raise root.error("vision_config", "is missing, or not of a known rotary tower; use RopeSpec.axial")
    if model is None:
        if pairing is None:
            found = "is missing" if model_type is None else f"is {model_type!r:.80}, which is not a known rotary model"
            raise config.error(
                "model_type",
                f"{found}; pass pairing= to read it as a plain one, with whichever of {PAIRINGS} its code uses",
            )
        model = _plain_model(config)
    config = replace(config, defaults=model.defaults)
    if config.get("alibi", FLAG):
        raise config.error("alibi", "is true, so this model has no rotary embedding")
    if (
        model.pairing == "adjacent_to_half"
        and "rope_interleave" in config.values
        and model_type not in _ALWAYS_INTERLEAVED
    ):
        model = model if config.get("rope_interleave", FLAG) else replace(model, pairing="half")
    return config, model if pairing is None else replace(model, pairing=pairing)


def _plain_model(config: Section) -> Model:
    """An unknown model is read by whichever of the usual spellings it has, and must have no other."""

    def spelling(*keys: str) -> str | None:
        present = [key for key in keys if config.values.get(key) is not None]
        if len({str(config.values[key]) for key in present}) > 1:
            raise config.error(present[0], f"contradicts {present[1]}; keep only one")
        return present[0] if present else None

    model = Model(
        partial=1.0,
        theta_key=spelling("rope_theta", "rotary_emb_base") or "rope_theta",
        partial_key=spelling("partial_rotary_factor", "rotary_pct") or "partial_rotary_factor",
        width_key=spelling("hidden_size", "n_embd") or "hidden_size",
        heads_key=spelling("num_attention_heads", "n_head") or "num_attention_heads",
        dim_key=spelling("qk_rope_head_dim", "rotary_dim"),
    )
    known = (*_COMMON_KEYS, "rotary_emb_base", "rotary_pct", "qk_rope_head_dim", "rotary_dim", "rope_interleave")
    suspect = "(^|_)m?rope|rotary"
    if model.dim_key is None and config.values.get("head_dim") is None:
        suspect += "|head_?(dim|size)|kv_channels|^d_(head|kv)"
    for key, value in config.values.items():
        if re.search(suspect, str(key)) and key not in known and value is not None:
            raise config.error(key, "may change the rotation of this unknown model; build the RopeSpec by hand")
    return replace(model, placement="trailing") if model.dim_key == "qk_rope_head_dim" else model


def read(root: Section, layer_type: str | None, pairing: str | None, build: Callable[..., _Spec]) -> _Spec:
    """`build` is `RopeSpec`, which comes as an argument because that class calls this function."""
    config, model = model_of(root, layer_type, pairing)
    layer_type = None if layer_type == layers.VISION else layer_type
    rule, theta, per_layer = layers.layer(config, model, layer_type)
    key, name = rules.name_of(rule, {"axial": "default"} if model.order in TOWER_ORDERS else model.aliases)
    rotary_dim = _rotary_dim(config, model, layer_type, rule, name)
    options: dict[str, Any] = {"pairing": model.pairing, "placement": model.placement}
    if model.order in TOWER_ORDERS:
        if name != "default":
            raise rule.error(key, f"is {name!r:.80}, but a vision tower has no scaling")
        return build(**_tower(config, model, rotary_dim, theta), **options)
    if name == "dynamic" and str(config.values.get("model_type")).startswith("hunyuan") and rule.get("alpha", NUMBER):
        theta, name = theta * rule.require("alpha", POSITIVE) ** (rotary_dim / max(rotary_dim - 2, 1)), "default"
    options |= {
        "scaling": rules.scaling(key, name, rule, config, per_layer),
        "axes": _axes(rule, model, rotary_dim // 2),
    }
    try:
        return build(rotary_dim, theta, **options)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"in the config's {rule.prefix[:-1]} and {model.theta_key}, {error}") from None


def _rotary_dim(config: Section, model: Model, layer_type: str | None, rule: Section, name: str) -> int:
    section, key, share = config, "head_dim", None
    if name != "proportional" and (model.partial is not None or (name != "default" and model.dim_key is None)):
        for section, key in ((rule, "partial_rotary_factor"), (config, model.partial_key)):
            if (share := section.get(key, POSITIVE)) is not None:
                break
    if share is not None and share > 1:
        raise section.error(key, f"is {share}, but at most a whole head can rotate")
    if share is None and model.dim_key is not None and (size := config.get(model.dim_key, COUNT)) is not None:
        section, key = config, model.dim_key
    else:
        section, key = (config, "head_dim") if share is None else (section, key)
        share = share or (model.partial if name != "proportional" else None) or 1.0
        size = int(layers.head_dim(config, model, layer_type) * share)
    if size % 2 or not 2 <= size <= _MAX_ROTARY_DIM:
        raise section.error(
            key, f"makes {size:.6g} channels rotate, but that must be even, from 2 to {_MAX_ROTARY_DIM}"
        )
    return size


def _axes(rule: Section, model: Model, pairs: int) -> tuple[int, ...] | None:
    sections, order = rule.get("mrope_section", WHOLES) or list(model.sections), model.order
    if not sections:
        return None
    if order is None:
        if (interleaved := rule.get("mrope_interleaved", FLAG)) is None or model in MODELS.values():
            raise rule.error("mrope_section", "has no known order in this model; build the RopeSpec with mrope_axes")
        order = "interleaved" if interleaved else "chunked"
    if len(sections) != 3 or sum(sections) != pairs:
        raise rule.error("mrope_section", f"is {sections!s:.80}, but must share {pairs} pairs among 3 axes")
    if order != "time last":
        return mrope_axes(sections, order)
    if sections[0] != sections[1]:
        raise rule.error("mrope_section", f"is {sections}, but height and width must have as many pairs")
    return (1, 2) * sections[0] + (0,) * sections[2]


def _tower(config: Section, model: Model, rotary_dim: int, theta: float) -> dict[str, Any]:
    """Axis 0 is a patch's row, and axis 1 its column."""
    if rotary_dim % 4:
        raise config.error(model.width_key, f"gives heads of {rotary_dim}, which two axes cannot share")
    arguments = axial([rotary_dim // 2] * 2, theta)
    if model.order == "blocks":
        return arguments
    frequencies = geometric(rotary_dim, theta)
    return arguments | {"frequencies": frequencies[0::2] + frequencies[1::2]}
