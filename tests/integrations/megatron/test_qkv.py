"""`fused_single_qkv_rope` on real attention layers, against the same layer unfused and unpatched."""

import itertools

import pytest
import torch

from tests.integrations.megatron.test_rotation import one_rank  # noqa: F401
from tests.integrations.replacing import replaced
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import tensor
from torch_rope.integrations.megatron import patch

pytestmark = [pytest.mark.megatron, pytest.mark.usefixtures("one_rank")]

LENGTH, BATCH, WIDTH = 6, 2, 16
OPTION = "megatron.core.transformer.transformer_config.TransformerConfig.fused_single_qkv_rope"
NORMED = {"qk_layernorm": True, "normalization": "RMSNorm", "layernorm_epsilon": 0.1}
GATED = {"attention_output_gate": True}
each_variant = pytest.mark.parametrize(
    "settings", [{}, NORMED, GATED, GATED | NORMED], ids=["plain", "normed", "gated", "gated and normed"]
)


def build(**settings):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module

    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": WIDTH}
    yarn = settings.pop("yarn", {})
    config = TransformerConfig(
        **sizes, **settings, attention_dropout=0.0, init_method_std=0.1, use_cpu_initialization=True
    )
    vars(config).update(yarn)
    spec = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization=config.normalization)
    torch.manual_seed(0)
    layer = build_module(spec.submodules.self_attention, config=config, layer_number=1)
    for name, weight in layer.named_parameters():
        if "layernorm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return layer.to(DEVICE)


def angles(batch=1, width=WIDTH, seed=1):
    return tensor(LENGTH, batch, 1, width, seed=seed)


def step(layer, freqs, fused):
    """The output and every gradient."""
    layer.config.fused_single_qkv_rope = fused
    x = tensor(LENGTH, BATCH, 32).requires_grad_()
    hidden = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    out, _ = layer(x, hidden, rotary_pos_emb=freqs)
    weights = [each for each in layer.parameters() if each is not layer.linear_proj.bias]
    return out, torch.autograd.grad(out, [x, *weights], tensor(*out.shape, seed=2))


def compare(layer, freqs):
    """Returns the kernels that rotated."""
    wanted = step(layer, freqs, fused=False)
    with patch(backend="triton"), spy.launches() as launches:
        torch.testing.assert_close(step(layer, freqs, fused=True), wanted, atol=1e-4, rtol=1e-4)
    return spy.rotations(launches)


@pytest.mark.at_most(4)
@each_variant
@pytest.mark.parametrize("shape", [{}, {"width": 8}, {"batch": BATCH}], ids=["whole", "partial", "mrope"])
def test_one_launch_each_way(settings, shape):
    assert len(compare(build(**settings), angles(**shape))) == 2


@each_variant
def test_q_and_k_with_angles_of_their_own(settings):
    assert len(compare(build(**settings), (angles(), angles(seed=3)))) == 4


def test_a_config_may_ask_for_a_gate_and_the_option_only_under_the_patch():
    with patch(backend="torch"):
        assert build(**GATED, fused_single_qkv_rope=True).config.fused_single_qkv_rope
    with pytest.raises(ValueError, match="does not support gated attention"):
        build(**GATED, fused_single_qkv_rope=True)


@pytest.mark.parametrize("change", ["no rotation", "own cut", "subclass"])
def test_a_gated_layer_that_cannot_fuse_runs_unfused(change):
    layer = build(**GATED, **NORMED, no_rope_freq=[1] if change == "no rotation" else None)
    if change == "own cut":
        stock = layer.get_query_key_value_tensors
        layer.get_query_key_value_tensors = lambda *args, **kwargs: [2 * each for each in stock(*args, **kwargs)]
    if change == "subclass":
        stock = type(layer).get_query_key_value_tensors
        own = {"get_query_key_value_tensors": lambda *args, **kwargs: [2 * each for each in stock(*args, **kwargs)]}
        layer.__class__ = type("Doubled", (type(layer),), own)
    assert len(compare(layer, angles())) == (0 if change == "no rotation" else 4)


def test_a_zero_centred_weight_which_only_transformer_engines_norm_has():
    from megatron.core.transformer import attention

    mixed, weights, freqs = tensor(LENGTH, BATCH, 2, 4 * WIDTH), tensor(2, WIDTH, seed=4), angles()
    with patch(backend="triton"):
        found = attention.fused_qkv_qknorm_rope(mixed, freqs, None, *weights, 2, 0.1, True)
        torch.testing.assert_close(found, attention.fused_qkv_qknorm_rope(mixed, freqs, None, *weights + 1, 2, 0.1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("gate", [{}, GATED], ids=["plain", "gated"])
def test_the_normed_layer_compiles_around_the_kernel(gate):
    layer, freqs = build(**NORMED, **gate), angles()
    wanted = step(layer, freqs, fused=False)
    torch.compiler.reset()
    with patch(backend="triton"), spy.launches() as launches, torch.compiler.set_stance("default"):
        layer.compile(backend="aot_eager")
        torch.testing.assert_close(step(layer, freqs, fused=True), wanted, atol=1e-4, rtol=1e-4)
    assert len(spy.rotations(launches)) == 2


YARN = {"yarn_rotary_scaling_factor": 4.0, "yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0}
REFUSED = {
    "interleaved": ({"rotary_interleaved": True}, None, "rotary_interleaved"),
    "yarn": ({"yarn": YARN}, None, "YaRN"),
    "few groups": ({}, lambda layer: setattr(layer, "world_size", 4), "fewer query groups"),
    "layer norm": (NORMED, lambda layer: setattr(layer, "q_layernorm", torch.nn.LayerNorm(WIDTH)), "q_layernorm"),
    "one norm": (NORMED, lambda layer: setattr(layer, "k_layernorm", None), "k_layernorm"),
    "other eps": (NORMED, lambda layer: setattr(layer.k_layernorm, "eps", 1e-3), "k_layernorm"),
    "own forward": (NORMED, lambda layer: setattr(layer.k_layernorm, "forward", torch.tanh), "k_layernorm"),
    "hook": (NORMED, lambda layer: layer.k_layernorm.register_forward_hook(print), "k_layernorm has a hook"),
    "centring": (NORMED, lambda layer: setattr(layer.config, "layernorm_zero_centered_gamma", True), "q_layernorm"),
}


@pytest.mark.parametrize(("settings", "change", "reason"), REFUSED.values(), ids=REFUSED)
def test_a_layer_that_would_change_is_refused(settings, change, reason):
    layer = build(**settings)
    if change:
        change(layer)
    with patch(backend="torch"), pytest.raises(ValueError, match=f"{reason}.*fused_single_qkv_rope=False"):
        step(layer, angles(), fused=True)


def test_a_norms_class_with_other_code_is_refused():
    with patch(backend="torch"), replaced(torch.nn.RMSNorm, "forward"):
        with pytest.raises(ValueError, match=r"other code has replaced RMSNorm\.forward"):
            step(build(**NORMED), angles(), fused=True)
        step(build(**NORMED), angles(), fused=False)


def test_megatrons_own_hooks_on_a_norm_are_no_obstacle():
    """Its data parallelism puts one on every module, and the layer gathers the weights that it reads itself."""
    layer = build(**NORMED)
    hook = eval("lambda *_: None", {"__name__": "megatron.core.distributed.distributed_data_parallel"})
    layer.q_layernorm.register_forward_pre_hook(hook)
    assert len(compare(layer, angles())) == 2


def test_the_remedy_works():
    layer = build(rotary_interleaved=True, yarn=YARN)
    wanted = step(layer, angles(), fused=False)
    with patch(backend="triton"), spy.launches() as launches:
        torch.testing.assert_close(step(layer, angles(), fused=False), wanted, atol=1e-4, rtol=1e-4)
    assert len(spy.rotations(launches)) == 4


def test_angles_for_each_head_are_refused():
    with patch(backend="torch"), pytest.raises(ValueError, match="freqs has shape"):
        step(build(), tensor(LENGTH, 1, BATCH, WIDTH), fused=True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))), ids=str)
def test_undo_leaves_no_name_behind(order):
    from megatron.core.transformer import attention

    layer = build(fused_single_qkv_rope=True)
    before = dict(vars(attention)), dict(vars(attention.Attention))
    handles = [patch(backend="torch"), patch(backend="triton")]
    for handle in handles:
        assert f"{attention.__name__}.apply_fused_qkv_rotary_pos_emb" in handle.patched
        assert OPTION not in handle.skipped
    assert f"{attention.__name__}.fused_qkv_qknorm_rope: runs on the kernel" in handles[1].report()
    handles[order[0]].undo()
    with spy.launches() as launches:
        step(layer, angles(), fused=True)
    handles[order[1]].undo()
    assert bool(launches) == (order[1] == 1)
    assert (vars(attention), vars(attention.Attention)) == before


def test_another_librarys_function_is_left(monkeypatch):
    from megatron.core.transformer import attention

    monkeypatch.setattr(attention, "fused_qkv_qknorm_rope", theirs := lambda *_: None)
    with patch() as handle:
        assert attention.fused_qkv_qknorm_rope is theirs
    assert "other code has replaced" in handle.skipped[OPTION]
