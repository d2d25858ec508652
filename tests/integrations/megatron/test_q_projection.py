"""`use_fused_mla_q_uproj`, through Megatron-Core's real layer and Transformer Engine's real Python."""

import contextlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from shared_specs import _backends, reference
from tests.integrations.megatron import engine, test_mla
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side.helpers import tensor
from torch_rope._runtime import backends
from torch_rope.integrations.megatron import patch

pytestmark = pytest.mark.megatron

OPTION = "megatron.core.transformer.transformer_config.MLATransformerConfig.use_fused_mla_q_uproj"
RUN = "transformer_engine.pytorch.attention.fused_mla_q_uproj.FusedMLAQUpProjRopeQuant.run"
one_rank, kernels = test_mla.one_rank, test_mla.kernels


@pytest.fixture(scope="module")
def source():
    # Megatron has to load first, or it would take the engine for complete.
    with pytest.MonkeyPatch.context() as absent:
        absent.setitem(sys.modules, "transformer_engine", None)
        import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401
    with engine.fused_q_uproj() as module:
        yield module


@pytest.fixture
def wrapper(source, monkeypatch):
    """Gives Megatron what it imports from the engine. The keys and values stay in 16 bits."""
    from megatron.core.transformer import multi_latent_attention

    for name, value in {
        "FusedMLAQUpProjFunction": source.FusedMLAQUpProjFunction,
        "FusedMLAQUpProjRopeQuant": source.FusedMLAQUpProjRopeQuant,
        "_QuantizeKVForFusedAttn": mock.Mock(apply=lambda *both: both),
        "mxfp8_transpose_swizzle": mock.Mock(),
    }.items():
        monkeypatch.setattr(multi_latent_attention, name, value)
    monkeypatch.setattr(_backends, "_warned", set())
    return source.FusedMLAQUpProjRopeQuant


def build(fused):
    """The engine's up-projection owns the weight of the norm before it."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import MLATransformerConfig, build_module

    spec = get_gpt_layer_local_spec(multi_latent_attention=True).submodules.self_attention
    spec.submodules.core_attention = test_mla.CausalAttention
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 16}
    options = {"rope_type": "yarn", "init_method_std": 0.3, "use_cpu_initialization": True, "add_bias_linear": False}
    config = MLATransformerConfig(
        apply_rope_fusion=fused, qk_layernorm=True, normalization="RMSNorm", **sizes, **options
    )
    config.use_fused_mla_q_uproj = fused  # Its constructor would ask for an FP8 recipe.
    torch.manual_seed(0)
    # With qk_layernorm, Megatron would pick the engine's layers over the spec's.
    with mock.patch.object(spec.module, "_resolve_qk_norm_config", return_value=vars(spec.submodules)):
        layer = build_module(spec, config=config, layer_number=1)
    norm = torch.nn.RMSNorm(32, config.layernorm_epsilon)
    torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    layer.linear_q_up_proj.layer_norm_weight, layer.linear_q_up_proj.wgrad_store = norm.weight, None
    layer.q_layernorm = torch.nn.Identity() if fused else norm
    return layer.to(DEVICE, torch.bfloat16)


def query_and_gradients(layer, batch):
    x = tensor(64, batch, 32, dtype=torch.bfloat16).requires_grad_()
    query, projection = layer.get_query_key_value_tensors(x)[0], layer.linear_q_up_proj
    grad = tensor(*query.shape, seed=1, dtype=torch.bfloat16)
    return query, torch.autograd.grad(query, [x, projection.weight, projection.layer_norm_weight], grad)


@pytest.mark.peers
@pytest.mark.parametrize("batch", [1, 3])
def test_a_real_layer_gives_the_unfused_query_and_gradients(wrapper, one_rank, kernels, monkeypatch, batch):
    monkeypatch.setattr(wrapper, "is_supported", lambda: True)  # It asks for a Blackwell GPU.
    wanted, wanted_grads = query_and_gradients(build(fused=False), batch)
    with patch(backend="triton"), pytest.warns(RuntimeWarning, match="has not been run on a Blackwell GPU"):
        query, grads = query_and_gradients(build(fused=True), batch)
    assert ("rope_project" if GPU else "rope_rotate") in kernels()
    assert (type(query).__name__, query.shape) == ("MXFP8Tensor", wanted.shape)
    parts = query._rowwise_data, query._rowwise_scale_inv, query._columnwise_data, query._columnwise_scale_inv
    found, exact = (
        reference.mxfp8.Mxfp8(*(part.cpu().numpy() for part in parts), 0),
        wanted.detach().cpu().float().numpy(),
    )
    for which in ("rowwise", "columnwise"):  # A code is within 1/16, and the unfused layer rounds at every step.
        np.testing.assert_allclose(found.dequantize(which), exact, rtol=1 / 16, atol=np.abs(exact).max() / 64)
    for got, want in zip(grads, wanted_grads, strict=True):
        assert (got - want).float().norm() < 0.02 * want.float().norm()


@pytest.mark.peers
def test_the_patch_says_what_is_unchecked_and_leaves_the_gate(wrapper):
    before = dict(vars(wrapper))
    first, second = patch(), patch()
    assert RUN in second.patched and "has not been run" in second.skipped[OPTION]
    first.undo()
    assert [name for name, value in vars(wrapper).items() if value is not before[name]] == ["run"]
    second.undo()
    assert vars(wrapper) == before


@pytest.mark.peers
def test_someone_elses_change_is_kept(wrapper, monkeypatch):
    monkeypatch.setattr(wrapper, "run", lambda x, w, cos, sin, s, b: None)
    with patch() as handle:
        assert RUN not in handle.patched and "other code has replaced it" in handle.skipped[OPTION]


@pytest.mark.peers
@pytest.mark.parametrize(
    ("change", "reason"),
    [({"quantised": True}, "plain bfloat16"), ({"rows": 256}, "not of 192"), ({"length": 16}, "multiple of 32")],
)
def test_other_calls_go_to_the_engine(wrapper, one_rank, monkeypatch, change, reason):
    length, rows = change.get("length", 32), change.get("rows", 192)
    x, w, table = (tensor(*shape, dtype=torch.bfloat16) for shape in ((length, 32), (rows, 32), (length, 64)))
    if "quantised" in change:
        w = wrapper.wrap_mxfp8(*(torch.zeros(size, dtype=torch.uint8) for size in (6144, 192) * 2), 192, 1, 1, 32)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)  # The first thing that the engine's own method imports.
    with (
        patch(backend="triton"),
        pytest.warns(RuntimeWarning, match=reason),
        pytest.raises(ImportError, match=r"cuda\.bindings"),
    ):
        wrapper.run(x, w, table, table, length, 1)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("backend", "hopper", "kernel", "reason"),
    [
        ("auto", False, None, "mla.project_q is made for Hopper"),
        ("auto", True, None, None),
        ("triton", False, None, None),
        ("triton", False, print, "other code has replaced FusedMLAQUpProjRopeQuant._kernel"),
    ],
)
@pytest.mark.filterwarnings("ignore:rope-kernels is running")
def test_who_runs_the_product(wrapper, one_rank, monkeypatch, backend, hopper, kernel, reason):
    x, w, table = (tensor(*shape, dtype=torch.bfloat16) for shape in ((32, 32), (192, 32), (32, 64)))
    monkeypatch.setattr(backends, "is_hopper", lambda _: hopper)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with patch(backend="torch"), patch(backend=backend) as handle:
        if kernel:
            monkeypatch.setattr(wrapper, "_kernel", kernel)
        with pytest.raises(ImportError, match=r"cuda\.bindings") if reason else contextlib.nullcontext():
            wrapper.run(x, w, table, table, 32, 1)
        assert (f"{RUN}: runs as before: {reason}" if reason else f"{RUN}: runs on") in handle.report()


def test_without_the_engine_the_option_stays_off(one_rank):
    with patch() as handle:
        assert "Megatron ignores this option" in handle.skipped[OPTION]
        assert not build(fused=True)._use_fused_q_uproj
