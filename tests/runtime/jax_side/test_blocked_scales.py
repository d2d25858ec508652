"""Blocked MXFP8 scales under JAX's transforms and meshes, and their kernel's lowering."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rope
from shared_specs import reference
from tests.backends import Jax, noise
from tests.ops.test_blocked_scales import DEEPSEEK, SHAPES, factors, project, queries, varied
from tests.ops.test_mxfp8 import assert_same_bits
from tests.runtime.jax_side import meshes, test_fused
from tests.runtime.jax_side.test_core import lower_for_cuda

backend = test_fused.backend
X = varied((2, 80, 64))


def quantize(x, backend="auto"):
    return jax_rope.mxfp8.quantize(x, "both", scale_layout="blocked", backend=backend)


def exact(x):
    return reference.mxfp8.quantize(x, "both", scale_layout="blocked")


def test_they_cross_jit_vmap_and_pickle():
    found = pickle.loads(pickle.dumps(jax.vmap(jax.jit(quantize))(X)))
    assert found.scale_layout == "blocked"
    assert_same_bits(Jax("auto"), jax.tree.map(lambda leaf: leaf[1], found), exact(X[1]))
    for which in ("rowwise", "columnwise"):
        np.testing.assert_array_equal(found.dequantize(which), [exact(x).dequantize(which) for x in X])


def test_auto_axes_give_the_whole_matrix_and_shard_map_each_devices_own(backend):
    mesh, x = meshes.make_mesh(jax.devices("cpu"), AxisType.Auto), X.reshape(160, 64)
    placed = meshes.place(mesh, x, P("data"))
    assert_same_bits(Jax(backend), quantize(placed, backend), exact(x))
    local = jax.shard_map(
        lambda x: quantize(x, backend).rowwise_scales, mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    found = jax.jit(local)(placed).view(np.uint8)
    np.testing.assert_array_equal(found, np.concatenate([exact(half).rowwise_scales for half in X]))


def test_explicit_axes_may_split_nothing(backend):
    mesh = meshes.make_mesh(jax.devices("cpu"), AxisType.Explicit)
    with jax.set_mesh(mesh):
        found = quantize(whole := meshes.place(mesh, X[0], P()), backend)
        assert_same_bits(Jax(backend), found, exact(X[0]))
        np.testing.assert_array_equal(found.dequantize(), exact(X[0]).dequantize())
        with pytest.raises(ValueError, match="inside shard_map"):
            quantize(meshes.place(mesh, X[0], P("data")), backend)
        positions = meshes.place(mesh, np.arange(80, dtype=np.int32), P("data"))
        options = {"heads": 1, "quantize": "rowwise", "layout": "thd", "scale_layout": "blocked"}
        with pytest.raises(ValueError, match="inside shard_map"):
            jax_rope.mla.project_q(whole, noise(64, 64), DEEPSEEK, positions, **options)


def test_offsets_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match="in parts"):
        jax.eval_shape(quantize, jax.ShapeDtypeStruct((1, 2**29), jnp.bfloat16))


@pytest.mark.mosaic
@pytest.mark.parametrize(("shape", "which", "axis"), [row[:3] for row in SHAPES if all(row[0])])
def test_quantize_lowers(shape, which, axis):
    def call(x):
        return jax_rope.mxfp8.quantize(x, which, axis=axis, scale_layout="blocked", backend="pallas")

    text = lower_for_cuda(call, jnp.zeros(shape, jnp.bfloat16))
    assert text.count("@mosaic_gpu_v2") == 1
    assert ("stablehlo.scatter" in text) == (shape != (128, 128))  # Only padding takes a further step.


@pytest.mark.mosaic
@queries
def test_project_q_lowers(case, which):
    on = Jax("pallas")
    text = lower_for_cuda(lambda *arrays: project(on, case, which, "blocked", *arrays), *factors(on, case))
    assert text.count("@mosaic_gpu_v2") == 1


@pytest.mark.mosaic
def test_scaled_matmul_takes_plain_scales_as_they_come():
    found = jax_rope.mxfp8.quantize(X[:1, :32], axis=1, backend="xla")
    codes, scales, values = found.rowwise, found.rowwise_scales, np.float64(found.dequantize())[0]
    assert scales.dtype == jax.numpy.float8_e8m0fnu
    product = jax.nn.scaled_matmul(codes, codes, scales, scales)[0]
    assert np.linalg.norm(product - values @ values.T) <= 1e-2 * np.linalg.norm(values @ values.T)
