"""`RopeSpec.from_hf` on files and bad input, and its command line. Real models are in `integrations/transformers`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from shared_specs import Linear, LongRope, RopeSpec, Yarn, mrope_axes
from tests.machine import ROOT

BASE = {"model_type": "qwen2", "hidden_size": 256, "num_attention_heads": 2, "max_position_embeddings": 4096}
YARN = {"rope_type": "yarn", "factor": 4.0}
PER_LAYER = BASE | {"rope_parameters": {"full_attention": {"rope_theta": 1e6}, "sliding_attention": None}}
UNKNOWN = BASE | {"model_type": "mystery"}


def test_three_spellings_of_theta():
    specs = [
        RopeSpec.from_hf(BASE | {"rope_theta": 1e6}),
        RopeSpec.from_hf(BASE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_theta": 1e6}),
        RopeSpec.from_hf(PER_LAYER, layer_type="full_attention"),
    ]
    assert [round(spec.inv_freq[1], 6) for spec in specs] == [0.805842] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_a_mark_crlf_nulls_and_strings(tmp_path, encoding):
    rule = {"type": "yarn", "rope_type": None, "factor": " 4 ", "truncate": "False", "beta_fast": None, "mscale": None}
    config = BASE | {
        "hidden_size": "256",
        "head_dim": None,
        "rope_theta": "1e6",
        "rope_scaling": rule,
        "é": float("inf"),
    }
    text = json.dumps(config | {"rope_parameters": None, "num_attention_heads": 2.0}, indent=1, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    wanted = RopeSpec(128, 1e6, scaling=Yarn(4.0, 4096, truncate=False))
    assert [RopeSpec.from_hf(path) for path in (tmp_path, str(tmp_path / "config.json"))] == [wanted] * 2


def test_an_object_is_read_and_a_dict_is_not_changed():
    config = BASE | {"rope_scaling": {"type": "linear", "factor": 2}}
    before = json.dumps(config)
    assert RopeSpec.from_hf(config) == RopeSpec.from_hf(SimpleNamespace(**config)) == RopeSpec(128, scaling=Linear(2.0))
    assert json.dumps(config) == before


def test_older_multimodal_configs():
    tower = {"depth": 32, "embed_dim": 1280, "hidden_size": 256, "num_heads": 16}
    config = BASE | {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    assert RopeSpec.from_hf(config | {"vision_config": tower}) == RopeSpec(128, 1e6, axes=mrope_axes([16, 24, 24]))
    assert RopeSpec.from_hf(config | {"vision_config": tower}, layer_type="vision") == RopeSpec.axial([40, 40])
    assert RopeSpec.from_hf(tower | {"model_type": "qwen2_vl"}) == RopeSpec.axial([40, 40])
    assert RopeSpec.from_hf({"model_type": "llava", "text_config": {"model_type": "llama"}}) == RopeSpec(128)
    assert RopeSpec.from_hf({"model_type": "qwen2_vl", "spatial_patch_size": 14}) == RopeSpec.axial([40, 40])
    kimi = RopeSpec.from_hf({"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2", "rope_theta": 5e4}})
    assert kimi == RopeSpec(64, 5e4, pairing="adjacent_to_half", placement="trailing")
    gemma = {"model_type": "gemma3", "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8}}}
    assert RopeSpec.from_hf(gemma, layer_type="full_attention") == RopeSpec(256, 1e6, scaling=Linear(8.0))
    assert RopeSpec.from_hf(gemma, layer_type="sliding_attention") == RopeSpec(256)


def test_an_unknown_model_is_read_once_its_pairing_is_given():
    config = UNKNOWN | {"rotary_pct": 0.25, "rotary_emb_base": 500}
    assert RopeSpec.from_hf(config, pairing="adjacent") == RopeSpec(32, 500.0, pairing="adjacent")
    assert RopeSpec.from_hf(UNKNOWN | {"qk_rope_head_dim": 16}, pairing="half") == RopeSpec(16, placement="trailing")
    config = UNKNOWN | {"rope_scaling": {"mrope_section": [24, 20, 20], "mrope_interleaved": True}}
    assert RopeSpec.from_hf(config, pairing="half").axes == mrope_axes([24, 20, 20], "interleaved")


def test_phimoes_amplitude_follows_the_length():
    spec = RopeSpec(2, scaling=LongRope([1.0], [2.0], 8, short_mscale=1.25, long_mscale=1.5))
    assert [spec.at_length(length).attention_factor for length in (8, 9)] == [1.25, 1.5]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (UNKNOWN, {}, "model_type is 'mystery'.*pass pairing="),
        ({}, {}, "model_type is missing"),
        (BASE | {"model_type": ["llama"]}, {}, "model_type must be a string"),
        (BASE | {"model_type": "hunyuan_vl"}, {"pairing": "half"}, "follow different axes"),
        (BASE | {"num_hidden_layers": 2}, {"layer": 2}, "num_hidden_layers is 2, so it has no layer=2"),
        (BASE | {"layer_types": ["full_attention"]}, {"layer": 1}, "layer_types has 1 entries"),
        (BASE, {"layer": -1}, "layer must be at least 0"),
        (BASE, {"layer": 0, "layer_type": "full_attention"}, "leave out layer_type"),
        (BASE | {"model_type": "deepseek_v41"}, {"layer": 0}, "compress_ratios is missing"),
        (BASE | {"model_type": "falcon", "alibi": True}, {}, "alibi is true"),
        (UNKNOWN | {"rope_ratio": 500}, {"pairing": "half"}, "rope_ratio may change"),
        (UNKNOWN | {"rope_theta": 5, "rotary_emb_base": 6}, {"pairing": "half"}, "rope_theta contradicts"),
        (
            UNKNOWN | {"rope_scaling": {"mrope_section": [16, 24, 24]}},
            {"pairing": "half"},
            "mrope_section has no known",
        ),
        (BASE, {"pairing": "neox"}, "pairing must be one of"),
        (UNKNOWN | {"kv_channels": 64}, {"pairing": "half"}, "kv_channels may change"),
        ({"text_config": BASE, "rope_scaling": YARN}, {}, "rope_scaling.rope_type is not that of text_config"),
        ({"model_type": "voxtral", "text_config": BASE}, {}, "text_config.head_dim is missing"),
        (BASE | {"hidden_size": None}, {}, "hidden_size is missing"),
        (BASE | {"num_attention_heads": 0}, {}, "num_attention_heads must be a positive integer"),
        (BASE | {"head_dim": 63}, {}, "head_dim makes 63 channels"),
        (BASE | {"head_dim": 2**40}, {}, "head_dim makes"),
        (BASE | {"head_dim": 10**400}, {}, "head_dim must be"),
        (BASE | {"head_dim": 64.5}, {}, "head_dim must be"),
        *[(BASE | {"rope_theta": bad}, {}, "rope_theta must be") for bad in ("ten", "nan", True, -1, [1e4])],
        (BASE | {"rope_theta": 1e-300}, {}, "rope_theta"),
        (BASE | {"model_type": "phi", "partial_rotary_factor": 25}, {}, "partial_rotary_factor is 25"),
        (BASE | {"rope_scaling": "yarn"}, {}, "rope_scaling must be an object"),
        (BASE | {"rope_scaling": {"type": "ntk"}}, {}, "rope_scaling.type is 'ntk'"),
        (BASE | {"rope_scaling": {"type": "yarn"}}, {}, "rope_scaling.factor is missing"),
        (BASE | {"rope_scaling": YARN | {"beta_fats": 16}}, {}, "rope_scaling.beta_fats is not a known"),
        (BASE | {"rope_scaling": YARN | {"beta_slow": 64}}, {}, "rope_scaling, beta_fast"),
        (BASE | {"rope_scaling": YARN | {"truncate": "maybe"}}, {}, "rope_scaling.truncate must be"),
        (BASE | {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, {}, "short_factor"),
        (BASE | {"rope_scaling": {"mrope_section": [16, 24, 24]}}, {}, "mrope_section has no known order"),
        (BASE | {"model_type": "qwen2_vl", "rope_scaling": {"mrope_section": [2**60] * 3}}, {}, "must share 64 pairs"),
        ({"text_config": BASE | {"rope_theta": "x"}}, {}, "text_config.rope_theta must be"),
        (PER_LAYER, {}, r"pass layer_type= as one of \['full_attention'\]"),
        (PER_LAYER, {"layer_type": "sliding_attention"}, "none for layer_type='sliding_attention'"),
        (BASE | {"model_type": "gemma3_text"}, {}, "pass layer_type="),
        (BASE | {"model_type": "gemma4_text", "rope_scaling": YARN}, {}, "rope_scaling needs a rule for each"),
        (BASE | {"rope_parameters": {"full_attention": {}, "factor": 2}}, {}, "rope_parameters.factor stands beside"),
        (BASE, {"layer_type": "ful_attention"}, "layer_types has no 'ful_attention'"),
        (BASE | {"model_type": "cohere2"}, {"layer_type": "full_attention"}, "no 'full_attention' layer that rotates"),
        (BASE, {"layer_type": "vision"}, "vision_config is missing"),
    ],
)
def test_errors_name_the_key(config, options, message):
    with pytest.raises(ValueError, match=message):
        RopeSpec.from_hf(config, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: " " * 16_000_001, "above 16 MB"),
        (lambda: "[" * 1_000_000, "nested more than"),
        (lambda: '{"a":' * 100 + "1" + "}" * 100, "nested more than"),
        (lambda: "", "not valid JSON"),
        (lambda: '{"a": 1,}', "not valid JSON.*line 1"),
        (lambda: "[]", "holds a list"),
        (lambda: '{"rope_theta": 1, "rope_theta": 2}', "'rope_theta' appears twice"),
        (lambda: '{"text_config": {"rope_scaling": {"factor": 2, "factor": null}}}', "'factor' appears twice"),
    ],
)
def test_bad_files(tmp_path, make, message):
    (tmp_path / "config.json").write_text(make())
    with pytest.raises(ValueError, match=message):
        RopeSpec.from_hf(tmp_path)


def test_what_is_no_config(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json is not a file"):
        RopeSpec.from_hf(tmp_path)
    with pytest.raises(TypeError, match="config must be"):
        RopeSpec.from_hf(7)


def command(tmp_path, config, *options):
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = [sys.executable, "-X", "importtime", "-m", "shared_specs", tmp_path, *options]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)


def test_the_command_line_shows_each_layer_type_without_loading_a_framework(tmp_path):
    done = command(tmp_path, {"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": "8"}})
    assert done.returncode == 0
    full, sliding = done.stdout.split("\n\n")
    assert all(part in full for part in ("full_attention", "rope_scaling.factor = 8.0", "scaling: Linear"))
    assert all(part in sliding for part in ("rope_local_base_freq (left out) = 10000.0", "rotary_dim: 256"))
    assert not any(f" {name}\n" in done.stderr for name in ("transformers", "torch", "jax", "matplotlib"))


def test_the_plot_has_a_curve_before_and_after_scaling(tmp_path):
    config = BASE | {"rope_scaling": {"type": "dynamic", "factor": 2}}
    assert command(tmp_path, config, "--plot", tmp_path / "plot.svg").returncode == 0
    assert all(label in (tmp_path / "plot.svg").read_text() for label in ("unscaled", "at 16384 tokens"))


@pytest.mark.parametrize(
    ("config", "plot", "message"), [(UNKNOWN, "a.svg", "model_type"), (BASE, "config.json", ".svg")]
)
def test_the_command_line_fails_plainly_and_writes_nothing(tmp_path, config, plot, message):
    done = command(tmp_path, config, "--plot", tmp_path / plot)
    assert (done.returncode, "Traceback" in done.stderr, message in done.stderr.splitlines()[-1]) == (2, False, True)
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [config]
