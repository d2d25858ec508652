"""`torch_rope.integrations.transformers.patch` on real models, with the kernel."""

import contextlib
import copy
import functools
import importlib
import pickle
import re
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.llama import modeling_llama

from tests.covering import exhaustive
from tests.integrations.transformers import sweep, tiny
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import tensor
from tests.vectors.capture import MODEL
from torch_rope.integrations.transformers import _probe, _recipe, patch

FUNCTION = "transformers.models.llama.modeling_llama.apply_rotary_pos_emb"
IDS = torch.arange(3, 15, device=DEVICE).view(2, 6)


@pytest.fixture
def llama():
    config = LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    return tiny.build(LlamaForCausalLM, config).to(DEVICE)


@pytest.fixture
def calls():
    with spy.launches() as found:
        yield lambda: len(found)


@pytest.mark.at_most(4)
@pytest.mark.parametrize(
    "family",
    [
        exhaustive("qwen3_5"),
        "cohere",
        "glm4",
        "gpt_oss",
        "nanochat",
        "deepseek_v2",
        "deepseek_v3",
        exhaustive("deepseek_v4"),
        exhaustive("gemma4"),
        "gptj",
        "llama4",
        "dinov3_vit",
    ],
)
def test_each_kind_of_function_on_the_kernel(family):
    outcome = sweep.sweep(family, backend="triton", device=DEVICE)
    assert outcome.patched, outcome
    assert outcome.fuses_norm == (family in ("qwen3_5", "deepseek_v4", "gemma4"))
    assert outcome.change <= sweep.TOLERANCE


@pytest.mark.download
def test_smollm2_generates_the_same_tokens_with_left_padding_and_a_cache(calls):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    inputs = tokenizer(["Paris is", "The three primary colours are"], padding=True, return_tensors="pt").to(DEVICE)
    assert not inputs.attention_mask[0, 0]
    generate = functools.partial(model.generate, **inputs, do_sample=False, use_cache=True)
    wanted = generate(max_new_tokens=24)
    with patch(model, backend="torch"):
        assert torch.equal(generate(max_new_tokens=24), wanted)
    with patch(model, backend="triton"):
        assert torch.equal(generate(max_new_tokens=3), wanted[:, :-21])
    assert calls() == 3 * model.config.num_hidden_layers


def test_only_this_model_changes_and_undo_restores_it(llama, calls):
    other, function, classes = (
        copy.deepcopy(llama),
        modeling_llama.apply_rotary_pos_emb,
        list(map(type, llama.modules())),
    )
    wanted = other(IDS).logits
    with patch(llama, backend="triton") as handle:
        assert (handle.patched, handle.skipped) == ([FUNCTION], {})
        assert modeling_llama.apply_rotary_pos_emb is function
        assert torch.equal(other(IDS).logits, wanted)
        assert calls() == 0
        torch.testing.assert_close(llama(IDS).logits, wanted)
        assert calls() == 2
        assert (repr(llama), list(llama.state_dict())) == (repr(other), list(other.state_dict()))
    assert list(map(type, llama.modules())) == classes
    assert torch.equal(llama(IDS).logits, wanted)
    assert calls() == 2


def test_two_models_are_patched_and_undone_apart(llama, calls):
    other = copy.deepcopy(llama)
    first, second, third = (patch(model, backend="triton") for model in (llama, llama, other))
    assert second.patched == [FUNCTION]
    assert type(llama.model.layers[0].self_attn) is not type(other.model.layers[0].self_attn)  # FSDP caches by class.
    first.undo(), second.undo()
    llama(IDS), other(IDS)
    assert calls() == 2
    third.undo()


def test_copies_and_pickles_are_plain_models(llama, calls):
    with patch(llama, backend="triton"):
        data = pickle.dumps(llama)
        copies = [copy.deepcopy(llama), pickle.loads(data)]
    assert b"rope_kernels" not in data
    assert all(torch.equal(each(IDS).logits, llama(IDS).logits) for each in copies)
    assert calls() == 0


def test_a_saved_forward_and_a_class_on_top_are_followed(llama, calls):
    """As accelerate's hooks and FSDP leave them."""
    first, second = (layer.self_attn for layer in llama.model.layers)
    first._old_forward = first.forward
    first.forward = lambda *args, **kwargs: first._old_forward(*args, **kwargs)
    with patch(llama, backend="triton"):
        assert copy.deepcopy(first)._old_forward.__func__ is modeling_llama.LlamaAttention.forward
        second.__class__ = type("Sharded", (type("Mixin", (), {}), type(second)), {})
        llama(IDS)
        assert calls() == 2
    llama(IDS)
    assert (calls(), type(second).__name__) == (2, "Sharded")


def test_code_that_changed_since_an_earlier_patch_is_left(llama, monkeypatch):
    patch(llama).undo()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x, rotate=modeling_llama.rotate_half: -rotate(x))
    wanted = llama(IDS).logits
    with pytest.warns(RuntimeWarning, match="patched nothing"), patch(llama, backend="triton") as handle:
        assert torch.equal(llama(IDS).logits, wanted)
    assert handle.skipped == {FUNCTION: f"other code has replaced {modeling_llama.__name__}.rotate_half"}


def test_super_is_followed_and_an_instances_own_forward_is_reported(llama, calls):
    class Logged(modeling_llama.LlamaAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    first, second = (layer.self_attn for layer in llama.model.layers)
    first.__class__, second.forward = Logged, functools.partial(second.forward)
    with patch(llama, backend="triton") as handle:
        llama(IDS)
    assert (handle.patched, list(handle.skipped), calls()) == ([FUNCTION], ["model.layers.1.self_attn"], 1)
    assert type(first) is Logged


@pytest.mark.jit_trace
def test_jit_tracing_takes_the_original(llama):
    llama.requires_grad_(False)
    with patch(llama):
        traced = torch.jit.trace(lambda ids: llama(ids, use_cache=False).logits, IDS)
    torch.testing.assert_close(traced(IDS), llama(IDS).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast(llama, reentrant):
    def step():
        llama.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = llama(IDS, labels=IDS).loss
        loss.backward()
        return [loss, torch.cat([each.grad.flatten() for each in llama.parameters()])]

    llama.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    wanted = step()
    with patch(llama, backend="triton"):
        assert sweep.change(wanted, step()) < 0.02


def test_compiles_as_one_graph_that_holds_the_kernel(llama):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled, wanted = torch.compile(llama, fullgraph=True, backend=backend), llama(IDS, use_cache=False).logits
    with patch(llama, backend="triton"):
        for length in (6, 4, 5):
            torch.testing.assert_close(compiled(IDS[:, :length], use_cache=False).logits, wanted[:, :length])
    compiled(IDS, use_cache=False)
    assert [bool(re.search("rope_kernels|torch_rope", code)) for code in graphs][:: len(graphs) - 1] == [True, False]


def test_what_does_not_match_is_skipped_with_its_reason():
    assert "argument 'v'" in sweep.sweep("clvp").left["apply_rotary_pos_emb"]
    assert "is a method" in sweep.sweep("roformer").left["apply_rotary_position_embeddings"]


def _plain(x, cos, sin):
    return x * cos + modeling_llama.rotate_half(x) * sin


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, cos, sin: _plain(x, cos, sin) * 1.001, "not a rotation"),
        (lambda x, cos, sin: _plain(x, cos.roll(1, -1), sin), "not a rotation"),
        (lambda x, cos, sin: _plain(x, cos, sin).detach() + 0 * x, "not a rotation"),
        (lambda x, cos, sin: _plain(x, cos, sin.clone()) + 0 * sin.zero_(), "not a rotation"),
        (
            lambda x, cos, sin: torch.cat([_plain(x[..., :64], cos[..., :64], sin[..., :64]), x[..., 64:]], -1),
            "not a rot",
        ),
        (lambda x, cos, sin: _plain(x, cos, sin).float(), "dtype of its result"),
        (lambda x, cos, sin: 1 / 0, "raised on every probe"),
    ],
)
def test_near_misses_are_refused(function, reason):
    assert reason in _probe.identify(function)


def test_probing_ignores_the_callers_modes_and_leaves_the_seed():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert _probe.identify(_plain).maths.pairing == "half"
    assert torch.equal(torch.get_rng_state(), state)


def test_calls_unlike_the_probed_ones_go_to_the_original():
    original = mock.Mock()
    rotate = _probe.identify(modeling_llama.apply_rotary_pos_emb).replacing(original, "torch")
    q, table = torch.ones(2, 3, 5, 8), torch.ones(2, 5, 8)
    rotate(q, q, table, table)
    for arguments in [
        (q, q[:, :, :1], table, table),
        (q, q, table[:, :1], table[:, :1]),
        (q, q, table[..., :4], table[..., :4]),
        (q, q.half(), table, table),
        (q, q, table, table.clone().requires_grad_()),
        (q, q, table, table, 3),
        (q, None, table, table),
    ]:
        assert rotate(*arguments) is original.return_value
    assert original.call_count == 7


@pytest.mark.parametrize(
    ("family", "width", "short"), [("llama", 8, True), ("glm", 8, True), ("gpt_oss", 4, True), ("dinov3_vit", 8, False)]
)
def test_a_repeated_call_takes_the_short_way_only_when_nothing_differs(family, width, short):
    original = importlib.import_module(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb
    rotate = _probe.identify(original).replacing(original, "triton")
    shape, options = ((2, width), {}) if family == "dinov3_vit" else ((2, 3, width), {"unsqueeze_dim": 2})

    def variants(seed):
        q, k = (tensor(2, 3, 3, 8, seed=seed + each) for each in (0, 1))
        cos, sin = (tensor(*shape, seed=seed + each) for each in (2, 3))
        yield (q, k, cos, sin), {}
        yield (q, k, cos, sin), options
        yield (q, k), {"cos": cos, "sin": sin}
        yield (q, k), {"sin": cos, "cos": sin}
        yield (q.transpose(1, 2), k, cos, sin), {}

    for seed in (0, 10):
        for args, kwargs in variants(seed):
            with mock.patch.object(_recipe, "apply", wraps=_recipe.apply) as long_way:
                torch.testing.assert_close(rotate(*args, **kwargs), original(*args, **kwargs))
            assert not seed or long_way.called != short
    (q, *rest), _ = next(variants(0))
    assert rotate(q.requires_grad_(), *rest)[0].requires_grad


def _unused(x, cos, sin, position_ids=None):
    return _plain(x, cos, sin)


def _forgiving(x, cos, sin, position_ids=None):
    with contextlib.suppress(TypeError):
        cos = cos * position_ids[0, 1]
    return _plain(x, cos, sin)


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (_unused, 2),
        (_forgiving, 0),
        (lambda x, cos, sin, position_ids=None: _plain(x, cos, sin if position_ids is None else -sin), 0),
    ],
)
def test_position_ids_reach_the_kernel_only_if_they_are_never_read(calls, function, launches):
    rotate = _probe.identify(function).replacing(function, "triton")
    arguments = [tensor(2, 3, 6, 8), tensor(6, 8, seed=1), tensor(6, 8, seed=2)]
    found = [rotate(*arguments, IDS), rotate(*arguments, position_ids=IDS)]
    torch.testing.assert_close(found, [function(*arguments, IDS)] * 2)
    assert calls() == launches


def test_a_real_function_with_unused_position_ids_compiles_and_takes_the_short_way(calls):
    original = modeling_deepseek_v3.apply_rotary_pos_emb_interleave
    rotate = _probe.identify(original).replacing(original, "triton")
    arguments = [tensor(2, 3, 6, 8), tensor(2, 1, 6, 8, seed=1), tensor(2, 6, 8, seed=2), tensor(2, 6, 8, seed=3), IDS]
    found = [torch.compile(rotate, fullgraph=True, backend="eager")(*arguments), rotate(*arguments)]
    with spy.checks_forbidden():
        found.append(rotate(*arguments))
    torch.testing.assert_close(found, [original(*arguments)] * 3)
    assert calls() == 3


def test_bad_arguments(llama):
    with pytest.raises(TypeError, match="model must be"):
        patch(LlamaForCausalLM)
    with pytest.raises(ValueError, match="backend must be"):
        patch(llama, backend="pallas")
