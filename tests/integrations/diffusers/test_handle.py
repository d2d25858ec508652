"""What the diffusers patch takes, what it leaves, and how it is undone."""

import copy
import io
from unittest import mock

import pytest
import torch

from shared_specs import _backends
from tests.integrations.diffusers import tiny
from tests.integrations.diffusers.tiny import assert_same, build, output, stock_results
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from torch_rope.integrations.diffusers import patch

pytestmark = pytest.mark.diffusers
DOUBLE, SINGLE = "transformer_blocks.0.attn", "single_transformer_blocks.0.attn"


@torch.no_grad()
def launched(model, inputs):
    """By a FLUX, whose double block takes two launches and whose single block takes one."""
    with spy.launches() as launches:
        assert_same({"output": output(model, inputs)}, {"output": stock_results("flux")["output"]})
    return len(launches)


def test_undo_brings_back_the_same_processors_and_other_models_are_not_touched():
    (model, inputs), (other, _) = build("flux"), build("flux")
    before, keys = model.attn_processors, list(model.state_dict())
    other.set_attn_processor(dict(before))
    with patch(model, backend="triton") as handle:
        assert (handle.patched, handle.skipped, list(model.state_dict())) == ([DOUBLE, SINGLE], {}, keys)
        assert handle.report().splitlines() == [
            f"{name}: the norm with the rotation runs on the kernel" for name in (DOUBLE, SINGLE)
        ]
        assert (launched(model, inputs), launched(other, inputs)) == (3, 0)
    assert (model.attn_processors, launched(model, inputs)) == (before, 0)


@pytest.mark.parametrize("backends", [("triton", "torch"), ("torch", "triton"), ("triton", "triton")])
@pytest.mark.parametrize("first_undone", [0, 1])
def test_patches_nest(backends, first_undone):
    model, inputs = build("flux")
    stock = list(map(type, model.attn_processors.values()))
    handles = [patch(model, backend=backend) for backend in backends]
    assert launched(model, inputs) == 3 * (backends[1] == "triton")
    handles[first_undone].undo()
    assert launched(model, inputs) == 3 * (backends[1 - first_undone] == "triton")
    assert ("'torch' backend, as asked" in handles[1 - first_undone].report()) == (
        backends[1 - first_undone] == "torch"
    )
    handles[1 - first_undone].undo()
    assert list(map(type, model.attn_processors.values())) == stock


def test_a_copy_and_a_pickle_stay_patched():
    model, inputs = build("flux")
    with patch(model, backend="triton"):
        torch.save(model, file := io.BytesIO())
        copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [launched(each, inputs) for each in (*copies, model)] == [3, 3, 0]


def test_a_processor_of_the_users_own_is_left_and_survives_undo():
    model, inputs = build("flux")
    double, single = model.get_submodule(DOUBLE), model.get_submodule(SINGLE)
    own = type("Own", (type(double.processor),), {})()
    double.set_processor(own)
    handle = patch(model, backend="triton")
    assert (handle.skipped, launched(model, inputs)) == ({DOUBLE: "Own is not one of diffusers' own processors"}, 1)
    single.set_processor(own)
    assert f"{SINGLE}: its processor has since been replaced by Own" in handle.report()
    handle.undo()
    assert double.processor is single.processor is own


def test_a_stock_processor_with_other_arguments_is_left():
    model, _ = build("flux")
    stock = type(model.get_submodule(DOUBLE).processor)
    source = f"class {stock.__name__}:\n    def __call__(self, attn, hidden_states, new_option): ..."
    exec(source, newer := {"__name__": stock.__module__})  # As a later release might define it.
    with mock.patch.object(stock, "__call__", newer[stock.__name__].__call__):
        with pytest.warns(RuntimeWarning, match="takes other arguments"):
            assert patch(model).patched == []
        assert stock.__call__ is newer[stock.__name__].__call__


def test_another_version_of_diffusers_warns(monkeypatch):
    monkeypatch.setattr(_backends, "_warned", set())
    model, _ = build("flux")
    monkeypatch.setattr("diffusers.__version__", "0.44.0")
    with pytest.warns(RuntimeWarning, match="this is 0.44.0"):
        assert patch(model).patched == [DOUBLE, SINGLE]


def test_other_families_and_layers_without_a_rotation_are_listed():
    from diffusers import LTXVideoTransformer3DModel

    model = LTXVideoTransformer3DModel(num_attention_heads=1, attention_head_dim=12, num_layers=1, caption_channels=8)
    with pytest.warns(RuntimeWarning, match="patched nothing"):
        skipped = patch(model).skipped
    assert skipped["transformer_blocks.0.attn1"] == "the patch has no counterpart of LTXVideoAttnProcessor"
    assert patch(build("wan")[0]).skipped == {"blocks.0.attn2": "cross-attention has no rotation"}
    with pytest.warns(RuntimeWarning, match="model: it has no attention processors"):
        patch(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda attn: attn.norm_k.register_forward_hook(lambda *call: call[2] * 2), "norm_k has a hook"),
        (lambda attn: setattr(attn.norm_added_k, "eps", 1.0), "norm_added_q and norm_added_k differ in eps"),
        (lambda attn: setattr(attn.norm_q, "eps", None), "norm_q (RMSNorm) is not known"),
        (lambda attn: setattr(attn, "norm_added_q", torch.nn.Identity()), "norm_added_q (Identity) is not known"),
    ],
)
def test_a_norm_that_changes_after_the_patch_runs_as_a_module(change, reason):
    (model, inputs), (stock, _) = build("flux"), build("flux")
    handle = patch(model, backend="triton")
    for each in (model, stock):
        change(each.get_submodule(DOUBLE))
    with spy.launches() as launches:
        assert_same({"output": output(model, inputs)}, {"output": output(stock, inputs)})
    assert len(launches) == 1
    assert f"{DOUBLE}: runs as before: {reason}" in handle.report()


def test_a_call_without_tables_goes_to_the_stock_processor():
    attn, x = build("flux")[0].get_submodule(SINGLE), torch.randn(1, 3, 2 * tiny.WIDTH, device=DEVICE)
    wanted = attn(x)
    assert patch(attn, backend="triton").patched == ["model"]
    assert torch.equal(attn(x), wanted)


def test_a_compiled_model_is_patched_and_unpatched():
    model, inputs = build("flux")
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert launched(compiled, inputs) == 0
    with patch(compiled, backend="triton"):
        assert launched(compiled, inputs) == 3
    assert launched(compiled, inputs) == 0


@pytest.mark.parametrize("offload", [False, True])
def test_a_pipeline_makes_the_same_latents(offload):
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    model, inputs = build("flux")
    missing = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = FluxPipeline(scheduler=FlowMatchEulerDiscreteScheduler(), transformer=model, **missing)
    prompt = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}
    options = {"height": 32, "width": 48, "num_inference_steps": 2, "output_type": "latent"}

    def generate():
        return {"latents": pipeline(**prompt, **options, latents=inputs["hidden_states"]).images}

    wanted = generate()
    assert patch(pipeline, backend="triton").patched == [f"transformer.{DOUBLE}", f"transformer.{SINGLE}"]
    if offload:
        pipeline.enable_model_cpu_offload(device=DEVICE)
    with spy.launches() as launches:
        assert_same(generate(), wanted)
    assert len(launches) == 2 * 3


def test_the_controlnet_of_z_image_has_a_processor_of_its_own():
    from diffusers.models.controlnets.controlnet_z_image import ZSingleStreamAttnProcessor

    model, inputs = build("z_image")
    model.layers[0].attention.set_processor(ZSingleStreamAttnProcessor())
    wanted = output(model, inputs)
    assert patch(model, backend="triton").skipped == {}
    assert_same({"output": output(model, inputs)}, {"output": wanted})


def test_bad_arguments_change_nothing():
    model, _ = build("flux")
    before = model.attn_processors
    with pytest.raises(TypeError, match="or a diffusers pipeline, got str"):
        patch("flux")
    with pytest.raises(ValueError, match="backend"):
        patch(model, backend="flash")
    assert model.attn_processors == before


@pytest.mark.parametrize("name", ["flux", "qwen", "wan"])
def test_the_benchmark_compares_a_stock_model_with_a_patched_one(name):
    from benchmarks import diffusion

    stock, patched = diffusion.step(name, heads=1, shrink=16, device=DEVICE)
    for contender in (stock, patched):
        with spy.launches() as launches:
            contender.check(contender.call())
        assert bool(launches) == (contender is patched)
