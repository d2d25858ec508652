"""The reference and the scaling rules against transformers' own rotary code."""

import importlib

import numpy as np
import pytest
import torch
import transformers

from shared_specs import DynamicNTK, Linear, Llama3, LongRope, Proportional, RopeSpec, Yarn, reference
from shared_specs._testing.cases import CASES
from tests.backends import noise

SHORT, LONG = [1 + pair / 30 for pair in range(32)], [1.5 + pair for pair in range(32)]
RULES = [
    ("linear", Linear(4.0)),
    ("dynamic", DynamicNTK(3.0, 2048)),
    ("yarn", Yarn(4.0, 512)),
    ("yarn", Yarn(4.0, 512, truncate=False, beta_fast=16.0, beta_slow=2.0)),
    ("yarn", Yarn(4.0, 512, mscale=0.7, mscale_all_dim=1.0)),
    ("yarn", Yarn(4.0, 512, mscale=0.7, mscale_all_dim=0.0)),
    ("yarn", Yarn(4.0, 512, attention_factor=1.5)),
    ("longrope", LongRope(SHORT, LONG, 512, max_position_embeddings=2048)),
    ("longrope", LongRope(SHORT, LONG, 512, factor=16.0)),
    ("llama3", Llama3(8.0, 1.0, 4.0, 512)),
    ("proportional", Proportional(0.25, 2.0)),
]


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def assert_same(theirs, xs, spec, positions, layout):
    """Positions stay below 64, where transformers' float32 angles are good to 1e-5."""
    ours = reference.apply([x.numpy() for x in xs], spec, positions.numpy(), layout=layout)
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, want.numpy(), rtol=0, atol=5e-5)


def inputs(*shape, axes=()):
    positions = torch.randint(64, (*axes, 2, 5), generator=torch.Generator().manual_seed(0))
    return [torch.tensor(noise(*shape, seed=seed)) for seed in (0, 1)], positions


@pytest.mark.parametrize("length", [512, 513, 2048, 5000])
@pytest.mark.parametrize(("kind", "rule"), RULES)
def test_scaling_rules(kind, rule, length):
    parameters = {name: list(v) if isinstance(v, tuple) else v for name, v in vars(rule).items() if v is not None}
    parameters.pop("max_position_embeddings", None)
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=2048, rope_parameters={"rope_type": kind, "rope_theta": 5e4, **parameters}
    )
    rotary = modeling("llama").LlamaRotaryEmbedding(config)
    rotary(torch.zeros(1), torch.tensor([[length - 1]]))
    spec = RopeSpec(64, 5e4, scaling=rule).at_length(length)
    np.testing.assert_allclose(spec.inv_freq, rotary.inv_freq.numpy(), rtol=2e-6)
    assert spec.attention_factor == pytest.approx(rotary.attention_scaling)


def test_llama():
    spec = CASES["llama-3.1"].spec
    parameters = {"rope_type": "llama3", "rope_theta": 5e5, **vars(spec.scaling)}
    config = transformers.LlamaConfig(head_dim=128, max_position_embeddings=131072, rope_parameters=parameters)
    xs, positions = inputs(2, 3, 5, 128)
    tables = modeling("llama").LlamaRotaryEmbedding(config)(xs[0], positions)
    assert_same(modeling("llama").apply_rotary_pos_emb(*xs, *tables), xs, spec, positions, "bhsd")


@pytest.mark.parametrize(
    ("case", "module", "prefix", "rotary", "parameters"),
    [
        ("qwen2-vl", "qwen2_vl", "Qwen2VL", "RotaryEmbedding", {"mrope_section": [16, 24, 24]}),
        ("qwen3-vl", "qwen3_vl", "Qwen3VL", "TextRotaryEmbedding", {"mrope_section": [24, 20, 20]}),
        (
            "qwen3.5-vl",
            "qwen3_5",
            "Qwen3_5",
            "TextRotaryEmbedding",
            {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
        ),
    ],
)
def test_multimodal(case, module, prefix, rotary, parameters):
    spec, width, code = CASES[case].spec, CASES[case].members[0][1], modeling(module)
    config = getattr(transformers, f"{prefix}TextConfig")(
        hidden_size=width * 4,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=width,
        rope_parameters={"rope_type": "default", "rope_theta": spec.theta, **parameters},
    )
    xs, positions = inputs(2, 3, 5, width, axes=(3,))
    tables = getattr(code, prefix + rotary)(config)(xs[0], positions)
    assert_same(code.apply_rotary_pos_emb(*xs, *tables), xs, spec, positions, "bhsd")


def test_vision_tower():
    code = modeling("qwen3_5")
    xs, positions = inputs(5, 3, 72)
    tables = code.Qwen3_5VisionRotaryEmbedding(transformers.Qwen3_5VisionConfig())(xs[0], positions.T)
    assert_same(code.apply_rotary_pos_emb_vision(*xs, *tables), xs, CASES["qwen3.5-vision"].spec, positions, "thd")


def test_deepseek():
    spec, code = CASES["deepseek-v3"].spec, modeling("deepseek_v3")
    parameters = {name: value for name, value in vars(spec.scaling).items() if value is not None}
    config = transformers.DeepseekV3Config(
        max_position_embeddings=163840, rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, **parameters}
    )
    (q, k), positions = inputs(2, 3, 5, 192)
    k = k[:, :1, :, :64]
    tables = code.DeepseekV3RotaryEmbedding(config)(q, positions)
    q_rope, k_rope = code.apply_rotary_pos_emb_interleave(q[..., 128:], k, *tables)
    assert_same([torch.cat([q[..., :128], q_rope], -1), k_rope], [q, k], spec, positions, "bhsd")


def test_gptj():
    (x, _), positions = inputs(2, 5, 3, 256)
    sin, cos = modeling("gptj").create_sinusoidal_positions(64, 64)[positions].chunk(2, -1)
    rotated = modeling("gptj").apply_rotary_pos_emb(x[..., :64], sin, cos)
    assert_same([torch.cat([rotated, x[..., 64:]], -1)], [x], CASES["gpt-j"].spec, positions, "bshd")


def test_phi2():
    config = transformers.PhiConfig(hidden_size=2560, num_attention_heads=32, partial_rotary_factor=0.4)
    xs, positions = inputs(2, 3, 5, 80)
    tables = modeling("phi").PhiRotaryEmbedding(config)(xs[0], positions)
    rotated = modeling("phi").apply_rotary_pos_emb(*(x[..., :32] for x in xs), *tables)
    theirs = [torch.cat([head, x[..., 32:]], -1) for head, x in zip(rotated, xs, strict=True)]
    assert_same(theirs, xs, CASES["phi-2"].spec, positions, "bhsd")
