"""QK-norm in the rotation's kernel, on real transformers models."""

import ast
import copy
import linecache
import pickle
from unittest import mock

import pytest
import torch
from transformers import (
    Gemma3ForCausalLM,
    Gemma3TextConfig,
    Glm4MoeConfig,
    Glm4MoeForCausalLM,
    Olmo2Config,
    Olmo2ForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
)
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from shared_specs._ops import qk_norm as qk_norm_rules
from tests.covering import exhaustive
from tests.integrations.transformers import sweep, tiny
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from torch_rope.integrations.transformers import _flow, _norm_probe, _pending, patch

IDS = torch.arange(3, 11, device=DEVICE).view(2, 4)
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
FUSED, FUSED_BACKWARD, PLAIN = "rope_rms_norm", "rope_rms_norm_backward", "rope_rotate"


@pytest.fixture
def qwen():
    """With an eps large enough to matter."""
    return tiny.build(Qwen3ForCausalLM, Qwen3Config(**SIZES, **HEADS, rms_norm_eps=0.1)).to(DEVICE)


@pytest.fixture
def gemma():
    config = Gemma3TextConfig(**SIZES, **HEADS, rms_norm_eps=0.1, query_pre_attn_scalar=16)
    return tiny.build(Gemma3ForCausalLM, config).to(DEVICE)


@pytest.fixture
def olmo():
    """Its norms are across heads."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny.build(Olmo2ForCausalLM, Olmo2Config(**SIZES, **heads, rms_norm_eps=0.1, eos_token_id=2)).to(DEVICE)


@pytest.fixture(params=["qwen", "gemma", "olmo"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def kernels():
    """The names of those that rotated."""
    with spy.launches() as found:
        yield lambda: spy.rotations(found)


def step(model, forward=None, ids=IDS, autocast=False):
    """The logits and every gradient."""
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        logits = (model if forward is None else forward)(ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten().roll(1)).backward()
    return [logits, *[each.grad for each in model.parameters() if each.requires_grad]]


def test_logits_and_every_gradient_and_undo(model, kernels):
    wanted, before = step(model), (repr(model), list(model.state_dict()), list(map(type, model.modules())))
    with patch(model, backend="triton") as handle:
        assert (handle.patched, handle.skipped) == ([f"{type(model).__module__}.apply_rotary_pos_emb"], {})
        assert sweep.change(wanted, step(model)) < 1e-5
        assert (repr(model), list(model.state_dict())) == before[:2]
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert list(map(type, model.modules())) == before[2]
    assert all(sweep.change(wanted, step(each)) < 1e-6 for each in (model, *copies))
    assert kernels() == [FUSED] * 2 + [FUSED_BACKWARD] * 2


@pytest.mark.diffusers
@pytest.mark.parametrize("patched_first", [False, True])
def test_layers_that_stay_on_their_device_are_fused_under_a_device_map(qwen, kernels, tmp_path, patched_first):
    import accelerate

    wanted, here = qwen(IDS).logits, 0 if DEVICE == "cuda" else "cpu"
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.1"], here)
    if patched_first:
        patch(qwen, backend="triton")
    accelerate.dispatch_model(qwen, places | {"model.layers.0": "disk"}, main_device=here, offload_dir=tmp_path)
    if not patched_first:
        patch(qwen, backend="triton")
    torch.testing.assert_close(qwen(IDS).logits, wanted)
    assert kernels()[-1:] == [FUSED]


def test_a_loaded_checkpoint_generates_the_same_tokens(qwen, kernels, tmp_path):
    qwen.save_pretrained(tmp_path)
    loaded = Qwen3ForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    with patch(loaded, backend="triton"):
        assert torch.equal(*[each.generate(IDS, max_new_tokens=2, do_sample=False) for each in (loaded, qwen)])
    assert kernels() == [FUSED] * 4


@pytest.mark.exhaustive
def test_a_vision_tower_with_packed_tokens(kernels):
    outcome = sweep.sweep("glm_ocr", backend="triton", device=DEVICE)
    assert outcome.patched, outcome
    assert outcome.change <= sweep.TOLERANCE
    assert FUSED in kernels()


def test_a_norm_that_the_config_turns_on(kernels):
    model = tiny.build(
        Glm4MoeForCausalLM, Glm4MoeConfig(**SIZES, **HEADS, use_qk_norm=True, first_k_dense_replace=2)
    ).to(DEVICE)
    model.model.layers[1].self_attn.use_qk_norm = False
    wanted = model(IDS).logits
    with patch(model, backend="triton"):
        torch.testing.assert_close(model(IDS).logits, wanted)
    assert kernels() == [FUSED, PLAIN]


@pytest.mark.at_most(1)
@pytest.mark.parametrize(
    ("weights", "autocast", "reentrant"),
    [(torch.float32, True, False), (torch.bfloat16, True, True), (torch.bfloat16, False, False)],
)
def test_checkpointing_and_16_bits(model, kernels, weights, autocast, reentrant):
    """Attention gets the dtypes that it got before, and the error against float32 does not grow."""
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    exact = [each.clone() for each in step(model.to(weights).float())]
    attention = torch.nn.functional.scaled_dot_product_attention
    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", wraps=attention) as spy:
        theirs = sweep.change(exact, step(model.to(weights), autocast=autocast))
        with patch(model, backend="triton"):
            assert sweep.change(exact, step(model, autocast=autocast)) < 2 * theirs
    assert len({tuple(x.dtype for x in call.args[:3]) for call in spy.call_args_list}) == 1
    assert kernels() == [FUSED] * 2 + [FUSED, FUSED_BACKWARD] * 2


def test_decoding_takes_the_short_way_and_follows_the_weights(model, kernels):
    def decode():
        cache, logits = None, []
        for token in IDS.split(1, 1)[:3]:
            output = model(token, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            logits.append(output.logits)
        return logits

    with torch.inference_mode():
        wanted = decode()
        with patch(model, backend="triton"), mock.patch.object(_pending, "run", wraps=_pending.run) as long_way:
            torch.testing.assert_close(decode(), wanted)
    assert (kernels(), long_way.call_count) == ([FUSED] * 6, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["qwen", exhaustive("gemma"), exhaustive("olmo")], indirect=True)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_compiles_as_one_graph_that_holds_the_kernel(model, kernels, backend):
    inputs = [IDS, IDS[:, :3]]
    wanted = [step(model, ids=ids) for ids in inputs]
    torch.compiler.reset()
    with patch(model, backend="triton"):
        compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
        assert all(
            sweep.change(each, step(model, compiled, ids)) < 1e-4 for each, ids in zip(wanted, inputs, strict=True)
        )
    assert kernels() == ([FUSED] * 2 + [FUSED_BACKWARD] * 2) * 2


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


class Subclass(torch.nn.Parameter):
    pass


CHANGES = {
    "hook": lambda norm: norm.register_forward_hook(lambda _, __, out: 2 * out),
    "hook outside the compiler": lambda norm: norm.register_forward_hook(torch.compiler.disable(lambda *xs: 2 * xs[2])),
    "pre-hook": lambda norm: norm.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward hook": lambda norm: norm.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    "own forward": lambda norm: setattr(norm, "forward", lambda x: x * norm.weight),
    "other eps": lambda norm: setattr(norm, "variance_epsilon", 0.5),
    "parametrized": lambda norm: torch.nn.utils.parametrize.register_parametrization(norm, "weight", Doubled()),
    "one weight": lambda norm: setattr(norm, "weight", torch.nn.Parameter(norm.weight[:1].detach())),
    "tensor subclass": lambda norm: setattr(norm, "weight", Subclass(norm.weight.detach())),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_norm_that_is_changed_before_or_after_the_patch_runs_by_itself(qwen, kernels, change):
    unpatched = copy.deepcopy(qwen)
    for each in (unpatched, qwen):
        change(each.model.layers[0].self_attn.k_norm)
    with patch(qwen, backend="triton"):
        for each in (unpatched, qwen):
            change(each.model.layers[1].self_attn.q_norm)
        assert sweep.change(step(unpatched), step(qwen)) < 1e-5
    assert kernels() == [PLAIN] * 4


def test_a_norm_across_heads_whose_partner_has_a_hook_runs_by_itself(olmo, kernels):
    CHANGES["hook"](olmo.model.layers[0].self_attn.k_norm)
    wanted = step(olmo)
    with patch(olmo, backend="triton"):
        assert sweep.change(wanted, step(olmo)) < 1e-5
    assert kernels() == [PLAIN, FUSED, FUSED_BACKWARD, PLAIN]


@pytest.mark.parametrize(("shape", "waits"), [((2, 3, -1, 4), True), ((3, 2, -1, 4), False), ((6, 2, 4), False)])
def test_only_a_view_that_cuts_tokens_into_heads_keeps_a_norm_waiting(shape, waits):
    norm, x = Qwen3RMSNorm(8), torch.arange(48.0).view(2, 3, 8)
    found = _pending.deferring(_norm_probe.identify([norm]))(norm, x).view(shape).transpose(1, 2)
    assert torch.equal(found.resolved() if waits else found, norm(x).view(shape).transpose(1, 2))


def test_the_widest_norm_that_waits_is_one_that_the_kernel_takes():
    widest = _norm_probe.MAX_WIDTH
    assert [each.width for each in _norm_probe.identify([Qwen3RMSNorm(widest), Qwen3RMSNorm(widest + 2)])] == [widest]
    assert widest <= min(qk_norm_rules.MAX_WIDTH, qk_norm_rules.MAX_ROW)


def test_global_hooks_and_a_later_change_to_the_class_are_followed(qwen, kernels, monkeypatch):
    unpatched, seen = copy.deepcopy(qwen), []
    with patch(qwen, backend="triton"):
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
            qwen(IDS)
        monkeypatch.setattr(Qwen3RMSNorm, "forward", lambda self, x: x.tanh())
        torch.testing.assert_close(qwen(IDS).logits, unpatched(IDS).logits)
    assert qwen.model.layers[0].self_attn.q_norm in seen
    # With the `kernels` package the rotary function is a module, which a global hook must see too.
    assert kernels() == [PLAIN] * (2 if isinstance(modeling_qwen3.apply_rotary_pos_emb, torch.nn.Module) else 4)


@pytest.mark.parametrize("source", ["", "def (", "edited"])
def test_without_the_running_codes_source_only_the_rotation_is_replaced(qwen, kernels, source):
    if source == "edited":
        source = "".join(linecache.getlines(modeling_qwen3.__file__)).replace("self.scaling,", "1.0,")
    wanted = qwen(IDS).logits
    with mock.patch.object(linecache, "getlines", return_value=[source]):
        handle = patch(qwen, backend="triton")
    with handle:
        torch.testing.assert_close(qwen(IDS).logits, wanted)
    assert kernels() == [PLAIN] * 2


@pytest.mark.jit_trace
def test_jit_tracing_takes_the_originals(qwen):
    qwen.requires_grad_(False)
    with patch(qwen):
        traced = torch.jit.trace(lambda ids: qwen(ids, use_cache=False).logits, IDS)
    torch.testing.assert_close(traced(IDS), qwen(IDS).logits)


@pytest.mark.parametrize(
    ("source", "linked"),
    [
        ("q = self.q_norm(x).transpose(1, 2); v = self.v_proj(x).view(s); q, k = rope(q, k, cos, sin)", True),
        ("if a: q = self.q_norm(x)\nq = q.transpose(1, 2); q = rope(x=q, cos=cos, sin=sin)", True),
        ("q = self.q_norm(x); r = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); v = q; q = rope(q, cos, sin)", False),
        ("q = v = self.q_norm(x); q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); q, k = rope(q, q, cos, sin)", False),
        ("q = self.q_norm(x); q = rope(q, cos.to(q), sin)", False),
        ("q = self.q_norm(x); q = rope(q * 2, cos, sin)", False),
        ("q = self.q_norm(x) * 2; q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x, gate); q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x).transpose(2, 3); q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); q = q.view(*s).transpose(1, 2); q = rope(q, cos, sin)", True),
        ("q = self.q_norm(x); q = q.view(q.shape); q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x).view(x.relu_().shape); q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); q = other(q, cos, sin)", False),
        ("q = self.q_norm(x)\nif a: q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); x += 1; q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); x[0] = 1; q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); v = x.relu_(); q = rope(q, cos, sin)", False),
        ("q = self.q_norm(x); v = self.act(x); q = rope(q, cos, sin)", False),
        ("shared = self.q_norm(x); shared = rope(shared, cos, sin)", False),
    ],
)
def test_a_norm_waits_only_if_nothing_can_tell(source, linked):
    assert len(list(_flow.links(ast.parse(source).body, {"rope"}, {"q"}))) == linked


def test_the_probe_reads_the_maths_whatever_the_callers_modes():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        norms = _norm_probe.identify([Qwen3RMSNorm(8, 1e-5), Gemma3RMSNorm(8), torch.nn.RMSNorm(8, 1e-3)])
    found = [
        (dict(each.settings)[each.eps], each.zero_centered, each.promotes, each.follows_autocast) for each in norms
    ]
    assert found == [(1e-5, False, True, False), (1e-6, True, False, False), (1e-3, False, False, True)]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "forward",
    [
        lambda plain, x, norm: plain(x) * 1.001,
        lambda plain, x, norm: plain(x - x.mean(-1, keepdim=True)),
        lambda plain, x, norm: plain(x * 2),
        lambda plain, x, norm: plain(x.clamp(-100, 100)),
        lambda plain, x, norm: plain(x).float(),
        lambda plain, x, norm: plain(x).detach() + 0 * plain(x),
        lambda plain, x, norm: plain(x) * (1 + norm.training),
        lambda plain, x, norm: 1 / 0,
    ],
)
def test_near_misses_are_refused(forward):
    class Near(Qwen3RMSNorm):
        def forward(self, x):
            return forward(super().forward, x, self)

    assert _norm_probe.identify([Near(8), torch.nn.LayerNorm(8), torch.nn.Identity(), Qwen3RMSNorm((2, 8))]) == ()


@pytest.mark.peers
def test_norms_that_liger_took_are_fused_once_they_have_their_own_forward_back(qwen):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    with mock.patch.dict(vars(modeling_qwen3)):
        apply_liger_kernel_to_qwen3(model=qwen, rope=False, fused_linear_cross_entropy=False)
    with patch(qwen) as handle:
        assert handle.report().count("has its forward replaced on the instance") == 4
    for layer in qwen.model.layers:
        del layer.self_attn.q_norm.forward, layer.self_attn.k_norm.forward
    assert patch(qwen).report().count("is fused with the rotation") == 4


@pytest.mark.slow
def test_a_small_compiled_step_without_gradients_keeps_the_models_own_code(qwen):
    """In bfloat16 the two round differently, which tells them apart."""

    def logits(forward):
        return forward(IDS, use_cache=False).logits

    stock = logits(qwen.bfloat16())
    torch.compiler.reset()
    with patch(qwen):
        compiled = torch.compile(qwen, fullgraph=True, backend="eager")
        assert not torch.equal(logits(compiled), stock)
        with torch.no_grad():
            assert torch.equal(logits(compiled), stock)
            assert not torch.equal(logits(qwen), stock)
