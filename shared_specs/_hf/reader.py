"""A config as the arguments of a `RopeSpec`."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from shared_specs._axes import axial, mrope_axes
from shared_specs._hf import by_number, layers, leftovers, rules, spelling, thetas, unrotated, widths
from shared_specs._hf.models import INEXPRESSIBLE, MODELS, REMOTE_MODELS, TOWER_ORDERS, Model
from shared_specs._hf.parameters import Parameters
from shared_specs._hf.section import FLAG, NUMBER, WHOLES, Section, agreed
from shared_specs._rotation import PAIRINGS
from shared_specs._scaling import geometric

_Spec = TypeVar("_Spec")

_ALWAYS_INTERLEAVED = ("deepseek_v32", "glm_moe_dsa")  # Their code does not read `rope_interleave`.


def model_of(root: Section, layer_type: str | None, pairing: str | None) -> tuple[Section, Model]:
    """The section that describes the layers, with its model's defaults behind it."""
    config, model_type = layers.tower(root, layer_type)
    if model_type in INEXPRESSIBLE:
        raise config.error("model_type", f"is {model_type!r}, which has no spec: {INEXPRESSIBLE[model_type]}")
    model = (MODELS | REMOTE_MODELS).get(model_type or "")
    if layer_type == layers.VISION and (model is None or model.order not in TOWER_ORDERS):
        raise root.error("vision_config", "is missing, or not of a known rotary tower; use RopeSpec.axial")
    unrotated.check(config, model_type, known=model is not None)
    if model is None:
        if pairing is None:
            found = "is missing" if model_type is None else f"is {model_type!r:.80}, which is not a known rotary model"
            raise config.error(
                "model_type",
                f"{found}; pass pairing= to read it as a plain one, with whichever of {PAIRINGS} its code uses",
            )
        model = _plain_model(config, pairing)
    config = replace(config, defaults=model.defaults)
    if pairing is not None:
        config.skip("rope_interleave")  # The caller overrides it.
    if (
        model.pairing == "adjacent_to_half"
        and "rope_interleave" in config.values
        and model_type not in _ALWAYS_INTERLEAVED
    ):
        model = model if config.get("rope_interleave", FLAG) else replace(model, pairing="half")
    return config, model


def _plain_model(config: Section, pairing: str) -> Model:
    """An unknown model is read by whichever of the usual spellings it has."""

    def used(*keys: str) -> str | None:
        agreed(NUMBER, *((config, key) for key in keys))
        return next(filter(config.has, keys), None)

    dim_key = used("qk_rope_head_dim", "rotary_dim")
    if dim_key is None and not config.has("head_dim"):
        for key in config.unread():
            if re.search("head_?(dim|size)|kv_channels|^d_(head|kv)", str(key)):
                raise config.error(key, "may change the rotation of this unknown model; build the RopeSpec by hand")
    return Model(
        known=False,
        pairing=pairing,
        placement="trailing" if dim_key == "qk_rope_head_dim" else "leading",
        partial=1.0,
        theta_key=used("rope_theta", "rotary_emb_base") or "rope_theta",
        partial_key="rotary_pct" if config.has("rotary_pct") else "partial_rotary_factor",
        width_key=used("hidden_size", "n_embd") or "hidden_size",
        heads_key=used("num_attention_heads", "n_head") or "num_attention_heads",
        dim_key=dim_key,
    )


def read(root: Section, layer_type: str | None, pairing: str | None, build: Callable[..., _Spec]) -> _Spec:
    """`build` is `RopeSpec`, which comes as an argument because that class calls this function."""
    config, model = model_of(root, layer_type, pairing)
    spelling.check_config(config, model)
    layer_type = None if layer_type == layers.VISION else layer_type
    layer = layers.layer(config, model, layer_type)
    parameters, is_tower = layer.parameters, model.order in TOWER_ORDERS
    spelling.check_parameters(parameters)
    key, rule = parameters.rule({"axial": "default"} if is_tower else model.aliases)
    theta, rotary_dim = thetas.read(layer, model), widths.rotary_dim(layer, model, layer_type, rule)
    order = None if is_tower else _order(parameters, model)
    if is_tower:
        if rule != "default":
            raise parameters.error(key, f"is {rule!r:.80}, but a vision tower has no scaling")
        arguments = _tower(config, model, rotary_dim, theta)
    else:
        arguments = {"rotary_dim": rotary_dim, "axes": order and _axes(parameters, model, order, rotary_dim // 2)}
        if thetas.has_alpha(layer, rule):
            arguments["theta"] = thetas.raised_by_alpha(parameters, theta, rotary_dim)
        else:
            arguments |= {"theta": theta, "scaling": rules.scaling(key, rule, parameters, layer.config)}
    leftovers.check(leftovers.Reading(config, model, layer_type, parameters, rule, theta, rotary_dim, order, pairing))
    try:
        places = {"pairing": pairing or model.pairing, "placement": model.placement}
        spec: Any = build(**arguments, **places)
        if model.turns_back:
            return build(rotary_dim, frequencies=-spec.inv_freq, amplitude=spec.attention_factor, **places)
        return cast(_Spec, spec)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"in the config's {parameters.sources[0].path} and {layer.theta_key}, {error}") from None


def read_layer(root: Section, at: int, pairing: str | None, build: Callable[..., _Spec]) -> _Spec | None:
    """None if that layer does not rotate."""
    model_type = layers.tower(root, None)[1]
    if model_type in unrotated.NEVER:
        return None
    layer_type = by_number.layer_type(*model_of(root, None, pairing), model_type, at)
    return None if layer_type == by_number.UNROTATED else read(root, layer_type, pairing, build)


def _order(parameters: Parameters, model: Model) -> str | None:
    """How pairs are dealt to position axes. None if there is one axis."""
    if model.order is not None or not parameters.get("mrope_section", WHOLES):
        return model.order
    if model.known or (interleaved := parameters.get("mrope_interleaved", FLAG)) is None:
        raise parameters.error("mrope_section", "has no known order in this model; build the RopeSpec with mrope_axes")
    return "interleaved" if interleaved else "chunked"


def _axes(parameters: Parameters, model: Model, order: str, pairs: int) -> tuple[int, ...]:
    sections = parameters.get("mrope_section", WHOLES)
    sections = list(model.sections) if sections is None else sections
    if len(sections) != 3 or sum(sections) != pairs:
        raise parameters.error("mrope_section", f"is {sections!s:.80}, but must share {pairs} pairs among 3 axes")
    if order != "time last":
        return mrope_axes(sections, order)
    if sections[0] != sections[1]:
        raise parameters.error("mrope_section", f"is {sections}, but height and width must have as many pairs")
    return (1, 2) * sections[0] + (0,) * sections[2]


def _tower(config: Section, model: Model, rotary_dim: int, theta: float) -> dict[str, Any]:
    """Axis 0 is a patch's row, and axis 1 its column."""
    if rotary_dim % 4:
        raise config.error(model.width_key, f"gives heads of {rotary_dim}, which two axes cannot share")
    if theta < sys.float_info.min:  # Its powers overflow before the spec can refuse them.
        raise config.error(model.theta_key, f"is {theta}, which is too small")
    arguments = axial([rotary_dim // 2] * 2, theta)
    if model.order == "blocks":
        return arguments
    frequencies = geometric(rotary_dim, theta)
    return arguments | {"frequencies": frequencies[0::2] + frequencies[1::2]}
