"""JAX's transformations on one device, and the module."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rope
from shared_specs import INVALID_POSITION, ContextParallel, RopeSpec, reference
from shared_specs._layouts import LAYOUTS
from tests.backends import assert_promise, noise, transposed
from tests.machine import GPU

SPEC = RopeSpec(8, pairing="adjacent_to_half", placement="trailing", amplitude=1.5)
X, POSITIONS = noise(2, 3, 2, 12), np.array([5, 70_000, 2**31 - 1], np.int32)


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def rotate(backend):
    return lambda x, positions=POSITIONS: jax_rope.apply(x, SPEC, positions, backend=backend)


def assert_rotated(out, x, positions=POSITIONS, backward=False):
    spec = transposed(SPEC) if backward else SPEC
    assert_promise([np.asarray(out)], [reference.apply(x, spec, positions)], spec)


def test_derivatives(rotate):
    direction = noise(*X.shape, seed=1)
    assert_rotated(jax.jit(rotate)(X, POSITIONS), X)
    assert_rotated(jax.jvp(rotate, (X,), (direction,))[1], direction)
    assert_rotated(jax.grad(lambda x: jnp.vdot(rotate(x), direction))(X), direction, backward=True)
    assert_rotated(jax.linear_transpose(rotate, X)(direction)[0], direction, backward=True)
    np.testing.assert_allclose(jax.jacfwd(rotate)(X), jax.jacrev(rotate)(X), atol=1e-6)
    curvature = jax.jvp(jax.grad(lambda x: jnp.sum(rotate(x) ** 2) / 2), (X,), (direction,))[1]
    np.testing.assert_allclose(curvature, direction * np.array([1] * 4 + [2.25] * 8), atol=3e-5)


@pytest.mark.parametrize("dims", [(0, 0), (2, None), (None, 1)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_vmap(backend, layout, dims):
    spec, shape = RopeSpec(4, axes=(1, 0)), (2,) * (len(layout) - 1)
    xs, positions = noise(3, *shape, 6), noise(3, *shape, seed=1) * 1000
    rotate = functools.partial(jax_rope.apply, spec=spec, layout=layout, backend=backend)
    given = [
        each[0] if dim is None else np.moveaxis(each, 0, dim) for each, dim in zip((xs, positions), dims, strict=True)
    ]
    outs = jax.vmap(lambda x, where: rotate(x, positions=where), dims)(given[0], jnp.asarray(given[1]))
    for index, out in enumerate(outs):
        x, where = (each[0 if dim is None else index] for each, dim in zip((xs, positions), dims, strict=True))
        assert_promise([np.asarray(out)], [reference.apply(x, spec, where, layout=layout)], spec)


def test_remat_in_scan(rotate):
    def layer(x, positions):
        return jnp.tanh(rotate(x, positions)), None

    steps = jnp.stack([POSITIONS, POSITIONS // 3])
    scanned = jax.grad(lambda x: jax.lax.scan(jax.checkpoint(layer), x, steps)[0].sum())(X)
    unrolled = jax.grad(lambda x: layer(layer(x, steps[0])[0], steps[1])[0].sum())(X)
    np.testing.assert_allclose(scanned, unrolled, atol=1e-5)


def test_export_with_a_gradient(rotate):
    exported = jax.export.export(jax.jit(rotate))(X, POSITIONS)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_rotated(loaded.call(X, POSITIONS), X)
    assert_rotated(jax.grad(lambda x: jnp.vdot(loaded.call(x, POSITIONS), X))(X), X, backward=True)


@pytest.mark.filterwarnings("ignore:rope-kernels.*static shapes")
def test_export_with_symbolic_shapes():
    def rotate(x):
        return jax_rope.apply(x, SPEC, jax_rope.make_positions(x.shape[1], offset=4))

    shape = jax.export.symbolic_shape("b, s, 2, 12")
    exported = jax.export.export(jax.jit(rotate))(jax.ShapeDtypeStruct(shape, jnp.float32))
    assert_rotated(exported.call(X), X, [4, 5, 6])


@pytest.mark.mosaic
def test_one_export_holds_the_kernel_for_gpus_and_xla_for_cpus():
    rotate = jax.jit(lambda x: jax_rope.apply(x, SPEC, POSITIONS))
    exported = jax.export.export(rotate, platforms=("cpu", "cuda"))(X)
    assert "mosaic_gpu_v2" in exported.mlir_module()
    assert_rotated(exported.call(X), X)


@pytest.mark.parametrize("split", ["zigzag", "striped", "contiguous"])
def test_a_traced_rank(split):
    cu, rows = [0, 6, 18], np.arange(18)

    def local(rank):
        cp = ContextParallel(3, rank, split)
        return jax_rope.make_positions(6, cu_seqlens=cu, cp=cp), jax_rope.shard(rows, cp, axis=0, cu_seqlens=cu)

    positions, held = jax.jit(jax.vmap(local))(jnp.array([0, 1, 2, 3, -1]))
    for rank in range(3):
        cp = ContextParallel(3, rank, split)
        np.testing.assert_array_equal(positions[rank], reference.make_positions(6, cu_seqlens=cu, cp=cp))
        np.testing.assert_array_equal(held[rank], reference.shard(rows, cp, axis=0, cu_seqlens=cu))
    assert (np.stack([positions[3:], held[3:]]) == INVALID_POSITION).all()


def test_shard_never_narrows_host_values():
    with pytest.raises(ValueError, match="int64 values that JAX would change"):
        jax_rope.shard(np.array([0, 2**32]), ContextParallel(2, 0), axis=0)


@pytest.mark.flax
def test_the_module():
    from flax import nnx

    module = jax_rope.nnx.RotaryEmbedding(SPEC, backend="pallas" if GPU else "xla")
    assert not jax.tree.leaves(nnx.state(module))
    q, k = nnx.jit(lambda module, x: module((x, x), POSITIONS))(nnx.merge(*nnx.split(module)), X)
    assert_rotated(q, X)
    assert_rotated(k, X)


def test_members_are_mapped_and_differentiated_one_by_one(backend):
    q, k, positions = noise(3, 1, 4, 2, 12), noise(1, 4, 1, 12, seed=1), jnp.arange(4)

    def rotate(*members):
        return jax_rope.apply(members, SPEC, positions, backend=backend)

    mapped_q, same_k = jax.vmap(rotate, (0, None), (0, None))(q, k)
    np.testing.assert_array_equal(mapped_q[2], rotate(q[2])[0])
    np.testing.assert_array_equal(same_k, rotate(k)[0])
    alone = jax.grad(lambda k: (rotate(k)[0] ** 2).sum())(k)
    np.testing.assert_array_equal(jax.grad(lambda k: (rotate(q[0], k)[1] ** 2).sum())(k), alone)
    both = jax.grad(lambda q, k: (rotate(q, k)[1] ** 2).sum(), (0, 1))(q[0], k)
    np.testing.assert_array_equal(both[1], alone)
    assert not both[0].any()
