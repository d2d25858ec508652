"""What `qkv.split` lowers to, and `Tables` and `QkNorm` as pytrees."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_rope
from shared_specs import QkNorm, RopeSpec, Tables, reference
from tests.backends import noise
from tests.covering import covering
from tests.machine import GPU
from tests.runtime.jax_side import meshes
from tests.runtime.jax_side.fused import assert_close
from tests.runtime.jax_side.test_core import lower_for_cuda


@pytest.mark.mosaic
@covering(
    norm=["none", "per head", "across"],
    heads=[(32, 8), (40, 40), (7, 1)],
    layout=["bshd", "sbhd"],
    tables=[False, True],
)
def test_one_kernel_each_way_and_nothing_else_touches_the_data(norm, heads, layout, tables):
    def both_ways(packed, weights, angles):
        def split(packed, weights):
            given = None if norm == "none" else QkNorm(*weights, across_heads=norm == "across")
            by = (Tables.from_angles(angles, rotary_dim=128), None) if tables else (RopeSpec(128), np.arange(999))
            options = {"heads": heads[0], "kv_heads": heads[1], "order": "blocked" if norm == "across" else "grouped"}
            return jax_rope.qkv.split(packed, *by, norm=given, layout=layout, backend="pallas", **options)

        outs, back = jax.vjp(split, packed, weights)
        return outs, back(outs)

    packed = jax.ShapeDtypeStruct((999, 999, (heads[0] + 2 * heads[1]) * 128), jnp.bfloat16)
    weights = [noise(128 * (count if norm == "across" else 1)) for count in heads]
    text = lower_for_cuda(both_ways, packed, weights, noise(999, 64))
    assert text.count("@mosaic_gpu_v2") == 2
    assert not re.search(r"stablehlo\.(slice|pad|concatenate|add|transpose) .*xbf16>", text)


def test_tables_and_norms_cross_jit_vmap_and_grad():
    packed, angles, weights = noise(1, 3, 32), noise(2, 3, 4), noise(2, 8, seed=1)

    def split(on, tables, norm):
        return on.qkv.split(packed, tables, heads=2, kv_heads=1, norm=norm)

    def values(angles, weight):
        return Tables.from_angles(angles, rotary_dim=8, pairing="adjacent"), QkNorm(weight, None, eps=0.25)

    mapped = jax.jit(jax.vmap(functools.partial(split, jax_rope)))(*values(angles, weights))
    assert_close([each[1] for each in mapped], split(reference, *values(angles[1], weights[1])))
    tables, norm = jax.grad(lambda *by: split(jax_rope, *by)[0].sum(), (0, 1))(*values(angles[0], weights[0]))
    assert (tables.pairing, norm.eps, norm.k_weight) == ("adjacent", 0.25, None)
    assert [leaf.shape for leaf in jax.tree.leaves((tables, norm)) if leaf.any()] == [(3, 4), (8,)]


@covering(
    kind=[AxisType.Auto, AxisType.Explicit], form=[("blocked", 2, False), ("grouped", 1, False), ("grouped", 2, True)]
)
def test_heads_that_a_mesh_cannot_split_are_gathered(kind, form):
    (order, kv_heads, across), mesh = form, meshes.make_mesh(jax.devices("cpu"), kind)
    packed, norm = noise(2, 4, (4 + 2 * kv_heads) * 8), QkNorm(None, None, across_heads=across)
    options = {"heads": 4, "kv_heads": kv_heads, "order": order, "norm": norm}
    with jax.set_mesh(mesh), meshes.xla_as_kernels():
        placed = meshes.place(mesh, packed, jax.P("data", None, "tensor"))
        outs = jax.jit(lambda x: jax_rope.qkv.split(x, RopeSpec(8), np.arange(4), backend="pallas", **options))(placed)
    assert_close(outs, reference.qkv.split(packed, RopeSpec(8), np.arange(4), **options))


def test_without_a_norm_no_activation_is_saved():
    _, back = jax.vjp(lambda x: jax_rope.qkv.split(x, RopeSpec(8), np.arange(3), heads=2, kv_heads=1), noise(1, 3, 32))
    assert all(saved.size <= 3 for saved in jax.tree.leaves(back))


def _factors(three):
    weights = tuple(
        jnp.asarray(noise(rows, 64, seed=rows) / 16, jnp.float16) for rows in ((256, 128, 128) if three else [512])
    )
    return jnp.asarray(noise(4, 8, 64), jnp.float16), weights, noise(64)


def _project(backend, x, weights, gain, **options):
    weight, order = (weights, "blocked") if len(weights) == 3 else (weights[0], "grouped")
    options = {"heads": 4, "kv_heads": 2, "order": order, "norm": QkNorm(gain, gain), "backend": backend} | options
    return jax_rope.qkv.project(x, weight, RopeSpec(64), np.arange(x.shape[1]), **options)


@pytest.mark.mosaic
def test_a_projection_is_one_kernel():
    text = lower_for_cuda(functools.partial(_project, "pallas"), *_factors(False))
    assert (text.count("@mosaic_gpu_v2"), text.count("dot_general")) == (1, 0)


def _assert_near(actual, expected):
    for got, want in zip(*(map(np.float32, jax.tree.leaves(each)) for each in (actual, expected)), strict=True):
        assert np.linalg.norm(got - want) <= 4e-3 * np.linalg.norm(want)


def _both_ways(function, *given):
    outs, back = jax.vjp(function, *given)
    return outs, back(tuple(jnp.sin(out) for out in outs))


@pytest.mark.at_most(2)
@covering(mode=meshes.MODES, three=[False, True], backend=["pallas", "auto"])
@pytest.mark.mosaic
def test_column_parallel_weights_need_no_forward_communication(mode, three, backend):
    mesh, given = (
        meshes.make_mesh(jax.devices("cpu"), AxisType.Explicit if mode == "explicit" else AxisType.Auto),
        _factors(three),
    )
    specs, function = (jax.P("data"), (jax.P("tensor"),) * len(given[1]), jax.P()), functools.partial(_project, backend)
    if mode == "shard_map":
        local = functools.partial(function, heads=2, kv_heads=1)
        function = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P("data", None, "tensor"))
    placed = jax.tree.map(lambda each, spec: meshes.place(mesh, np.asarray(each), spec), given, specs)
    with jax.set_mesh(mesh), meshes.xla_as_kernels():
        assert not meshes.collectives(jax.jit(function).lower(*placed).compile())
        found = jax.jit(functools.partial(_both_ways, function))(*placed)
    assert found[0][0].addressable_shards[0].data.shape == (2, 8, 2, 64)
    _assert_near(found, _both_ways(functools.partial(_project, "xla"), *given))


@pytest.mark.at_most(1)
@pytest.mark.parametrize("three", [False, True])
@pytest.mark.mosaic
@pytest.mark.slow
def test_a_projection_under_vmap_checkpoint_and_a_second_derivative(three):
    x, weights, gain = _factors(three)

    def results(backend):
        def loss(x, weights):
            return sum(jnp.sin(out.astype(float)).sum() for out in _project(backend, x, weights, gain))

        gradient = jax.grad(jax.checkpoint(loss), (0, 1))
        second = jax.grad(lambda x: (gradient(x, weights)[0].astype(float) ** 2).mean())
        return jax.vmap(gradient, (0, None))(jnp.stack([x, -x]), weights), second(x)

    with contextlib.nullcontext() if GPU else meshes.xla_as_kernels():
        _assert_near(*(jax.jit(results, static_argnums=0)(backend) for backend in ("pallas", "xla")))


@pytest.mark.gpu
@pytest.mark.parametrize("three", [False, True])
def test_training_runs_the_product_once(three):
    text = (
        jax.jit(functools.partial(_both_ways, functools.partial(_project, "pallas")))
        .lower(*_factors(three))
        .compile()
        .as_text()
    )
    assert text.count('custom_call_target="mosaic_gpu_v2"') == 2


@pytest.mark.flax
def test_the_module_is_a_linear_layer_and_a_split():
    from flax import nnx

    options, x = {"heads": 4, "kv_heads": 2, "order": "grouped"}, noise(2, 5, 24)
    module = jax_rope.nnx.QkvProjection(
        24, RopeSpec(16), head_dim=32, bias=True, qk_norm=True, rngs=nnx.Rngs(0), **options
    )
    weight, bias = (np.asarray(each[...]) for each in (module.weight, module.bias))
    wanted = reference.qkv.project(x, weight, RopeSpec(16), np.arange(5), bias=bias, norm=QkNorm(None, None), **options)
    with jax.default_matmul_precision("highest"):
        assert_close(nnx.jit(lambda module: module(x, np.arange(5)))(module), wanted)
    grads = nnx.grad(lambda module: sum(jnp.sin(out).sum() for out in module(x, np.arange(5))))(module)
    assert [leaf.shape for leaf in jax.tree.leaves(grads) if leaf.any()] == [(256,), (32,), (32,), (256, 24)]


@pytest.mark.mosaic
def test_frozen_weights_save_one_product_and_no_zeros():
    x, weights, gain = _factors(False)
    with contextlib.nullcontext() if GPU else meshes.xla_as_kernels():
        outs, back = jax.vjp(lambda x: _project("pallas", x, weights, gain), x)
    large = [each for each in jax.tree.leaves(back) if each.shape[:2] == x.shape[:2] and each.size > x.size]
    assert [each.size for each in large] == [sum(out.size for out in outs)]


@pytest.mark.flax
@pytest.mark.parametrize("way", ["initialiser", "metadata"])
def test_the_modules_take_the_options_of_flax_layers(way):
    from flax import nnx

    init, axes = nnx.initializers.lecun_normal(), (None, "tensor")
    options = {"kernel_init": init, "kernel_metadata": {"out_sharding": axes}}
    options = options if way == "metadata" else {"kernel_init": nnx.with_partitioning(init, axes)}
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("tensor",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), nnx.use_eager_sharding(True):  # Importing MaxText turns that off.
        linear = nnx.Linear(24, 128, rngs=nnx.Rngs(0), **options)
        more = {"bias": True, "bias_init": nnx.initializers.ones, "qk_norm": True, "scale_init": nnx.initializers.zeros}
        sizes = {"heads": 4, "kv_heads": 2, "order": "grouped", "dtype": jnp.bfloat16, "backend": "xla"}
        module = jax_rope.nnx.QkvProjection(24, RopeSpec(16), rngs=nnx.Rngs(0), **sizes, **more, **options)
        block = jax_rope.nnx.HyperConnection(abs, 2, 16, rngs=nnx.Rngs(0), **options)
        q, _, v = module(noise(2, 5, 24), np.arange(5))
    np.testing.assert_array_equal(module.weight[...].T, linear.kernel[...])
    assert module.weight[...].sharding.spec[0] == block.weight[...].sharding.spec[0] == "tensor"
    assert (v.dtype, bool(q.any()), bool(module.bias[...].all())) == (jnp.bfloat16, False, True)
