"""Every RoPE value in a config is used, or the error names its key."""

import math
from types import SimpleNamespace

import pytest

from shared_specs import Linear, LongRope, RopeSpec, Yarn, mrope_axes

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
LISTS = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}
# With the idle YaRN keys that HunYuan's files carry.
ALPHA = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0}
TABLE = {"full_attention": PLAIN, "sliding_attention": {"rope_theta": 500.0}}
MIMO = {"head_dim": 192, "partial_rotary_factor": 0.334, "rope_theta": 5e6}
FULL, SLIDING, HALF = {"layer_type": "full_attention"}, {"layer_type": "sliding_attention"}, {"pairing": "half"}


def config(model_type="llama", **values):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 256}
    return {"model_type": model_type, **sizes, **values}


def wrapped(inner, **values):
    return {"model_type": "llava", "text_config": inner, **values}


def name(value):
    return value.get("model_type", "") if isinstance(value, dict) else ""


USED = [
    (config("qwen3", rope_parameters=PLAIN, rope_scaling=YARN), {}, RopeSpec(128, 1e6, scaling=Yarn(4.0, 64))),
    (
        config(rope_parameters=YARN | {"beta_fast": 16}, rope_scaling=YARN),
        {},
        RopeSpec(16, scaling=Yarn(4.0, 64, beta_fast=16)),
    ),
    (
        config("qwen2_vl", rope_parameters=PLAIN | {"type": "mrope", "mrope_section": [2, 3, 3]}, rope_scaling=YARN),
        {},
        RopeSpec(16, 1e6, scaling=Yarn(4.0, 64), axes=mrope_axes([2, 3, 3])),
    ),
    (
        config("phi", rope_parameters=PLAIN | {"partial_rotary_factor": 0.25}, rope_scaling=LINEAR),
        {},
        RopeSpec(4, 1e6, scaling=Linear(2.0)),
    ),
    (config("olmo3", rope_theta=2e6, rope_scaling=YARN), SLIDING, RopeSpec(16, 2e6)),
    (config("olmo3", rope_scaling=YARN | {"rope_theta": 2e6}), SLIDING, RopeSpec(16, 2e6)),
    (config("olmo3", rope_theta=2e6, rope_scaling=YARN), FULL, RopeSpec(16, 2e6, scaling=Yarn(4.0, 64))),
    # As transformers 5.1 saves OLMo 3.
    (config("olmo3", rope_parameters=YARN | {"rope_theta": 2e6}), SLIDING, RopeSpec(16, 2e6)),
    (config("olmo3", rope_parameters=YARN | {"rope_theta": 2e6}), FULL, RopeSpec(16, 2e6, scaling=Yarn(4.0, 64))),
    (config("gemma3", rope_parameters=TABLE, rope_scaling=LINEAR), FULL, RopeSpec(256, 1e6, scaling=Linear(2.0))),
    (config("gemma3", rope_parameters=TABLE, rope_scaling=LINEAR, rope_theta=1e6), SLIDING, RopeSpec(256, 500.0)),
    (config(rope_parameters=TABLE, rope_theta=1e6), SLIDING, RopeSpec(16, 500.0)),
    (
        config(rope_parameters={"full_attention": YARN | {"truncate": False}}),
        FULL,
        RopeSpec(16, scaling=Yarn(4.0, 64, truncate=False)),
    ),
    (
        config("phi3", rope_scaling={"type": "su", "original_max_position_embeddings": 64, **LISTS}),
        {},
        RopeSpec(16, scaling=LongRope(*LISTS.values(), 64, factor=4.0)),
    ),
    (
        config("phi3_v", rope_scaling={"type": "su", **LISTS}, original_max_position_embeddings=64),
        {},
        RopeSpec(16, scaling=LongRope(*LISTS.values(), 64, factor=4.0)),
    ),
    (config("chatglm", kv_channels=128), {}, RopeSpec(64, pairing="adjacent")),
    (config("chatglm", kv_channels=128, rope_ratio=50), {}, RopeSpec(64, 5e5, pairing="adjacent")),
    (config("mimo_v2_flash", **MIMO, swa_rope_theta=1e4, swa_head_dim=96), FULL, RopeSpec(64, 5e6)),
    (config("mimo_v2", **MIMO, swa_rope_theta=1e4, swa_head_dim=96), SLIDING, RopeSpec(32, 1e4)),
    (config(per_layer_config={"0": {"num_attention_heads": 4}}), {}, RopeSpec(8)),
    (config("x", qk_rope_head_dim=8, partial_rotary_factor=1.0), HALF, RopeSpec(8, placement="trailing")),
    # What is true of the spec anyway, or is about something else, does no harm.
    (config(rope_interleaved=False, use_mrope=False, partial_rotary_factor=1.0), {}, RopeSpec(16)),
    (config(is_neox_style=True, vision_config={"is_neox_style": False}), {}, RopeSpec(16)),
    (config(is_neox_style=False), {"pairing": "adjacent"}, RopeSpec(16, pairing="adjacent")),
    (config(rope_traditional=False, rotary_emb_interleaved=False), {}, RopeSpec(16)),
    (config("cohere", rope_traditional=True), {}, RopeSpec(16, 5e5, pairing="adjacent")),
    (config(apply_rope_fusion=True, flash_rotary=False, fuse_rope=True), {}, RopeSpec(16)),
    (config("hunyuan_v1_moe", position_embedding_xdrope=False, xdrope_section=None), {}, RopeSpec(16)),
    (config("x", qk_rope_head_dim=8, use_mla_nope=False), HALF, RopeSpec(8, placement="trailing")),
    (config("cohere2", position_embedding_type="rope_gptj", rotary_pct=1.0), {}, RopeSpec(16, pairing="adjacent")),
    (config(rope_interleaved=False), {"pairing": "adjacent"}, RopeSpec(16, pairing="adjacent")),
    (config(rope_scaling={"factor": 1.0}, rope_ratio=None, v_head_dim=8, dropedge=1), {}, RopeSpec(16)),
    (config(vision_rope_theta=100, quantization_config={"rotary_emb": 8}), {}, RopeSpec(16)),
    (config("gpt_neox", rotary_emb_base=500, rope_theta=500, partial_rotary_factor=0.25), {}, RopeSpec(4, 500.0)),
    (config("modernbert", position_embedding_type="absolute"), SLIDING, RopeSpec(16)),
    (wrapped(config(rope_parameters=PLAIN), rope_theta=1e6, rope_scaling={"type": "default"}), {}, RopeSpec(16, 1e6)),
    (
        wrapped(config("qwen2_vl_text", head_dim=128), rope_parameters={"mrope_section": [16, 24, 24]}),
        {},
        RopeSpec(128, 1e6, axes=mrope_axes([16, 24, 24])),
    ),
    (config("xlm-roberta", position_embedding_type="rotary", rotary_emb_base=2e4), HALF, RopeSpec(16, 2e4)),
    (config("granitemoehybrid", position_embedding_type="rope"), HALF, RopeSpec(16)),
]


@pytest.mark.parametrize(("values", "options", "spec"), USED, ids=name)
def test_a_stated_value_is_used(values, options, spec):
    assert RopeSpec.from_hf(values, **options) == spec


@pytest.mark.parametrize("model_type", ["apertus", "ministral3", "gpt_oss"])
def test_a_default_rule_does_not_bring_its_own_theta(model_type):
    spec = RopeSpec.from_hf(config(model_type, rope_theta=777))
    assert (spec.theta, spec.scaling) == (777, RopeSpec.from_hf(config(model_type)).scaling)


def test_hunyuans_alpha_raises_theta():
    assert RopeSpec.from_hf(config("hunyuan_v1_moe", rope_scaling=ALPHA)).inv_freq[1] == pytest.approx(0.117877, 1e-5)


def test_attn_factor_multiplies_yarns_amplitude():
    """DeepSeek-R1-0528-Qwen3-8B's value cancels it."""
    spec = RopeSpec.from_hf(config("qwen3", rope_scaling=YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(4))}))
    assert spec.attention_factor == pytest.approx(1.0)


def test_an_objects_class_attributes_and_properties_are_read():
    class Config(SimpleNamespace):
        rope_theta = 5e5
        _rope_scaling = LINEAR
        rope_scaling = property(lambda self: self._rope_scaling)

        def rope_table(self):
            raise AssertionError("A method is no setting.")

    assert RopeSpec.from_hf(Config(**config())) == RopeSpec(16, 5e5, scaling=Linear(2.0))


UNUSED = [
    (config(rope_scaling={"factor": 4.0}), {}, "rope_scaling.factor .* add the rope_type"),
    (config(rope_parameters=PLAIN | {"factor": 4.0}), {}, "rope_parameters.factor .* 'default'"),
    (config(rope_scaling=LINEAR | {"low_freq_factor": 1.0}), {}, "rope_scaling.low_freq_factor"),
    (config("x", rope_scaling=ALPHA), HALF, "rope_scaling.alpha"),
    (config("hunyuan_v1_dense", rope_scaling=ALPHA | {"factor": 2}), {}, "rope_scaling.factor"),
    (config("phi3", rope_scaling={"type": "su", "long_mscale": 1.2, **LISTS}), {}, "rope_scaling.long_mscale"),
    (config(rope_scaling=YARN | {"mscale": 0.7}), {}, "rope_scaling.mscale gives"),
    (config(rope_scaling=YARN | {"mscale_all_dim": 1}), {}, "rope_scaling.mscale_all_dim gives"),
    (config(rope_scaling=YARN | {"attention_factor": 1, "attn_factor": 2}), {}, "rope_scaling.attn_factor"),
    (config(rope_scaling=YARN | {"beta_fast": 0}), {}, "rope_scaling.beta_fast"),
    (config(rope_scaling=YARN, attention_factor=1.0), {}, "attention_factor"),
    (config(rope_scaling=YARN | {"rope_type": "dynamic"}), {}, "rope_scaling.original_max_position_embeddings"),
    (config(partial_rotary_factor=0.5), {}, "partial_rotary_factor"),
    (config(rope_interleaved=True), {}, "rope_interleaved"),
    (config(is_neox_style=False), {}, "is_neox_style"),
    (config("cohere", use_neox_style="true"), {}, "use_neox_style"),
    (config(interleaved=True), {}, "interleaved"),
    (config(rope_parameters={"is_neox_style": False}), {}, "rope_parameters.is_neox_style"),
    (config(attn_config={"gptj_style": True}), {}, "attn_config.gptj_style"),
    (config(extra={"blocks": [{}, {"rotate_half": False}]}), {}, "extra.blocks.1.rotate_half"),
    ({"model_type": "llava", "is_neox_style": False, "text_config": config()}, {}, "is_neox_style"),
    (config(rope_traditional=True), {}, "rope_traditional"),
    (config("hunyuan_v1_moe", position_embedding_xdrope=True), {}, "position_embedding_xdrope"),
    (config(rope_type="yarn"), {}, "rope_type"),
    (config(**{"rope_scaling.factor": 4}), {}, "rope_scaling.factor"),
    (config("gpt_neox", rope_theta=5e5), {}, "rope_theta"),
    (config("deepseek_v32", rope_interleave=False), {}, "rope_interleave"),
    (config("qwen3_vl", rope_scaling={"mrope_interleaved": False}), {}, "rope_scaling.mrope_interleaved"),
    (config("qwen2_vl", head_dim=128, rope_scaling={"mrope_section": []}), {}, "rope_scaling.mrope_section"),
    (config("modernbert", rope_theta=777), FULL, "rope_theta"),
    (config("gemma4", rope_theta=777), FULL, "rope_theta"),
    (config(per_layer_config={"1": {"rope_theta": 777}}), {}, "per_layer_config.1.rope_theta"),
    (config("x", attn_config={"rope_theta": 5e5}), HALF, "attn_config.rope_theta"),
    (config("x", use_dynamic_ntk=True), HALF, "use_dynamic_ntk"),
    (wrapped(config("qwen2_vl", head_dim=128), mrope_section=[24, 20, 20]), {}, "mrope_section is not that of"),
    (config("pixtral", rope_parameters={"mrope_section": [2, 3, 3]}), {}, "rope_parameters.mrope_section"),
    (wrapped(config(), rope_theta=5e5), {}, "rope_theta is not that of text_config"),
    (wrapped(config(rope_scaling=YARN), rope_scaling=YARN | {"beta_fast": 8}), {}, "rope_scaling.beta_fast is not"),
]
CONTRADICTORY = [
    (config(rope_parameters=PLAIN, rope_theta=5), {}, "rope_parameters.rope_theta contradicts rope_theta"),
    (config(rope_parameters=LINEAR, rope_scaling=YARN), {}, "rope_scaling.rope_type contradicts rope_parameters"),
    (config(rope_parameters=YARN, rope_scaling=YARN | {"factor": 2}), {}, "rope_scaling.factor contradicts"),
    (config(rope_parameters=YARN, rope_scaling={"type": "default"}), {}, "rope_scaling.type contradicts"),
    (config(rope_scaling=LINEAR | {"type": "dynamic"}), {}, "rope_scaling.rope_type contradicts rope_scaling.type"),
    (config(rope_scaling=YARN, original_max_position_embeddings=128), {}, r"\S+ contradicts original_max"),
    (config(rope_parameters=TABLE, rope_scaling=YARN), FULL, "rope_scaling needs a rule for each"),
    (config(rope_parameters=TABLE, rope_theta=5), FULL, r"\S+ contradicts rope_theta"),
    (config("gemma3", rope_parameters=TABLE, rope_local_base_freq=5), SLIDING, r"\S+ contradicts rope_local_base"),
    (config("minimax_m2", rotary_dim=64, partial_rotary_factor=0.25), {}, "partial_rotary_factor"),
    (config("gemma4", global_head_dim=64, per_layer_config={"0": {"head_dim": 32}}), FULL, "global_head_dim"),
    (config("chatglm", kv_channels=128, rope_ratio=500, rope_theta=1e4), {}, "rope_ratio"),
]
DOUBTFUL = [
    (config("gpt_oss", rope_scaling=None), {}, "rope_scaling is empty"),
    (config("gemma3", rope_parameters=PLAIN), SLIDING, "rope_parameters is one rule"),
    (config("modernbert", local_rope_theta=None), SLIDING, "local_rope_theta is missing"),
    (config("olmo_hybrid", rope_parameters={"rope_theta": None}), HALF, "rope_parameters.rope_theta is null"),
    (config("chatglm", kv_channels=128, rope_ratio=16), {}, "rope_ratio divides the positions in ChatGLM2"),
    (config("chatglm", kv_channels=128, rope_ratio=64, _name_or_path="my/ChatGLM2"), {}, "rope_ratio divides"),
    (config("chatglm", position_encoding_2d=True), {}, "kv_channels is missing"),
    (config("mimo_v2_flash", **MIMO), SLIDING, "swa_rope_theta is missing"),
    (config("mimo_v2_flash", **MIMO, rope_scaling=YARN), FULL, "rope_scaling.rope_type does not say which layers"),
    (config("phi3_v", rope_scaling={"type": "yarn", **LISTS}), {}, "rope_scaling.factor is missing"),
]
UNROTATED = [
    (config("kimi_linear", mla_use_nope=True, qk_rope_head_dim=8), HALF, "mla_use_nope is true, so .* not rotate"),
    (config("x", use_mla_nope=True, qk_rope_head_dim=8), HALF, "use_mla_nope is true, so .* not rotate"),
    *[(config(each, rope_theta=1e4), HALF, "model_type .* not rotate") for each in ("nemotron_h", "kimi_linear")],
    *[(config(each), {}, "model_type .* not rotate") for each in ("jamba", "gpt2", "bert")],
    (wrapped(config("nemotron_h")), HALF, "text_config.model_type .* not rotate"),
    (config("granitemoehybrid", rope_theta=1e4), HALF, "position_embedding_type is missing"),
    (config("x", position_embedding_type="nope", rope_theta=1e4), HALF, "position_embedding_type is 'nope'"),
    (config("x", use_rope=False), HALF, "use_rope"),
]
MISSPELT = [
    *[
        (config(**{key: 5e5}), {}, ".* did you mean rope_theta")
        for key in ("ROPE_THETA", "rope_theta ", "\ufeffrope_theta", "ropeTheta", "rope-theta", "rpoe_theta")
    ],
    (config(**{"rope_theta ": 5e5}), {}, "'rope_theta ' is not"),
    (config(rope_scalling=YARN), {}, "rope_scalling .* did you mean rope_scaling"),
    (config(head_dims=8), {}, "head_dims .* did you mean head_dim"),
    (config(rope_scaling=YARN | {"Beta_Fast": 8}), {}, "rope_scaling.Beta_Fast .* did you mean beta_fast"),
    (wrapped(config(rope_teta=5)), {}, "text_config.rope_teta .* did you mean rope_theta"),
    (wrapped(config(), rope_scalling=YARN), {}, "rope_scalling .* did you mean rope_scaling"),
    ({"model_type": "gemma3", "text_confg": {"rope_theta": 5}}, FULL, "text_confg .* did you mean text_config"),
    (config("gemma3", rope_local_base_frq=5), SLIDING, "rope_local_base_frq .* did you mean rope_local_base_freq"),
    (config("gemma3", rope_parameters={"full_atention": YARN}), FULL, "rope_parameters.full_atention is not"),
]
HUGE = [
    (config("pixtral", head_dim=128, rope_theta=1e-320), {}, "rope_theta is 1e-320"),
    (config(head_dim=10**5000), {}, "head_dim must be"),
    (config(hidden_size=10**300), {}, "head_dim makes"),
    (config("chatglm", kv_channels=10**9), {}, "kv_channels makes"),
    (config("chatglm", kv_channels=128, rope_ratio=1e308), {}, "rope_ratio"),
    (config("hunyuan_v1_dense", rope_scaling=ALPHA | {"alpha": 1e308}), {}, "rope_scaling.alpha is too large"),
]


@pytest.mark.parametrize(
    ("values", "options", "message"), [*UNUSED, *CONTRADICTORY, *DOUBTFUL, *UNROTATED, *MISSPELT, *HUGE], ids=name
)
def test_a_value_that_is_not_used_is_named(values, options, message):
    with pytest.raises(ValueError, match=f"^the config's {message}"):
        RopeSpec.from_hf(values, **options)
