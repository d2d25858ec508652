"""The plugin against vLLM's own models, which write their caches and attend with vLLM's Triton kernels."""

import contextlib
import importlib
import importlib.metadata
import re
import sys

import pytest
import torch

from tests.integrations.plugins.common import CHANGES, CONFIG, KV_HEADS, RULES, STEPS, WIDTH, assert_alike
from tests.integrations.replacing import dropped, replaced
from tests.machine import run

pytestmark = pytest.mark.vllm


def _config(architecture, model_type, rope=None, **more):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | (rope or {})}
    return CONFIG | {"architectures": [architecture], "model_type": model_type} | rope | more


def _with_vision(architecture, model_type, **more):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
    text = _config(architecture, f"{model_type}_text", RULES["mrope"], **more)
    vision |= {"deepstack_visual_indexes": [0]}
    return {"architectures": [architecture], "model_type": model_type, "text_config": text, "vision_config": vision}


EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32, "norm_topk_prob": True}
QWEN3 = _config("Qwen3ForCausalLM", "qwen3")
MISTRAL = _config("MistralForCausalLM", "mistral", sliding_window=None)
# vLLM builds the Qwen2 inside these from its Qwen3, which it takes from the registry.
SPEECH = {
    "architectures": ["Qwen2AudioForConditionalGeneration"],
    "model_type": "qwen2_audio",
    "text_config": _config("Qwen2ForCausalLM", "qwen2"),
    "audio_config": {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 32},
}
VISION = _with_vision("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl")
VISION["text_config"]["rope_parameters"]["mrope_interleaved"] = False
MODELS = {
    "a speech wrapper": SPEECH,
    "a vision wrapper": VISION,
    "qwen3": QWEN3,
    "qwen3 with yarn and a bias": _config("Qwen3ForCausalLM", "qwen3", RULES["yarn"], attention_bias=True),
    "qwen3 with chunked axes": _config("Qwen3ForCausalLM", "qwen3", RULES["mrope"] | {"mrope_interleaved": False}),
    "qwen3 with no norm": QWEN3 | {"qk_norm": False},
    "qwen3-moe": _config("Qwen3MoeForCausalLM", "qwen3_moe", **EXPERTS),
    "qwen3-vl": _with_vision("Qwen3VLForConditionalGeneration", "qwen3_vl"),
    "qwen3-vl-moe": _with_vision("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", **EXPERTS),
    "mistral": MISTRAL,
    "mistral with llama 3's rule": _config("MistralForCausalLM", "mistral", RULES["llama3"], sliding_window=None),
    "mistral with linear scaling": _config("MistralForCausalLM", "mistral", RULES["linear"], sliding_window=None),
    "ministral 3 with dynamic NTK": _config("Ministral3ForCausalLM", "mistral", RULES["dynamic"], sliding_window=None),
    "mistral with half of a head": MISTRAL | {"partial_rotary_factor": 0.5},
}


@pytest.fixture(scope="module")
def host(environment):
    host = importlib.import_module("tests.integrations.plugins.vllm_host")
    host.start(environment)
    return host


@pytest.fixture
def serve(host, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))  # vLLM's write picks a tile by it.

    def serve(hf_config=QWEN3, plugin=True, change=None, **arguments):
        config = host.configure(tmp_path, hf_config, **arguments)
        if change:
            change(config)
        return host.Served(config, plugin)

    return serve


@torch.inference_mode()
def attend(served, steps=STEPS, padding=0, slots_for=lambda step: step.slots()):
    """The second layer's output at each step."""
    model, outs = served.config.model_config, []
    for step in steps:
        with served.running(step, slots_for(step)):
            out = served.layers[1](step.positions(model.uses_mrope, padding), step.hidden(model.dtype, padding))
        outs.append(out[: sum(step.new)])
    return torch.cat(outs)


def assert_caches_alike(ours, theirs):
    assert not ours.caches[ours.names[0]].any()
    assert_alike(ours.caches[ours.names[1]], theirs.caches[ours.names[1]])


@pytest.mark.parametrize("model", MODELS)
def test_outputs_and_caches_are_vllms(serve, model, writes, log):
    theirs, ours = (serve(MODELS[model], plugin).allocate() for plugin in (False, True))
    assert_alike(attend(ours), attend(theirs))
    assert_caches_alike(ours, theirs)
    assert len(writes) == len(STEPS)
    assert log == ["rope-kernels runs the norm, rotation and cache write of 2 attention layers"]
    assert list(ours.model.state_dict()) == list(theirs.model.state_dict())


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_physical_order(serve, layout, writes):
    theirs, ours = (serve(plugin=plugin, dtype="float16").allocate(layout) for plugin in (False, True))
    assert_alike(attend(ours, STEPS[:1]), attend(theirs, STEPS[:1]))
    assert_caches_alike(ours, theirs)
    assert writes


def test_a_bfloat16_cache(serve):
    """Triton's interpreter cannot multiply these, so attention's result means nothing."""
    theirs, ours = (serve(plugin=plugin, dtype="bfloat16").allocate() for plugin in (False, True))
    attend(theirs, STEPS[:1]), attend(ours, STEPS[:1])
    assert_caches_alike(ours, theirs)


def _scaled(served, k_scale, v_scale):
    attn = served.layers[1].attn
    attn._k_scale, attn._v_scale, attn._q_scale = torch.tensor(k_scale), torch.tensor(v_scale), torch.tensor(0.25)
    return served.allocate()


@pytest.fixture
def rounding(monkeypatch):
    """Triton's interpreter drops the carry when it rounds to fp8, and so has vLLM's kernel store 1.97 as 1."""
    from triton.language import float8e4nv, float32
    from triton.runtime import interpreter

    def convert(values, source, target, mode, original=interpreter._convert_float):
        if (source, target) != (float32, float8e4nv):
            return original(values, source, target, mode)
        return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.mark.usefixtures("rounding")
@pytest.mark.parametrize("fp8_q", [False, True])
def test_an_fp8_cache(serve, fp8_q, writes, monkeypatch):
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    def attention(*, q, original=triton_attn.unified_attention, **options):
        dtypes.add(q.dtype)
        return original(q=q, **options)

    dtypes = set()
    monkeypatch.setattr(triton_attn, "unified_attention", attention)
    # True on an NVIDIA GPU.
    monkeypatch.setattr(TritonAttentionImpl, "supports_quant_query_input", property(lambda _: fp8_q, lambda *_: None))
    theirs, ours = (_scaled(serve(plugin=plugin, kv_cache_dtype="fp8"), 0.03, 0.07) for plugin in (False, True))
    assert_alike(attend(ours), attend(theirs))
    assert_caches_alike(ours, theirs)
    assert (dtypes, len(writes)) == ({torch.float8_e4m3fn if fp8_q else torch.float32}, len(STEPS))


def test_a_scale_for_each_head(serve):
    """vLLM writes these only in CUDA, so the comparison is with its unquantised cache."""
    scales = torch.tensor([[0.03, 0.5], [2.0, 0.07]])
    theirs, ours = serve(plugin=False).allocate(), _scaled(serve(kv_cache_dtype="fp8"), *scales.tolist())
    attend(theirs, STEPS[:1]), attend(ours, STEPS[:1])
    divisors = scales.T.repeat_interleave(WIDTH, 1).view(KV_HEADS, 1, -1)
    wanted = (theirs.caches[ours.names[1]] / divisors).to(torch.float8_e4m3fn)
    assert_alike(ours.caches[ours.names[1]].view(wanted.dtype), wanted)


@pytest.mark.parametrize("marked", [0, 1, 3])
def test_padding_is_not_stored(serve, marked):
    """Of three padding tokens, some have slot -1, and the vector ends before the rest."""
    theirs, ours = (serve(plugin=plugin).allocate() for plugin in (False, True))
    options = {"padding": 3, "slots_for": lambda step: torch.nn.functional.pad(step.slots(), (0, marked), value=-1)}
    assert_alike(attend(ours, STEPS[:1], **options), attend(theirs, STEPS[:1], **options))
    assert_caches_alike(ours, theirs)


def test_with_no_slots_q_attends_to_the_cache_as_it_is(serve):
    theirs, ours = (serve(plugin=plugin).allocate() for plugin in (False, True))
    attend(theirs, STEPS[:1]), attend(ours, STEPS[:1])
    assert_alike(*(attend(each, STEPS[1:2], slots_for=lambda _: None) for each in (ours, theirs)))
    assert_caches_alike(ours, theirs)


@pytest.mark.parametrize(
    ("backend", "cache"), [("TRITON_ATTN", "auto"), ("TRITON_ATTN", "fp8"), ("FLASH_ATTN", "auto")]
)
def test_a_profiling_run_needs_no_cache(serve, backend, cache, writes, monkeypatch):
    served = serve(attention_backend=backend, kv_cache_dtype=cache, dtype="bfloat16")
    served.layers[1].attn.impl.vllm_flash_attn_version = 3  # Without a GPU, FlashAttention finds none.
    with torch.inference_mode(), served.profiling():
        out = served.layers[1](STEPS[0].positions(), hidden := STEPS[0].hidden(torch.bfloat16))
    assert (out.shape, len(writes)) == (hidden.shape, 1)


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER"])
def test_the_gpu_backends_say_that_they_need_no_k_and_v(host, backend):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from torch_rope.integrations.vllm._attention import _BACKENDS

    found = AttentionBackendEnum[backend].get_class()
    assert found.supports_kv_cache_update_bypass
    assert not found.forward_includes_kv_cache_update
    assert found.get_impl_cls().__name__ in _BACKENDS


@torch.inference_mode()
def run_model(served):
    """As vLLM does: first with no cache, which is when it compiles, and then with new slots and sizes."""
    axes, outs = served.config.model_config.uses_mrope, []
    with served.current(), served.profiling():
        served.model(None, STEPS[0].positions(axes, 4), inputs_embeds=STEPS[0].hidden(padding=4))
    served.allocate()
    for step in STEPS:
        with served.running(step, step.slots()):
            outs.append(served.model(None, step.positions(axes), inputs_embeds=step.hidden()))
    return torch.cat(outs)


@pytest.mark.parametrize("model", ["qwen3", "qwen3-vl"])
def test_under_vllms_compiler_and_its_disk_cache(serve, model, writes, monkeypatch, tmp_path):
    """Without the plugin, with it, and then each from the disk."""
    from vllm.compilation.counter import compilation_counter
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

    # This pass rewrites calls of vLLM's CUDA kernels, and cannot run unless they are loaded.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)
    results, piecewise = [], {"mode": 3, "cudagraph_mode": "NONE", "compile_sizes": []}
    for plugin, stored in [(False, False), (True, False), (False, True), (True, True)]:
        served = serve(MODELS[model], plugin, enforce_eager=False, compilation_config=piecewise)
        with monkeypatch.context() as patch, compilation_counter.expect(num_aot_artifacts_loaded=stored):
            patch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
            torch.compiler.reset(), writes.clear()
            results.append([run_model(served), *served.caches.values()])
        assert len(writes) == plugin * 2 * (1 + len(STEPS))
    for result in results[1:]:
        for ours, theirs in zip(result, results[0], strict=True):
            assert_alike(ours, theirs)


LEFT = {
    "it has a sliding window": {"hf_config": MISTRAL | {"sliding_window": 8}},
    "it scales q by its position": {
        "hf_config": MISTRAL | {"llama_4_scaling": {"original_max_position_embeddings": 4, "beta": 0.1}}
    },
    "it rotates with Phi3LongRoPEScaledRotaryEmbedding": {
        "hf_config": _config("Qwen3ForCausalLM", "qwen3", RULES["longrope"])
    },
    "it is no decoder": {"hf_config": QWEN3 | {"is_causal": False}},
    "its cache is fp8_per_token_head": {"kv_cache_dtype": "fp8_per_token_head"},
    "its cache is fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "its backend, FlexAttentionImpl": {"attention_backend": "FLEX_ATTENTION"},
    "context parallelism is on": {"change": lambda it: setattr(it.parallel_config, "decode_context_parallel_size", 2)},
}


def assert_left(served, log, reason, layers=2):
    assert log[0].startswith(f"rope-kernels leaves {layers} attention layers to vLLM: {reason}")
    assert len(log) == 1 + (layers < 2)
    assert served.layers[1].forward.__func__ is type(served.layers[1]).forward


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_understood_stays_with_vllm(serve, reason, log):
    assert_left(serve(**LEFT[reason]), log, reason)


def test_batch_invariance_stays_with_vllm(serve, log, monkeypatch):
    assert_left(serve(change=lambda _: monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")), log, "batch invariance")


def test_a_device_without_the_kernel_stays_with_vllm(serve, log):
    served = serve(change=lambda config: setattr(config.device_config, "device", torch.device("xpu")))
    assert_left(served, log, "the kernel needs an NVIDIA GPU")


def test_a_layer_that_shares_a_cache_stays_with_vllm(serve, log, monkeypatch):
    from vllm.model_executor.models import qwen3

    def sharing(*args, prefix, attention=qwen3.Attention, **options):
        target = prefix.replace(".1.", ".0.") if ".1." in prefix else None
        return attention(*args, prefix=prefix, kv_sharing_target_layer_name=target, **options)

    monkeypatch.setattr(qwen3, "Attention", sharing)
    assert_left(serve(), log, "it shares another layer's cache", layers=1)


def test_another_signature_stays_with_vllm(serve, log, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3Attention

    monkeypatch.setattr(Qwen3Attention, "forward", lambda self, positions, hidden_states, mask=None: None)
    assert_left(serve(), log, "Qwen3Attention.forward has another signature")


@pytest.fixture
def registry(host, monkeypatch):
    """vLLM's, with its own Qwen3 back in it, and the function that it would call."""
    from vllm import ModelRegistry

    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("Qwen3ForCausalLM", "vllm.model_executor.models.qwen3:Qwen3ForCausalLM")
    return ModelRegistry, importlib.metadata.entry_points(group="vllm.general_plugins")["rope_kernels"].load()


@pytest.mark.parametrize("version", ["0.35.1", "0.37.0", "0.36.1rc1.dev5+gabc"])
def test_another_version_keeps_its_models(registry, version, log, monkeypatch):
    models, register = registry
    before = dict(models.models)
    monkeypatch.setattr("vllm.__version__", version)
    register()
    assert models.models == before
    assert log == [f"rope-kernels leaves all to vLLM: the plugin is for 0.36, and this is {version}"]


def test_a_wrappers_own_compiled_code_is_kept_apart_too(registry, serve, monkeypatch):
    """The config of the wrapper is not that of the model inside it, which the plugin marks."""
    from vllm import envs
    from vllm.compilation.caching import aot_compile_hash_factors

    monkeypatch.delitem(envs.environment_variables, "ROPE_KERNELS_PLUGIN")
    config = serve(SPEECH, plugin=False).config
    without = aot_compile_hash_factors(config)
    assert aot_compile_hash_factors(config) == without
    registry[1]()
    assert aot_compile_hash_factors(config) != without


def test_another_plugins_model_is_kept(registry, log):
    models, register = registry
    models.register_model("Qwen3ForCausalLM", "elsewhere:Model")
    register()
    assert models.models["Qwen3ForCausalLM"].module_name == "elsewhere"
    assert log == ["rope-kernels leaves Qwen3ForCausalLM to vLLM: another plugin has registered it"]


def test_without_the_setting_vllm_loads_only_the_entry_point(environment):
    code = "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code, without=["ROPE_KERNELS_PLUGIN"]).split())
    assert loaded & {"_rope_kernels_plugins", "torch_rope", "shared_specs"} == {"_rope_kernels_plugins"}


REPLACED = {
    "Qwen3Attention.forward": "vllm.model_executor.models.qwen3",
    "RMSNorm.forward": "vllm.model_executor.layers.layernorm",
    "RotaryEmbedding.forward": "vllm.model_executor.layers.rotary_embedding.base",
    "Attention.forward": "vllm.model_executor.layers.attention.attention",
}


@pytest.mark.parametrize("label", REPLACED)
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_a_replacement_runs_until_it_is_undone(serve, label, before, log, writes):
    cls, name = label.split(".")
    place = getattr(importlib.import_module(REPLACED[label]), cls), name
    with replaced(*place) if before else contextlib.nullcontext():
        theirs, ours = (serve(plugin=plugin).allocate() for plugin in (False, True))
    with replaced(*place):
        assert torch.equal(attend(ours, STEPS[:1]), attend(theirs, STEPS[:1]))
    assert (log[1:], writes) == ([f"rope-kernels leaves Qwen3Attention to vLLM: other code has replaced {label}"], [])
    assert_alike(attend(ours, STEPS[:1]), attend(theirs, STEPS[:1]))
    assert writes


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_part_that_changes_later_runs_by_itself(serve, change, log, writes):
    theirs, ours = (serve(plugin=plugin).allocate() for plugin in (False, True))
    with change(theirs.layers[1]):
        wanted = attend(theirs, STEPS[:1])
    with change(ours.layers[1]):
        assert torch.equal(attend(ours, STEPS[:1]), wanted)
    assert (len(log), writes) == (2, [])


def test_another_store_gets_the_rotated_keys_even_after_compiling(serve, writes):
    theirs, ours = (serve(plugin=plugin).allocate() for plugin in (False, True))
    torch.compiler.reset()
    ours.layers[1].compile(fullgraph=True, backend="eager")
    attend(ours, STEPS[:1])

    def halving(store):
        return lambda impl, layer, k, v, *rest: store(impl, layer, k / 2, v / 2, *rest)

    with replaced(type(ours.layers[1].attn.impl), "do_kv_cache_update", halving):
        assert_alike(attend(ours, STEPS[:1]), attend(theirs, STEPS[:1]))
    assert_caches_alike(ours, theirs)
    assert len(writes) == 2


@pytest.mark.parametrize("model", ["qwen3", "qwen3-vl", "mistral"])
def test_no_function_of_vllms_layers_is_dropped(serve, model):
    theirs, ours = (serve(MODELS[model], plugin).allocate() for plugin in (False, True))
    found = dropped("vllm", lambda: attend(theirs, STEPS[2:]), lambda: attend(ours, STEPS[2:]), only_skipped=True)
    # What is left picks a kernel or logs its choice, and computes nothing.
    assert not [name for name in found if not re.search(r"^IrOp|^logger|\._?is_", name)]
