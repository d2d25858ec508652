"""How wide a head is, and how many of its channels rotate."""

from shared_specs._hf import layers
from shared_specs._hf.layers import Layer
from shared_specs._hf.models import Model
from shared_specs._hf.section import COUNT, POSITIVE, Section
from shared_specs._values import MAX_ROTARY_DIM


def head_dim(config: Section, model: Model, layer_type: str | None) -> int:
    if model.head_key is not None:
        return config.require(model.head_key, COUNT)
    overrides, older = layers.overrides(config, layer_type), model.layers.get(layer_type or "")
    key = (older and older.head_key) or ("global_head_dim" if layer_type == "full_attention" else None)
    # The default of that key is for files that have no `per_layer_config`.
    own = config.get(key, COUNT) if key and (config.has(key) or not config.has("per_layer_config")) else None

    def width(override: Section | None) -> int:
        def holder(key: str) -> Section:
            return override if override is not None and override.has(key) else config

        stated = override and override.get("head_dim", COUNT)
        return (stated or own or config.get("head_dim", COUNT)) or (
            holder(model.width_key).require(model.width_key, COUNT)
            // holder(model.heads_key).require(model.heads_key, COUNT)
        )

    widths = {width(each) for each in overrides or [None]}
    if len(widths) > 1:
        raise config.error("per_layer_config", "gives these layers several head widths; pass a layer_type that has one")
    if key and own and own not in widths:
        raise config.error(key, "contradicts per_layer_config; keep only one")
    return widths.pop()


def rotary_dim(layer: Layer, model: Model, layer_type: str | None, rule: str) -> int:
    config, parameters, share = layer.config, layer.parameters, None
    section, key = config, model.head_key or "head_dim"
    # Proportional scaling spans the whole head, and reads the share itself.
    reads_share = rule != "proportional" and (model.partial is not None or (rule != "default" and not model.dim_key))
    if reads_share and not (model.dim_key and config.has(model.dim_key)):
        share = parameters.get("partial_rotary_factor", POSITIVE, (config, model.partial_key))
    if share is not None:
        inner = "partial_rotary_factor"
        section, key = (parameters.holder(inner), inner) if parameters.has(inner) else (config, model.partial_key)
        if share > 1:
            raise section.error(key, f"is {share}, but at most a whole head can rotate")
    if share is None and model.dim_key is not None and (size := config.get(model.dim_key, COUNT)) is not None:
        key = model.dim_key
    else:
        share = share or (model.partial if rule != "proportional" else None) or 1.0
        size = int(head_dim(config, model, layer_type) * share)
    if size % 2 or not 2 <= size <= MAX_ROTARY_DIM:
        raise section.error(key, f"makes {size:.6g} channels rotate, but that must be even, from 2 to {MAX_ROTARY_DIM}")
    return size
