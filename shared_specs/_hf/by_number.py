"""From a layer's number to its type, by the config's list or by the pattern that its model's code falls back on."""

from typing import Any

from shared_specs._hf import layers
from shared_specs._hf.models import Model
from shared_specs._hf.section import COUNT, TEXTS, WHOLES, Section, agreed

UNROTATED = "a layer that does not rotate"
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
# The last of every so many layers has full attention: any key for that number, its default, and the others' type.
_PERIODS = {
    "gemma3": ("sliding_window_pattern", 6, _SLIDING),
    "gemma3n": (None, 5, _SLIDING),
    "gemma4": (None, 6, _SLIDING),
    "olmo3": (None, 4, _SLIDING),
    "mimo_v2_flash": (None, 6, _SLIDING),
    **dict.fromkeys(("cohere2", "exaone4"), ("sliding_window_pattern", 4, _SLIDING)),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), ("full_attention_interval", 4, _LINEAR)),
}
_MLLAMA_CROSS_ATTENTION = range(3, 40, 5)


def layer_type(config: Section, model: Model, model_type: str | None, at: int) -> str | None:
    """`UNROTATED`, or the `layer_type` by which to read the spec of layer `at`."""
    family, count = (model_type or "").removesuffix("_text"), config.get("num_hidden_layers", COUNT)
    if count is not None and at >= count:
        raise config.error("num_hidden_layers", f"is {count}, so it has no layer={at}; they count from 0")
    if family in ("llama4", "smollm3"):
        return None if _is_marked_to_rotate(config, at) else UNROTATED
    if family == "mllama_text_model":
        crossing = config.get("cross_attention_layers", WHOLES)
        return UNROTATED if at in (_MLLAMA_CROSS_ATTENTION if crossing is None else crossing) else None
    if "compress" in model.layers:
        return "compress" if _is_compressed(config, family, at) else "main"
    if model.rotating_layers == _SLIDING and config.values.get("sliding_window", 1) is None:
        return None if family == "exaone4" else UNROTATED

    if family == "gemma4" and at + 1 == config.require("num_hidden_layers", COUNT):
        return _FULL  # Whatever the list says.
    found = _entry(config, "layer_types", TEXTS, at) if config.has("layer_types") else _unlisted(config, family, at)
    if found in layers.NEVER_ROTATING or model.rotating_layers not in (None, found):
        return UNROTATED
    if not layers.rotating_types(config, model):
        return found if config.has("per_layer_config") else None
    if found is None:
        raise config.error("layer_types", "is missing, so a layer's rule is not known; add it, or pass layer_type=")
    return str(found)


def _entry(config: Section, key: str, kind: str, at: int) -> Any:
    entries = config.require(key, kind)
    if at >= len(entries):
        raise config.error(key, f"has {len(entries)} entries, and none for layer={at}; they count from 0")
    return entries[at]


def _is_marked_to_rotate(config: Section, at: int) -> bool:
    if config.get("no_rope_layers", WHOLES):  # Despite the name, 1 marks a layer that rotates.
        return bool(_entry(config, "no_rope_layers", WHOLES, at))
    period = agreed(COUNT, (config, "no_rope_layer_interval"), (config, "nope_layer_interval")) or 4
    return bool((at + 1) % period)


def _is_compressed(config: Section, family: str, at: int) -> bool:
    if family == "deepseek_v4" and config.has("layer_types"):
        return bool(_entry(config, "layer_types", TEXTS, at) != _SLIDING)
    if family == "deepseek_v4" and not config.has("compress_ratios"):
        return True
    return bool(_entry(config, "compress_ratios", WHOLES, at))


def _unlisted(config: Section, family: str, at: int) -> str | None:
    if family.startswith("mimo_v2") and config.has("hybrid_layer_pattern"):
        return _SLIDING if _entry(config, "hybrid_layer_pattern", WHOLES, at) else _FULL
    if family == "mimo_v2_flash" and at == 0:
        return _FULL
    if family.startswith("modernbert"):
        return _SLIDING if at % (config.get("global_attn_every_n_layers", COUNT) or 3) else _FULL
    if family == "lfm2" and config.has("full_attn_idxs"):
        return _FULL if at in config.get("full_attn_idxs", WHOLES) else "conv"
    if family not in _PERIODS:
        return None
    key, default, others = _PERIODS[family]
    return others if (at + 1) % ((key and config.get(key, COUNT)) or default) else _FULL
