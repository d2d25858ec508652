"""The overrides on the real torchtitan, against the stock model."""

import dataclasses
import logging
import pickle

import pytest
import spmd_types as spmd
import torch
from torchtitan.config import derive
from torchtitan.config.loader import ConfigLoader
from torchtitan.config.override import apply_overrides
from torchtitan.distributed import batch_invariant
from torchtitan.distributed.activation_remat import (
    ActivationRematConfig,
    DefaultActivationRematConfig,
    FullActivationRematConfig,
)
from torchtitan.distributed.local_compile import apply_local_compile
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.decoder_sharding import attention_activation_placement
from torchtitan.models.common.nn_modules import LayerNorm
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE
from torchtitan.models.qwen3_5.rope import MRoPE

from shared_specs import _backends
from tests.integrations.torchtitan import models
from tests.integrations.torchtitan.models import LENGTH, POSITIONS, assert_same, built, debug_config, overridden, step
from tests.machine import torchrun
from tests.runtime.torch_side import spy
from torch_rope.integrations.torchtitan import attention, rope

pytestmark = pytest.mark.torchtitan

BY_AXIS = POSITIONS[:, None] // torch.tensor([1, 2, 3])
SIZES = {"dim": 32, "max_context_length": 2 * LENGTH}
YARN = {"scaling": "yarn", "rope_factor": 4.0, "original_seq_len": 8}
ROTARY = {
    "complex": ComplexRoPE.Config(**SIZES, scaling="llama"),
    "complex yarn": ComplexRoPE.Config(**SIZES, **YARN),
    "cos and sin": CosSinRoPE.Config(**SIZES, **YARN),
    "mrope": MRoPE.Config(**SIZES, mrope_section=[8, 5, 3]),
}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(_backends, "_warned", set())
    with models.attention_on_a_cpu():
        yield
    apply_local_compile([])
    torch.compiler.reset()


def rotated(module, positions, dtype=torch.float32, **options):
    torch.manual_seed(0)
    q, k = (torch.randn(LENGTH, heads, 32).to(dtype).requires_grad_() for heads in (4, 2))
    alone = module(q, positions=positions, **options)
    return models.with_gradients(torch.cat([*module(q, k, positions, **options), alone], 1), module, q=q, k=k)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("name", "positions", "options"),
    [
        *((name, positions, {}) for name in ROTARY for positions in (POSITIONS, None)),
        ("mrope", BY_AXIS, {}),
        ("complex", POSITIONS, {"inverse": True}),
    ],
)
def test_each_rotary_module(name, positions, options, backend):
    stock, ours = built(ROTARY[name]), built(rope(ROTARY[name], backend=backend))
    assert isinstance(ours, type(stock))
    with spy.launches() as found:
        assert_same(rotated(ours, positions, **options), rotated(stock, positions, **options), 1e-6)
    assert len(spy.rotations(found)) == (4 if backend == "triton" else 0)


@pytest.mark.parametrize("name", ROTARY)
def test_bfloat16_and_a_whole_graph(name):
    stock, ours = built(ROTARY[name]), built(rope(ROTARY[name], backend="triton"))
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same(*(rotated(each, POSITIONS, torch.bfloat16) for each in (ours, stock)), 2**-7)


@pytest.mark.parametrize("name", ["complex", "cos and sin"])
def test_the_cache_is_not_copied_and_a_position_outside_it_gives_nan(name):
    module = built(rope(ROTARY[name], backend="triton"))
    with spy.launches() as found:
        out = module(torch.ones(3, 1, 32), positions=torch.tensor([1, 2 * LENGTH, -1]))
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, True]
    read = {table.data.untyped_storage().data_ptr() for table in found[0].arguments["by"].tables}
    assert read == {module.cache.data_ptr()}


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("name", "layers"), [("llama3", 6), ("qwen3", 2), ("deepseek_v3", 1), ("muse_glimmer", 2)])
def test_a_debug_model_forward_and_backward(name, layers, backend):
    stock, ours = built(debug_config(name, layers)), built(overridden(debug_config(name, layers), backend))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_same(ours.state_dict(), stock.state_dict(), 0)
    with spy.launches() as found:
        assert_same(step(ours), step(stock))
    assert len(spy.rotations(found)) == (2 * layers if backend == "triton" else 0)


def layer_step(config, positions=POSITIONS, change=lambda layer: None):
    """The last layer's attention by itself, for models whose other parts need a GPU."""
    config = config.layers[-1].attention
    layer = built(config)
    change(layer)
    x = torch.randn(LENGTH, getattr(config, "dim", None) or config.wq.in_features, requires_grad=True)
    inner = getattr(config.inner_attention, "inner_attention", config.inner_attention)
    return models.with_gradients(layer(x, inner.build_attention_metadata(POSITIONS), positions), layer, x=x)


@pytest.mark.parametrize(
    ("name", "layers", "positions"),
    [
        ("gpt_oss", 2, POSITIONS),
        ("kimi_k2_7", 1, POSITIONS),
        ("muse_spark", 1, POSITIONS),
        ("qwen3_5", 4, POSITIONS),
        ("qwen3_5", 4, BY_AXIS),
        ("qwen3", 1, None),
    ],
)
def test_a_debug_models_attention(name, layers, positions):
    wanted = layer_step(debug_config(name, layers), positions)
    with spy.launches() as found:
        assert_same(layer_step(overridden(debug_config(name, layers)), positions), wanted)
    assert len(spy.rotations(found)) == 2


@pytest.mark.parametrize(("target", "norms"), [("attention", 0), ("rope", 2)])
def test_qk_norm_joins_the_rotation_unless_only_that_is_asked_for(target, norms):
    wanted = layer_step(debug_config("qwen3", 1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, spy.launches() as found:
        assert_same(layer_step(overridden(debug_config("qwen3", 1), target=target)), wanted)
    assert (sum(event.name == "aten::rms_norm" for event in profile.events()), len(spy.rotations(found))) == (norms, 2)


@pytest.mark.parametrize(
    ("name", "layers", "positions", "target"),
    [
        ("qwen3", 1, POSITIONS, "attention"),
        ("qwen3_5", 4, BY_AXIS, "attention"),
        ("qwen3_5", 4, BY_AXIS, "rope"),
        ("deepseek_v3", 1, POSITIONS, "attention"),
        ("deepseek_v3", 1, POSITIONS, "rope"),
    ],
)
def test_with_the_models_own_compile_regions(name, layers, positions, target):
    wanted = layer_step(debug_config(name, layers), positions)
    config = overridden(debug_config(name, layers), target=target)
    apply_local_compile(config.local_compile_regions)
    with spy.launches() as found:
        assert_same(layer_step(config, positions), wanted)
    assert len(spy.rotations(found)) == 2


@pytest.mark.parametrize("name", ["llama3", "qwen3", "deepseek_v3"])
@pytest.mark.parametrize(
    "policy",
    [
        DefaultActivationRematConfig(),
        FullActivationRematConfig(),
        ActivationRematConfig(save_regions=["*wqkv*"]),
        ActivationRematConfig(save_regions=["attention.inner_attention"]),
    ],
    ids=["default", "full", "projection", "attention"],
)
def test_checkpointing_saves_and_recomputes_what_it_did(name, policy):
    def run(config):
        model, calls = built(config, policy.apply), []
        model.layers["0"].attention.inner_attention.register_forward_hook(lambda *_: calls.append(1))
        return step(model), len(calls)

    (wanted, their_calls), (got, calls) = run(debug_config(name, 1)), run(overridden(debug_config(name, 1)))
    assert_same(got, wanted)
    assert calls == their_calls


@pytest.mark.slow
def test_two_ranks():
    assert torchrun(2, "-m", "tests.integrations.torchtitan.two_ranks").count("matches") == 7


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_a_hugging_face_checkpoint_is_the_same(name):
    def exported(config):
        model = built(config)
        return model.state_dict_adapter_cls(config, None).to_hf(model.state_dict())

    assert_same(exported(overridden(debug_config(name))), exported(debug_config(name)), 0)


def test_the_flag():
    recipe = ["--module", "torchtitan_recipes.tests.models.qwen3", "--config", "qwen3_debugmodel"]
    config = ConfigLoader().load([*recipe, "--override", f'{models.OURS}.attention={{"backend": "triton"}}'])
    assert len(apply_overrides(config.override, config)) == len(config.model.layers)
    layer = config.model.layers[0].attention
    assert (type(layer).__qualname__, layer.rope.backend) == ("KernelGQAttention.Config", "triton")
    assert pickle.loads(pickle.dumps(rope(ROTARY["mrope"]))) == rope(ROTARY["mrope"])


def test_an_unknown_backend_is_refused_and_the_given_config_is_not_changed():
    config = debug_config("llama3").layers[0].attention
    for factory, given in ((attention, config), (rope, config.rope)):
        with pytest.raises(ValueError, match="backend"):
            factory(given, backend="pallas")
    assert type(attention(config).rope) is not type(config.rope) is ComplexRoPE.Config


class Backwards(ComplexRoPE):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(ComplexRoPE.Config):
        pass

    def forward(self, query, key=None, positions=None):
        return super().forward(query, key, positions, inverse=True)


def hooked(name):
    def change(config):
        return lambda layer: getattr(layer, name).register_forward_pre_hook(lambda _, xs: (xs[0] + 1, *xs[1:]))

    return change


def own_rope(config):
    config.rope = derive(config.rope, Backwards.Config)


def layer_norm(config):
    config.qk_norm = LayerNorm.Config(normalized_shape=config.head_dim)


def gathering_norm(config):
    gathered = {"input": attention_activation_placement(cp=spmd.R)}
    config.qk_norm.sharding_config = dataclasses.replace(config.qk_norm.sharding_config, in_dst_shardings=gathered)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (gathering_norm, "q_norm redistributes"),
        (own_rope, "rope is a Backwards"),
        (layer_norm, r"q_norm \(LayerNorm\) is not known"),
        (lambda _: lambda layer: setattr(layer.k_norm, "eps", 0.1), "differ in eps"),
        *((hooked(name), f"{name} has a hook") for name in ("qkv_linear", "k_norm", "rope")),
    ],
)
def test_what_the_kernel_cannot_stand_for_stays_with_torchtitan(change, reason):
    config = debug_config("qwen3", 1)
    on_layer = change(config.layers[0].attention) or (lambda layer: None)
    wanted = layer_step(config, change=on_layer)
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same(layer_step(overridden(config), change=on_layer), wanted)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(("backend", "reason"), [("auto", "needs an NVIDIA GPU"), ("triton", "batch-invariant")])
def test_without_a_gpu_or_in_batch_invariant_mode_nothing_changes(name, backend, reason, monkeypatch):
    monkeypatch.setattr(batch_invariant, "_batch_invariant_enabled", backend == "triton")
    wanted = layer_step(debug_config(name, 4))
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same(layer_step(overridden(debug_config(name, 4), backend)), wanted, 0)


def test_the_log_says_what_is_left(caplog):
    config = debug_config("llama3")
    config.layers[0].attention.rope = None
    own_rope(config.layers[1].attention)
    with caplog.at_level(logging.INFO, models.OURS):
        overridden(config), overridden(debug_config("gpt_oss"))
    for words in ("has no rotary module", "Backwards.Config to torchtitan", "GptOssAttention.Config to torchtitan"):
        assert words in caplog.text


class OwnKernel(FlexInnerAttention):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(FlexInnerAttention.Config):
        pass


@pytest.mark.parametrize("cls", [FlexInnerAttention, OwnKernel])
def test_only_a_known_attention_kernel_is_given_a_view(cls):
    config, seen = overridden(debug_config("qwen3", 1)), []
    config.layers[0].attention.inner_attention = cls.Config()
    layer_step(
        config, change=lambda layer: layer.inner_attention.register_forward_pre_hook(lambda _, xs: seen.extend(xs))
    )
    assert [each.is_contiguous() for each in seen] == [True, True, cls is OwnKernel]
