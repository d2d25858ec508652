"""mHC on the kernels, in real transformers models."""

import copy
import sys
from unittest import mock

import pytest
import torch
import transformers

from tests.integrations.transformers import tiny
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from torch_rope.integrations.transformers import patch

IDS = torch.arange(3, 7, device=DEVICE).view(2, 2)
SMALL = {"hidden_size": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "rms_norm_eps": 0.1}


def build(kind, auto=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(kind)
    config = type(config)(**tiny.shrink(config, None) | SMALL | {"index_topk": 16})
    return tiny.build(auto._model_mapping[type(config)], config).to(DEVICE)


@pytest.fixture(scope="module")
def stock():
    return build("deepseek_v4", transformers.AutoModelForCausalLM)


@pytest.fixture
def model(stock):
    return copy.deepcopy(stock)


def step(model):
    out = model(IDS, use_cache=False, output_hidden_states=True)
    weights = [each for each in model.parameters() if each.requires_grad]
    return out[0], out.hidden_states, torch.autograd.grad(out[0].sin().sum(), weights, materialize_grads=True)


def assert_same(found, wanted, tolerance=2e-4):
    for got, want in zip(*map(torch.utils._pytree.tree_leaves, (found, wanted)), strict=True):
        assert got.dtype == want.dtype
        assert (got - want).norm() <= tolerance * want.norm() + 1e-5


def gathers(model):
    """For each hyper-connection that ran on the kernel, whether its norm did too."""
    with spy.launches() as launches, torch.no_grad():
        model(IDS, use_cache=False)
    return [each.arguments["given"].gain is not None for each in launches if each.name == "mhc_gather"]


@pytest.mark.parametrize("kind", ["deepseek_v4", "glm5_next_text"])
def test_outputs_hidden_states_and_gradients(kind):
    model = build(kind)
    wanted = step(model)
    with patch(model, backend="triton") as handle:
        assert any(name.endswith("HyperConnection") for name in handle.patched)
        assert "layers.0: input_layernorm is fused with mHC" in handle.report()
        with spy.launches() as launches:
            assert_same(step(model), wanted)
    mixed = [each.arguments["out"] is not None for each in launches if each.name == "mhc_project"]
    assert mixed == [False, True] * len(model.layers)
    assert gathers(model) == []


def test_another_variant_is_skipped():
    model = build("hy_v4")
    wanted = step(model)
    with patch(model) as handle:
        (reason,) = [why for name, why in handle.skipped.items() if name.endswith("HyperConnection")]
        assert "another kind of hyper-connection" in reason
        assert_same(step(model), wanted)


def test_a_checkpointed_layer_runs_twice(model):
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(None))
    patch(model, backend="torch")
    model.gradient_checkpointing_enable()
    model.train()(IDS, use_cache=False).logits.sum().backward()
    assert len(calls) == 2


def test_checkpointing_and_generate(model, stock):
    patch(model)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), stock.generate(IDS, **options))
    model.gradient_checkpointing_enable()
    assert_same(step(model.train()), step(copy.deepcopy(stock).train()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_the_dtypes(model, dtype):
    with torch.autocast(DEVICE, torch.bfloat16), torch.no_grad():
        wanted = model.to(dtype)(IDS, output_hidden_states=True).hidden_states
        with patch(model):
            assert_same(model(IDS, output_hidden_states=True).hidden_states[:2], wanted[:2], 0.05)


@pytest.mark.parametrize(
    ("path", "fused", "line"),
    [
        ("ffn_hc", [], "its hyper-connections run as before: ffn_hc has a hook"),
        ("attn_hc.input_norm", [], "its hyper-connections run as before: attn_hc has a hook"),
        ("input_layernorm", [False, True], "input_layernorm is not fused: it has a hook"),
        ("mlp", [True, True], "ffn_hc runs"),
    ],
)
def test_a_hook_sees_what_it_would(model, path, fused, line):
    def halve(module, args, out):
        return tuple(each / 2 for each in out) if isinstance(out, tuple) else out / 2

    del model.model.layers[1:]
    with model.model.layers[0].get_submodule(path).register_forward_hook(halve):
        wanted = model(IDS, use_cache=False).logits
        handle = patch(model, backend="triton")
        assert_same(model(IDS, use_cache=False).logits, wanted)
        assert gathers(model) == fused
        assert f"model.layers.0: {line}" in handle.report()


def test_later_changes_to_settings_and_code_are_followed(model):
    unpatched, modeling = copy.deepcopy(model), sys.modules[type(model).__module__]
    patch(model)
    for each in (model, unpatched):
        each.model.layers[0].attn_hc.hc_sinkhorn_iters, each.model.layers[1].ffn_hc.hc_eps = 1, 0.0
    assert_same(step(model), step(unpatched))
    layer, connection = modeling.DeepseekV4DecoderLayer, modeling.DeepseekV4HyperConnection
    original = connection.forward
    for cls, forward in (layer, lambda self, x, **_: x.sin()), (connection, lambda self, x: original(self, x.sin())):
        with mock.patch.object(cls, "forward", forward):
            assert_same(model(IDS, use_cache=False).logits, unpatched(IDS, use_cache=False).logits)


@pytest.mark.slow
def test_the_patch_adds_no_graph_break(model):
    layer, x = model.model.layers[0], torch.randn(2, 3, 2, 16, device=DEVICE)
    layer.self_attn.forward = lambda hidden_states, **_: (hidden_states.sin(), None)
    layer.mlp.forward = lambda hidden_states, **_: hidden_states.cos()
    wanted = layer(x)
    with patch(model, backend="triton"), spy.launches() as launches:
        assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), wanted)
    assert [each.name for each in launches].count("mhc_gather") == 2


@pytest.mark.diffusers
def test_lora_and_modules_that_peft_saves(model):
    import peft

    config = peft.LoraConfig(
        r=2, target_modules=["q_a_proj"], modules_to_save=["layers.0.attn_hc"], init_lora_weights=False
    )
    patch(model, backend="triton")
    adapted = peft.get_peft_model(model, config)
    assert_same(step(adapted), step(copy.deepcopy(adapted)))
    assert len(gathers(adapted)) == 2 * (len(model.model.layers) - 1)


@pytest.mark.diffusers
@pytest.mark.parametrize("patched_first", [False, True])
def test_layers_that_stay_on_their_device_are_fused_under_a_device_map(model, stock, tmp_path, patched_first):
    import accelerate

    here = 0 if DEVICE == "cuda" else "cpu"
    names = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    places = dict.fromkeys([*names, "lm_head", *(f"model.layers.{at}" for at in range(len(model.model.layers)))], here)
    if patched_first:
        patch(model, backend="triton")
    accelerate.dispatch_model(model, places | {"model.layers.0": "disk"}, main_device=here, offload_dir=tmp_path)
    if not patched_first:
        patch(model, backend="triton")
    assert gathers(model) == [True] * 2 * (len(model.model.layers) - 1)
    assert_same(model(IDS).logits, stock(IDS).logits)
