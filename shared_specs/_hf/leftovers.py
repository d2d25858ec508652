"""What a config says about RoPE and the reader did not use. It must be true of the spec anyway, or it raises."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shared_specs._hf import layers, widths
from shared_specs._hf.models import OWN_ROTATION, Model
from shared_specs._hf.parameters import FORMER_NAMES, HOLDERS, NAME_KEYS, Parameters
from shared_specs._hf.section import FLAG, NUMBER, WHOLES, Section, shown

_ABOUT_ROPE = re.compile(
    r"rope(?![a-z])|(?<![a-z])(m?rope|nope|ntk|yarn|theta|alibi|mscale)|rotary|position_encoding_2d"
    r"|^(beta_fast|beta_slow|(attention|attn|short|long|low_freq|high_freq)_factor)$"
)
_ABOUT_OTHER_TOWERS = re.compile(r"(^|_)(vision|visual|vit|image|video|audio)_")
_ATTENTION_SETTINGS = re.compile(r"(attn|attention|pos\w*)_(config|cfg|args|kwargs|params)")
_SHARES = ("partial_rotary_factor", "rotary_pct", "rope_pct", "rope_percent", "rope_percentage", "rotary_percent")
# Flags whose name says that pairs are adjacent, or are halves. No model type that is known reads most of them.
_ADJACENT_FLAG = re.compile(
    r"((is|use)_)?((rope|rotary|rotary_emb)_)?(is_)?(interleaved?|traditional|gpt_?j(_style)?|rotate_every_two)"
)
_HALF_FLAG = re.compile(r"((is|use)_)?((rope|rotary|rotary_emb)_)?(is_)?((gpt_?)?neox(_?style)?|rotate_half)")
# These are in real files, and do not reach the rotation. A rule that needs a length has read it by now.
_UNRELATED = ("qk_nope_head_dim", "apply_rope_fusion", "flash_rotary", "fuse_rope")
_UNRELATED_PARAMETERS = (
    "finetuned",
    "llama_4_scaling_beta",
    "original_max_position_embeddings",
    "max_position_embeddings",
)
# The values at which these keys ask for nothing.
_NEUTRAL = {
    **dict.fromkeys(("rope", "rotary", "use_rope", "use_rotary_pos_emb", "original_rope"), True),
    **dict.fromkeys(("alibi", "use_alibi", "use_dynamic_ntk", "position_embedding_xdrope"), False),
    **dict.fromkeys(("factor", "attn_factor", "mscale", "mscale_all_dim", "rotary_scaling_factor"), 1.0),
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": True,
}


@dataclass(frozen=True)
class Reading:
    """What the reader made of a config."""

    config: Section
    model: Model
    layer_type: str | None
    parameters: Parameters
    rule: str
    theta: float
    rotary_dim: int
    order: str | None  # of the position axes, if there are several
    pairing: str | None  # the caller's, which overrides the model's

    def agrees(self, section: Section, key: str) -> bool:
        """Whether the spec is what this key asks for."""
        if key in _SHARES:
            share = section.get(key, NUMBER)
            return 0 < share <= 1 and any(int(share * width) == self.rotary_dim for width in self._head_widths())
        if key == "mrope_section" and self.order is not None:
            return section.get(key, WHOLES) == (self.parameters.get(key, WHOLES) or list(self.model.sections))
        if _is_about_pairing(key) and not (key == "interleaved" and self.order is not None):
            wants_half = section.get(key, FLAG) == bool(_HALF_FLAG.fullmatch(key.lower()))
            return wants_half in (self.model.pairing == "half", (self.pairing or self.model.pairing) == "half")
        facts: dict[str, Any] = {
            **_NEUTRAL,
            **dict.fromkeys(("rope_theta", "rotary_emb_base", "rotary_base", "theta"), self.theta),
            **dict.fromkeys(("rotary_dim", "qk_rope_head_dim"), self.rotary_dim),
            **dict.fromkeys(("mrope_interleaved", "interleaved"), self.order == "interleaved"),
            **dict.fromkeys(("use_mrope", "rope_3d"), self.order is not None),
        }
        if self.rule not in ("yarn", "longrope"):
            facts["attention_factor"] = 1.0
        return key in facts and section.get(key, FLAG if isinstance(facts[key], bool) else NUMBER) == facts[key]

    def _head_widths(self) -> list[int]:
        # With latent attention, transformers calls the rotated part alone a head.
        found = [self.rotary_dim] if self.model.placement == "trailing" else []
        with contextlib.suppress(ValueError):  # A file that states the rotated width needs no other.
            found.append(widths.head_dim(self.config, self.model, self.layer_type))
        return found


def check(reading: Reading) -> None:
    config = reading.config
    for source in reading.parameters.sources:
        for key in source.unread():
            if key not in _UNRELATED_PARAMETERS and not reading.agrees(source, key):
                named = any(reading.parameters.has(each) for each in NAME_KEYS)
                advice = "remove it if the model ignores it" if named else "add the rope_type that it belongs to"
                raise _unused(source, key, f"the rule {reading.rule!r} of this model does not use it; {advice}")
    inner = [config.child(key) for key, value in config.values.items() if _holds_attention_settings(key, value)]
    for section in filter(None, (config, *inner, *layers.overrides(config, reading.layer_type))):
        for key in _about_rope(section, reading.model):
            if not _repeats(section, key, reading):
                by_hand = "remove it if the model ignores it, or build the RopeSpec by hand"
                raise _unused(section, key, f"the spec would not follow it; {by_hand}")
    wrappers = layers.wrappers(config)
    for wrapper in wrappers:
        _check_wrapper(wrapper, reading)
    for section in _with_nested([config, *filter(None, layers.overrides(config, reading.layer_type)), *wrappers]):
        for key in filter(_is_about_pairing, section.unread()):
            if not reading.agrees(section, key):
                raise _unused(
                    section, key, "this model type pairs otherwise; pass pairing= if its code follows the key"
                )


def _is_about_pairing(key: Any) -> bool:
    return bool(_ADJACENT_FLAG.fullmatch(str(key).lower()) or _HALF_FLAG.fullmatch(str(key).lower()))


def _with_nested(sections: list[Section]) -> Iterator[Section]:
    """And the objects inside them at any depth, but for those that describe other models or other layers."""
    seen = set()
    for section in sections:  # The list grows on the way.
        yield section
        for key, value in section.values.items():
            if key in (*HOLDERS, "per_layer_config") or _ABOUT_OTHER_TOWERS.search(str(key)):
                continue
            entries = {f"{key}.{at}": each for at, each in enumerate(value)} if type(value) is list else {key: value}
            for name, entry in entries.items():
                if isinstance(entry, Mapping) and "model_type" not in entry and id(entry) not in seen:
                    seen.add(id(entry))
                    sections.append(section.made(name, entry))


def _check_wrapper(wrapper: Section, reading: Reading) -> None:
    """A multimodal config may repeat its language model's settings, but the model does not read them there."""
    if wrapper.values.get("model_type") in OWN_ROTATION:
        return
    for key in _about_rope(wrapper, reading.model):
        if _same(wrapper.values[key], reading.config.values.get(key)):
            continue
        rule = wrapper.child(key) if key in HOLDERS else None
        for section, each in [(wrapper, key)] if rule is None else [(rule, each) for each in rule.unread()]:
            if not _repeats(section, each, reading):
                inner = reading.config.path
                raise section.error(each, f"is not that of {inner}, which the model reads; move it there")


def _holds_attention_settings(key: str, value: Any) -> bool:
    return isinstance(value, Mapping) and bool(_ATTENTION_SETTINGS.fullmatch(str(key)))


def _about_rope(section: Section, model: Model) -> list[str]:
    keys = [key for key in section.unread() if key not in (*_UNRELATED, *model.unrelated)]
    return [key for key in keys if _ABOUT_ROPE.search(str(key).lower()) and not _ABOUT_OTHER_TOWERS.search(str(key))]


def _repeats(section: Section, key: str, reading: Reading) -> bool:
    """Whether a key that stands apart from the rule says nothing new."""
    value, rule = section.values[key], reading.parameters
    if key in NAME_KEYS:
        return value in (reading.rule, "default", *FORMER_NAMES)
    if key in HOLDERS:
        return value == {} or any(_same(value, source.values) for source in rule.sources)
    if rule.has(key):
        return _same(value, rule.holder(key).values[key]) or (key not in _NEUTRAL and reading.agrees(section, key))
    return reading.agrees(section, key)


def _same(value: Any, other: Any) -> bool:
    """A config object may hold an array, whose `==` is no answer."""
    return (value == other) is True


def _unused(section: Section, key: str, reason: str) -> ValueError:
    return section.error(key, f"may change the rotation: it is {shown(section.values[key])}, and {reason}")
