"""The fused operations under JAX's transforms and meshes, and their kernels' lowering."""

import dataclasses
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rope
from shared_specs import RopeSpec, UnsupportedError, reference
from shared_specs._testing.cases import CASES
from tests.backends import DTYPES, Jax, noise
from tests.covering import covering
from tests.machine import GPU, run
from tests.ops import test_mhc, test_mla
from tests.runtime.jax_side import fused, meshes
from tests.runtime.jax_side.fused import OPERATIONS, POSITIONS, assert_close, both_ways
from tests.runtime.jax_side.test_core import lower_for_cuda

operations = pytest.mark.parametrize("name", OPERATIONS)
BACKEND = "pallas" if GPU else "auto"


@pytest.fixture(params=["xla", "pallas"])
def backend(request):
    with meshes.xla_as_kernels(), jax.default_device(jax.devices("cpu")[0]):
        yield request.param


@covering(mode=meshes.MODES, name=OPERATIONS)
def test_meshes_get_local_shapes_and_only_sum_gradients(backend, mode, name):
    fused.check(jax.devices("cpu"), mode, name, backend)


@pytest.mark.filterwarnings("ignore:rope-kernels")
@covering(
    types=[[AxisType.Auto], [AxisType.Explicit], [AxisType.Explicit, *[AxisType.Auto] * 2]],
    spec=[P(), P(None, "context"), P(None, ("tensor", "data"), None, "context")],
    backend=["pallas", "xla"],
    indirect=["backend"],
)
def test_replicas_count_once_in_a_weight_gradient(backend, types, spec):
    (x, weight), mesh = OPERATIONS["norm"].arrays(), meshes.make_mesh(jax.devices("cpu"), *types)

    def gradients(x, backend):
        return both_ways(lambda *arrays: OPERATIONS["norm"].call(*arrays, POSITIONS, backend), x, weight)

    with jax.set_mesh(mesh):
        found = jax.jit(gradients, static_argnums=1)(meshes.place(mesh, x, spec), backend.replace("pallas", "auto"))
    assert_close(found, gradients(x, "xla"))


@pytest.mark.parametrize(
    ("tokens", "spec"),
    [(8, P("data", None, "context")), (5, P(None, None, ("data", "context")))],
    ids=["even", "uneven"],
)
def test_a_weight_gradient_is_whole_under_vmap_and_with_uneven_shards(backend, tokens, spec):
    xs, weight, mesh = noise(2, 1, tokens, 2, 64), noise(64), meshes.make_mesh(jax.devices("cpu"), AxisType.Auto)

    def gradients(xs, backend):
        def loss(weight, x):
            return jnp.sum(jnp.exp(OPERATIONS["norm"].call(x, weight, np.arange(tokens), backend)[0] / 8))

        xs = jax.lax.with_sharding_constraint(xs + 1, jax.NamedSharding(mesh, spec))
        return jax.vmap(jax.grad(loss), (None, 0))(weight, xs)

    assert_close(*(jax.jit(gradients, static_argnums=1)(xs, name) for name in (backend, "xla")))


@covering(name=["norm", "hyper_connect"], backend=["pallas", "xla"], indirect=["backend"])
def test_vmap_over_an_explicit_mesh_axis(backend, name):
    (a, b), mesh = OPERATIONS[name].arrays(), meshes.make_mesh(jax.devices("cpu"), AxisType.Explicit)

    def gradients(stack, b, backend):
        gradient = jax.grad(lambda a, b: jnp.sum(jnp.sin(OPERATIONS[name].call(a, b, POSITIONS, backend)[0])), (0, 1))
        return jax.jit(jax.vmap(gradient, (0, None)))(stack, b)

    wanted = gradients(stack := np.stack([a, a[::-1]]), b, "xla")
    with jax.set_mesh(mesh):
        assert_close(gradients(meshes.place(mesh, stack, P("data")), meshes.place(mesh, b, P()), backend), wanted)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_columnwise_block_may_span_shards(backend, axis_type):
    x, mesh = noise(40, 32), meshes.make_mesh(jax.devices("cpu"), axis_type)
    with jax.set_mesh(mesh):
        found = jax_rope.mxfp8.quantize(meshes.place(mesh, x, P("data")), "both", backend=backend)
        values = found.dequantize("columnwise")
    np.testing.assert_array_equal(values, reference.mxfp8.quantize(x, "both").dequantize("columnwise"))


@pytest.mark.gpu
def test_the_real_kernels_under_a_mock_topology():
    output = run(sys.executable, "-m", "tests.runtime.jax_side.fused", XLA_FLAGS="--xla_gpu_shard_autotuning=false")
    assert output.count("passed") == 3 * len(OPERATIONS)


@pytest.mark.covering
@operations
@jax.default_matmul_precision("highest")
@pytest.mark.at_most(4)
@pytest.mark.slow
def test_vmap_inside_and_outside_grad_and_checkpoint_in_scan(name):
    a, b = OPERATIONS[name].arrays()

    def transformed(backend):
        def loss(a, b):
            return sum(
                jnp.sum(out * jnp.arange(out.shape[-1])) for out in OPERATIONS[name].call(a, b, POSITIONS, backend)
            )

        def scanned(stack, b):
            return jax.lax.scan(lambda total, a: (total + jax.checkpoint(loss)(a, b), None), 0.0, stack)[0]

        return (
            jax.vmap(jax.grad(loss, (0, 1)), (0, None)),
            jax.grad(lambda stack, b: jax.vmap(loss, (0, None))(stack, b).sum(), (0, 1)),
            jax.grad(scanned, (0, 1)),
        )

    for ours, plain in zip(transformed(BACKEND), transformed("xla"), strict=True):
        assert_close(*(jax.jit(each)(np.stack([a, a[::-1]]), b) for each in (ours, plain)), name)


@operations
@jax.default_matmul_precision("highest")
@pytest.mark.at_most(6)
def test_forward_mode_is_that_of_the_portable_backend(name):
    a, b = (each[:2, :32] if each.ndim > 2 else each for each in OPERATIONS[name].arrays())

    def tangents(backend):
        def along(first):
            return jax.jvp(lambda a, b: OPERATIONS[name].call(a, b, POSITIONS[:2, :32], backend), (a, b), (first, b))[1]

        return jax.jit(jax.vmap(along))(np.stack([a[::-1], -a]))

    assert_close(tangents(BACKEND), tangents("xla"), name)


@pytest.mark.covering
@pytest.mark.parametrize("name", ["norm", "split", "hyper_connect", "mhc in steps"])
@pytest.mark.slow
def test_second_derivatives(name):
    a, b = OPERATIONS[name].arrays()

    def second(backend):
        gradient = jax.grad(lambda a: jnp.sum(jnp.sin(OPERATIONS[name].call(a, b, POSITIONS, backend)[0])))
        return jax.jvp(gradient, (a,), (a[::-1],))[1], jax.grad(lambda a: jnp.sum(gradient(a) ** 2))(a)

    assert_close(*(jax.jit(second, static_argnums=0)(backend) for backend in (BACKEND, "xla")))


@jax.default_matmul_precision("highest")
def test_a_gradient_of_the_layers_own_gradient_reaches_the_streams_once():
    x, weight = OPERATIONS["hyper_connect"].arrays()

    def outer(x, backend):
        def loss(scale):
            parameters = weight, weight[0, :3], weight[:, 0]
            return jnp.sum(jax_rope.mhc.hyper_connect(x, lambda y: y * scale, *parameters, backend=backend) ** 2)

        return jax.grad(loss)(0.5)

    assert_close(*(jax.jit(jax.grad(outer), static_argnums=1)(x, backend) for backend in (BACKEND, "xla")))


def _mhc_gradients(arrays, layer, backend, in_steps=False):
    mhc = jax_rope.mhc

    def loss(x, *parameters):
        if not in_steps:
            return jnp.sin(mhc.hyper_connect(x, layer, *parameters, test_mhc.ODD, backend=backend)).sum()
        h_pre, *others = mhc.coefficients(x, *parameters, test_mhc.ODD, backend=backend)
        return jnp.sin(mhc.combine(x, layer(mhc.aggregate(x, h_pre, backend=backend)), *others, backend=backend)).sum()

    return jax.jit(jax.grad(loss, range(4)))(*arrays)


@pytest.mark.at_most(1)
@covering(in_steps=[False, True], backend=["pallas", "xla"], indirect=["backend"])
def test_mhc_takes_split_parameters_and_a_layer_that_moves_tokens(backend, in_steps):
    arrays = [noise(4, 2, 2, 8), *test_mhc.parameters((2, 8))]
    wanted, mesh = _mhc_gradients(arrays, jnp.sin, "xla"), meshes.make_mesh(jax.devices("cpu"), AxisType.Explicit)
    placed = [meshes.place(mesh, each, P("data") if len(each) != 3 else P()) for each in arrays]
    with jax.set_mesh(mesh):
        found = _mhc_gradients(placed, lambda y: jax.sharding.reshard(jnp.sin(y), P(None, "data")), backend, in_steps)
    assert_close(found, wanted)


@pytest.mark.filterwarnings("ignore:rope-kernels.*float64")
@jax.default_matmul_precision("highest")
def test_mhc_takes_a_float64_layer_and_strict_promotion():
    x, parameters = noise(4, 2, 8), test_mhc.parameters((2, 8))
    with jax.enable_x64():
        found = _mhc_gradients([x, *parameters], lambda y: jnp.sin(y).astype(jnp.float64), "auto")
    assert_close(found, _mhc_gradients([x, *parameters], jnp.sin, BACKEND))
    arrays = [jnp.asarray(x, jnp.bfloat16), *parameters]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = _mhc_gradients(arrays, jnp.sin, BACKEND)
    assert_close(found[1:], _mhc_gradients(arrays, jnp.sin, BACKEND)[1:])


@pytest.mark.flax
def test_the_mhc_module_saves_the_streams_once_and_no_iterates():
    from flax import nnx

    module = jax_rope.nnx.HyperConnection(lambda y, by: y * by, 4, 64, rngs=nnx.Rngs(0), backend=BACKEND)
    x, (graph, state) = jnp.asarray(noise(9, 4, 64)), nnx.split(module)
    out, back = jax.vjp(lambda state, x: nnx.merge(graph, state)(x, 2), state, x)
    parameters = [np.asarray(each[...]) for each in (module.weight, module.alpha, module.bias)]
    assert_close(out, reference.mhc.hyper_connect(np.asarray(x), lambda y: 2 * y, *parameters))
    assert sum(saved.size for saved in jax.tree.leaves(back) if saved.shape[:1] == (9,)) == 9 * (256 + 64 + 24 + 25)
    assert all(grad.any() for grad in jax.tree.leaves(back(out)))


def test_split_kv_saves_no_activation():
    _, back = jax.vjp(
        lambda *arrays: OPERATIONS["split"].call(*arrays, POSITIONS, BACKEND), *OPERATIONS["split"].arrays()
    )
    assert all(saved.size <= POSITIONS.size for saved in jax.tree.leaves(back))


def test_mxfp8_crosses_jit_vmap_and_pickle_but_never_loses_a_gradient():
    x, quantize = noise(2, 40, 32), jax.jit(lambda x: jax_rope.mxfp8.quantize(x, "both", backend=BACKEND))
    exact = reference.mxfp8.quantize(x, "both", axis=1).dequantize("columnwise")
    found = pickle.loads(pickle.dumps(jax.vmap(quantize)(x)))
    np.testing.assert_array_equal(found.dequantize("columnwise"), exact)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(found)) < 2.1 * x.size
    with pytest.raises(ValueError, match="gradient is lost"):
        jax.grad(lambda x: quantize(x).dequantize().sum())(x)
    assert jax.grad(lambda by: quantize(x).dequantize().sum() * by)(1.0) != 0
    assert not jax.grad(lambda x: quantize(x).rowwise.astype(float).sum())(x).any()


def test_a_named_kernel_refuses_a_query_that_it_cannot_quantise():
    arguments = noise(1, 2, 8), noise(32, 8), RopeSpec(8, placement="trailing"), [0, 1]
    with pytest.raises(UnsupportedError, match="runs of 32 channels"):
        jax_rope.mla.project_q(*arguments, heads=1, quantize="rowwise", backend="interpret")


def kernels_both_ways(call, *arrays):
    def function(*arrays):
        outs, back = jax.vjp(call, *arrays)
        return outs, back(outs)

    return lower_for_cuda(function, *arrays).count("@mosaic_gpu_v2")


@pytest.mark.at_most(8)
@pytest.mark.mosaic
@pytest.mark.parametrize(("index", "name"), list(enumerate(CASES)), ids=list(CASES))
def test_the_norm_lowers(index, name):
    case = dataclasses.replace(CASES[name], members=CASES[name].members[index % 2 - 1 :][:1], length=101)
    (x,), positions = case.inputs()

    def call(x, weight):
        return jax_rope.rms_norm_apply(x, weight, case.spec, positions, layout=case.layout, backend="pallas")

    assert kernels_both_ways(call, jnp.asarray(x, DTYPES[index % 3]), noise(x.shape[-1])) == 2


@pytest.mark.mosaic
@pytest.mark.parametrize(("case", "v_dim", "dtype"), [row for row in test_mla.SPLITS if "no-" not in row[0].name])
def test_split_kv_lowers(case, v_dim, dtype):
    arrays, positions = dataclasses.replace(case, members=(*case.members, (1, case.spec.rotary_dim))).inputs()

    def call(*arrays):
        return jax_rope.mla.split_kv(*arrays, case.spec, positions, v_dim=v_dim, layout=case.layout, backend="pallas")

    assert kernels_both_ways(call, *(jnp.asarray(x, dtype) for x in arrays)) == 3


@pytest.mark.at_most(4)
@pytest.mark.mosaic
@pytest.mark.parametrize("which", ["rowwise", "both"])
@pytest.mark.parametrize(("case", "depth", "dtype"), test_mla.PROJECTIONS[:-1])
def test_project_q_lowers(case, depth, dtype, which):
    call = test_mla.Projection(Jax("pallas"), case, depth, dtype)
    assert lower_for_cuda(lambda *arrays: call(arrays, which), *call.arrays()).count("@mosaic_gpu_v2") == 1


@pytest.mark.mosaic
@covering(form=[((32,), "rowwise"), ((70, 1024), "both"), ((5, 7), "columnwise")], dtype=DTYPES)
def test_quantize_lowers(form, dtype):
    shape, which = form
    text = lower_for_cuda(lambda x: jax_rope.mxfp8.quantize(x, which, backend="pallas"), jnp.zeros(shape, dtype))
    assert text.count("@mosaic_gpu_v2") == 1


@pytest.mark.at_most(2)
@pytest.mark.mosaic
@pytest.mark.parametrize(("shape", "dtype", "spec"), test_mhc.BLOCKS)
def test_hyper_connect_lowers(shape, dtype, spec):
    def call(x, *parameters):
        return jax_rope.mhc.hyper_connect(x, jnp.sin, *parameters, spec, backend="pallas")

    assert kernels_both_ways(call, jnp.zeros(shape, dtype), *test_mhc.parameters(shape)) == 7
