"""What a config leaves to its model's code. Every entry is tested against that code, or a port of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Layers(NamedTuple):
    """How an older config, with one set of keys, describes one type of layer."""

    theta_key: str
    theta: float | None  # None if the file must state it
    scaled: bool | None  # whether `rope_scaling` applies; None if that is not known
    head_key: str | None = None  # a key that gives these layers a head width of their own


@dataclass(frozen=True)
class Model:
    theta: float = 10_000.0
    pairing: str = "half"
    placement: str = "leading"
    partial: float | None = None  # The default share of a head. None if the unscaled rule ignores the key.
    order: str | None = None  # how pairs are dealt to position axes
    sections: tuple[int, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the default `rope_parameters`
    layers: Mapping[str, Layers] = field(default_factory=dict)
    rotating_layers: str | None = None  # In a model that has this type of layer, no other rotates.
    theta_key: str = "rope_theta"
    partial_key: str = "partial_rotary_factor"
    width_key: str = "hidden_size"
    heads_key: str = "num_attention_heads"
    head_key: str | None = None  # a key that takes the place of `head_dim`
    dim_key: str | None = None  # a key that gives `rotary_dim` itself
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names of scaling rules
    unrelated: tuple[str, ...] = ()  # keys that look as if they changed the spec, and do not
    turns_back: bool = False  # whether it negates its angles
    known: bool = True


def _heads(head_dim: int, **others: Any) -> dict[str, Any]:
    return {"head_dim": head_dim, **others}


# LLaVA's configs leave out whatever their language model has by default.
_7B = {"hidden_size": 4096, "num_attention_heads": 32}
_MLA = Model(
    pairing="adjacent_to_half", placement="trailing", dim_key="qk_rope_head_dim", defaults={"qk_rope_head_dim": 64}
)
_GEMMA3 = Model(
    defaults=_heads(256),
    layers={
        "full_attention": Layers("rope_theta", 1e6, scaled=True),
        "sliding_attention": Layers("rope_local_base_freq", 1e4, scaled=False),
    },
)
_GEMMA4_RULES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_MINISTRAL3_RULE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_APERTUS_RULE = {
    "rope_type": "llama3",
    "rope_theta": 1.2e7,
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_PHI3 = Model(
    partial=1.0, aliases={"su": "longrope", "yarn": "longrope"}, defaults={"original_max_position_embeddings": 4096}
)
_GLM4V = Model(pairing="adjacent", partial=1.0, order="chunked", sections=(8, 12, 12))
_QWEN3_VL = Model(5e5, order="interleaved", sections=(24, 20, 20))
_MIMO_V2 = Model(
    partial=0.334,
    defaults=_heads(192),
    layers={
        "full_attention": Layers("rope_theta", None, scaled=None),
        "sliding_attention": Layers("swa_rope_theta", None, scaled=None, head_key="swa_head_dim"),
    },
)
_DEEPSEEK_V4 = Model(
    pairing="adjacent",
    placement="trailing",
    partial=0.125,
    dim_key="qk_rope_head_dim",
    defaults=_heads(512),
    layers={"main": Layers("rope_theta", 1e4, False), "compress": Layers("compress_rope_theta", 1.6e5, True)},
)
_NO_ROPE_LAYERS = ("no_rope_layers", "no_rope_layer_interval", "nope_layer_interval")
_TOWER = Model(order="blocks", heads_key="num_heads", defaults={"num_heads": 16})

_GROUPS = {
    "arcee aria_text diffllama doge falcon granite granitemoe granitemoeshared mimi moshi olmo olmo2 olmoe "
    "qwen2_moe qwen3_moe starcoder2": Model(),
    "llama": Model(defaults=_7B | {"max_position_embeddings": 2048}),
    "mistral qwen2": Model(defaults=_7B),
    "ministral": Model(),
    "mixtral lfm2": Model(1e6),
    "bitnet flex_olmo mllama_text_model": Model(5e5),
    "ministral3": Model(defaults=_heads(128), parameters=_MINISTRAL3_RULE),
    "apertus": Model(1.2e7, parameters=_APERTUS_RULE),
    "jetmoe": Model(head_key="kv_channels", defaults={"kv_channels": 128}),
    "qwen2_5_omni_text": Model(1e6, order="chunked", sections=(16, 24, 24)),
    "qwen3_omni_moe_text": replace(_QWEN3_VL, theta=1e6),
    "llama4 llama4_text": Model(
        5e5, "adjacent", defaults=_heads(128), rotating_layers="chunked_attention", unrelated=_NO_ROPE_LAYERS
    ),
    "qwen3 seed_oss": Model(defaults=_heads(128)),
    "qwen3_next": Model(partial=0.25, defaults=_heads(256)),
    "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": Model(
        1e6, order="chunked", sections=(16, 24, 24), aliases={"mrope": "default"}
    ),
    "qwen3_vl qwen3_vl_text": replace(_QWEN3_VL, defaults=_heads(128)),
    "qwen3_vl_moe qwen3_vl_moe_text": _QWEN3_VL,
    "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text": Model(
        partial=0.25, order="interleaved", sections=(11, 11, 10), defaults=_heads(256)
    ),
    "gemma gemma2 vaultgemma": Model(defaults=_heads(256)),
    "gemma3 gemma3_text gemma3n gemma3n_text": _GEMMA3,
    "gemma4 gemma4_text": Model(defaults=_heads(256, global_head_dim=512), parameters=_GEMMA4_RULES),
    "phi persimmon nemotron glm4_moe": Model(partial=0.5),
    "phi3 phi4_multimodal": _PHI3,
    "phimoe": Model(1e6),
    "deepseek_v2": replace(_MLA, pairing="adjacent"),
    "deepseek_v3 glm4_moe_lite": _MLA,
    "deepseek_v32 glm_moe_dsa": replace(_MLA, unrelated=("indexer_rope_interleave",)),
    "deepseek_v4": _DEEPSEEK_V4,
    "nanochat": Model(turns_back=True),
    "gpt_oss": Model(1.5e5, defaults=_heads(64), parameters=_YARN),
    "glm glm4": Model(pairing="adjacent", partial=0.5, defaults=_heads(128)),
    "glm4v glm4v_text": _GLM4V,
    "glm4v_moe glm4v_moe_text": replace(_GLM4V, pairing="half", partial=0.5),
    "cohere": Model(5e5, "adjacent"),
    "cohere2": Model(pairing="adjacent", rotating_layers="sliding_attention"),
    "exaone4": Model(rotating_layers="sliding_attention"),
    "gpt_neox": Model(partial=0.25, theta_key="rotary_emb_base", partial_key="rotary_pct"),
    "gptj codegen": Model(
        pairing="adjacent", width_key="n_embd", heads_key="n_head", dim_key="rotary_dim", defaults={"rotary_dim": 64}
    ),
    "stablelm": Model(partial=0.25),
    "smollm3": Model(2e6, unrelated=_NO_ROPE_LAYERS),
    "olmo3": Model(
        layers={
            "full_attention": Layers("rope_theta", 5e5, scaled=True),
            "sliding_attention": Layers("rope_theta", 5e5, scaled=False),
        }
    ),
    "modernbert modernbert-decoder": Model(
        layers={
            "full_attention": Layers("global_rope_theta", 1.6e5, scaled=True),
            "sliding_attention": Layers("local_rope_theta", 1e4, scaled=True),
        }
    ),
    "ernie4_5": Model(5e5, "adjacent", defaults=_heads(128)),
    "ernie4_5_moe": Model(5e5, "adjacent"),
    "ernie4_5_vl_moe ernie4_5_vl_moe_text": Model(5e5, "adjacent", order="time last", sections=(22, 22, 20)),
    "helium": Model(1e5, "adjacent", defaults=_heads(128)),
    "minimax_m2": Model(5e6, partial=1.0, dim_key="rotary_dim", defaults=_heads(128)),
    "mimo_v2_flash": _MIMO_V2,
    "hunyuan_v1_dense hunyuan_v1_moe": Model(),
    "qwen2_vl_vision": replace(_TOWER, width_key="embed_dim", defaults={"num_heads": 16, "embed_dim": 1280}),
    "qwen2_5_vl_vision qwen3_vl_vision qwen3_vl_moe_vision qwen3_5_vision qwen3_5_moe_vision": _TOWER,
    "glm4v_vision glm4v_moe_vision ernie4_5_vl_moe_vision": replace(_TOWER, defaults={}),
    "pixtral": Model(order="even rows"),
}
MODELS = {name: model for names, model in _GROUPS.items() for name in names.split()}
# Models whose code ships with their checkpoints, and not with transformers.
REMOTE_MODELS = {
    "chatglm": Model(pairing="adjacent", partial=0.5, head_key="kv_channels"),
    **dict.fromkeys(("deepseek_v41", "deepseek_v41_text"), _DEEPSEEK_V4),
    "mimo_v2": replace(_MIMO_V2, partial=1.0, defaults={}),
    "phi3_v": replace(_PHI3, partial=None, aliases={"su": "longrope"}),
}
# Names in checkpoints, for models that transformers knows by another.
RENAMED = {"kimi_k2": "deepseek_v3", "exaone4_5_text": "exaone4"}
# These fill in what their `text_config` leaves out with values of their own.
WRAPPERS_WITH_DEFAULTS = ("glmasr", "pe_audio", "pe_audio_video", "pe_video", "voxtral", "voxtral_realtime")
# These have a `rope_parameters` of their own, for a rotation outside their language model.
OWN_ROTATION = ("molmo3", "musicflamingo")
TOWER_ORDERS = ("blocks", "even rows")

# Model types that rotate, but in a way that a spec cannot describe.
INEXPRESSIBLE = {
    "gemma4_vision": "it pairs channels within each half of a head; treat each half as a head of its own",
    "hunyuan_vl": "the two channels of its pairs follow different axes; use apply_cos_sin",
    "hunyuan_vl_text": "the two channels of its pairs follow different axes; use apply_cos_sin",
}
