"""`mla.split_kv` and `mla.project_q` in both frameworks."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from shared_specs import RopeSpec, mrope_axes, reference
from shared_specs._testing.accuracy import half_ulp
from shared_specs._testing.cases import CASES, Case
from tests.backends import (
    assert_near,
    assert_promise,
    backends,
    frameworks,
    largest,
    noise,
    recent_kernels,
    transposed,
)
from tests.machine import GPU
from tests.ops.test_mxfp8 import assert_same_bits

DEEPSEEK = CASES["deepseek-v3"].spec
MANY = 128 if GPU else 9


def trailing(rotary_dim, **options):
    return RopeSpec(rotary_dim, placement="trailing", **options)


SPLITS = [  # the case holds kv's heads and width
    (Case("deepseek", DEEPSEEK, ((MANY, 256),), "sbhd", per_batch=False), 128, "bfloat16"),
    (Case("packed", DEEPSEEK, ((20, 448),), "thd", length=5), 256, "float16"),
    (Case("adjacent", trailing(32, pairing="adjacent"), ((7, 96),), "bhsd", length=9), 64, "bfloat16"),
    (Case("odd", trailing(6, amplitude=0.5), ((3, 12),), length=17, position_dtype="float32"), 5, "float32"),
    (Case("axes", trailing(16, axes=mrope_axes([2, 3, 3]), pairing="half_to_adjacent"), ((1, 24),)), 8, "float32"),
    (Case("no-value", trailing(8), ((2, 8),)), 0, "float32"),
    (Case("no-plain", trailing(8), ((2, 8),)), 8, "bfloat16"),
    (Case("no-tokens", trailing(8), ((2, 8),), batch=0, per_batch=False), 4, "float32"),
    (Case("no-heads", trailing(8), ((0, 8),)), 4, "float32"),
]


@pytest.mark.covering
@backends
@pytest.mark.parametrize(("case", "v_dim", "dtype"), SPLITS, ids=[row[0].name for row in SPLITS])
def test_split_kv_forward_and_backward(backend, case, v_dim, dtype):
    spec, layout, rotary_dim = case.spec, case.layout, case.spec.rotary_dim
    arrays, positions = dataclasses.replace(case, members=(*case.members, (1, rotary_dim))).inputs()
    key, value = reference.mla.split_kv(*arrays, spec, positions, v_dim=v_dim, layout=layout)
    grads = [noise(*key.shape, seed=1), noise(*value.shape, seed=2)]

    def forward(arrays):
        given = backend.positions(positions)
        return list(
            backend.package.mla.split_kv(*arrays, spec, given, v_dim=v_dim, layout=layout, backend=backend.name)
        )

    results = backend.outputs_and_gradients(forward, *([backend.array(x, dtype) for x in xs] for xs in (arrays, grads)))
    (found_key, found_value), (kv_grad, rope_grad) = ([backend.numpy(x) for x in xs] for xs in results)
    assert_promise([found_key], [key], spec, dtype)
    np.testing.assert_array_equal(found_value, value)
    np.testing.assert_array_equal(kv_grad, np.concatenate([grads[0][..., :-rotary_dim], grads[1]], -1))
    # float32 adds this noise exactly, and 16 bits would not.
    summed = grads[0][..., -rotary_dim:].sum(layout.index("h"), keepdims=True)
    exact = reference.apply(summed, transposed(spec), positions, layout=layout)
    assert_promise([rope_grad], [exact], transposed(spec), dtype)


PROJECTIONS = [  # the case holds the query's heads and width
    (Case("deepseek", DEEPSEEK, ((MANY // 2, 192),), "sbhd", length=35, per_batch=False), 72, "bfloat16"),
    (Case("packed", DEEPSEEK, ((3, 128),), "thd", length=1100 if GPU else 131), 136, "float16"),
    (Case("adjacent", trailing(32, pairing="adjacent"), ((3, 96),), "bhsd", batch=3, length=5), 8, "bfloat16"),
    (Case("axes", trailing(128, axes=mrope_axes([16, 24, 24]), amplitude=0.5), ((1, 128),), length=33), 64, "bfloat16"),
    (Case("one-token", trailing(64, pairing="half_to_adjacent"), ((2, 64),), batch=1, length=1), 16, "float16"),
    (Case("one product", DEEPSEEK, ((MANY // 2, 192),), length=700 if GPU else 35), 192, "bfloat16"),
    (Case("one product, adjacent", trailing(32, pairing="adjacent"), ((5, 64),), "thd", length=131), 64, "float16"),
    (Case("no-tokens", DEEPSEEK, ((2, 64),), batch=0, per_batch=False), 16, "bfloat16"),
]
projections = pytest.mark.parametrize(("case", "depth", "dtype"), PROJECTIONS, ids=[row[0].name for row in PROJECTIONS])


class Projection:
    def __init__(self, backend, case, depth, dtype):
        ((heads, width),), ((self.grad,), self.positions) = case.members, case.inputs()
        self.backend, self.spec, self.dtype, self.head_dim = backend, case.spec, dtype, case.layout.index("h")
        self.options = {"heads": heads, "layout": case.layout}
        self.x = noise(*np.delete(self.grad.shape[:-1], self.head_dim), depth)
        self.weight = noise(heads * width, depth, seed=1) / 16

    def arrays(self):
        return [self.backend.array(x, self.dtype) for x in (self.x, self.weight)]

    def __call__(self, arrays, quantize=None):
        positions, options = self.backend.positions(self.positions), {"backend": self.backend.name, **self.options}
        return self.backend.package.mla.project_q(*arrays, self.spec, positions, quantize=quantize, **options)

    def exact(self, quantize=None):
        return reference.mla.project_q(
            self.x, self.weight, self.spec, self.positions, quantize=quantize, **self.options
        )

    def slack(self, values):
        """A backend may round between the product and the rotation."""
        return 3 * half_ulp(largest(values), self.dtype)

    def check_backward(self, forward):
        backend, layout = self.backend, self.options["layout"]
        (out,), found = backend.outputs_and_gradients(forward, self.arrays(), [backend.array(self.grad, self.dtype)])
        back = reference.apply(self.grad, transposed(self.spec), self.positions, layout=layout)
        rows = self.x.reshape(-1, self.x.shape[-1])
        flat = np.moveaxis(back, self.head_dim, -2).reshape(len(rows), len(self.weight))
        for got, (left, right) in zip(found, ((flat, self.weight), (flat.T, rows)), strict=True):
            # The rotated gradient is rounded, and those errors add as a random walk.
            slack = 4 * np.sqrt(half_ulp(left, self.dtype) ** 2 @ right**2) + 4e-6 * np.abs(left) @ np.abs(right)
            assert_near(backend.numpy(got).reshape(slack.shape), left @ right, self.dtype, slack)
        return backend.numpy(out)


@pytest.mark.at_most(4)
@backends
@projections
def test_project_q_forward_and_backward(backend, case, depth, dtype):
    call = Projection(backend, case, depth, dtype)
    out, exact = call.check_backward(lambda arrays: [call(arrays)]), call.exact()
    assert_near(out, exact, dtype, call.slack(exact))


@pytest.mark.at_most(4)
@backends
@projections
def test_quantised_query_is_near_and_its_gradient_goes_straight_through(backend, case, depth, dtype):
    call = Projection(backend, case, depth, dtype)
    which = ("rowwise", "columnwise")[depth // 8 % 2]
    out, exact = call.check_backward(lambda arrays: [call(arrays, which).dequantize(which)]), call.exact()
    # E4M3 has 3 bits of mantissa, and its least step is 2**-9 of a scale that is under 1/224 of the largest value.
    assert_near(out, exact, dtype, np.abs(exact) / 16 + largest(exact, None) * 2.0**-17 + 2 * call.slack(exact))


@pytest.mark.at_most(4)
@backends
@projections
def test_exact_products_quantise_bit_for_bit(backend, case, depth, dtype):
    """At position 0 no arithmetic rounds, so this pins the blocks, the padding and the order of the channels."""
    call = Projection(backend, case, depth, dtype)
    call.positions = np.zeros_like(call.positions)
    call.x = np.abs(np.sign(call.x)) * 2.0 ** (np.arange(call.x[..., :1].size) % 5).reshape(*call.x.shape[:-1], 1)
    call.x[..., 0], call.x[..., 1:] = call.x.max(-1), call.x[..., 1:] * (np.arange(1, depth) % 7 == 0)
    call.weight = np.floor(np.abs(call.weight) * 40) + 1
    call.x, call.weight = call.x.astype(np.float32), call.weight.astype(np.float32)
    assert_same_bits(backend, call(call.arrays(), "both"), call.exact("both"))


@frameworks
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"spec": RopeSpec(8)}, ValueError, "placement='leading'"),
        ({"k_rope": (1, 3, 2, 8)}, ValueError, "one head"),
        ({"k_rope": (1, 3, 8)}, ValueError, "k_rope has shape"),
        ({"v_dim": 17}, ValueError, "v_dim is 17"),
        ({"v_dim": 4.0}, TypeError, "v_dim"),
        ({"dtype": "float16"}, TypeError, "one dtype"),
        ({"positions": [0, 1]}, ValueError, "positions"),
    ],
)
def test_split_kv_refuses(backend, change, error, message):
    given = {"spec": trailing(8), "k_rope": (1, 3, 1, 8), "v_dim": 8, "dtype": None, "positions": [0, 1, 2], **change}
    kv, k_rope = backend.array(noise(1, 3, 2, 16)), backend.array(noise(*given["k_rope"]), given["dtype"])
    with pytest.raises(error, match=message):
        backend.package.mla.split_kv(kv, k_rope, given["spec"], given["positions"], v_dim=given["v_dim"])


@frameworks
@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (RopeSpec(8), {}, "placement='leading'"),
        (trailing(8), {"heads": 5}, r"\(5 \* head_dim, 16\)"),
        (trailing(32), {}, "narrower than rotary_dim=32"),
        (trailing(8), {"quantize": "rowwise"}, "multiple of 32"),
        (trailing(8), {"quantize": "fp8"}, "quantize"),
        (trailing(8), {"layout": "thd"}, "needs 2 dimensions"),
    ],
)
def test_project_q_refuses(backend, spec, options, message):
    x, weight = backend.array(noise(1, 3, 16)), backend.array(noise(48, 16))
    with pytest.raises(ValueError, match=message):
        backend.package.mla.project_q(x, weight, spec, [0, 1, 2], **{"heads": 2, **options})


@pytest.mark.at_most(1)
@recent_kernels
def test_a_product_of_whole_tiles_gives_both_directions_in_either_layout_of_scales(backend):
    call = Projection(backend, Case("tiles", DEEPSEEK, ((2, 192),), "thd", length=1120 if GPU else 160), 64, "bfloat16")
    plain = call(call.arrays(), "both")
    # The product and the query are rounded, as separate kernels would round them.
    product = (call.x @ call.weight.T).astype(ml_dtypes.bfloat16).astype(np.float32).reshape(-1, 2, 192)
    query = reference.apply(product, call.spec, call.positions, layout="thd")
    exact = reference.mxfp8.quantize(query.astype(ml_dtypes.bfloat16).astype(np.float32), "both")
    call.options["scale_layout"] = "blocked"
    for which in ("rowwise", "columnwise"):
        values = backend.numpy(plain.dequantize(which))
        assert np.mean(values != exact.dequantize(which)) < 1e-3
        np.testing.assert_array_equal(backend.numpy(call(call.arrays(), "both").dequantize(which)), values)


@pytest.mark.at_most(1)
@recent_kernels
def test_the_codes_are_those_of_the_rounded_query_whether_or_not_the_product_is_fused(backend):
    """A K of 68 cannot fuse, and its last columns are zero."""
    x, weight = np.round(noise(1, 32, 64) / 2), np.sign(noise(64, 64, seed=1))
    found = []
    for padding in (0, 4):
        arrays = [backend.array(np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, padding)]), "bfloat16") for a in (x, weight)]
        options = {"heads": 1, "quantize": "rowwise", "backend": backend.name}
        found.append(backend.bytes(backend.package.mla.project_q(*arrays, DEEPSEEK, np.arange(32), **options).rowwise))
    assert np.mean(found[0] != found[1]) < 1e-3
