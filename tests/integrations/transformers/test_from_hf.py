"""`RopeSpec.from_hf` against each model's own code, and against transformers' own reading of a config."""

import contextlib
import copy
import importlib
import inspect
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

from shared_specs import RopeSpec, Yarn, reference
from shared_specs._hf import layers, reader, unrotated
from shared_specs._hf.models import MODELS, TOWER_ORDERS
from shared_specs._hf.section import Section
from tests.integrations.transformers import special, sweep, tiny
from torch_rope.integrations.transformers import _rebinding

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = [name for name in MODELS if f"{name}_text" not in MODELS]
POSITIONS = torch.tensor([[0, 3, 17, 40, 41, 90]]) + torch.tensor([0, 7, 19])[:, None, None]


def saved(config):
    return json.loads(config.to_json_string())


def tiny_model(config):
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    classes = [each for each in sweep.model_classes(module) if sweep.config_class_of(each) is type(config)]
    return tiny.build(min(classes, key=lambda each: "For" in each.__name__), config)


def rotations(config):
    """Runs the real model. Returns its positions, and each attention layer's first rotation as (layer, in, out)."""
    model, calls, layer, seen = tiny_model(config), {}, [], []

    def recording(function):
        def record(*args, **kwargs):
            result = function(*args, **kwargs)
            calls.setdefault(layer[-1], (args[0], result[0] if isinstance(result, tuple) else result))
            return result

        return record

    for module in model.modules():
        if "Attention" in type(module).__name__:
            rewrite = _rebinding.Rewrite(
                type(module), re.compile("^apply_rot"), recording, lambda it, _: it.__code__, contextlib.ExitStack()
            )
            _rebinding.swap(module, type(module), rewrite.subclass or type(module))
            module.register_forward_pre_hook(lambda module, _: layer.append(module))
        elif "Rotary" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, args: seen.extend(args[1:2]))
    given = special.INPUTS.get(type(model).__name__)
    inputs, order = given(config) if given else next(tiny.likely_inputs(model)), MODELS[config.model_type].order
    if order not in TOWER_ORDERS:
        inputs = {name: value[:1] if torch.is_tensor(value) else value for name, value in inputs.items()}
        inputs["position_ids"] = POSITIONS if order else POSITIONS[0]
    with torch.no_grad():
        model(**inputs)
    positions = seen[0].reshape(-1, 2).T if order in TOWER_ORDERS else inputs["position_ids"]
    return positions.numpy(), [(module, *call) for module, call in calls.items()]


def check_rotations(config, source=None):
    positions, calls = rotations(config)
    assert calls
    for module, x, out in calls:
        layer_type = getattr(module, "rope_layer_type", None)
        if layer_type is None and getattr(config, "layer_types", None):
            layer_type = config.layer_types[module.layer_idx]
        spec = RopeSpec.from_hf(source or saved(config), layer_type=layer_type)
        assert source or spec == RopeSpec.from_hf(config, layer_type=layer_type)
        if getattr(module, "layer_idx", None) is not None:
            assert spec == RopeSpec.from_hf(source or config, layer=module.layer_idx)
        layout = "thd" if x.ndim == 3 else "bhsd" if x.shape[2] == positions.shape[-1] else "bshd"
        where = positions[:, None] if spec.axes and layout != "thd" and positions.ndim == 2 else positions
        ours = reference.apply(x.numpy(), spec.at_length(positions.max() + 1), where, layout=layout)
        np.testing.assert_allclose(ours, out, atol=2e-5 * x.abs().max().item())
        if x.shape[-1] == spec.rotary_dim:  # The model may have cut these channels out of a wider head.
            width = x.stride(layout.index("h"))
            assert (spec.placement == "trailing") == (0 < x.storage_offset() % width == width - spec.rotary_dim)


def test_at_least_40_model_types():
    assert len(TYPES) >= 40


@pytest.mark.at_most(40)
@pytest.mark.parametrize("model_type", TYPES)
def test_rotates_as_the_model_does(model_type):
    check_rotations(sweep.tiny_config(CONFIG_MAPPING[model_type]))


# Each has layers of several kinds, and these settings change which are which.
PATTERNED = {
    "llama4_text": {"no_rope_layer_interval": 3},
    "smollm3": {"no_rope_layers": [0, 1, 1] * 3},
    "cohere2": {"sliding_window_pattern": 2},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 9},
    "qwen3_next": {"full_attention_interval": 3},
    "qwen3_5_text": {"full_attention_interval": 2},
    "lfm2": {"full_attn_idxs": [2, 3]},
    "gemma3_text": {"sliding_window_pattern": 4},
    "gemma3n_text": {},
    "gemma4_text": {},
    "olmo3": {},
    "modernbert": {"global_attn_every_n_layers": 2},
    "mimo_v2_flash": {},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "deepseek_v4": {"compress_ratios": [0, 4, 128] * 3},
}


def _of_layers(config):
    """By transformers' own reading of the config, and the conditions in each model's attention layer."""
    for at in range(config.num_hidden_layers):
        kind = config.layer_types[at] if getattr(config, "layer_types", None) else None
        if hasattr(config, "no_rope_layers"):
            yield RopeSpec.from_hf(config) if config.no_rope_layers[at] else None
        elif config.model_type in ("cohere2", "exaone4"):
            yield RopeSpec.from_hf(config) if kind == "sliding_attention" or not config.sliding_window else None
        elif config.model_type == "deepseek_v4":
            yield RopeSpec.from_hf(config, layer_type="main" if kind == "sliding_attention" else "compress")
        elif kind in ("linear_attention", "conv") or at in getattr(config, "cross_attention_layers", ()):
            yield None
        else:
            yield RopeSpec.from_hf(config, layer_type=kind)


@pytest.mark.parametrize("is_default", [True, False])
@pytest.mark.parametrize("model_type", PATTERNED)
def test_each_layer_by_its_number_whether_the_file_lists_them_or_not(model_type, is_default):
    file = {"num_hidden_layers": 9} | ({} if is_default else PATTERNED[model_type])
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(file))
    if model_type == "olmo3":
        config.rope_parameters["full_attention"]["rope_theta"] = 7e4  # Its two default rules are alike.
    lists = ("layer_types", "no_rope_layers", "cross_attention_layers", "per_layer_config", "sliding_window_pattern")
    unlisted = {key: value for key, value in saved(config).items() if key not in lists} | file
    for source in (config, saved(config), unlisted):
        assert [RopeSpec.from_hf(source, layer=at) for at in range(9)] == list(_of_layers(config))


@pytest.mark.parametrize("model_type", ["llama4_text", "smollm3", "cohere2", "exaone4", "qwen3_next", "lfm2"])
def test_the_layers_without_a_spec_are_those_that_do_not_rotate(model_type):
    config = sweep.tiny_config(CONFIG_MAPPING[model_type])
    rotating = {module.layer_idx for module, *_ in rotations(config)[1]}
    assert rotating == {at for at in range(config.num_hidden_layers) if RopeSpec.from_hf(config, layer=at)}


def test_no_layer_of_nemotron_h_has_a_spec():
    assert RopeSpec.from_hf(CONFIG_MAPPING["nemotron_h"](), layer=1) is None


def test_deepseek_v41_rotates_as_v4_does_with_ratios_of_its_own():
    rules = {"rope_scaling": YARN | {"rope_type": "yarn"}, "compress_rope_theta": 4e4, "qk_rope_head_dim": 64}
    text = rules | {"model_type": "deepseek_v41_text", "head_dim": 512, "compress_ratios": [0, 1, 2]}
    file = {"model_type": "deepseek_v41", "text_config": text, "vision_config": {"rope_theta": 100.0}}
    v4 = CONFIG_MAPPING["deepseek_v4"](**copy.deepcopy(rules), num_hidden_layers=3, compress_ratios=[0, 4, 128])
    assert [RopeSpec.from_hf(file, layer=at) for at in range(3)] == list(_of_layers(v4))


def _longrope(pairs, **others):
    factors = {
        "short_factor": [1 + pair / 50 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    return {"type": "longrope", **factors, **others}


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# transformers 5.17 overlooks this key of MiniMax-M2's.
CONVERTS_ROTARY_DIM = "convert_rope_params_to_dict" in vars(CONFIG_MAPPING["minimax_m2"])
OLD_STYLE = [
    ("llama", {"rope_theta": 5e5, "rope_scaling": None, "partial_rotary_factor": 1.0}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    (
        "llama",
        {"rope_scaling": {"type": "dynamic", "rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 64},
    ),
    ("llama", {"rope_scaling": YARN | {"factor": None, "beta_fast": 16, "truncate": False}}),
    ("llama", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0}}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 128}),
    (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    ("phi3", {"rope_scaling": _longrope(48), "original_max_position_embeddings": 64}),
    (
        "phi3",
        {"rope_scaling": _longrope(36, type="yarn"), "partial_rotary_factor": 0.75, "max_position_embeddings": 2**17},
    ),
    (
        "phimoe",
        {"rope_scaling": _longrope(64, short_mscale=1.2, long_mscale=1.3, original_max_position_embeddings=512)},
    ),
    ("qwen2_vl_text", {"rope_theta": 2e6, "rope_scaling": {"type": "mrope", "mrope_section": [20, 22, 22]}}),
    ("qwen3_vl_text", {"rope_scaling": YARN | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}}),
    (
        "gemma3_text",
        {"rope_theta": 2e5, "rope_local_base_freq": 3e3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    ("gemma3_text", {"rope_parameters": {"full_attention": YARN, "sliding_attention": None}}),
    ("modernbert", {"global_rope_theta": 2e5, "local_rope_theta": 3e3}),
    ("olmo3", {"rope_theta": 5e5, "rope_scaling": YARN | {"rope_type": "yarn"}}),
    ("jetmoe", {"rotary_percent": 1.0}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    ("minimax_m2", {"rotary_dim": 64} | ({} if CONVERTS_ROTARY_DIM else {"partial_rotary_factor": 0.5})),
    ("hunyuan_v1_dense", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "rope_interleave": False}),
    ("deepseek_v4", {"rope_scaling": YARN | {"rope_type": "yarn"}, "compress_rope_theta": 4e4}),
]


def old_style(model_type, settings):
    values = saved(sweep.tiny_config(CONFIG_MAPPING[model_type]))
    return {key: value for key, value in values.items() if key != "rope_parameters"} | settings


@pytest.mark.parametrize(
    ("model_type", "settings"), OLD_STYLE, ids=lambda value: value if isinstance(value, str) else ""
)
def test_older_spellings_rotate_as_the_model_does(model_type, settings):
    values = old_style(model_type, settings)
    check_rotations(CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(values)), values)


def plain(theta, **others):
    return {"rope_type": "default", "rope_theta": theta, **others}


MIMO = {"rope_theta": 1e7, "swa_rope_theta": 3e4, "partial_rotary_factor": 0.334}
MIMO_RULES = {
    "full_attention": plain(1e7, partial_rotary_factor=0.334),
    "sliding_attention": plain(3e4, partial_rotary_factor=0.334),
}
SU = {"original_max_position_embeddings": 64, "rope_scaling": _longrope(48, type="su")}
# The model that runs, a file that transformers misreads or cannot load, and the rules that say the same to it.
RESPELLED = [
    ("qwen3", {"rope_parameters": plain(1e6), "rope_scaling": YARN}, YARN | {"rope_theta": 1e6}),
    (
        "olmo3",
        {"rope_theta": 2e6, "rope_scaling": YARN},
        {"full_attention": YARN | {"rope_theta": 2e6}, "sliding_attention": plain(2e6)},
    ),
    (
        "qwen3",
        {"rope_scaling": YARN | {"attn_factor": 0.5}},
        YARN | {"attention_factor": 0.5 * (1 + 0.1 * math.log(4))},
    ),
    ("mimo_v2_flash", MIMO, MIMO_RULES),
    ("mimo_v2_flash", MIMO | {"model_type": "mimo_v2", "rope_parameters": plain(1e7)}, MIMO_RULES),
    ("phi3", SU | {"model_type": "phi3_v"}, _longrope(48)),
    # GLM-4 is both a "chatglm" and, in transformers' port, a "glm".
    ("glm", {"model_type": "chatglm", "kv_channels": 128, "rope_ratio": 500, "original_rope": True}, plain(5e6)),
]


@pytest.mark.parametrize(("model_type", "file", "rules"), RESPELLED, ids=[each[0] for each in RESPELLED])
def test_a_file_that_transformers_misreads_rotates_as_it_says(model_type, file, rules):
    outer = {key: file[key] for key in ["original_max_position_embeddings"] if key in file}
    theirs = old_style(model_type, outer | {"rope_parameters": copy.deepcopy(rules)})
    check_rotations(CONFIG_MAPPING[model_type].from_dict(theirs), old_style(model_type, file))


def default_values(model_type):
    config_class = CONFIG_MAPPING[model_type]
    return saved(config_class(**copy.deepcopy(special.DEFAULTS.get(config_class.__name__, {}))))


def every_spec(config, values):
    types = layers.rotating_types(*reader.model_of(Section(values), None, None)) or [None]
    return [RopeSpec.from_hf(config, layer_type=each) for each in types]


PROBES = {
    "rope_theta": 777.0,
    "rotary_emb_base": 777.0,
    "rope_local_base_freq": 777.0,
    "swa_rope_theta": 777.0,
    "rope_ratio": 77,
    "partial_rotary_factor": 0.75,
    "rotary_pct": 0.75,
    "rotary_dim": 12,
    "rope_scaling": {"rope_type": "linear", "factor": 7.0},
    "mrope_section": [1, 1, 1],
}


@pytest.mark.parametrize("model_type", TYPES)
def test_a_value_that_is_added_changes_the_spec_or_is_named(model_type):
    default, tried = default_values(model_type), 0
    if model_type.startswith("glm4v"):  # Its default sections fit half of a head.
        default["rope_parameters"]["partial_rotary_factor"] = 0.5
    for values in (default, {key: value for key, value in default.items() if key != "rope_parameters"}):
        try:
            before = every_spec(values, values)
        except ValueError:
            continue
        for key, value in PROBES.items():
            tried += 1
            try:
                assert every_spec(values | {key: value}, values) != before, key
            except ValueError as error:
                assert key in str(error) or "must share" in str(error)
    assert tried


def test_assigning_rope_scaling_to_an_object_does_not_bring_the_default_theta():
    config = CONFIG_MAPPING["llava"](text_config={"model_type": "llama", "rope_theta": 5e5})
    config.text_config.rope_scaling = dict(YARN)
    for each in (config, config.text_config):
        with pytest.raises(ValueError, match=r"rope_parameters\.rope_theta is null, or was erased"):
            RopeSpec.from_hf(each)
    config.text_config.rope_parameters["rope_theta"] = 5e5
    assert RopeSpec.from_hf(config) == RopeSpec(128, 5e5, scaling=Yarn(4.0, 512))


def test_the_models_listed_as_not_rotating_do_not():
    listed = [name for name in (*unrotated.NEVER, *unrotated.PLAIN.split()) if name in CONFIG_MAPPING]
    for name in listed:
        with pytest.raises(ValueError, match="does not rotate"):
            RopeSpec.from_hf({"model_type": name, "head_dim": 64}, pairing="half")
        folder = Path(inspect.getfile(CONFIG_MAPPING[name])).parent
        for file in folder.glob("modeling_*.py"):
            for code in file.read_text(encoding="utf-8").split("\nclass ")[1:]:
                is_other_tower = "Vision" in code.partition("(")[0] and "text" in name
                assert is_other_tower or not re.search(r"= (self\.)?(apply_rot|rotary_emb)\w*\(", code), name
    assert len(listed) >= 150


# transformers gives some or all of their layers the default theta, whatever the file says.
DROPS_OUTER_THETA = ("apertus", "ministral3", "olmo3")


def variants(values):
    """The config with each key that matters left out, null or spelled the old way."""
    rule = values.get("rope_parameters") or {}
    bare = {key: value for key, value in values.items() if key not in ("rope_parameters", "partial_rotary_factor")}
    yield from (bare, bare | {"rope_scaling": None}, bare | {"partial_rotary_factor": 0.5})
    yield values | {"rope_scaling": {}}
    if values["model_type"] not in DROPS_OUTER_THETA:
        yield bare | {"rope_theta": 777.0}
        yield bare | {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}, "rope_theta": 777.0}
    for key in values:
        if re.search("rope|rotary|head|hidden_size|embed_dim|channels|per_layer|position", key):
            yield {name: value for name, value in values.items() if name != key}
    for key in rule:
        yield values | {"rope_parameters": {name: value for name, value in rule.items() if name != key}}


@pytest.mark.at_most(30)
@pytest.mark.parametrize("model_type", TYPES)
def test_what_is_left_out_is_read_as_transformers_reads_it_or_refused(model_type):
    config_class, default, agreed = CONFIG_MAPPING[model_type], default_values(model_type), 0
    # With heads of another width than the default, a wrong default shows.
    for values in (*variants(default), *variants(default | {"hidden_size": 2 * default.get("hidden_size", 1)})):
        try:
            theirs = config_class.from_dict(copy.deepcopy(values))
        except Exception:  # transformers refuses it, so there is nothing to compare.
            continue
        if getattr(theirs, "rope_parameters", None) == {}:  # Its model could not be built.
            continue
        try:
            ours = every_spec(values, values)
        except ValueError:
            continue
        assert ours == every_spec(theirs, values), values
        agreed += 1
    assert agreed >= 5


@pytest.mark.parametrize("model_type", [name for name in MODELS if name not in TYPES] + ["llava", "mistral3"])
def test_a_multimodal_config_gives_its_towers(model_type, tmp_path):
    config = sweep.tiny_config(CONFIG_MAPPING[model_type])
    config.save_pretrained(tmp_path)
    layer_type = "full_attention" if "gemma" in model_type else None
    assert RopeSpec.from_hf(tmp_path, layer_type=layer_type) == RopeSpec.from_hf(
        config.text_config, layer_type=layer_type
    )
    if getattr(config.vision_config, "model_type", None) in MODELS:
        assert RopeSpec.from_hf(tmp_path, layer_type="vision") == RopeSpec.from_hf(config.vision_config)
    else:
        with pytest.raises(ValueError, match=r"vision_config"):
            RopeSpec.from_hf(tmp_path, layer_type="vision")


def test_no_wrappers_own_defaults_are_overlooked():
    agreed = 0
    for model_type in CONFIG_MAPPING:
        values = {"model_type": model_type, "text_config": {"model_type": "llama"}}
        try:
            theirs = CONFIG_MAPPING[model_type](text_config={"model_type": "llama"}).text_config
            ours = RopeSpec.from_hf(values)
        except Exception:  # It cannot wrap a Llama, or we refuse it.
            continue
        if isinstance(theirs, CONFIG_MAPPING["llama"]):
            assert ours == RopeSpec.from_hf(theirs), model_type
            agreed += 1
    assert agreed >= 40
