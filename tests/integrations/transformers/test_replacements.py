"""A patched transformers model computes what the unpatched one would, whatever other code replaces."""

import contextlib
import copy
import functools
import importlib.util
import warnings
from unittest import mock

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3RMSNorm

from shared_specs import _backends
from tests.integrations.replacing import dropped, replaced, scaled
from tests.integrations.transformers import tiny
from tests.integrations.transformers.test_handle import lines, probe_once  # noqa: F401
from tests.integrations.transformers.test_norm_fusion import FUSED, HEADS, IDS, SIZES
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from torch_rope.integrations.transformers import patch

PLACES = {
    "apply_rotary_pos_emb": (modeling_qwen3, "apply_rotary_pos_emb"),
    "rotate_half": (modeling_qwen3, "rotate_half"),
    "Qwen3Attention.forward": (Qwen3Attention, "forward"),
    "Qwen3RMSNorm.forward": (Qwen3RMSNorm, "forward"),
    "Qwen3RMSNorm.__call__": (Qwen3RMSNorm, "__call__"),
}
each_place = pytest.mark.parametrize("label", PLACES)


@pytest.fixture
def models():
    """One to patch, and one to compare it with."""
    model = tiny.build(Qwen3ForCausalLM, Qwen3Config(**SIZES | {"num_hidden_layers": 1}, **HEADS)).to(DEVICE)
    return model, copy.deepcopy(model)


@torch.no_grad()
def logits(model):
    return model(IDS, use_cache=False).logits


def kernels(model, stock):
    """Those that rotated, in a call that matches the stock model's."""
    with spy.launches() as found:
        torch.testing.assert_close(logits(model), logits(stock))
    return spy.rotations(found)


@each_place
def test_a_later_replacement_runs_and_is_reported_until_it_is_undone(models, label):
    before = logits(models[1])
    with patch(models[0], backend="triton") as handle:
        with replaced(*PLACES[label]):
            assert not torch.allclose(logits(models[1]), before, atol=1e-3)
            assert FUSED not in kernels(*models)
            assert any("other code has replaced" in line and line.endswith(label) for line in lines(handle))
        assert kernels(*models) == [FUSED]
        assert "replaced" not in handle.report()


@each_place
def test_an_earlier_replacement_that_changes_nothing_yet_is_kept(models, label):
    """No trial can tell it from the stock code."""
    factor = [1.0]

    def switchable(function):
        return lambda *args, **kwargs: scaled(function, factor[0])(*args, **kwargs)

    with replaced(*PLACES[label], lambda function: functools.wraps(function)(switchable(function))):
        with warnings.catch_warnings(action="ignore"):
            handle = patch(models[0], backend="triton")
        factor[0] = 0.5
        kernels(*models)
    with handle:
        kernels(*models)


def test_an_earlier_wrapper_that_turns_to_other_code_is_followed(models, monkeypatch):
    inner = Qwen3Attention.forward
    monkeypatch.setattr(Qwen3Attention, "forward", lambda *args, **kwargs: inner(*args, **kwargs))
    with patch(models[0], backend="triton"):
        assert kernels(*models) == [FUSED]
        inner = scaled(inner)
        assert kernels(*models) == []


def test_a_mock_gets_the_arguments_that_it_would_without_the_patch(models):
    result = torch.zeros(*IDS.shape, SIZES["hidden_size"], device=DEVICE), None
    with (
        patch(models[0], backend="triton"),
        mock.patch.object(Qwen3Attention, "forward", return_value=result) as forward,
    ):
        assert kernels(*models) == []
    assert [call.args for call in forward.call_args_list] == [(), ()]


def test_no_function_of_transformers_is_dropped(models):
    with patch(models[0], backend="torch"):
        assert dropped("transformers", lambda: logits(models[1]), lambda: logits(models[0])) == set()


class Unrotated(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q, k


class Repository:
    """Stands for one on the Hub."""

    def load(self):
        return Unrotated


@contextlib.contextmanager
def hub_rotation(models):
    from kernels import Mode, kernelize, use_kernel_mapping

    with use_kernel_mapping({"rotary_pos_emb": {DEVICE: Repository()}}, inherit_mapping=False):
        for model in models:
            kernelize(model, mode=Mode.INFERENCE, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="set_use_kernels"), mock.patch.object(_backends, "_warned", set()):
        yield


def hook_on_the_rotation(_):
    return modeling_qwen3.apply_rotary_pos_emb.register_forward_hook(lambda _, args, __: args[:2])


if importlib.util.find_spec("kernels"):  # With it, transformers makes a module of a rotary function.

    @pytest.mark.parametrize("change", [hub_rotation, hook_on_the_rotation])
    def test_a_rotary_module_keeps_its_hub_kernel_and_its_hooks(models, change):
        with patch(models[0], backend="triton") as handle, change(models):
            assert kernels(*models) == []
            assert lines(handle)[0].startswith("runs as before")


@pytest.mark.slow
@pytest.mark.at_most(1)
@each_place
def test_compiled_code_follows_a_replacement_and_its_undoing(models, label):
    torch.compiler.reset()
    with patch(models[0], backend="triton"):
        compiled = [torch.compile(each, fullgraph=True, backend="eager") for each in models]
        assert kernels(compiled[0], models[1]) == [FUSED]
        for again in (False, True):
            with torch._dynamo.config.patch(error_on_recompile=again):
                with replaced(*PLACES[label]):
                    assert FUSED not in kernels(compiled[0], models[1])
                assert kernels(compiled[0], models[1]) == [FUSED]
