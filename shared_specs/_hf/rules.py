"""A config's `rope_parameters` as a scaling rule."""

from collections.abc import Callable
from typing import Any

from shared_specs._hf.section import COUNT, FLAG, NUMBER, POSITIVE, POSITIVES, TEXT, Section
from shared_specs._scaling import DynamicNTK, Linear, Llama3, LongRope, Proportional, Scaling, Yarn

_ORIGINAL, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"
# Those on the last line are in real configs, but do not reach the rotation.
_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "factor"),
    *(_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "alpha"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale", "low_freq_factor", "high_freq_factor"),
    *(_LONGEST, "finetuned", "llama_4_scaling_beta", "interleaved"),
)


def name_of(rule: Section, aliases: Any) -> tuple[str, str]:
    """The key that names the rule, and the name."""
    for key in rule.values:
        if key not in _KEYS:
            raise rule.error(key, "is not a known RoPE parameter; remove it if the model ignores it")
    key = "rope_type" if rule.values.get("rope_type") is not None else "type"
    name = rule.get(key, TEXT)
    return key, "default" if name is None else aliases.get(name, name)


def scaling(key: str, name: str, rule: Section, config: Section, per_layer: bool) -> Scaling | None:
    def original() -> int:
        outer = None if per_layer else config.get(_ORIGINAL, COUNT)
        return outer or rule.get(_ORIGINAL, COUNT) or config.require(_LONGEST, COUNT)

    def factor() -> float:
        """Where it may be null."""
        return rule.get("factor", POSITIVE) or config.require(_LONGEST, COUNT) / original()

    def yarn() -> tuple[Any, ...]:
        if "factor" not in rule.values:
            rule.require("factor", POSITIVE)
        options = {each: rule.get(each, NUMBER) for each in ("mscale", "mscale_all_dim", "attention_factor")}
        options |= {each: value for each in ("beta_fast", "beta_slow") if (value := rule.get(each, NUMBER))}
        # transformers reads this key only in a config with one rule, and takes its null for false.
        truncate = per_layer or "truncate" not in rule.values or bool(rule.get("truncate", FLAG))
        return Yarn, (factor(), original()), options | {"truncate": truncate}

    def longrope() -> tuple[Any, ...]:
        lists = [rule.require(each, POSITIVES) for each in ("short_factor", "long_factor")]
        options = {"attention_factor": rule.get("attention_factor", POSITIVE)}
        if config.values.get("model_type") == "phimoe":
            options = {each: rule.require(each, POSITIVE) for each in ("short_mscale", "long_mscale")}
        return LongRope, (*lists, original()), options if any(options.values()) else {"factor": factor()}

    def llama3() -> tuple[Any, ...]:
        factors = [rule.require(each, POSITIVE) for each in ("factor", "low_freq_factor", "high_freq_factor")]
        return Llama3, (*factors, original()), {}

    def proportional() -> tuple[Any, ...]:
        shares = (each.get("partial_rotary_factor", NUMBER) for each in (rule, config))
        share = next((each for each in shares if each is not None), 1.0)
        return Proportional, (share, rule.get("factor", POSITIVE) or 1.0), {}

    readers: dict[str, Callable[[], tuple[Any, ...]]] = {
        "linear": lambda: (Linear, (rule.require("factor", POSITIVE),), {}),
        "dynamic": lambda: (DynamicNTK, (rule.require("factor", POSITIVE), config.require(_LONGEST, COUNT)), {}),
        "yarn": yarn,
        "longrope": longrope,
        "llama3": llama3,
        "proportional": proportional,
    }
    if name == "default":
        return None
    if name not in readers:
        raise rule.error(key, f"is {name!r:.80}, which is not one of {('default', *readers)} for this model")
    build, arguments, options = readers[name]()
    try:
        return build(*arguments, **options)
    except ValueError as error:
        raise ValueError(f"in the config's {rule.prefix[:-1]}, {error}") from None
