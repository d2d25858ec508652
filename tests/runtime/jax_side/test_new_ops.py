"""What the runtime derives for Ops that it has never seen: one that overwrites a cache, and one that is linear."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Op
from tests.backends import noise
from tests.runtime.jax_side import meshes
from tests.runtime.jax_side.test_core import KERNEL


class Unwritten(NamedTuple):
    x: Any
    slots: Any
    cache: Any


class Written(NamedTuple):
    doubled: Any
    cache: Any


@dataclass(frozen=True)
class Write(Op):
    overwrites = ("cache",)

    def portable(self, given):
        return Written(2 * given.x, jnp.asarray(given.cache).at[given.slots].set(given.x))

    def kernel(self, given, interpret):
        from jax_rope._runtime import launch

        def write(token, given, doubled):
            given.cache[given.slots[token]] = given.x[token]
            doubled[token] = 2 * given.x[token]

        (doubled,) = launch.run(write, [given], [(given.x.shape, given.x.dtype)], len(given.x), interpret)
        return Written(doubled, None)

    def labels(self, given):
        return {"x": "th", "slots": "t", "cache": ".h"}, Written("th", ".h")


GIVEN = Unwritten(noise(2, 256), np.array([3, 0], np.int32), noise(5, 256, seed=1))
EXACT = Written(2 * GIVEN.x, np.concatenate([GIVEN.x[1:], GIVEN.cache[1:3], GIVEN.x[:1], GIVEN.cache[4:]]))


def write(backend):
    return lambda *given: dispatch.call(Write(), Unwritten(*given), backend)


def assert_written(results):
    jax.tree.map(np.testing.assert_array_equal, results, EXACT)


@pytest.mark.parametrize("backend", ["xla", pytest.param(KERNEL, marks=pytest.mark.mosaic)])
def test_a_cache_is_left_alone_unless_it_is_donated(backend):
    given = jax.tree.map(jnp.array, GIVEN)
    assert_written(write(backend)(*given))
    np.testing.assert_array_equal(given.cache, GIVEN.cache)
    address = given.cache.unsafe_buffer_pointer()
    assert_written(results := jax.jit(write(backend), donate_argnums=2)(*given))
    assert results.cache.unsafe_buffer_pointer() == address


@pytest.mark.mosaic
@pytest.mark.parametrize("mapped", [False, True])
def test_the_kernel_returns_the_buffer_that_it_was_given(mapped):
    call, given = (jax.vmap(write("pallas")), [each[None] for each in GIVEN]) if mapped else (write("pallas"), GIVEN)
    text = jax.jit(call, donate_argnums=2).trace(*given).lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d)", text) == [("1", "2")]
    assert re.search(r"%arg2: \S+ \{tf.aliasing_output = 1", text)


@pytest.mark.gpu
def test_the_compiled_program_does_not_copy_a_donated_cache():
    text = jax.jit(write("pallas"), donate_argnums=2).lower(*GIVEN).compile().as_text()
    assert not re.search(r"f32\[5,256\]\S* (copy|fusion)\(", text)


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_overwriting_has_no_derivative(backend):
    with pytest.raises(TypeError, match="Write is not differentiable"):
        jax.grad(lambda x: write(backend)(x, *GIVEN[1:]).doubled.sum())(GIVEN.x)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_every_copy_of_a_cache_gets_every_token(axis_type):
    mesh = meshes.make_mesh(jax.devices("cpu"), axis_type)
    specs = P("data", "tensor"), P("data"), P(None, "tensor")
    with meshes.xla_as_kernels(), jax.set_mesh(mesh):
        results = jax.jit(write("pallas"))(*(meshes.place(mesh, *pair) for pair in zip(GIVEN, specs, strict=True)))
    assert_written(results)
    for shard in results.cache.addressable_shards:
        np.testing.assert_array_equal(shard.data, EXACT.cache[shard.index])


class Unrolled(NamedTuple):
    members: Any
    gain: Any


@dataclass(frozen=True)
class Roll(Op):
    by: int

    linear = True

    def portable(self, given):
        return [jnp.roll(x, self.by, 1) * jnp.sin(given.gain)[:, None] for x in given.members]

    def labels(self, given):
        return {"members": ["t."] * len(given.members), "gain": "t"}, ["t."] * len(given.members)

    def transposed(self):
        return Roll(-self.by)


@pytest.mark.parametrize("axes", [None, (0, None, 0)], ids=["plain", "mapped"])
def test_a_linear_op_gets_every_derivative_from_its_transpose(axes):
    def roll(q, k, gain):
        return dispatch.call(Roll(1), Unrolled((q, k), gain), "xla")

    arrays = noise(2, 2, 3) / 4, noise(2, 4) / 4, noise(2, 2, seed=1)
    call, arrays = (jax.vmap(roll, axes), arrays) if axes else (roll, (arrays[0][0], arrays[1], arrays[2][0]))
    check_grads(jax.jit(call), arrays, order=2, eps=1e-2, atol=1e-2, rtol=1e-2)
    _, back = jax.vjp(lambda q: call(q, *arrays[1:]), arrays[0])
    assert all(saved.size <= arrays[2].size for saved in jax.tree.leaves(back))
