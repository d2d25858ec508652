"""The handle of the transformers patch: nesting, undoing and the report."""

import copy
import functools
import gc
import importlib.util
import itertools
import linecache
import warnings
import weakref
from types import MethodType
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3 import modeling_qwen3

from shared_specs import _backends
from tests.integrations.transformers import tiny
from tests.integrations.transformers.test_norm_fusion import CHANGES, FUSED, HEADS, IDS, PLAIN, SIZES, Doubled
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from torch_rope._runtime import entry
from torch_rope.integrations.transformers import _probe, _rebinding, _report, patch

FIRST = "model.layers.0.self_attn"


@pytest.fixture(autouse=True)
def probe_once(monkeypatch, identify=functools.cache(_probe.identify)):  # noqa: B008
    """These tests patch many times, and none changes the rotary function."""
    monkeypatch.setattr(_probe, "identify", identify)


@pytest.fixture
def model():
    return tiny.build(Qwen3ForCausalLM, Qwen3Config(**SIZES, **HEADS)).to(DEVICE)


def attentions(model):
    return [layer.self_attn for layer in model.model.layers]


def backends(model):
    """That of each layer's call into this package."""
    with mock.patch.object(entry, "run", wraps=entry.run) as run, spy.repeats_forbidden():
        model(IDS)
    return [call.args[2] for call in run.call_args_list]


def kernels(model):
    with spy.launches() as found:
        model(IDS)
    return spy.rotations(found)


def state(model):
    ours = {name for name in vars(modeling_qwen3) if "rope_kernels" in name}
    return ours, [(type(each), set(vars(each))) for each in model.modules()]


def lines(handle, layer=FIRST):
    return [line.partition(": ")[2] for line in handle.report().splitlines() if line.startswith(f"{layer}: ")]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_newest_patch_that_remains_is_in_force(model, order):
    """The second covers only the first layer."""
    before, wanted = state(model), model(IDS).logits
    given = {0: (model, "torch"), 1: (model.model.layers[0], "triton"), 2: (model, "auto")}
    handles = [patch(part, backend=backend) for part, backend in given.values()]
    for index in order:
        first = [backend for _, backend in given.values()]
        second = [backend for part, backend in given.values() if part is model]
        assert backends(model) == first[-1:] + second[-1:]
        handles[index].undo()
        del given[index]
    assert state(model) == before
    assert torch.equal(model(IDS).logits, wanted)


def test_nesting_beneath_a_shared_class_and_a_saved_forward(model):
    """As FSDP and accelerate's hooks leave them."""
    first, second = attentions(model)
    with patch(model, backend="torch"):
        first.__class__ = second.__class__ = sharded = type("Sharded", (type("Mixin", (), {}), type(first)), {})
        second._old_forward = second.forward
        second.forward = lambda *args, **kwargs: second._old_forward(*args, **kwargs)
        with patch(model, backend="auto"):
            assert backends(model) == ["auto"] * 2
        assert backends(model) == ["torch"] * 2
    assert (backends(model), type(first), sharded.__bases__[1]) == ([], sharded, modeling_qwen3.Qwen3Attention)
    assert second._old_forward.__func__ is modeling_qwen3.Qwen3Attention.forward


@pytest.mark.parametrize("outer", [False, True])
def test_a_patch_that_fails_halfway_leaves_nothing(model, outer):
    class Stubborn(modeling_qwen3.Qwen3Attention):
        def __setattr__(self, name, value):
            if name == "__class__" and refuses:
                raise RuntimeError("no")
            super().__setattr__(name, value)

    attentions(model)[1].__class__, refuses = Stubborn, False
    handle = patch(model, backend="torch") if outer else None
    before, refuses = state(model), True
    with pytest.raises(RuntimeError, match="no"):
        patch(model)
    assert (state(model), backends(model)) == (before, ["torch"] * 2 * outer)
    refuses = False
    if outer:
        handle.undo()


def test_an_interrupt_before_any_swap_leaves_no_names(model):
    before = state(model)
    with mock.patch.object(_rebinding, "_subclass", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        patch(model)
    assert state(model) == before


def test_a_method_that_outlives_the_patch_runs_the_original_code(model):
    wanted, (first, _) = model(IDS).logits, attentions(model)
    with patch(model) as handle:
        first.forward = functools.partial(first.forward)
        assert "may bypass the patch" in lines(handle)[0]
    assert torch.equal(model(IDS).logits, wanted)


def test_undoing_while_the_model_runs(model):
    before, wanted = state(model), model(IDS).logits
    handle = patch(model)
    attentions(model)[0].q_proj.register_forward_hook(lambda *_: handle.undo())
    torch.testing.assert_close(model(IDS).logits, wanted)
    gc.collect()
    assert state(model) == before


def test_a_patched_model_is_freed_without_an_undo(model):
    other = copy.deepcopy(model)
    patch(other)
    alive = weakref.ref(attentions(other)[0])
    del other
    gc.collect()
    assert alive() is None


STEPS = ("register", "remove", "patch", "undo")
ORDERS = [each for each in itertools.permutations(STEPS) if each.index("register") < each.index("remove")]


@pytest.mark.parametrize("order", [each for each in ORDERS if each.index("patch") < each.index("undo")], ids=" ".join)
def test_a_parametrization_comes_and_goes_at_any_time(model, order):
    layer, handle, wanted = attentions(model)[0], None, model(IDS).logits
    layer.sinks = torch.nn.Parameter(torch.ones(2))
    for done, step in enumerate(order, 1):
        if step == "register":
            parametrize.register_parametrization(layer, "sinks", Doubled())
        elif step == "remove":
            parametrize.remove_parametrizations(layer, "sinks")
        elif step == "patch":
            handle = patch(model, backend="torch")
        else:
            handle.undo()
        assert len(backends(model)) == 2 * ("patch" in order[:done] and "undo" not in order[:done])
        assert layer.sinks.tolist() == [1 + ("register" in order[:done])] * 2
    assert type(layer) is modeling_qwen3.Qwen3Attention
    assert torch.equal(model(IDS).logits, wanted)


def test_an_earlier_copy_of_a_parametrized_model_is_not_patched(model):
    attentions(model)[0].sinks = torch.nn.Parameter(torch.ones(2))
    parametrize.register_parametrization(attentions(model)[0], "sinks", Doubled())
    other = copy.deepcopy(model)
    with patch(model):
        assert backends(other) == []
        later = copy.deepcopy(model)
    assert torch.equal(later(IDS).logits, other(IDS).logits)


def test_a_patch_that_finds_nothing_warns_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="patched nothing") as caught:
        handle = patch(torch.nn.Linear(2, 2))
    assert (caught[0].filename, handle.report()) == (__file__, "This patch found nothing to replace.")


def test_the_report_names_each_layer_and_norm(model):
    with patch(model, backend="triton") as handle:
        texts = ["apply_rotary_pos_emb runs on the kernel", *[f"{x}_norm is fused with the rotation" for x in "qk"]]
        assert handle.report().splitlines() == [f"model.layers.{i}.self_attn: {text}" for i in (0, 1) for text in texts]
    assert handle.report() == "This patch has been undone."
    with patch(model.cpu()) as handle:
        assert "'torch' backend (the kernel needs an NVIDIA GPU" in lines(handle)[0]


@pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
def test_the_report_says_when_the_compiler_takes_the_kernels_place(model, backend):
    with patch(model, backend=backend) as handle, mock.patch.object(_report.backends, "device_obstacle") as obstacle:
        obstacle.return_value = None
        assert ("small compiled step" in lines(handle)[0]) == (backend == "auto")


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_report_follows_a_norm_that_changes_later(model, change):
    with patch(model) as handle:
        change(attentions(model)[0].k_norm)
        _, q_norm, k_norm = lines(handle)
        assert handle.report().count(" is fused") == 2
    assert q_norm == "q_norm is not fused: it shares the rotary call with k_norm, which is not"
    assert k_norm.startswith("k_norm is not fused: ")


def test_the_report_gives_the_other_reasons(model, monkeypatch):
    attentions(model)[0].k_norm.variance_epsilon = 0.5
    with patch(model) as handle:
        assert "differs from k_norm in eps" in lines(handle)[1]
    with mock.patch.object(linecache, "getlines", return_value=[]), patch(model) as handle:
        assert "source of the layer's running code is not available" in lines(handle)[1]

    def define(parameters):
        """As another release of transformers might."""
        result = "tuple(x * cos[:, None] + rotate_half(x) * sin[:, None] for x in (q * scale, k))"
        exec(f"def apply_rotary_pos_emb({parameters}): return {result}", vars(modeling_qwen3), defined := {})
        monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", defined["apply_rotary_pos_emb"])

    define("q, k, cos, sin, scale=1.0")
    with patch(model, backend="torch") as handle:
        assert lines(handle)[0].endswith("unless a call sets scale")
    define("*args")
    with pytest.warns(RuntimeWarning, match="patched nothing.*its parameters"), patch(model) as handle:
        assert lines(handle)[0].startswith("apply_rotary_pos_emb runs as before: its parameters")


def test_nesting_and_the_report_under_fsdp(model):
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with patch(model, backend="triton") as handle:
            for part in (*attentions(model), model):
                fully_shard(part)
            with patch(model, backend="torch"):
                assert backends(model) == ["torch"] * 2
            assert kernels(model) == [FUSED] * 2
            assert lines(handle)[1] == "q_norm is fused with the rotation, if FSDP gathers its weight"
        assert backends(model) == []
    finally:
        torch.distributed.destroy_process_group()


class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Repository:
    """Stands for one on the Hub, whose kernels need a GPU and a download."""

    def load(self):
        return HubNorm


def by_transformers(model, on):
    from kernels import Mode, kernelize, use_kernel_mapping

    if on:
        with use_kernel_mapping({"RMSNorm": {DEVICE: Repository()}}, inherit_mapping=False):
            kernelize(model, mode=Mode.INFERENCE, device=DEVICE)
        model._use_kernels = True
    else:
        model.set_use_kernels(False)


def by_hand(model, on):
    """What the `kernels` package leaves on a norm, for the releases of transformers that come without it."""
    for norm in (each for each in model.modules() if isinstance(each, modeling_qwen3.Qwen3RMSNorm)):
        if on:
            vars(norm).update(forward=MethodType(HubNorm.forward, norm), _kernel_repo=Repository())
        else:
            del norm.forward, norm._kernel_repo


@pytest.mark.parametrize("first", [True, False], ids=["before the patch", "after it"])
def test_hub_kernels_on_the_norms_warn_and_the_remedy_works(model, monkeypatch, first):
    hub_kernels = by_transformers if importlib.util.find_spec("kernels") else by_hand
    monkeypatch.setattr(_backends, "_warned", set())
    if first:
        hub_kernels(model, on=True)
    with warnings.catch_warnings(record=True, action="always") as caught, patch(model, backend="triton") as handle:
        if not first:
            hub_kernels(model, on=True)
        assert sum("set_use_kernels(False)" in str(each.message) for each in caught) == first
        assert kernels(model) == [PLAIN] * 2
        assert sum("set_use_kernels(False)" in str(each.message) for each in caught) == 1
        assert all("a hub kernel has replaced its forward" in line for line in lines(handle)[1:])
        hub_kernels(model, on=False)
        assert (kernels(model), handle.report().count(" is fused")) == ([FUSED] * 2, 4)
