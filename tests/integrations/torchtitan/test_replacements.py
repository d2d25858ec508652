"""An overridden torchtitan layer computes what the stock one would, whatever other code replaces."""

import pytest
import torch
from torchtitan.models.common.attention import GQAttention, QKVLinear
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE, RoPE
from torchtitan.models.deepseek_v3.attention import DeepSeekMLAAttention
from torchtitan.models.qwen3_5.model import Qwen35Attention

from tests.integrations.replacing import dropped, replaced, scaled
from tests.integrations.torchtitan.models import POSITIONS, assert_same, built, debug_config, overridden
from tests.integrations.torchtitan.test_overrides import BY_AXIS, ROTARY, fresh, layer_step, rotated  # noqa: F401
from tests.runtime.torch_side import spy
from torch_rope.integrations.torchtitan import rope

pytestmark = pytest.mark.torchtitan

LAYERS = {"qwen3": 1, "llama3": 1, "deepseek_v3": 1, "qwen3_5": 4}


@pytest.mark.parametrize(
    ("model", "owner", "name"),
    [
        ("qwen3", GQAttention, "forward"),
        ("qwen3", QKVLinear, "forward"),
        ("qwen3", RMSNorm, "forward"),
        ("qwen3", torch.nn.RMSNorm, "forward"),
        ("qwen3", CosSinRoPE, "_rotate_half"),
        ("qwen3", RoPE, "forward"),
        ("llama3", ComplexRoPE, "apply_rotary_emb"),
        ("deepseek_v3", DeepSeekMLAAttention, "_apply_rope_to_q_and_k_pe"),
        ("deepseek_v3", ComplexRoPE, "forward"),
        ("qwen3_5", Qwen35Attention, "_partial_rope"),
    ],
)
def test_a_replacement_runs_until_it_is_undone(model, owner, name):
    stock, ours = debug_config(model, LAYERS[model]), overridden(debug_config(model, LAYERS[model]))
    with replaced(owner, name), pytest.warns(RuntimeWarning, match=f"other code has replaced \\w+.{name}"):
        assert_same(layer_step(ours), layer_step(stock))
    with spy.launches() as found:  # A warning would be an error.
        assert_same(layer_step(ours), layer_step(stock))
    assert len(spy.rotations(found)) == 2


@pytest.mark.parametrize(
    ("child", "name"),
    [("qkv_linear", "forward"), ("k_norm", "forward"), ("rope", "forward"), ("rope", "_reshape_cache")],
)
def test_a_method_that_is_replaced_on_an_instance_runs(child, name):
    def change(layer):
        module = getattr(layer, child)
        setattr(module, name, scaled(getattr(module, name)))

    wanted = layer_step(debug_config("qwen3", 1), change=change)
    with pytest.warns(RuntimeWarning, match=f"has its {name} replaced on the instance"):
        assert_same(layer_step(overridden(debug_config("qwen3", 1)), change=change), wanted)


@pytest.mark.parametrize("place", ["instance", "subclass"])
def test_a_layers_own_rotation_runs_after_its_norms(place):
    def change(layer):
        if place == "instance":
            layer._partial_rope = scaled(layer._partial_rope)
        else:
            layer.__class__ = type("Scaled", (type(layer),), {"_partial_rope": scaled(type(layer)._partial_rope)})

    config = debug_config("qwen3_5", 4)
    wanted = layer_step(config, change=change)
    assert_same(layer_step(overridden(debug_config("qwen3_5", 4)), change=change), wanted)


def test_compiled_code_follows_a_replacement_and_its_undoing():
    stock, ours = built(ROTARY["cos and sin"]), built(rope(ROTARY["cos and sin"], backend="triton"))
    ours.compile(fullgraph=True, backend="aot_eager")

    def is_on_the_kernel():
        with spy.launches() as found:
            assert_same(rotated(ours, POSITIONS), rotated(stock, POSITIONS))
        return bool(found)

    assert is_on_the_kernel()
    with replaced(CosSinRoPE, "_rotate_half"):
        assert not is_on_the_kernel()
    assert is_on_the_kernel()


@pytest.mark.filterwarnings("ignore:rope-kernels leaves")
@pytest.mark.parametrize("model", LAYERS)
def test_no_function_of_torchtitan_is_dropped(model):
    stock, ours = debug_config(model, LAYERS[model]), overridden(debug_config(model, LAYERS[model]), "torch")
    positions = BY_AXIS if model == "qwen3_5" else POSITIONS
    calls = [lambda config=config: layer_step(config, positions) for config in (stock, ours)]
    assert dropped("torchtitan", *calls, only_skipped=True) <= {"rope._maybe_check_max_pos"}  # An assertion.
