"""The reference and every backend against the stored results of the fused operations."""

import numpy as np
import pytest

from shared_specs import MhcSpec, QkNorm, reference
from tests.backends import assert_near, backends, largest
from tests.vectors import fused
from tests.vectors.fused import POSITIONS, SPEC

CALLS = {
    "norm": lambda on, *ins, **options: [on.rms_norm_apply(*ins, SPEC, POSITIONS, layout="thd", **options)],
    "split": lambda on, *ins, **options: on.mla.split_kv(*ins, SPEC, POSITIONS, v_dim=16, layout="thd", **options),
    "qkv": lambda on, packed, weight, **options: on.qkv.split(
        packed,
        SPEC,
        POSITIONS,
        heads=4,
        kv_heads=2,
        norm=QkNorm(weight, None, across_heads=True),
        order="grouped",
        layout="thd",
        **options,
    ),
    "gated": lambda on, packed, factor, **options: on.qkv.split(
        packed,
        SPEC,
        POSITIONS,
        heads=2,
        kv_heads=1,
        gate="per_head",
        k_is_v=True,
        norm=QkNorm(None, None, values=True),
        q_factor=factor,
        layout="thd",
        **options,
    ),
    "project": lambda on, *ins, **options: [on.mla.project_q(*ins, SPEC, POSITIONS, heads=2, layout="thd", **options)],
}


@pytest.mark.parametrize("name", fused.BUILDERS)
def test_the_generator_reproduces_its_file(name):
    for key, value in fused.vectors(name).items():
        np.testing.assert_allclose(value, fused.load(name)[key], rtol=1e-12)


@pytest.mark.parametrize("name", CALLS)
def test_the_reference(name):
    stored = list(fused.load(name).values())
    for out, wanted in zip(CALLS[name](reference, *stored[:2]), stored[2:], strict=True):
        np.testing.assert_allclose(out, wanted, rtol=0, atol=1e-11)


@backends
@pytest.mark.parametrize("name", CALLS)
def test_each_backend(backend, name):
    stored = list(fused.load(name).values())
    outs = CALLS[name](backend.package, *(backend.array(x, "float16") for x in stored[:2]), backend=backend.name)
    for out, wanted in zip(outs, stored[2:], strict=True):
        assert_near(backend.numpy(out), wanted, "float16", largest(wanted) * (1e-3 if name == "project" else 4e-6))


@backends
def test_mxfp8(backend):
    x, *wanted = fused.load("mxfp8").values()
    exact, found = reference.mxfp8.quantize(x), backend.package.mxfp8.quantize(backend.array(x), backend=backend.name)
    np.testing.assert_equal([exact.rowwise, exact.rowwise_scales], wanted)
    np.testing.assert_equal([backend.bytes(found.rowwise), backend.bytes(found.rowwise_scales)], wanted)


@backends
def test_mhc(backend):
    *ins, wanted = fused.load("mhc").values()
    np.testing.assert_allclose(reference.mhc.hyper_connect(ins[0], lambda y: y, *ins[1:]), wanted, rtol=0, atol=1e-13)
    x, *parameters = map(backend.array, ins)
    out = backend.package.mhc.hyper_connect(x, lambda y: y, *parameters, backend=backend.name)
    assert_near(backend.numpy(out), wanted, "float32", 4e-5 * largest(wanted, None))


@pytest.mark.covering
@backends
@pytest.mark.parametrize("name", ["plain", "shifted"])
def test_mhc_chain(backend, name):
    def chain(on, x, weight, alpha, bias, gain, **options):
        rest = weight, alpha, bias, MhcSpec(shifted=name == "shifted")
        line, carry = on.mhc.enter(x, *rest, gain=gain, **options)
        line, carry = on.mhc.advance(carry, line, *rest, gain=gain, **options)
        return on.mhc.leave(carry, line, **options)

    stored = fused.load("mhc chain")
    ins, wanted = list(stored.values())[:5], stored[name]
    np.testing.assert_allclose(chain(reference, *ins), wanted, rtol=0, atol=1e-12)
    out = chain(backend.package, *map(backend.array, ins), backend=backend.name)
    assert_near(backend.numpy(out), wanted, "float32", 4e-5 * largest(wanted, None))
