"""`QkvProjection` under the tools that look for an `nn.Linear`."""

import copy

import pytest
import torch

from shared_specs import QkNorm, RopeSpec
from tests.machine import DEVICE
from tests.runtime.torch_side.helpers import count, tensor
from torch_rope import qkv
from torch_rope.nn import QkvProjection

SPEC, NAMES = RopeSpec(32), ["weight", "bias", "q_weight", "k_weight"]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = QkvProjection(64, SPEC, heads=2, kv_heads=1, bias=True, qk_norm=True, device=DEVICE)

    def forward(self, x):
        return self.qkv(x, count(3))


def split(packed):
    return qkv.split(packed, SPEC, count(3), heads=2, kv_heads=1, norm=QkNorm(None, None))


def test_parameters_keep_the_names_and_the_order_that_checkpoints_and_optimisers_have():
    layer, other = Layer(), Layer()
    assert list(layer.state_dict()) == [f"qkv.{name}" for name in NAMES]
    assert list(map(id, layer.parameters())) == [id(getattr(layer.qkv, name)) for name in NAMES]
    for state in (layer.state_dict(), dict(layer.named_parameters())):
        other.load_state_dict(state)
        torch.testing.assert_close(other(tensor(1, 3, 64)), layer(tensor(1, 3, 64)))


def test_weights_can_be_assigned_swapped_and_exported():
    layer, other, x = Layer(), Layer(), tensor(1, 3, 64)
    for state in (other.state_dict(), dict(other.named_parameters())):
        torch.testing.assert_close(torch.func.functional_call(layer, state, x), other(x))
    layer.qkv.weight, layer.qkv.bias = other.qkv.weight, other.qkv.bias
    assert layer.qkv.linear.weight is other.qkv.weight
    for each in (
        copy.deepcopy(layer),
        torch.export.export(layer, (x,)).module(),
        torch.compile(layer, backend="eager", fullgraph=True),
    ):
        torch.testing.assert_close(each(x), other(x))


@pytest.mark.parametrize("change", ["hook", "forward", "wrapper", "parametrization"])
def test_a_changed_linear_layer_is_called(change):
    layer, x = Layer(), tensor(1, 3, 64)
    linear = layer.qkv.linear
    if change == "hook":
        linear.register_forward_hook(lambda _, __, out: out.sin())
    elif change == "forward":
        linear.forward = lambda x: x.tile(2)
    elif change == "wrapper":
        layer.qkv.linear = torch.nn.Sequential(linear, torch.nn.Tanh())
    else:
        torch.nn.utils.parametrize.register_parametrization(linear, "weight", torch.nn.ReLU())
    torch.testing.assert_close(layer(x), split(layer.qkv.linear(x)))


@pytest.mark.diffusers
def test_peft_adapts_it():
    import peft

    layer, x = Layer(), tensor(1, 3, 64)
    before = layer(x)
    adapted = peft.get_peft_model(layer, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    after = adapted(x)
    after[0].sin().sum().backward()
    assert [bool(each.grad.any()) for each in adapted.parameters() if each.requires_grad] == [True] * 2
    assert not torch.allclose(after[2], before[2], atol=1e-2)
    torch.testing.assert_close(adapted.merge_and_unload()(x), after, atol=1e-4, rtol=1e-4)


@pytest.mark.diffusers
def test_torchao_quantises_it():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer, x = Layer(), tensor(1, 3, 64)
    before = layer(x)
    quantize_(layer, Int8WeightOnlyConfig())
    assert 0 < (layer(x)[2] - before[2]).norm() < 0.02 * before[2].norm()
    torch.testing.assert_close(layer(x), split(layer.qkv.linear(x)))
