"""Which part of a config describes the layers that were asked for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shared_specs._hf.files import NESTED
from shared_specs._hf.models import MODELS, RENAMED, WRAPPERS_WITH_DEFAULTS, Model
from shared_specs._hf.parameters import HOLDERS, SCALING_KEYS, Parameters
from shared_specs._hf.section import COUNT, TEXT, TEXTS, Section

VISION = "vision"
_ROTATING = ("full_attention", "sliding_attention", "chunked_attention")
NEVER_ROTATING = ("linear_attention", "conv", "mamba", "recurrent", "mlp", "moe")


class Layer(NamedTuple):
    """A config as one type of layer sees it."""

    config: Section
    parameters: Parameters
    theta_key: str
    default_theta: float | None


def tower(config: Section, layer_type: str | None) -> tuple[Section, str | None]:
    """The language model's section, or the vision tower's, and its model type."""
    model_type = config.get("model_type", TEXT)
    for key in (NESTED[0], "vision_config") if layer_type == VISION else NESTED:
        if (nested := config.child(key)) is not None:
            if key != "vision_config" and model_type in WRAPPERS_WITH_DEFAULTS:
                nested.require("head_dim", COUNT)
                if not any(each.has("rope_theta") for each in (nested, *_holders(nested))):
                    raise nested.error("rope_theta", "is missing; add it, as a positive number")
            config, model_type = nested, nested.get("model_type", TEXT) or model_type
    # Older vision configs carry their parent's type.
    is_tower = config.prefix.endswith("vision_config.") or not {"depth", "spatial_patch_size"}.isdisjoint(config.values)
    if is_tower and f"{model_type}_vision" in MODELS:
        model_type = f"{model_type}_vision"
    return config, RENAMED.get(model_type, model_type)


def wrappers(config: Section) -> list[Section]:
    """The sections around a language model. Those around a vision tower describe something else."""
    if config.parent is None or config.prefix.endswith("vision_config."):
        return []
    return [config.parent, *wrappers(config.parent)]


def _holders(config: Section) -> list[Section]:
    return [section for key in HOLDERS if (section := config.child(key)) is not None and section.values]


def _is_table(section: Section) -> bool:
    """Whether it holds a rule for each type of layer, and is not itself a rule."""
    if not any(isinstance(value, Mapping) for value in section.values.values()):
        return False
    for key, value in section.values.items():
        if value is not None and not isinstance(value, Mapping):
            raise section.error(key, "stands beside rules for each type of layer; move it into them")
    return True


def _rules(config: Section, model: Model) -> tuple[list[Section], list[Section]]:
    """The rules for the whole model, and the tables of rules by type of layer."""
    holders, default = _holders(config), config.made("rope_parameters", model.parameters)
    tables = [each for each in holders if _is_table(each)]
    flat = [each for each in holders if not _is_table(each)]
    if _is_table(default) and not tables:
        if stray := [key for key in (*HOLDERS, "rope_theta") if config.values.get(key)]:
            raise config.error(stray[0], f"needs a rule for each of {list(model.parameters)}, in rope_parameters")
        return [], [default]
    if flat and tables and not model.layers:
        raise ValueError(f"the config's {flat[0].path} needs a rule for each type of layer, as {tables[0].path} has")
    return flat, tables


def rotating_types(config: Section, model: Model) -> list[str]:
    """The types of layer that have a rule of their own. Empty if one serves the whole model."""
    tables = _rules(config, model)[1]
    return list(model.layers) or list(dict.fromkeys(key for table in tables for key in table.values if table.has(key)))


def layer(config: Section, model: Model, layer_type: str | None) -> Layer:
    (flat, tables), types = _rules(config, model), rotating_types(config, model)
    config.skip(*HOLDERS)
    if not types:
        _check_shared_rule_applies(config, model, layer_type)
        return Layer(config, Parameters(tuple(flat or [_default_rule(config, model)])), model.theta_key, model.theta)
    if layer_type is None or layer_type not in types:
        problem = "so pass layer_type= as " if layer_type is None else f"and none for layer_type={layer_type!r}; pass "
        raise config.error("rope_parameters", f"has a rule for each type of layer, {problem}one of {types}")
    own = [entry for table in tables if (entry := table.child(layer_type)) is not None]
    if model.layers:
        for table in tables:
            if strange := [key for key in table.values if key not in types and table.has(key)]:
                raise table.error(strange[0], f"is not a type of layer of this model, which has {types}")
        return _with_older_keys(config, model, layer_type, flat, own)
    # An outer value serves the layers that have none, so it may differ from this layer's.
    others = [entry for table in tables for key in types if key != layer_type and (entry := table.child(key))]
    theirs = [
        key
        for key in ("rope_theta", "partial_rotary_factor")
        if any(entry.has(key) for entry in own)
        and any(entry.values.get(key) in (None, config.values.get(key)) for entry in others)
    ]
    config.skip(*theirs)
    return Layer(config.without(*theirs), Parameters(tuple(own)), model.theta_key, model.theta)


def _default_rule(config: Section, model: Model) -> Section:
    if model.parameters and "rope_scaling" in config.values:
        name = model.parameters["rope_type"]
        problem = f"is empty, yet transformers gives this model {name!r}; remove the key, or name a rope_type in it"
        raise config.error("rope_scaling", problem)
    is_empty = config.has("rope_parameters")
    return replace(config.made("rope_parameters", {}), defaults={} if is_empty else model.parameters)


def _with_older_keys(config: Section, model: Model, layer_type: str, flat: list[Section], own: list[Section]) -> Layer:
    """For a model whose older files give each type of layer an outer key, and one `rope_scaling` to all."""
    older, theta_keys = model.layers[layer_type], [each.theta_key for each in model.layers.values()]
    config.skip(*(key for key in theta_keys if key != older.theta_key))
    for rule in flat:
        is_whole = rule.has("rope_theta") and rule.prefix.endswith("rope_parameters.")
        # One theta leaves the other type of layer without its own, unless the model has only one.
        lacks_theta = len(set(theta_keys)) > 1 and not config.has(theta_keys[-1])
        if is_whole and lacks_theta and "compress" not in model.layers:
            types = list(model.layers)
            raise config.error("rope_parameters", f"is one rule, but this model needs one for each of {types}")
        key, name = Parameters((rule,)).rule({})
        if older.scaled is None and name != "default":
            raise rule.error(key, "does not say which layers it scales; give rope_parameters a rule for each type")
    foreign = list(SCALING_KEYS) if older.scaled is False else []
    if older.theta_key != "rope_theta" and "rope_theta" in theta_keys:
        foreign.append("rope_theta")
    first, *rest = [*(rule.without(*foreign) for rule in flat), *own] or [config.made("rope_parameters", {})]
    if layer_type == "compress" and flat:  # DeepSeek-V4 leaves YaRN's amplitude out.
        first = replace(first, defaults={"attention_factor": 1.0})
    return Layer(config, Parameters((first, *rest)), older.theta_key, older.theta)


def _check_shared_rule_applies(config: Section, model: Model, layer_type: str | None) -> None:
    if layer_type is None:
        return
    listed = config.get("layer_types", TEXTS)
    types = [each for each in dict.fromkeys(listed or _ROTATING) if each not in NEVER_ROTATING]
    types = [model.rotating_layers] if model.rotating_layers in types else types
    if layer_type not in types:
        raise config.error("layer_types", f"has no {layer_type!r} layer that rotates; pass one of {types}, or none")


def overrides(config: Section, layer_type: str | None) -> list[Section | None]:
    """What `per_layer_config` says of each of these layers: None for one that it leaves alone."""
    types, table = config.get("layer_types", TEXTS), config.child("per_layer_config")
    if table is None:
        return []
    by_index = {str(key).lstrip("0") or "0": table.child(key) for key in table.values}
    if not types:
        return list(by_index.values())
    return [by_index.get(str(index)) for index, each in enumerate(types) if layer_type in (None, each)]
