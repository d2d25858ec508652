"""The patched models of diffusers against the unpatched, with each of the library's features."""

import copy

import pytest
import torch

from tests.integrations.diffusers import tiny
from tests.integrations.diffusers.tiny import assert_same, build, output, results, stock_results
from tests.machine import DEVICE, GPU, torchrun
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import both_backends
from torch_rope.integrations.diffusers import patch

pytestmark = pytest.mark.diffusers
main_families = pytest.mark.parametrize("family", tiny.MAIN)


def on_the_kernel(run, model, inputs):
    with spy.launches() as launches:
        found = run(model, inputs)
    assert "rope_rms_norm" in spy.rotations(launches)
    return found


def check_feature(family, enable, before, run=results):
    """A feature that is turned on `before` the patch or after it gives what it gives without the patch."""
    (stock, inputs), (model, _) = build(family), build(family)
    for step in ["enable", "patch"] if before else ["patch", "enable"]:
        torch.manual_seed(1)
        enable(model) if step == "enable" else patch(model, backend="triton")
    torch.manual_seed(1)
    enable(stock)
    found = on_the_kernel(run, model, inputs)
    assert_same(found, run(stock, inputs))
    return found


@torch.no_grad()
def inference(model, inputs):
    return {"output": output(model, inputs)}


either_order = pytest.mark.parametrize("before", [True, False], ids=["before", "after"])


@both_backends
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_outputs_and_gradients_match(family, backend):
    model, inputs = build(family)
    layers = [model.get_submodule(name) for name in patch(model, backend=backend).patched]
    with spy.launches() as launches:
        assert_same(results(model, inputs), stock_results(family))
    streams = sum(1 + (getattr(attn, "add_q_proj", None) is not None) for attn in layers) * (backend == "triton")
    assert layers
    # LTX-2's two layers for text do not rotate, and the two between its streams launch twice. Audio's output is unused.
    backward = 4 * (backend == "triton") if family.startswith("ltx2") else streams
    assert spy.rotations(launches) == ["rope_rms_norm"] * streams + ["rope_rms_norm_backward"] * backward
    with torch.inference_mode():  # On a GPU, a second launch takes a shorter way.
        assert_same({"output": output(model, inputs)}, {"output": stock_results(family)["output"]})


@main_families
@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16_is_about_as_near_to_float32_as_before(family, autocast):
    model, inputs = build(family)
    if not autocast:
        model.bfloat16()
        inputs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: each.bfloat16() if each.ndim > 1 and each.is_floating_point() else each, inputs
        )
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        before = output(model, inputs)
        patch(model, backend="triton")
        after = on_the_kernel(output, model, inputs)
    exact = stock_results(family)["output"]
    assert after.dtype == before.dtype
    assert (after - exact).norm() <= 1.5 * (before - exact).norm()


@pytest.mark.parametrize("family", ["flux", "flux2"])
def test_a_mask_among_the_attention_arguments_is_used(family):
    model, inputs = build(family)
    tokens = tiny.TEXT + tiny.IMAGE
    inputs["joint_attention_kwargs"] = {"attention_mask": torch.ones(tokens, tokens, device=DEVICE).tril().bool()}
    wanted = results(model, inputs)
    patch(model, backend="triton")
    assert_same(on_the_kernel(results, model, inputs), wanted)
    assert not torch.allclose(wanted["output"], stock_results(family)["output"], atol=1e-2)


@main_families
@either_order
def test_the_attention_backend_is_kept_through_patch_and_undo(family, before):
    model, inputs = build(family)

    def used():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            assert_same(inference(model, inputs), {"output": stock_results(family)["output"]})
        return [event.name for event in profiler.events()].count("aten::_scaled_dot_product_attention_math")

    by_default = used()
    handle = None if before else patch(model)
    model.set_attention_backend("_native_math")
    handle = handle or patch(model)
    while_patched = used()
    handle.undo()
    assert while_patched == used() > by_default


@main_families
@either_order
def test_lora_trains(family, before):
    from peft import LoraConfig

    targets = ["to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "to_out.0", "to_qkv_mlp_proj"]
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    found = check_feature(family, lambda model: model.add_adapter(copy.deepcopy(config)), before)
    assert any("to_q.lora_A" in name for name in found)


@pytest.mark.parametrize("family", ["flux", "flux2", "qwen", "wan", "skyreels", "hunyuan_video"])
@either_order
def test_fused_projections(family, before):
    """The gradients' names show that both models use the same weights, fused or not."""
    found = check_feature(family, lambda model: model.fuse_qkv_projections(), before)
    assert any("to_qkv." in name for name in found) == (family not in ("qwen", "hunyuan_video"))


@main_families
def test_gradient_checkpointing(family):
    check_feature(family, lambda model: model.enable_gradient_checkpointing(), before=False)


@main_families
@either_order
def test_offloading_by_blocks(family, before):
    def offload(model):
        model.enable_group_offload(torch.device(DEVICE), offload_type="block_level", num_blocks_per_group=1)

    check_feature(family, offload, before, inference)


def test_layerwise_casting():
    check_feature(
        "flux", lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32), False, inference
    )


@main_families
@pytest.mark.parametrize("kind", ["sequential", "leaf_level"])
def test_norms_that_are_offloaded_by_themselves_run_as_before(family, kind):
    import accelerate

    model, inputs = build(family)
    handle = patch(model, backend="triton")
    if kind == "sequential":
        accelerate.cpu_offload(model, torch.device(DEVICE))
    else:
        model.enable_group_offload(torch.device(DEVICE), offload_type=kind)
    assert_same(inference(model, inputs), {"output": stock_results(family)["output"]})
    assert handle.report().count("runs as before: norm_q has its forward replaced") == len(handle.patched)


def test_the_kernel_returns_when_offloading_is_removed():
    import accelerate

    model, inputs = build("flux")
    patch(model, backend="triton")
    accelerate.hooks.remove_hook_from_module(accelerate.cpu_offload(model, torch.device(DEVICE)), recurse=True)
    assert_same(on_the_kernel(inference, model.to(DEVICE), inputs), {"output": stock_results("flux")["output"]})


@either_order
@pytest.mark.parametrize("skipped", ["skip_attention", "skip_attention_scores"])
def test_skip_layer_guidance(skipped, before):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    config = LayerSkipConfig([0], "layers", **{"skip_attention": False, "skip_ff": False, skipped: True})
    check_feature("z_image", lambda model: apply_layer_skip(model, config), before, inference)


def test_an_ip_adapter_loads_after_the_patch():
    def load(model):
        image = {"proj.weight": torch.randn(32, 8), "proj.bias": torch.randn(32)}
        image |= {"norm.weight": torch.ones(8), "norm.bias": torch.zeros(8)}
        shapes = {"weight": (32, 8), "bias": (32,)}
        layers = {f"0.to_{x}_ip.{name}": torch.randn(shape) / 4 for x in "kv" for name, shape in shapes.items()}
        model._load_ip_adapter_weights([{"image_proj": image, "ip_adapter": layers}])
        model.to(DEVICE)

    def run(model, inputs):
        embeds = [torch.ones(tiny.BATCH, 1, 8, device=DEVICE)]
        return inference(model, inputs | {"joint_attention_kwargs": {"ip_adapter_image_embeds": embeds}})

    check_feature("flux", load, False, run)


@pytest.mark.parametrize(
    "family", ["flux", "flux2", "qwen", "wan", "hunyuan_video", "hunyuan_video15", "z_image", "ltx2"]
)
@both_backends
def test_compiled_blocks_have_no_graph_break(family, backend):
    model, inputs = build(family)
    names = patch(model, backend=backend).patched
    torch.compiler.reset()
    for name in names:
        block = model.get_submodule(name.rpartition(".")[0])
        block.compile(fullgraph=True, backend="inductor" if GPU else "aot_eager")
    with spy.launches() as launches:
        assert_same(results(model, inputs), stock_results(family))
    assert bool(spy.rotations(launches)) == (backend == "triton")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flux", "qwen", "wan"])
def test_inductor_compiles_the_whole_model(family):
    model, inputs = build(family)
    patch(model, backend="triton")
    torch.compiler.reset()
    model.compile(fullgraph=True)
    assert_same(on_the_kernel(results, model, inputs), stock_results(family))


def test_a_new_size_compiles_nothing():
    model, inputs = build("qwen")
    stock = copy.deepcopy(model)
    patch(model, backend="triton")
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        latents = torch.randn(tiny.BATCH, rows * 3, 4, device=DEVICE)
        sized = inputs | {"hidden_states": latents, "img_shapes": [[(1, rows, 3)]] * tiny.BATCH}
        with torch._dynamo.config.patch(error_on_recompile=rows > 3):
            assert_same(on_the_kernel(inference, model, sized), inference(stock, sized))


@pytest.mark.slow
def test_context_parallelism():
    assert torchrun(2, "-m", "tests.integrations.diffusers.two_ranks").count("passed") == 8


@pytest.mark.parametrize("family", ["flux2", "qwen"])
def test_layers_that_hold_half_their_heads(family):
    """As on one rank of tensor parallelism, which diffusers does not run on a CPU."""

    def halve(model):
        for name, layer in model.named_modules():
            if ".attn." in name and isinstance(layer, torch.nn.Linear):
                layer.bias = None
                layer.weight.data = layer.weight.data.chunk(2, dim=1 if "_out" in name else 0)[0].clone()

    check_feature(family, halve, before=False)
