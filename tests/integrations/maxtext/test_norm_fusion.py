"""QK-norm in the rotation's kernel, in MaxText's real attention layer."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks import maxtext_attention
from jax_rope.integrations.maxtext import patch
from tests.backends import noise
from tests.integrations.maxtext.test_patch import KERNEL, Holder, attention, module

pytestmark = pytest.mark.maxtext

FUSED = "is fused with the rotation"
X, POSITIONS = noise(2, 8, 32) / 4, np.tile(np.arange(8, dtype=np.int32) * 3, (2, 1))
LAYERS = {
    "qwen3": {"model_name": "qwen3-0.6b"},
    "zero-centred and gated": {"model_name": "qwen3-next-80b-a3b"},
    "across heads": {"model_name": "olmo3-7b"},
    "no scale": {"qk_norm_with_scale": False},
    "packed projection": {"fused_qkv": True},
    "mrope": {"use_mrope": True},
    "a norm on v, and k as v": {"options": {"use_v_norm": True, "share_kv_projections": True}},
}


def normed(options=(), **settings):
    """A layer whose scales differ from channel to channel, and between q and k."""
    layer = attention(
        {"query_pre_attn_scalar": 0.1, **dict(options)}, use_qk_norm=True, override_model_config=True, **settings
    )
    for seed, norm in enumerate((layer.query_norm, layer.key_norm)):
        if getattr(norm, "scale", None) is not None:
            norm.scale[...] += jax.random.uniform(jax.random.key(seed), norm.scale.shape, minval=-0.5, maxval=0.5)
    return layer


def attend(layer, x):
    return layer(x, x, jnp.asarray(POSITIONS), deterministic=True, model_mode="train")[0]


def step(layer, run=attend):
    """A jitted call that gives the output, and the gradients of the parameters and the input."""
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def loss(parameters, x):
        out = run(nnx.merge(graph, parameters, rest, copy=True), x)
        return jnp.sin(out).sum(), out

    return functools.partial(jax.jit(jax.grad(loss, (0, 1), has_aux=True)), parameters, jnp.asarray(X))


def for_a_gpu(call):
    return call.func.trace(*call.args).lower(lowering_platforms=("cuda",)).as_text()


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        assert ours.dtype == theirs.dtype
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


def verdicts(handle):
    lines = dict(line.split(": ", 1) for line in handle.report().splitlines())
    return [lines[name] for name in ("query_norm", "key_norm")]


@pytest.mark.parametrize("name", LAYERS)
def test_the_fused_layer_matches_forward_and_backward(name):
    layer = normed(**LAYERS[name])
    wanted = step(layer)()
    with patch(layer, backend=KERNEL) as handle:
        assert (handle.patched, handle.skipped, verdicts(handle)) == (["rotary_embedding"], {}, [FUSED] * 2)
        assert_same(step(layer)(), wanted)


def scanned(layer, x):
    return jax.lax.scan(jax.checkpoint(lambda x, _: (attend(nnx.clone(layer), x), None)), x, length=2)[0]


@pytest.mark.parametrize("run", [attend, scanned])
@pytest.mark.parametrize("name", ["qwen3", "zero-centred and gated", "across heads"])
def test_no_norm_is_left_outside_the_kernels(name, run):
    layer = normed(**LAYERS[name])
    assert "stablehlo.rsqrt" in for_a_gpu(step(layer, run))
    with patch(layer):
        lowered = for_a_gpu(step(layer, run))
    assert ("stablehlo.rsqrt" in lowered, lowered.count("@mosaic_gpu_v2")) == (False, 4)


def test_under_scan_and_remat_no_tracer_leaks():
    layer = normed()
    wanted = step(layer, scanned)()
    with patch(layer), jax.checking_leaks():
        assert_same(step(layer, scanned)(), wanted)


def test_a_key_that_other_layers_share():
    def run(layer, x):
        key, value = layer.compute_shared_kv(x, jnp.asarray(POSITIONS))
        return layer(x, x, jnp.asarray(POSITIONS), model_mode="train", shared_key=key, shared_value=value)[0]

    layer = normed()
    wanted = step(layer, run)()
    with patch(layer):
        assert_same(step(layer, run)(), wanted)
        assert "stablehlo.rsqrt" not in for_a_gpu(step(layer, run))


def test_a_norm_called_by_itself_gives_its_own_result_and_keeps_nothing():
    layer, x = normed(), jnp.asarray(noise(2, 8, 4, 128))
    wanted = layer.query_norm(x)
    with patch(layer):
        np.testing.assert_array_equal(layer.query_norm(x), wanted)
        changed = layer.rotary_embedding(layer.query_norm(x) * 2, POSITIONS)
        assert_same(changed, layer.rotary_embedding(wanted * 2, POSITIONS))
        x = weakref.ref(x)
        gc.collect()
        assert x() is None


def test_a_checkpoint_goes_in_and_out_and_undoing_keeps_it():
    layer = normed()
    norm, cls, saved = layer.query_norm, type(layer.query_norm), nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    doubled = jax.tree.map(lambda each: each * 2, saved)
    first, second = patch(layer), patch(layer, backend="xla")
    assert_same(nnx.to_pure_dict(nnx.state(layer, nnx.Param)), saved)
    nnx.update(layer, doubled)
    first.undo()
    assert verdicts(second) == [FUSED] * 2
    second.undo()
    assert (layer.query_norm, type(norm)) == (norm, cls)
    assert_same(nnx.to_pure_dict(nnx.state(layer, nnx.Param)), doubled)


def test_an_abstract_model_is_fused():
    assert verdicts(patch(nnx.eval_shape(lambda: attention(use_qk_norm=True)))) == [FUSED] * 2


@pytest.mark.parametrize(("name", "expected"), [("qwen3", FUSED), ("across heads", "heads that the mesh splits")])
def test_tensor_parallelism(name, expected):
    layer = normed(**LAYERS[name], tensor_ranks=2)

    def run():
        """Heads are split by MaxText's rules, and so are the scales, along their one dimension."""
        with jax.set_mesh(layer.mesh), nnx.logical_axis_rules(layer.config.logical_axis_rules):
            call = step(layer)
            return call.func(
                *jax.tree.map(lambda x: jax.device_put(x, jax.P("tensor" if x.ndim == 1 else None)), call.args)
            )

    wanted = run()
    with patch(layer) as handle:
        assert all(expected in verdict for verdict in verdicts(handle))
        assert_same(run(), wanted)


@pytest.mark.parametrize(
    ("setting", "value"), [("scale_offset", 0.5), ("parameter_memory_host_offload", True), ("shard_mode", "explicit")]
)
def test_a_setting_that_changes_after_the_patch_is_seen(setting, value):
    layer = normed()
    stock = nnx.clone(layer)
    with patch(layer) as handle:
        for each in (layer, stock):
            setattr(each.key_norm, setting, value)
        query, key = verdicts(handle)
        assert (query, key.startswith("is not fused"), setting in key) == (FUSED, True, True)
        assert_same(step(layer)(), step(stock)())
        assert "stablehlo.rsqrt" in for_a_gpu(step(layer))


def test_the_report_says_why_a_norm_is_not_fused(monkeypatch):
    from maxtext.layers.attentions import Attention
    from maxtext.layers.normalizations import RMSNorm

    class OwnNorm(RMSNorm): ...

    class OwnAttention(Attention):
        def __call__(self, x): ...

    layers = {name: normed() for name in ("norm", "attention", "rotary")}
    layers["nope"] = normed({"is_nope_layer": True})
    layers["llama4"] = normed(model_name="llama4-17b-16e")
    layers["norm"].key_norm = OwnNorm(128, rngs=nnx.Rngs(0))
    object.__setattr__(layers["attention"], "__class__", OwnAttention)
    layers["rotary"].rotary_embedding = module("llama", min_timescale=2)
    assert set(patch(Holder(**layers)).report().splitlines()) >= {
        f"norm.query_norm: {FUSED}",
        "norm.key_norm: is not fused: OwnNorm is not MaxText's RMSNorm or GlobalRMSNorm",
        "attention.key_norm: is not fused: OwnAttention does not run the __call__ of MaxText's Attention",
        "rotary.key_norm: is not fused: the layer's rotary module is left as it was",
        "nope.key_norm: is not fused: the layer does not rotate",
        "llama4: QK-norm is not fused: it comes after the rotation",
    }
    monkeypatch.setattr(RMSNorm, "__call__", lambda self, x, out_sharding=None: x)
    assert verdicts(patch(normed())) == ["is not fused: other code has replaced RMSNorm.__call__"] * 2


@pytest.mark.parametrize("model", ["qwen3-8b", "llama3.1-8b", "olmo3-7b"])
def test_the_benchmark_at_a_tiny_size_in_bfloat16(model):
    tiny = {"base_emb_dim": 128, "base_num_query_heads": 4, "base_num_kv_heads": 2, "attention": "dot_product"}
    calls = maxtext_attention.contenders(model, 1, 8, "auto", **tiny)
    assert {name: for_a_gpu(call).count("@mosaic_gpu_v2") for name, call in calls.items()} == {"stock": 0, "patched": 4}
    assert "stablehlo.rsqrt" not in for_a_gpu(calls["patched"])
