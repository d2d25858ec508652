"""Sharded programs, for simulated CPU devices and for one GPU that stands in for eight.

Run as a script on a GPU, it checks the real kernel on the first device's shard under a mock topology.
"""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rope
from jax_rope._runtime import backends
from shared_specs import ContextParallel, RopeSpec, reference
from tests.backends import assert_promise, noise, transposed

SPEC = RopeSpec(32, pairing="adjacent_to_half", placement="trailing")
X = noise(4, 8, 6, 48)
LOCAL_SHAPE = (2, 4, 3, 48)
SHARDED = P("data", "context", "tensor")
MODES = ("auto", "explicit", "shard_map")
POSITIONS = {
    "per batch": (np.arange(32, dtype=np.int32).reshape(4, 8) * 999, P("data", "context")),
    "shared": (np.arange(8, dtype=np.int32)[None] * 999, P(None, "context")),
    "float": (np.arange(8, dtype=np.float32) * 9.25, P("context")),
}


def make_mesh(devices, *axis_types):
    return Mesh(
        np.array(devices).reshape(2, 2, 2),
        ("data", "context", "tensor"),
        axis_types=axis_types * (3 // len(axis_types)),
    )


def place(mesh, values, spec):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), lambda index: values[index])


def collectives(compiled):
    return re.findall(r"all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter", compiled.as_text())


@contextlib.contextmanager
def xla_as_kernels():
    """A CPU cannot run the kernels, so XLA computes each shard and all the partitioning around it is real."""

    with mock.patch.multiple(backends, device_obstacle=lambda platform: None, on_kernel=backends.on_portable):
        try:
            yield
        finally:
            jax.clear_caches()


@contextlib.contextmanager
def kernel_shapes():
    """Records the shape of the first array on which each kernel is traced."""
    with mock.patch.object(backends, "on_kernel", wraps=backends.on_kernel) as kernel:
        shapes = []
        yield shapes
        shapes += [jax.tree.leaves(call.args[1])[0].shape for call in kernel.call_args_list]


def assert_shards(array, exact, spec):
    for shard in array.addressable_shards:
        assert_promise([np.asarray(shard.data)], [exact[shard.index]], spec)


def check(devices, mode, name, backend):
    mesh = make_mesh(devices, AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    positions, position_spec = POSITIONS[name]

    def both_ways(x, positions):
        out, back = jax.vjp(lambda x: jax_rope.apply(x, SPEC, positions, backend=backend), x)
        return out, back(x)[0]

    if mode == "shard_map":
        both_ways = jax.shard_map(both_ways, mesh=mesh, in_specs=(SHARDED, position_spec), out_specs=SHARDED)
    arguments = place(mesh, X, SHARDED), place(mesh, positions, position_spec if name == "per batch" else P())
    jax.clear_caches()
    with jax.set_mesh(mesh), kernel_shapes() as shapes:
        compiled = jax.jit(both_ways).lower(*arguments).compile()
        out, grad = compiled(*arguments)
    assert not collectives(compiled)
    assert out.sharding.is_equivalent_to(arguments[0].sharding, 4)
    if backend == "pallas":
        # The compiler's partitioner also traces the global shape, for the result's type.
        assert set(shapes) - ({X.shape} if mode == "auto" else set()) == {LOCAL_SHAPE}
    assert_shards(out, reference.apply(X, SPEC, positions), SPEC)
    assert_shards(grad, reference.apply(X, transposed(SPEC), positions), transposed(SPEC))
    return compiled


def check_tables(devices, mode, with_rows, backend):
    mesh = make_mesh(devices, AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    angles, rows = (noise(7, 32), POSITIONS["per batch"][0] % 7) if with_rows else (noise(4, 8, 32), None)
    options, tokens = {"rotary_dim": 32, "pairing": SPEC.pairing, "placement": SPEC.placement}, P("data", "context")

    def rotate(x, angles, rows):
        return jax_rope.apply_angles(x, angles, rows=rows, backend=backend, **options)

    if mode == "shard_map":
        rotate = jax.shard_map(
            rotate, mesh=mesh, in_specs=(SHARDED, P() if with_rows else tokens, tokens), out_specs=SHARDED
        )
    arguments = place(mesh, X, SHARDED), place(mesh, angles, P()), place(mesh, rows, tokens) if with_rows else None
    jax.clear_caches()
    with jax.set_mesh(mesh), kernel_shapes() as shapes:
        compiled = jax.jit(rotate).lower(*arguments).compile()
        out = compiled(*arguments)
    assert not collectives(compiled)
    assert (LOCAL_SHAPE in shapes) == (backend == "pallas")
    exact = reference.apply_angles(X, angles, rows=rows, **options)
    for shard in out.addressable_shards:
        np.testing.assert_allclose(shard.data, exact[shard.index], atol=2e-5)


def check_rank_from_the_mesh(devices, backend):
    mesh, cu = make_mesh(devices, AxisType.Auto), [0, 2, 8]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=SHARDED, out_specs=SHARDED)
    def rotate(x):
        cp = ContextParallel(2, jax.lax.axis_index("context"))
        return jax_rope.apply(x, SPEC, jax_rope.make_positions(4, cu_seqlens=jnp.array(cu), cp=cp), backend=backend)

    positions = np.concatenate([reference.make_positions(4, cu_seqlens=cu, cp=ContextParallel(2, r)) for r in (0, 1)])
    assert_shards(rotate(place(mesh, X, SHARDED)), reference.apply(X, SPEC, positions), SPEC)


if __name__ == "__main__":
    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    for each in MODES:
        for positions_name in POSITIONS:
            assert "mosaic_gpu" in check(jax.devices(), each, positions_name, "pallas").as_text()
            print("passed", each, positions_name)
        for picked in (False, True):
            check_tables(jax.devices(), each, picked, "pallas")
            print("passed", each, "tables")
    check_rank_from_the_mesh(jax.devices(), "pallas")
    print("passed traced rank")
