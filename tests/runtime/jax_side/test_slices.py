"""Slices of a packed QKV reach the kernels without a copy."""

import contextlib
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rope
from jax_rope._runtime import backends
from jax_rope._runtime.slices import Sliced, Window
from shared_specs import RopeSpec, reference
from tests.backends import assert_promise, noise
from tests.covering import covering
from tests.machine import GPU
from tests.runtime.jax_side import meshes
from tests.runtime.jax_side.fused import assert_close
from tests.runtime.jax_side.test_core import lower_for_cuda

SPEC, POSITIONS = RopeSpec(8), np.arange(5, dtype=np.int32) * 999
QKV, WEIGHT = noise(2, 5, 12, 16), noise(16, seed=1)


def _heads(x):
    return x.reshape(2, 5, -1, 16)


CUTS = {
    "heads": (lambda qkv: qkv[:, :, 6:9], True),
    "channels of a projection": (lambda qkv: _heads(qkv.reshape(2, 5, -1)[..., 32:128]), True),
    "one of three": (lambda qkv: qkv.reshape(2, 5, 3, 4, 16)[:, :, 1], True),
    "one head": (lambda qkv: qkv[:, :, 10:11], True),
    "Megatron's groups": (lambda qkv: _heads(qkv.reshape(2, 5, 2, 6, 16)[:, :, :, :4]), True),
    "GPT-NeoX's thirds": (lambda qkv: qkv.reshape(2, 5, 4, 48)[..., 16:32], True),
    "two dimensions": (lambda qkv: qkv.reshape(2, 5, 3, 4, 16)[:, :, 2, 1:3], True),
    "a slice of a slice": (lambda qkv: qkv[:, :, 1:9][:, :, 4:], True),
    "a slice of groups": (lambda qkv: _heads(qkv[:, :, :8].reshape(2, 5, 2, 4, 16)[..., 1:3, :]), True),
    "a new dimension": (lambda qkv: qkv.reshape(2, 5, -1)[..., 32:48][:, :, None], True),
    "a repeated head": (lambda qkv: jnp.broadcast_to(qkv[:, :, 10:11], (2, 5, 3, 16)), False),
    "every other head": (lambda qkv: jax.lax.slice_in_dim(jnp.asarray(qkv), 0, 12, 2, 2), False),
    "part of a head": (lambda qkv: qkv.reshape(2, 5, 8, 24)[..., 8:], True),
    "one head in a row that is no multiple of it": (lambda qkv: _heads(qkv.reshape(2, 5, -1)[..., 24:40]), True),
    "part of a head, off a vector's boundary": (lambda qkv: qkv.reshape(2, 5, 8, 24)[..., 4:20], False),
    "across heads": (lambda qkv: _heads(qkv.reshape(2, 5, -1)[..., 8:40]), False),
    "batch rows": (lambda qkv: qkv.reshape(4, 5, 6, 16)[1:3], False),
}
cuts = pytest.mark.parametrize("name", CUTS)


def rotate(x, backend, positions=POSITIONS):
    return jax_rope.apply(x, SPEC, positions, backend=backend)


def normalise(x, backend):
    return jax_rope.rms_norm_apply(x, WEIGHT, SPEC, POSITIONS, backend=backend)


def both_ways(call, cut, backend):
    def run(qkv):
        out, back = jax.vjp(lambda qkv: call(cut(qkv), backend), qkv)
        return out, back(jnp.cos(jnp.arange(out.size)).reshape(out.shape))

    return run


def read_in_place(function, *arguments):
    """For each kernel in the lowered program, whether an operand has more elements than its first result."""
    types = re.findall(r"@mosaic_gpu_v2.* : \((.*)\) -> (.*)", lower_for_cuda(function, *arguments))

    def sizes(text):
        return [math.prod(map(int, dims.split("x"))) for dims in re.findall(r"tensor<([\dx]+)x[a-z]", text)]

    return [max(sizes(operands)) > sizes(results)[0] for operands, results in types]


@pytest.mark.at_most(6)
@pytest.mark.mosaic
@cuts
def test_the_kernels_are_given_the_packed_array(name):
    cut, is_found = CUTS[name]
    assert read_in_place(both_ways(rotate, cut, "pallas"), QKV) == [is_found, False]
    assert read_in_place(both_ways(normalise, cut, "pallas"), QKV) == [is_found, is_found]


@pytest.mark.mosaic
def test_split_vmap_checkpoint_and_shard_map_keep_the_packed_array():
    def block(qkv, positions=POSITIONS):
        q, k, v = map(_heads, jnp.split(qkv.reshape(2, 5, -1), [128, 160], -1))
        return rotate(q, "pallas", positions), normalise(k, "pallas"), v

    def looped(qkv):
        return jax.lax.map(jax.checkpoint(block), qkv)

    mesh = meshes.make_mesh(jax.devices("cpu"), AxisType.Auto)
    sharded = jax.shard_map(block, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    stacked = np.stack([QKV, QKV])
    for function, qkv in [(block, QKV), (jax.vmap(block), stacked), (looped, stacked), (sharded, np.vstack(stacked))]:
        assert read_in_place(function, qkv) == [True, True]


@pytest.mark.mosaic
def test_a_kernel_is_lowered_once_for_all_layers():
    def layers(qkv):
        return [rotate((qkv * layer)[:, :, :8], "pallas") for layer in range(4)]

    assert read_in_place(layers, QKV) == [True]


@pytest.mark.mosaic
@pytest.mark.parametrize("call", [rotate, normalise])
@pytest.mark.parametrize("heads", ["12", "h"])
def test_a_slice_is_exported_for_two_platforms_and_from_a_symbolic_shape(call, heads):
    def function(qkv):
        return call(jax.lax.slice(qkv, (0, 0, 1, 0), (2, 5, 4, 16)), "auto")

    shape = jax.export.symbolic_shape(f"2, 5, {heads}, 16", constraints=["h >= 4"])
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(jax.ShapeDtypeStruct(shape, "float32"))
    assert "mosaic_gpu_v2" in exported.mlir_module()
    assert_close(exported.call(QKV), call(QKV[:, :, 1:4], "xla"))


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_an_eager_gradient_on_an_explicit_mesh_compiles_once(backend, caplog):
    gradient = jax.grad(lambda x: jnp.sum(normalise(x, backend) ** 2))
    mesh, wanted = meshes.make_mesh(jax.devices("cpu"), AxisType.Explicit), gradient(QKV)
    with jax.set_mesh(mesh):
        assert_close(gradient(x := meshes.place(mesh, QKV, P("data"))), wanted)
        with jax.log_compiles():
            gradient(x)
    assert "Compiling" not in caplog.text


@pytest.mark.mosaic
def test_a_sliver_or_a_layout_with_tokens_last_is_left_to_xla():
    assert read_in_place(lambda x: rotate(x[:, -1:], "pallas", [7]), noise(2, 600, 2, 16)) == [False]
    assert read_in_place(lambda x: jax_rope.apply(x[:, :, 3:8], SPEC, POSITIONS, layout="bhsd"), QKV) == [False]


@pytest.mark.at_most(1)
@pytest.mark.mosaic
@covering(
    window=[range(8, 24), Window(3, 6, 12), Window(1, 4, 6), Window(2, 1, 3), Window(11, 1, 12)],
    layout=["bshd", "sbhd"],
)
def test_the_kernels_read_the_right_heads(window, layout):
    """Lowering finds slices, and the interpreter skips it. So here each kernel is handed its heads inside others."""
    qkv, on_kernel = QKV if layout == "bshd" else QKV.swapaxes(0, 1), backends.on_kernel
    if isinstance(window, range):
        qkv = qkv.reshape(*qkv.shape[:2], -1, 24)
        x, cut = qkv[..., 8:], (Window(0, 1, 1), window)
    else:
        runs, cut = qkv.reshape(-1, window.total, 16), (window,)
        x = runs[:, window.first : window.first + window.size].reshape(*qkv.shape[:2], -1, 16)

    def on_packed(op, given, interpret):
        return on_kernel(op, given._replace(members=(Sliced(jnp.asarray(qkv), *cut),)), not GPU)

    def norm(x, backend):
        out, back = jax.vjp(functools.partial(jax_rope.rms_norm_apply, **options, backend=backend), x, WEIGHT)
        return out, back(out + 1)

    options = {"spec": SPEC, "positions": POSITIONS, "layout": layout}
    jax.clear_caches()
    with mock.patch.object(backends, "on_kernel", on_packed):
        out, found = jax_rope.apply(0 * x, **options, backend="interpret"), norm(0 * x, "interpret")
    jax.clear_caches()
    assert_promise([np.asarray(out)], [reference.apply(x, **options)], SPEC)
    assert_close(found, norm(x, "xla"))


@pytest.mark.at_most(6)
@covering(call=[rotate, normalise], name=CUTS)
def test_results_and_gradients_are_those_of_a_copy(name, call):
    """On a CPU, XLA stands in for the kernels and is given the same windows."""
    with contextlib.nullcontext() if GPU else meshes.xla_as_kernels():
        assert_close(*(jax.jit(both_ways(call, CUTS[name][0], backend))(QKV) for backend in ("pallas", "xla")))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "pairing"), [(12, "half"), (20, "adjacent"), (24, "half")])
def test_a_head_cut_from_a_wider_row_is_loaded_in_aligned_vectors(width, pairing):
    def run(row, backend):
        x, spec = row[..., 8 : 8 + width], RopeSpec(width, pairing=pairing)
        return [call(x, *gain, spec, POSITIONS, backend=backend) for call, *gain in calls]

    calls, row = [[jax_rope.apply], [jax_rope.rms_norm_apply, None]], jnp.asarray(noise(2, 5, 3, 56), jnp.bfloat16)
    found, wanted = (jax.jit(run, static_argnums=1)(row, backend) for backend in ("pallas", "xla"))
    np.testing.assert_allclose(np.float32(found), np.float32(wanted), rtol=2**-7, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [rotate, normalise])
def test_the_compiled_program_has_no_slice(call):
    compiled = jax.jit(lambda qkv: call(qkv[:, :, 6:9], "pallas")).lower(QKV).compile()
    assert not re.search(r" (slice|copy)\(", compiled.as_text())


def _in_a_loop(x, backend):
    def step(start, cache):
        rotated = rotate(jax.lax.dynamic_slice_in_dim(x, start, 4), backend, POSITIONS[:1])
        return jax.lax.dynamic_update_slice_in_dim(cache, rotated, start, 0)

    return jax.lax.fori_loop(0, 3, step, 0 * x)


# Each slice has a multiple of 256 bytes, so XLA would pass it in place, and begins at no such multiple.
UNALIGNED = {
    "positions": lambda x, backend: rotate(x[None, :64, 0], backend, x.reshape(-1)[1:65]),
    "weight": lambda x, backend: jax_rope.rms_norm_apply(
        x.reshape(4, 5, 1, 64), x.reshape(-1)[3:67], SPEC, POSITIONS, backend=backend
    ),
    "result": lambda x, backend: jax.lax.dynamic_update_slice_in_dim(x, rotate(x[:4], backend, POSITIONS[:1]), 1, 0),
    "loop": _in_a_loop,
}


@pytest.mark.mosaic
def test_barriers_hide_slices_from_the_kernel():
    text = lower_for_cuda(lambda x: UNALIGNED["result"](x, "pallas"), noise(80, 1, 1, 16))
    assert re.findall("optimization_barrier|@mosaic_gpu_v2", text) == [
        "optimization_barrier",
        "@mosaic_gpu_v2",
        "optimization_barrier",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("name", UNALIGNED)
def test_contiguous_slices_may_begin_anywhere(name):
    run = jax.jit(UNALIGNED[name], static_argnums=1)
    assert_close(*(run(noise(80, 1, 1, 16), backend) for backend in ("pallas", "xla")))
