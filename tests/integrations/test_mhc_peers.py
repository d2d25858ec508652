"""Each preset of `MhcSpec` against its peer's real code, and the Megatron patch's mHC functions."""

import functools
import inspect
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import triton

from shared_specs import MhcSpec, _backends
from tests.backends import Torch, backends, noise
from tests.integrations.megatron import test_rotation
from tests.machine import DEVICE, GPU
from tests.ops import test_mhc
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.fused import with_gradients
from torch_rope.integrations.megatron import patch
from torch_rope.integrations.megatron._mhc import ReroutedMhc

SHAPE = (5, 2, 4, 32)
one_rank = test_rotation.one_rank


def compare(backend, spec, peer, tolerance=1e-4):
    """The streams are so small that it matters where eps sits."""
    values = [noise(*SHAPE) / 2048, noise(5, 2, 32, seed=5), *test_mhc.parameters(SHAPE)]
    outs, grads, found = test_mhc.both_ways(backend, test_mhc.block(spec), values, ["float32"] * 6)
    tensors = [torch.tensor(value, device=DEVICE, requires_grad=True) for value in values]
    out = peer(tensors[0], lambda y: y * tensors[1], *tensors[2:])
    theirs = [out, *torch.autograd.grad(out, tensors, torch.tensor(grads[0], device=DEVICE))]
    for got, want in zip([*outs, *found], theirs, strict=True):
        assert np.linalg.norm(got - want.detach().cpu().numpy()) <= tolerance * np.linalg.norm(got)


def deepseek_v4(x, layer, weight, alpha, bias):
    """A decoder layer whose attention is `layer`, stopped where its second hyper-connection begins."""
    from transformers import DeepseekV4Config
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4DecoderLayer, DeepseekV4HyperConnection

    module = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=32))
    decoder = mock.Mock(input_layernorm=lambda y: y, self_attn=lambda hidden_states, **_: (layer(hidden_states), None))
    decoder.attn_hc = functools.partial(
        torch.func.functional_call, module, {"fn": weight, "scale": alpha, "base": bias}
    )
    decoder.ffn_hc.side_effect = StopIteration
    with pytest.raises(StopIteration):
        inspect.unwrap(DeepseekV4DecoderLayer.forward)(decoder, x)
    return decoder.ffn_hc.call_args.args[0]


def megatron_module(**options):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.hyper_connection import HyperConnectionModule

    config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=2)
    vars(config).update(options)
    return HyperConnectionModule(config, 1).to(DEVICE)


def megatron(module, x, layer, weight, alpha, bias):
    named = dict(zip(("alpha_pre", "alpha_post", "alpha_res"), alpha[:, None], strict=True))
    named |= {"mapping_proj.weight": weight, "bias": bias}
    with mock.patch("torch.cuda.nvtx.range"):
        gathered, h_res, h_post, residual = torch.func.functional_call(
            module, named, (x.flatten(2),), {"return_residual": True}
        )
        return module.fused_h_res_h_post_bda(h_res, residual, h_post, (layer(gathered), None), 0.0, True, False).view(
            x.shape
        )


def liger(x, layer, weight, alpha, bias):
    from liger_kernel.transformers.functional import liger_mhc_forward

    return liger_mhc_forward(x, layer, weight.T.contiguous(), bias, *alpha, allow_fp32=True)


@pytest.mark.at_most(1)
@backends
def test_deepseek_v4(backend):
    compare(backend, MhcSpec.deepseek_v4(), deepseek_v4)


def test_the_comparison_tells_the_presets_apart():
    for spec in (MhcSpec.megatron(), MhcSpec.liger()):
        with pytest.raises(AssertionError):
            compare(Torch("torch"), spec, deepseek_v4, tolerance=1e-2)


@pytest.mark.at_most(1)
@pytest.mark.megatron
@backends
@torch.compiler.set_stance("force_eager")
def test_megatron(backend, monkeypatch):
    from megatron.core.fusions import fused_mhc_kernels

    for kernel in vars(fused_mhc_kernels).values():
        if isinstance(kernel, triton.runtime.Autotuner):  # Tuning would compile 200 kernels.
            monkeypatch.setattr(kernel, "configs", kernel.configs[:1])
    compare(
        backend,
        MhcSpec.megatron(),
        functools.partial(megatron, megatron_module(use_fused_mhc=True, mhc_fused_backend="auto" if GPU else "native")),
    )


@pytest.mark.peers
@backends
def test_liger(backend):
    compare(backend, MhcSpec.liger(), liger, tolerance=5e-3 if GPU else 1e-4)  # There its products are TF32.


@pytest.mark.megatron
@torch.compiler.set_stance("force_eager")
def test_the_megatron_patch_runs_our_kernels_until_it_is_undone():
    def kernels(module):
        with spy.launches() as launches:
            compare(Torch("torch"), MhcSpec(), functools.partial(megatron, module))
        return {each.name for each in launches}

    with patch(backend="triton") as handle:
        assert sum("fused_mhc_kernels" in name for name in handle.patched) == 4
        module = megatron_module(use_fused_mhc=True)
        assert kernels(module) >= {"mhc_project", "mhc_project_backward", "mhc_mappings", "mhc_sinkhorn", "mhc_streams"}
        assert not kernels(megatron_module(use_fused_mhc=True, mhc_fused_backend="native"))
    assert module._sinkhorn_op.func.__wrapped__ is sys.modules["megatron.core.fusions.fused_mhc_kernels"].fused_sinkhorn


@pytest.mark.megatron
def test_the_patched_functions_compile_and_differentiate_the_root_mean_square():
    from megatron.core.fusions import fused_mhc_kernels as fused

    weight, alpha, bias = test_mhc.parameters(SHAPE)
    tensors = [
        torch.tensor(each, device=DEVICE, requires_grad=True) for each in (noise(3, 128), weight, *alpha[:, None], bias)
    ]

    def call(**options):
        *mappings, logits, root = fused.fused_proj_rms_compute_h(*tensors, 4, 0.25, **options)
        return [*mappings, fused.fused_sinkhorn(logits.view(3, 4, 4), 3, **options), root]

    with torch.compiler.set_stance("force_eager"):
        theirs = with_gradients(call(backend="native"), tensors)
    with patch(backend="triton"):
        ours = with_gradients(torch.compile(call, fullgraph=True, backend="aot_eager")(), tensors)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


@pytest.mark.megatron
def test_an_eps_of_zero_is_left_to_megatron():
    from megatron.core.fusions import fused_mhc_kernels as fused

    original = mock.create_autospec(fused.fused_sinkhorn, return_value="theirs")  # A CPU cannot run it.
    with mock.patch.object(_backends, "_warned", set()), pytest.warns(match="its eps is 0"):
        assert ReroutedMhc("fused_sinkhorn", original, "triton")(torch.zeros(3, 4, 4), 3, 0.0) == "theirs"


@pytest.mark.megatron
@pytest.mark.parametrize("options", [{}, {"mhc_norm_eps_inside_sqrt": True, "hidden_dropout": 0.5}], ids=str)
def test_our_module_in_a_megatron_layer_spec(options, one_rank):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import HyperConnectionTransformerLayer, ModuleSpec, TransformerConfig
    from megatron.core.transformer.hyper_connection import HyperConnectionModule

    from torch_rope.integrations import megatron

    sizes = {
        "num_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "hidden_dropout": 0.0,
        "attention_dropout": 0,
    }
    mhc = {"enable_mhc_connections": True, "mhc_num_residual_streams": 2, "mhc_sinkhorn_iterations": 2}
    config = TransformerConfig(**sizes | mhc | options, mhc_init_gating_factor=1.0, use_cpu_initialization=True)
    layers = []
    for module in (HyperConnectionModule, ModuleSpec(megatron.HyperConnectionModule, params={"backend": "triton"})):
        parts = get_gpt_layer_local_spec().submodules
        parts.self_attention_hyper_connection = parts.mlp_hyper_connection = module
        layers.append(HyperConnectionTransformerLayer(config, parts).to(DEVICE))
    layers[1].load_state_dict(layers[0].state_dict())
    x = torch.tensor(noise(3, 1, 32), device=DEVICE, requires_grad=True)

    mask = torch.ones(1, 1, 3, 3, dtype=torch.bool, device=DEVICE).triu(1)

    def step(layer):
        torch.manual_seed(0)
        with mock.patch("torch.cuda.nvtx.range"):
            return with_gradients([layer(x, mask)[0]], [x, *layer.parameters()])

    with spy.launches() as launches:
        torch.testing.assert_close(step(layers[1]), step(layers[0]), atol=1e-3, rtol=1e-3)
    added = [each.arguments["given"].mixed for each in launches if each.name == "mhc_project_backward"]
    assert [bool(each.any()) for each in added] == [True, True]  # The residual's gradient went through the kernel.
