"""The plugin against SGLang's own layers, which write to SGLang's pool and attend with its Triton kernels."""

import importlib
import importlib.metadata
import re
import sys
from unittest import mock

import pytest
import torch

from tests.integrations.plugins.common import CHANGES, RULES, STEPS, assert_alike
from tests.integrations.replacing import dropped, replaced
from tests.machine import run

pytestmark = pytest.mark.sglang

MODELS = {
    "qwen3": {"family": "qwen3"},
    "qwen3 with yarn and a bias": {"family": "qwen3", "rope_scaling": RULES["yarn"], "attention_bias": True},
    "qwen3 with chunked axes": {"family": "qwen3", "rope_scaling": RULES["mrope"] | {"mrope_interleaved": False}},
    "qwen3-moe": {"family": "qwen3_moe"},
    "qwen3-vl": {"family": "qwen3", "rope_scaling": RULES["mrope"]},
    "qwen3-vl with yarn": {"family": "qwen3", "rope_scaling": RULES["mrope"] | RULES["yarn"]},
    "qwen3-vl-moe": {"family": "qwen3_moe", "rope_scaling": RULES["mrope"]},
    "mistral": {"family": "llama"},
    "llama 3": {"family": "llama", "rope_scaling": RULES["llama3"]},
    "llama with linear scaling": {"family": "llama", "rope_scaling": RULES["linear"]},
    "llama with dynamic NTK": {"family": "llama", "rope_scaling": RULES["dynamic"]},
    "llama with adjacent pairs": {"family": "llama", "rope_is_neox_style": False},
}


@pytest.fixture(scope="module")
def started(environment):
    host = importlib.import_module("tests.integrations.plugins.sglang_host")
    return host, host.start(environment)


@pytest.fixture
def serve(started):
    host, config = started
    return lambda family="qwen3", **options: host.Served(config, family, **options)


@torch.no_grad()
def attend(served, steps=STEPS, padding=0):
    axes, dtype, outs = hasattr(served.layer.rotary_emb, "mrope_section"), served.layer.o_proj.weight.dtype, []
    for step in steps:
        with served.running():
            out = served.forward(
                step.positions(axes, padding), step.hidden(dtype, padding), served.batch(step, padding)
            )
        outs.append(out)
    return torch.cat(outs)


def assert_caches_alike(ours, theirs, first=0):
    assert not any(cache.float().any() for cache in ours.pool.get_kv_buffer(0))
    for mine, other in zip(ours.pool.get_kv_buffer(1), theirs.pool.get_kv_buffer(1), strict=True):
        assert_alike(mine[first:], other[first:])


@pytest.mark.parametrize("model", MODELS)
def test_outputs_and_caches_are_sglangs(serve, model, writes, log):
    theirs, ours = (serve(**MODELS[model], plugin=plugin) for plugin in (False, True))
    assert_alike(attend(ours), attend(theirs))
    assert_caches_alike(ours, theirs)
    assert len(writes) == len(STEPS)
    assert log == [f"rope-kernels runs the norm, rotation and cache write of {type(ours.layer).__name__}"]


def test_an_eagle_draft_is_fused_too(started, writes, log):
    host, config = started
    theirs, ours, attention = host.Drafting(config), host.Drafting(config), host.LAYERS["llama"]
    with mock.patch.object(attention, "forward", attention.forward.__wrapped__):
        wanted = torch.cat([theirs.draft(step) for step in STEPS])
    assert not writes
    assert_alike(torch.cat([ours.draft(step) for step in STEPS]), wanted)
    for layer in range(2):
        assert_alike(*(torch.stack(each.pool.get_kv_buffer(layer)) for each in (ours, theirs)))
    assert len(writes) == 2 * len(STEPS)
    assert log == ["rope-kernels runs the norm, rotation and cache write of LlamaAttention"]


@pytest.mark.parametrize("layout", ["nhd", "hnd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("scaled", [False, True])
def test_each_pool(serve, layout, dtype, scaled, writes):
    """A checkpoint's scales count only if the pool has 8 bits."""
    theirs, ours = (serve(plugin=plugin, pool={"kv_cache_layout": layout, "dtype": dtype}) for plugin in (False, True))
    for backend in (theirs.backend, ours.backend) if layout == "hnd" else ():
        # SGLang's Triton attention cannot read this layout, so q takes the place of its result.
        backend.extend_attention_fwd = backend.decode_attention_fwd = lambda q, k, v, out, *_, **__: out.copy_(q)
    for attn in (theirs.layer.attn, ours.layer.attn) if scaled else ():
        attn.k_scale, attn.v_scale = torch.tensor(0.03), torch.tensor(0.07)
        attn.k_scale_float, attn.v_scale_float = attn.k_scale.item(), attn.v_scale.item()
    assert_alike(attend(ours), attend(theirs))
    assert_caches_alike(ours, theirs)
    assert len(writes) == len(STEPS)


def test_float16(serve, writes):
    theirs, ours = (serve(plugin=plugin, dtype=torch.float16) for plugin in (False, True))
    assert_alike(attend(ours), attend(theirs))
    assert_caches_alike(ours, theirs)
    assert writes


def test_a_bfloat16_cache(serve):
    """Triton's interpreter cannot multiply these, so attention's result means nothing."""
    theirs, ours = (serve(plugin=plugin, dtype=torch.bfloat16) for plugin in (False, True))
    attend(theirs, STEPS[:1]), attend(ours, STEPS[:1])
    assert_caches_alike(ours, theirs)


def test_padding_stores_nothing(serve):
    theirs, ours = (serve(plugin=plugin) for plugin in (False, True))
    assert_alike(attend(ours, STEPS[:2], padding=3), attend(theirs, STEPS[:2], padding=3))
    assert_caches_alike(ours, theirs, first=1)
    assert not any(cache[0].any() for cache in ours.pool.get_kv_buffer(1))


def test_a_batch_with_no_tokens_stays_with_sglang(serve, writes):
    served, step = serve("qwen3_moe"), STEPS[2]
    with served.running():
        out = served.forward(step.positions()[:0], step.hidden()[:0], served.batch(step))
    assert (len(out), writes) == (0, [])


@pytest.mark.parametrize("model", ["qwen3-vl", "mistral"])
def test_under_torch_compile(serve, model, writes, log):
    """The compiler cannot trace Triton's interpreter, so attention runs outside it. All before that is one graph."""
    theirs, ours = (serve(**MODELS[model], plugin=plugin) for plugin in (False, True))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._inductor.compile(graph, inputs)

    torch.compiler.reset()
    ours.forward = torch.compile(ours.layer, backend=backend)
    assert_alike(attend(ours), attend(theirs))
    assert_caches_alike(ours, theirs)
    assert (len(writes), len(log)) == (len(STEPS), 1)
    assert "linear" in graphs[0]
    assert "sglang_write" in graphs[0]


def _sliding(serve, **options):
    return serve("qwen3_moe", sliding_window_size=8, backend="torch_native", **options)


def _bidirectional(serve, **options):
    from sglang.srt.layers.radix_attention import AttentionType

    served = serve(**options)
    served.layer.attn.attn_type = AttentionType.ENCODER_ONLY
    return served


def _other_pool(serve, **options):
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    return serve(pool={"class": type("OtherPool", (MHATokenToKVPool,), {})}, **options)


def _subclass(serve, **options):
    served = serve(**options)
    served.layer.__class__ = type("OtherAttention", (type(served.layer),), {})
    return served


def _other_eps(serve, **options):
    served = serve(**options)
    served.layer.k_norm.variance_epsilon = 0.1
    return served


LEFT = {
    "it has a sliding window": _sliding,
    "it is no causal decoder": _bidirectional,
    "its cache is kept by OtherPool": _other_pool,
    "its cache is neither": lambda serve, **options: serve(pool={"dtype": torch.float16}, **options),
    "it is a subclass": _subclass,
    "q_norm and k_norm differ in eps": _other_eps,
    "its backend, TorchNativeAttnBackend": lambda serve, **options: serve(backend="torch_native", **options),
    "it rotates with Phi3LongRoPE": lambda serve, **options: serve(rope_scaling=RULES["longrope"], **options),
}


def assert_left(ours, theirs, log, writes, reason):
    assert torch.equal(attend(ours, STEPS[:2]), attend(theirs, STEPS[:2]))
    assert (len(log), writes) == (1, [])
    assert log[0].startswith(f"rope-kernels leaves {type(ours.layer).__name__} to SGLang: {reason}")


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_understood_stays_with_sglang(serve, reason, log, writes):
    assert_left(LEFT[reason](serve), LEFT[reason](serve, plugin=False), log, writes, reason)


def test_context_parallelism_stays_with_sglang(serve, log, writes):
    from sglang.srt.runtime_context import get_parallel

    ours, theirs = serve(), serve(plugin=False)
    with get_parallel().override(dcp_enabled=True):
        assert_left(ours, theirs, log, writes, "context parallelism is on")


def test_deterministic_inference_stays_with_sglang(serve, log, writes):
    from sglang.srt.runtime_context import get_exec

    ours, theirs = serve(), serve(plugin=False)
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        assert_left(ours, theirs, log, writes, "deterministic inference is on")


@pytest.fixture
def hooked(started, monkeypatch):
    """Calls the entry point again, and returns the targets that it registers."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    def hooked():
        targets = []
        monkeypatch.setattr(HookRegistry, "register", lambda target, *_: targets.append(target.split(".")[-2]))
        importlib.metadata.entry_points(group="sglang.srt.plugins")["rope_kernels"].load()()
        return targets

    return hooked


def test_another_version_gets_no_hook(hooked, log, monkeypatch):
    monkeypatch.setattr("sglang.__version__", "1.1.0")
    assert hooked() == []
    assert log == ["rope-kernels leaves all to SGLang: the plugin is for 1.0, and this is 1.1.0"]


def test_another_signature_gets_no_hook(hooked, log, monkeypatch):
    monkeypatch.setattr("sglang.srt.models.llama.LlamaAttention.forward", lambda self, hidden_states, batch: None)
    assert hooked() == ["Qwen3Attention", "Qwen3MoeAttention"]
    assert log == ["rope-kernels leaves llama.LlamaAttention to SGLang: its forward has another signature"]


def test_without_the_setting_sglang_loads_only_the_entry_point(environment):
    code = "import sys, sglang.srt.plugins as plugins; plugins.load_plugins(); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code, without=["ROPE_KERNELS_PLUGIN"]).split())
    assert loaded & {"_rope_kernels_plugins", "torch_rope", "shared_specs"} == {"_rope_kernels_plugins"}


REPLACED = {
    "Qwen3Attention.forward_prepare_native": "sglang.srt.models.qwen3",
    "RMSNorm.forward": "sglang.srt.layers.layernorm",
    "RotaryEmbedding.forward": "sglang.srt.layers.rotary_embedding.base",
    "RadixAttention.forward": "sglang.srt.layers.radix_attention",
    "MHATokenToKVPool.set_kv_buffer": "sglang.srt.mem_cache.memory_pool",
}


def _place(label):
    cls, name = label.split(".")
    return getattr(importlib.import_module(REPLACED[label]), cls), name


@pytest.mark.parametrize("label", REPLACED)
def test_a_replacement_runs_until_it_is_undone(serve, label, log, writes):
    ours, theirs = serve(), serve(plugin=False)
    with replaced(*_place(label)):
        assert_left(ours, theirs, log, writes, f"other code has replaced {label}")
    assert_alike(attend(ours, STEPS[:1]), attend(theirs, STEPS[:1]))
    assert writes


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_part_that_changes_later_runs_by_itself(serve, change, log, writes):
    ours, theirs = serve(), serve(plugin=False)
    with change(theirs.layer):
        wanted = attend(theirs, STEPS[:1])
    with change(ours.layer):
        assert torch.equal(attend(ours, STEPS[:1]), wanted)
    assert (len(log), writes) == (1, [])


def test_another_plugins_hook_inside_ours_runs(serve, log, writes):
    from sglang.srt.plugins.hook_registry import HookType, _wrap_fn

    from torch_rope.integrations.sglang import _attention

    ours, theirs = serve(), serve(plugin=False)
    inner = _wrap_fn(theirs.forward.__func__, lambda result, *_: result / 2, HookType.AFTER)
    theirs.forward = inner.__get__(theirs.layer)
    ours.forward = _wrap_fn(inner, _attention.forward, HookType.AROUND).__get__(ours.layer)
    assert_left(ours, theirs, log, writes, "other code has replaced or hooked its forward")


def test_compiled_code_follows_a_replacement(serve, writes):
    ours, theirs = serve(), serve(plugin=False)
    torch.compiler.reset()
    ours.forward = torch.compile(ours.layer, backend="eager")
    attend(ours, STEPS[2:])
    with replaced(*_place("RMSNorm.forward")):
        assert_alike(attend(ours, STEPS[2:]), attend(theirs, STEPS[2:]))
    assert len(writes) == 1


@pytest.mark.parametrize("model", ["qwen3", "qwen3-vl-moe", "mistral"])
def test_no_function_of_sglangs_layers_is_dropped(serve, model):
    theirs, ours = (serve(**MODELS[model], plugin=plugin) for plugin in (False, True))
    found = dropped("sglang", lambda: attend(theirs, STEPS[2:]), lambda: attend(ours, STEPS[2:]), only_skipped=True)
    # What is left checks or passes on the arguments of a step, and computes nothing.
    assert not [name for name in found if not re.search("(?i)loc|check|detect|can_|reshape", name)]
