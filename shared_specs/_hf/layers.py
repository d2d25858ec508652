"""Which part of a config describes the layers that were asked for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shared_specs._hf.models import MODELS, RENAMED, WRAPPERS_WITH_DEFAULTS, Model
from shared_specs._hf.section import COUNT, POSITIVE, TEXT, TEXTS, Section

VISION = "vision"
_NESTED = ("thinker_config", "text_config", "language_config", "llm_config")
_ROTATING = ("full_attention", "sliding_attention", "chunked_attention")
_NEVER_ROTATING = ("linear_attention", "conv", "mamba", "recurrent", "mlp", "moe")


class Layer(NamedTuple):
    rule: Section
    theta: float
    per_layer: bool


def tower(config: Section, layer_type: str | None) -> tuple[Section, str | None]:
    """The language model's section, or the vision tower's, and its model type."""
    model_type = config.get("model_type", TEXT)
    for key in (_NESTED[0], "vision_config") if layer_type == VISION else _NESTED:
        if (nested := config.child(key)) is not None:
            if key != "vision_config":
                _check_nesting(config, nested, model_type)
            config, model_type = nested, nested.get("model_type", TEXT) or model_type
    # Older vision configs carry their parent's type.
    is_tower = config.prefix.endswith("vision_config.") or not {"depth", "spatial_patch_size"}.isdisjoint(config.values)
    if is_tower and f"{model_type}_vision" in MODELS:
        model_type = f"{model_type}_vision"
    return config, RENAMED.get(model_type, model_type)


def _check_nesting(outer: Section, nested: Section, outer_type: str | None) -> None:
    outer_rule, rule = _parameters(outer, Model()), _parameters(nested, Model())
    if outer_rule.get("factor", POSITIVE) not in (None, rule.get("factor", POSITIVE)):
        raise outer_rule.error("factor", f"is not that of {nested.prefix[:-1]}, which the model reads; move it there")
    if outer_type in WRAPPERS_WITH_DEFAULTS:
        nested.require("head_dim", COUNT)
        if rule.get("rope_theta", POSITIVE) is None:
            nested.require("rope_theta", POSITIVE)


def _parameters(config: Section, model: Model) -> Section:
    """As in transformers, the old key wins unless it is empty."""
    old, new = config.child("rope_scaling"), config.child("rope_parameters")
    if old is not None and old.values and not (model.layers and new is not None and _entries(new)):
        return old
    return config.made("rope_parameters", model.parameters) if new is None else new


def _entries(parameters: Section) -> list[str]:
    """The layer types of a dict that holds one rule for each. Empty if it is itself a rule."""
    values = parameters.values
    if not any(isinstance(value, Mapping) for value in values.values()):
        return []
    for key, value in values.items():
        if value is not None and not isinstance(value, Mapping):
            raise parameters.error(key, "stands beside rules for each type of layer; move it into them")
    return list(values)


def rotating_types(config: Section, model: Model) -> list[str]:
    """The types of layer that have a rule of their own. Empty if one serves the whole model."""
    parameters = _parameters(config, model)
    return list(model.layers) or [key for key in _entries(parameters) if parameters.values[key] is not None]


def layer(config: Section, model: Model, layer_type: str | None) -> Layer:
    parameters, types = _parameters(config, model), rotating_types(config, model)
    if not types:
        if _entries(config.made("rope_parameters", model.parameters)):
            raise ValueError(f"the config's {parameters.prefix[:-1]} needs a rule for each of {list(model.parameters)}")
        _check_shared_rule_applies(config, model, layer_type)
        return Layer(parameters, _theta(parameters, config, model.theta_key, model.theta), False)
    if layer_type not in types:
        problem = "so pass layer_type= as " if layer_type is None else f"and none for layer_type={layer_type!r}; pass "
        raise config.error("rope_parameters", f"has a rule for each type of layer, {problem}one of {types}")
    nested, old = bool(_entries(parameters)), model.layers.get(layer_type)
    rule = (parameters.child(layer_type) if nested else None) or parameters.made(layer_type, {})
    if old is None:
        return Layer(rule, _theta(rule, config, model.theta_key, model.theta), True)
    flat = config.child("rope_scaling") if nested else parameters
    if old.scaled and flat is not None and flat.values and not _entries(flat):
        if "rope_theta" in flat.values and "compress" not in model.layers and not flat.prefix.endswith("scaling."):
            raise config.error("rope_parameters", f"is one rule, but this model needs one for each of {types}")
        if rule.values and any(rule.values.get(key, value) != value for key, value in flat.values.items()):
            raise config.error("rope_scaling", f"contradicts {rule.prefix[:-1]}; keep only one")
        rule = replace(flat, values={**rule.values, **flat.values})
        if layer_type == "compress":  # DeepSeek-V4 leaves YaRN's amplitude out.
            rule = replace(rule, values={"attention_factor": 1.0, **rule.values, "rope_theta": None})
    return Layer(rule, _theta(rule, config, old.theta_key, old.theta), True)


def _theta(rule: Section, config: Section, key: str | None, default: float) -> float:
    theta = rule.get("rope_theta", POSITIVE) or (key and config.get(key, POSITIVE))
    if not theta:
        config.log[f"{config.name(key or 'rope_theta')} (left out)"] = default
    return theta or default


def _check_shared_rule_applies(config: Section, model: Model, layer_type: str | None) -> None:
    if layer_type is None:
        return
    listed = config.get("layer_types", TEXTS)
    types = [each for each in dict.fromkeys(listed or _ROTATING) if each not in _NEVER_ROTATING]
    types = [model.rotating_layers] if model.rotating_layers in types else types
    if layer_type not in types:
        raise config.error("layer_types", f"has no {layer_type!r} layer that rotates; pass one of {types}, or none")


def head_dim(config: Section, model: Model, layer_type: str | None) -> int:
    widths: set[Any] = set()
    types, overrides = config.get("layer_types", TEXTS) or [], config.child("per_layer_config")
    if overrides is not None:
        by_layer = {str(key).lstrip("0") or "0": overrides.child(key) for key in overrides.values}
        indices = [str(index) for index, each in enumerate(types) if layer_type in (None, each)] if types else by_layer
        widths = {section and section.get("head_dim", COUNT) for section in map(by_layer.get, indices)}
    elif layer_type == "full_attention":
        widths = {config.get("global_head_dim", COUNT)}
    if None in widths or not widths:
        shared = config.get("head_dim", COUNT)
        widths -= {None}
        widths.add(shared or config.require(model.width_key, COUNT) // config.require(model.heads_key, COUNT))
    if len(widths) > 1:
        raise config.error("per_layer_config", "gives these layers several head widths; pass a layer_type that has one")
    return widths.pop()
