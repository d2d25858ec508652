"""A patched diffusers model computes what the unpatched one would, whatever other code replaces."""

import functools
import pkgutil
from unittest import mock

import pytest
import torch

from tests.integrations.diffusers import tiny
from tests.integrations.diffusers.tiny import assert_same, build, output, results, stock_results
from tests.integrations.replacing import dropped, replaced
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from torch_rope.integrations.diffusers import patch

pytestmark = pytest.mark.diffusers

_MODELS = "diffusers.models.transformers.transformer_"
# The family, what is replaced, and whether the kernel still runs.
PLACES = [
    ("wan", f"{_MODELS}wan.dispatch_attention_fn", True),
    ("wan", f"{_MODELS}wan._get_qkv_projections", True),
    ("wan", f"{_MODELS}wan.WanAttnProcessor.__call__", False),
    ("ltx2", f"{_MODELS}ltx2.apply_interleaved_rotary_emb", False),
    ("wan", "torch.nn.RMSNorm.forward", False),
    ("wan", "torch.nn.functional.rms_norm", False),
    ("flux", f"{_MODELS}flux._get_projections", True),
    ("flux", f"{_MODELS}flux.apply_rotary_emb", False),
    ("flux", f"{_MODELS}flux.FluxAttnProcessor.__call__", False),
    ("qwen", f"{_MODELS}qwenimage.apply_rotary_emb_qwen", False),
    ("qwen", "diffusers.models.normalization.RMSNorm.forward", False),
    ("hunyuan_video", "diffusers.models.embeddings.apply_rotary_emb", False),
]
each_place = pytest.mark.parametrize(("family", "path", "fuses"), PLACES)


def place(path):
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(owner), name


@torch.no_grad()
def is_fused(model, stock, inputs):
    """In a call that matches the stock model's."""
    with spy.launches() as launches:
        assert_same({"output": output(model, inputs)}, {"output": output(stock, inputs)})
    return bool(launches)


@each_place
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_a_replacement_runs_until_it_is_undone(family, path, fuses, before):
    (model, inputs), (stock, _) = build(family), build(family)
    unchanged = stock_results(family)["output"]
    handle = None if before else patch(model, backend="triton")
    with replaced(*place(path)):
        handle = handle or patch(model, backend="triton")
        assert not torch.allclose(output(stock, inputs), unchanged, atol=1e-3)
        assert is_fused(model, stock, inputs) == fuses
        assert ("runs as before: other code has replaced" in handle.report()) != fuses
    assert is_fused(model, stock, inputs)
    assert "replaced" not in handle.report()


@each_place
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_compiled_code_follows_a_replacement_and_its_undoing(family, path, fuses, before):
    (model, inputs), (stock, _) = build(family), build(family)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    if not before:
        patch(model, backend="triton")
        assert is_fused(model, stock, inputs)
    with replaced(*place(path)):
        if before:
            patch(model, backend="triton")
        assert is_fused(model, stock, inputs) == fuses
    assert is_fused(model, stock, inputs)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_function_of_diffusers_is_dropped(family):
    (model, inputs), (stock, _) = build(family), build(family)
    patch(model, backend="torch")
    found = dropped("diffusers", lambda: output(stock, inputs), lambda: output(model, inputs))
    assert found <= {"normalization.is_torch_npu_available"}  # It only picks a device's kernel.


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_another_attention_gets_the_arguments_that_it_would_without_the_patch(family):
    model, inputs = build(family)
    with patch(model) as handle:
        name = handle.patched[0]
    host = pkgutil.resolve_name(type(model.get_submodule(name).processor).__module__)

    def calls():
        with mock.patch.object(host, "dispatch_attention_fn", wraps=host.dispatch_attention_fn) as attend:
            output(model, inputs)
        return [(call.args, call.kwargs) for call in attend.call_args_list]

    wanted = calls()
    patch(model)
    torch.testing.assert_close(calls(), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_call_method_gets_an_argument_of_its_own(compiled):
    (model, inputs), (stock, _) = build("flux"), build("flux")
    cls = type(stock.transformer_blocks[0].attn.processor)
    patch(model, backend="triton")
    if compiled:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="eager")
    assert is_fused(model, stock, inputs)

    def call(self, attn, x, text, mask, tables, gain=1.0, original=cls.__call__):
        return original(self, attn, x * gain, text, mask, tables)

    with mock.patch.object(cls, "__call__", call):
        assert not is_fused(model, stock, inputs | {"joint_attention_kwargs": {"gain": 0.5}})


class Callable:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs) / 2


@pytest.mark.parametrize("wrap", [Callable, lambda function: functools.partial(function, use_real_unbind_dim=-2)])
def test_a_replacement_that_is_no_function_compiles(wrap):
    (model, inputs), (stock, _) = build("flux"), build("flux")
    patch(model, backend="triton")
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    assert is_fused(model, stock, inputs)
    with replaced(*place(f"{_MODELS}flux.apply_rotary_emb"), wrap):
        assert not is_fused(model, stock, inputs)


@pytest.mark.parametrize("family", tiny.MAIN)
@pytest.mark.parametrize(
    "wide", [("add_q_proj", "add_k_proj", "add_v_proj"), ("to_k",), ("to_q", "to_v")], ids=" ".join
)
def test_streams_of_different_dtypes_under_autocast(family, wide):
    """As adapters and quantised layers leave them, which return their input's dtype."""
    model, inputs = build(family)
    for name, layer in model.named_modules():
        if name.endswith(wide):
            layer.register_forward_hook(lambda _, __, out: out.float())
    with torch.autocast(DEVICE, torch.bfloat16):
        before = results(model, inputs)
        patch(model, backend="triton")
        with spy.launches() as launches:
            after = results(model, inputs)
    exact = stock_results(family)["output"]
    assert launches
    assert {name: each.dtype for name, each in after.items()} == {name: each.dtype for name, each in before.items()}
    assert (after["output"] - exact).norm() <= 1.5 * (before["output"] - exact).norm()
