"""JAX's strict settings, flax's variables, other GPUs, and specs that change with the length."""

import contextlib
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rope
from shared_specs import ContextParallel, DynamicNTK, RopeSpec, reference
from shared_specs._parallel import SPLITS
from tests import launches, sanitize
from tests.backends import Jax, assert_promise, noise
from tests.machine import SHARED_MEMORY
from tests.runtime.jax_side.test_core import KERNEL, lower_for_cuda
from tests.stored import contents

DYNAMIC = RopeSpec(32, scaling=DynamicNTK(2.0, 16), placement="trailing")


@contextlib.contextmanager
def strictly():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.filterwarnings("ignore:rope-kernels.*runs of 32 channels")
@pytest.mark.parametrize("backend", ["xla", pytest.param("auto", marks=pytest.mark.mosaic)])
def test_every_operation_lowers_both_ways_under_strict_promotion(backend):
    given = contents.inputs()
    integers = {name: given.pop(name) for name in ("positions", "rows")}

    def both_ways(floats):
        outs, back = jax.vjp(lambda floats: contents.every_operation(jax_rope, backend, floats | integers), floats)
        return outs, back(outs)

    with strictly():
        assert ("mosaic_gpu" in lower_for_cuda(both_ways, given)) == (backend == "auto")


@pytest.mark.parametrize("split", SPLITS)
def test_packing_under_strict_promotion(split):
    def calls(on, cp, cu, offset, segments):
        return [
            on.shard(segments, cp, axis=1, cu_seqlens=cu),
            on.unshard(segments, cp, axis=1, cu_seqlens=cu),
            on.unshard(segments, cp, axis=1),
            on.make_positions(4, offset=offset, cu_seqlens=cu, cp=cp),
            on.make_positions(4, offset=offset, cp=cp),
            on.make_positions(segments=segments, offset=offset, cp=cp),
        ]

    arrays = np.int16([0, 2, 8]), np.uint8([3, 9]), np.arange(16, dtype=np.int32).reshape(2, 8) // 3
    with strictly():
        outs = jax.jit(lambda rank, *rest: calls(jax_rope, ContextParallel(2, rank, split), *rest))(1, *arrays)
    jax.tree.map(np.testing.assert_array_equal, outs, calls(reference, ContextParallel(2, 1, split), *arrays))


@pytest.mark.flax
def test_flax_variables_serve_as_arrays():
    from flax import nnx

    def results(wrap):
        given = {name: wrap(jnp.asarray(value)) for name, value in contents.inputs().items()}
        q, k, table, spec = given["q"], given["k"], given["table"], contents.MLA
        return [
            *jax_rope.rms_norm_apply((q, k), (given["q_weight"], given["k_weight"]), spec, given["positions"]),
            jax_rope.apply_cos_sin(q, cos=table, sin=table, rotary_dim=32, rows=given["rows"]),
            jax_rope.mla.project_q(given["hidden"], given["projection"], spec, given["positions"], heads=2),
            *jax_rope.mhc.coefficients(given["streams"], given["mhc_weight"], wrap(jnp.ones(3)), wrap(jnp.ones(8))),
        ]

    jax.tree.map(np.testing.assert_array_equal, results(nnx.Param), results(lambda array: array))
    norm = nnx.RMSNorm(32, rngs=nnx.Rngs(0))
    grads = nnx.grad(lambda norm: jax_rope.rms_norm_apply(noise(1, 1, 2, 32), norm.scale, RopeSpec(32), 0).sum())(norm)
    np.testing.assert_allclose(grads["scale"][...], norm(noise(1, 1, 2, 32)).sum((0, 1, 2)), atol=1e-5)


@pytest.mark.parametrize("backend", ["xla", KERNEL])
def test_a_new_length_of_dynamic_ntk_compiles_nothing(backend):
    x, weight, positions = noise(1, 2, 1, 32), noise(32, 32, seed=1) / 8, np.float32([0.5, 2**20])

    def calls(on, spec, **options):
        return [
            on.apply(x, spec, positions, **options),
            on.rms_norm_apply(x, weight[0], spec, positions, **options),
            on.mla.split_kv(x, x, spec, positions, v_dim=16, **options)[0],
            on.mla.project_q(x[:, :, 0], weight, spec, positions, heads=1, **options),
        ]

    compiles = []

    def listener(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    with jax.default_matmul_precision("highest"):
        for _ in range(2):  # The first call imports Pallas, whose settings join the keys of JAX's caches.
            calls(jax_rope, DYNAMIC.at_length(20), backend=backend)
        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            outs = calls(jax_rope, DYNAMIC.at_length(999), backend=backend)
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)
    assert compiles == []
    for out, exact in zip(outs, calls(reference, DYNAMIC.at_length(999)), strict=True):
        np.testing.assert_allclose(out, exact, atol=1e-4)


def test_a_spec_that_follows_the_length_under_transforms():
    spec, xs, positions = DYNAMIC.at_length(99), noise(2, 3, 2, 32), np.int32([0, 5, 2**31 - 1])

    def rotate(x):
        return jax_rope.apply(x, spec, positions, layout="thd")

    exact = reference.apply(xs, spec, positions)
    chosen = jax.vmap(lambda pick, x: jax.lax.cond(pick, rotate, jnp.negative, x))(np.array([True, True]), xs)
    tangent = jax.jvp(jax.vmap(rotate), (xs,), (xs,))[1]
    assert_promise([np.float64(chosen), np.float64(tangent)], [exact, exact], spec)
    np.testing.assert_allclose(jax.vjp(rotate, xs[0])[1](chosen[0])[0], xs[0], atol=1e-5)
    with jax.enable_x64():
        np.testing.assert_allclose(rotate(np.float64(xs[0])), exact[0], atol=1e-8)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_spec_that_follows_the_length_on_a_mesh(kind):
    devices, spec, x = jax.devices("cpu")[:2], DYNAMIC.at_length(99), noise(2, 4, 2, 32)
    with jax.set_mesh(jax.make_mesh((2,), ("context",), (kind,), devices=devices)):
        placed = jax.device_put(x, jax.P(None, "context"))
        for wrap in (jax.jit, lambda function: function):
            out = wrap(lambda x: jax_rope.apply(x, spec, np.arange(4)))(placed)
            assert out.sharding.is_equivalent_to(placed.sharding, 4)
            assert_promise([np.float64(out)], [reference.apply(x, spec, np.arange(4))], spec)


@pytest.mark.exhaustive
@pytest.mark.mosaic
@pytest.mark.parametrize("capability", [90, 100, 120])
def test_every_kernel_lowers_for_each_gpu(capability):
    """Mosaic makes machine code only on the GPU that will run it, so this stops at its intermediate form."""
    from jax.experimental.mosaic.gpu import core, utils

    def both_ways(call, *arrays):
        return call.both_ways(Jax("pallas"), arrays, lambda out, _: out)

    wide = launches.rotation(RopeSpec(72), [(None, 9, 8192)], "float32"), 4096
    parts = [rows for name, rows in sanitize.PARTS.items() if capability == 90 or name != "product"]  # Hopper's alone
    jax.clear_caches()
    with (
        mock.patch.object(utils, "_infer_arch", return_value=divmod(capability, 10)),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", SHARED_MEMORY[capability]),
        sanitize.recording("jax") as names,
        strictly(),
    ):
        for call, tokens in (*itertools.chain(*parts), wide):
            shapes = [[size or tokens for size in each.shape] for each in call.operands]
            arrays = [
                jax.ShapeDtypeStruct(shape, each.dtype) for shape, each in zip(shapes, call.operands, strict=True)
            ]
            lower_for_cuda(functools.partial(both_ways, call), *arrays)
    jax.clear_caches()
    missing = sanitize.kernels_in_source("jax") - names
    assert missing == (set() if capability == 90 else {"rope_project"})


def test_a_symbolic_size_is_not_taken_for_a_variable():
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("s"), np.int32)
    exported = jax.export.export(jax.jit(lambda x: jax_rope.make_positions(x.shape[0], offset=x[0])))(argument)
    assert exported.call(np.int32([5, 0, 0])).tolist() == [5, 6, 7]


def test_a_traced_length_is_refused_only_where_it_matters():
    assert jax.jit(lambda n: n + RopeSpec(8).at_length(n).rotary_dim)(1) == 9
    with pytest.raises(TypeError, match="call at_length outside jit"):
        jax.jit(DYNAMIC.at_length)(20)
