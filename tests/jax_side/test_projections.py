"""XLA does not merge the large projections that feed a kernel."""

import contextlib
import re

import jax
import jax.numpy as jnp
import pytest

import jax_rope
from jax_rope import _projections
from shared_specs import RopeSpec
from tests.backends import noise
from tests.jax_side import meshes
from tests.jax_side.fused import assert_close
from tests.jax_side.test_core import lower_for_cuda
from tests.machine import GPU

SPEC = RopeSpec(128)


def project(x, weights):
    return [(x @ weight.astype(x.dtype)).reshape(1, len(x), -1, 128) for weight in weights]


def rotate(members, backend="pallas"):
    return jax_rope.apply(tuple(members), SPEC, jnp.arange(members[0].shape[1]), backend=backend)


def layer(x, weights, backend="pallas"):
    q, k, v = project(x, weights)
    return *rotate((q, k), backend), v


def shapes(tokens=1024, columns=(4096, 1024, 1024), stored="bfloat16"):
    return jax.ShapeDtypeStruct((tokens, 4096), "bfloat16"), [jax.ShapeDtypeStruct((4096, n), stored) for n in columns]


def chains(text):
    """How many barriers lie right before the first operand of each product."""
    found, depth = [], {}
    for result, name, operand in re.findall(r"(%\w+) = stablehlo\.(\w+) (%\w+)", text):
        depth[result] = depth.get(operand, 0) + 1 if name == "optimization_barrier" else 0
        found += [depth.get(operand, 0)] * (name == "dot_general")
    return found


@pytest.mark.mosaic
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_each_large_projection_gets_a_chain_of_its_own(stored):
    assert chains(lower_for_cuda(layer, *shapes(stored=stored))) == [1, 2, 0]


def in_8_bits(x, weights):
    x, *weights = (each.astype("float8_e4m3fn") for each in (x, *weights[:2]))
    return rotate([jnp.dot(x, each, preferred_element_type="bfloat16").reshape(1, len(x), -1, 128) for each in weights])


def stacked(x, weights):
    return jax.tree.map(lambda each: jax.ShapeDtypeStruct((4, *each.shape), each.dtype), (x, weights))


LEFT_ALONE = {
    "few tokens": (layer, shapes(tokens=16)),
    "narrow keys": (layer, shapes(tokens=8192, columns=(4096, 256, 256))),
    "quantised weights": (layer, shapes(stored="float8_e4m3fn")),
    "a product in 8 bits": (in_8_bits, shapes()),
    "a batch of narrow keys": (jax.vmap(layer), stacked(*shapes(columns=(4096, 128, 128)))),
    "scaled weights": (lambda x, weights: layer(x, [2 * weight for weight in weights]), shapes()),
    "the portable backend": (lambda x, weights: layer(x, weights, "xla"), shapes()),
    "one member": (lambda x, weights: rotate(project(x, weights)[:1]), shapes()),
    "a bias": (lambda x, weights: rotate([each + 1 for each in project(x, weights)[:2]]), shapes()),
}


@pytest.mark.mosaic
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_other_products_are_left_alone(name):
    function, arguments = LEFT_ALONE[name]
    assert set(chains(lower_for_cuda(function, *arguments))) == {0}


def test_barriers_change_no_value_or_gradient(monkeypatch):
    """In a `scan`, and with one product as both members. On a CPU, XLA stands in for the kernels."""

    def run(backend, x, weights):
        def step(x, weights):
            q, k, _ = layer(x, weights, backend)
            return sum(rotate(project(x, weights)[:1] * 2, backend), q * k).reshape(x.shape), k

        outs, back = jax.vjp(lambda x, weights: jax.lax.scan(step, x, weights), x, weights)
        return outs, back(outs)

    monkeypatch.setattr(_projections, "_LEAST_MULTIPLICATIONS", 1)
    arguments = noise(3, 512), [noise(2, 512, 512, seed=seed) / 64 for seed in (1, 2, 3)]
    with jax.default_matmul_precision("highest"), contextlib.nullcontext() if GPU else meshes.xla_as_kernels():
        lowered = jax.jit(run, static_argnums=0).lower("pallas", *arguments)
        assert sorted(filter(None, chains(lowered.as_text()))) == [1, 2, 3]
        assert_close(lowered.compile()(*arguments), run("xla", *arguments))


@pytest.mark.gpu
def test_the_compiled_program_copies_no_member_out_of_a_merged_product():
    assert not re.search(r" (slice|concatenate)\(", jax.jit(layer).lower(*shapes()).compile().as_text())
