"""mHC in both frameworks."""

import dataclasses
import operator
import pickle

import numpy as np
import pytest

from shared_specs import MhcSpec, reference
from tests.backends import assert_near, backends, frameworks, kernels, largest, noise
from tests.machine import GPU

ODD = MhcSpec(iterations=3, norm_eps=0.25, pre_eps=0.125, sinkhorn_eps=0.01, post_scale=1.5, transposed=False)
BLOCKS = [  # the shape of the streams, their dtype, and the spec
    ((1100 if GPU else 37, 4, 4096 if GPU else 64), "bfloat16", MhcSpec()),
    ((2, 3, 2, 600), "float32", MhcSpec.deepseek_v4()),
    ((5, 3, 7), "float16", MhcSpec.liger()),
    ((70 if GPU else 3, 8, 32), "bfloat16", ODD),
    ((5, 33), "float32", ODD),
]
blocks = pytest.mark.parametrize(("shape", "dtype", "spec"), BLOCKS, ids=[str(row[0][-2]) for row in BLOCKS])
# Of a gradient's norm. The 16-bit ones allow for the rounding of the layer's input, its output and their gradients.
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.5e-2}


def parameters(shape):
    n, width = shape[-2:]
    weight = np.random.default_rng(1).normal(size=(n * n + 2 * n, n * width)) / (n * width) ** 0.5
    return [weight.astype(np.float32), np.float32([0.7, -1.1, 1.3]), noise(n * n + 2 * n, seed=2) / 4]


def both_ways(backend, call, values, dtypes):
    """The results, the gradients that were sent back, and the arguments' gradients. `call` takes a package first."""
    exact = call(reference, *values)
    grads = [noise(*out.shape, seed=9 + index) for index, out in enumerate(exact)]

    def forward(arrays):
        return list(call(backend.package, *arrays, backend=backend.name))

    arrays = [backend.array(*pair) for pair in zip(values, dtypes, strict=False)]
    sent = [backend.array(grad, dtypes[-1]) for grad in grads]
    outs, found = backend.outputs_and_gradients(forward, arrays, sent)
    assert [each.dtype for each in (*outs, *found)] == [each.dtype for each in (*sent, *arrays)]
    return [backend.numpy(out) for out in outs], grads, [backend.numpy(grad) for grad in found]


def check(backend, call, values, dtypes, slack, tolerance):
    """`dtypes` ends with that of the results. Gradients are held against the reference's slope in random directions."""
    outs, grads, found = both_ways(backend, call, values, dtypes)
    for out, exact in zip(outs, call(reference, *values), strict=True):
        assert_near(out, exact, dtypes[-1], slack * largest(exact, None))

    def loss(index, shift):
        moved = [value + shift if at == index else value for at, value in enumerate(values)]
        return sum((out * grad).sum() for out, grad in zip(call(reference, *moved), grads, strict=True))

    for index, grad in enumerate(found):
        direction = np.random.default_rng(index).choice([-1e-6, 1e-6], grad.shape)
        slope = (loss(index, direction) - loss(index, -direction)) / 2
        assert abs((grad * direction).sum() - slope) <= 1e-6 * tolerance * np.linalg.norm(grad), index
    return found


def block(spec, layer=operator.mul):
    def call(on, x, other, *rest, **options):
        return [on.mhc.hyper_connect(x, lambda y: layer(y, other), *rest, spec, **options)]

    return call


@pytest.mark.covering
@backends
@blocks
def test_sinkhorn(backend, shape, dtype, spec):
    def call(on, logits, **options):
        return [on.mhc.sinkhorn(logits, spec, **options)]

    check(backend, call, [noise(*shape[:-1], shape[-2])], [dtype] * 2, 4e-6, TOLERANCES[dtype])


@pytest.mark.at_most(4)
@kernels
@pytest.mark.parametrize("iterations", [1, 2, 4, 5, 10])
def test_sinkhorn_goes_back_through_every_iteration(backend, iterations):
    def call(on, logits, **options):
        return [on.mhc.sinkhorn(logits, MhcSpec(iterations=iterations), **options)]

    check(backend, call, [3 * noise(5, 3, 3)], ["float32"] * 2, 4e-6, TOLERANCES["float32"])


@pytest.mark.at_most(4)
@backends
@blocks
def test_coefficients(backend, shape, dtype, spec):
    def call(on, *arrays, **options):
        return on.mhc.coefficients(*arrays, spec, **options)

    check(backend, call, [noise(*shape), *parameters(shape)], [dtype, *["float32"] * 4], 4e-5, TOLERANCES[dtype])


@backends
def test_raw_coefficients_are_those_from_before_sinkhorn(backend):
    def call(on, *arrays, **options):
        return on.mhc.coefficients(*arrays, MhcSpec(transposed=False), raw=True, **options)

    arrays = [noise(3, 2, 8), *parameters((3, 2, 8))]
    check(backend, call, arrays, ["float32"] * 5, 4e-5, TOLERANCES["float32"])
    *_, logits, rms = reference.mhc.coefficients(*arrays, raw=True)
    np.testing.assert_allclose(reference.mhc.sinkhorn(logits), reference.mhc.coefficients(*arrays)[2])
    np.testing.assert_allclose(rms[:, 0], np.linalg.norm(arrays[0], axis=(1, 2)) / 4, rtol=1e-6)


@pytest.mark.at_most(4)
@backends
@blocks
def test_aggregate(backend, shape, dtype, spec):
    def call(on, *arrays, **options):
        return [on.mhc.aggregate(*arrays, **options)]

    mapping = dtype if spec.transposed else "float32"
    check(backend, call, [noise(*shape), noise(*shape[:-1], seed=1)], [dtype, mapping, dtype], 1e-6, TOLERANCES[dtype])


@pytest.mark.at_most(4)
@backends
@blocks
def test_combine(backend, shape, dtype, spec):
    def call(on, *arrays, **options):
        return [on.mhc.combine(*arrays, **options)]

    shapes = [shape, (*shape[:-2], shape[-1]), shape[:-1], (*shape[:-1], shape[-2]), shape[-1:]][
        : 5 - spec.eps_inside_root
    ]
    dtypes = [dtype, dtype if spec.transposed else "float32", "float32", dtype, "float32"][: len(shapes)]
    values = [noise(*each, seed=seed) for seed, each in enumerate(shapes)]
    check(backend, call, values, [*dtypes, dtype], 1e-6, TOLERANCES[dtype])


@pytest.mark.at_most(2)
@backends
@blocks
def test_hyper_connect(backend, shape, dtype, spec):
    values = [noise(*shape), noise(*shape[:-2], shape[-1], seed=5) / 4, *parameters(shape)]
    tolerance = TOLERANCES[dtype]
    check(backend, block(spec), values, [dtype, dtype, *["float32"] * 3, dtype], tolerance / 2, tolerance)


@pytest.mark.exhaustive
@kernels
def test_few_tokens_split_their_channels_and_repeat_bit_for_bit(backend):
    shape = (2, 4, 7168 if GPU else 320)
    values, dtypes = [noise(*shape), noise(2, shape[-1]), *parameters(shape)], ["float32"] * 6
    first = check(backend, block(MhcSpec()), values, dtypes, 5e-5, 1e-4)
    np.testing.assert_equal(first, both_ways(backend, block(MhcSpec()), values, dtypes)[2])


@pytest.mark.at_most(1)
@backends
@pytest.mark.parametrize(
    "spec", [MhcSpec(), MhcSpec.liger(), MhcSpec(norm_eps=1e-20, sinkhorn_eps=1e-20)], ids=["outside", "inside", "tiny"]
)
def test_extreme_logits_and_an_all_zero_token_stay_finite(backend, spec):
    x, (weight, alpha, bias) = noise(3, 3, 8), parameters((3, 8))
    x[1] = 0
    for scale, offset in ((1, 1), (1e4, 1), (1, 1e30)):
        values = [x, noise(3, 8), weight, alpha * np.float32(scale), bias * np.float32(offset)]
        outs, _, found = both_ways(backend, block(spec, operator.add), values, ["float32"] * 6)
        assert all(np.isfinite(each).all() for each in (*outs, *found))


@pytest.mark.at_most(1)
@backends
@pytest.mark.parametrize("inside", [False, True])
def test_an_all_zero_token_has_the_reference_gradient(backend, inside):
    x, spec = noise(3, 3, 8), dataclasses.replace(ODD, eps_inside_root=inside)
    x[1] = 0
    check(backend, block(spec, operator.add), [x, noise(3, 8), *parameters((3, 8))], ["float32"] * 6, 5e-5, 1e-4)


@backends
def test_no_tokens_give_zero_gradients(backend):
    values = [noise(2, 0, 4, 8), noise(2, 0, 8), *parameters((4, 8))]
    (out,), _, found = both_ways(backend, block(MhcSpec()), values, ["float32"] * 6)
    assert out.shape == (2, 0, 4, 8)
    assert not any(grad.any() for grad in found)


@backends
def test_h_res_sends_stream_j_to_stream_i(backend):
    arrays = [[1], [2], [3], [4]], [0], [0] * 4, np.roll(np.eye(4), 1, 1)
    out = backend.package.mhc.combine(*(backend.array(np.float32(each)) for each in arrays), backend=backend.name)
    assert backend.numpy(out).ravel().tolist() == [4, 1, 2, 3]


@frameworks
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": (8,)}, ValueError, r"\[\.\.\., streams, width\]"),
        ({"weight": (32, 24)}, ValueError, r"weight has shape \(32, 24\).*needs \(24, 32\)"),
        ({"alpha": (1,)}, ValueError, "alpha has shape"),
        ({"bias": (16,)}, ValueError, "bias has shape"),
        ({"layer": None}, TypeError, "layer must be callable"),
        ({"layer": lambda y: y[:, :4]}, ValueError, "the result of layer has shape"),
        ({"layer": lambda y: (y, None)}, TypeError, "the result of layer must be"),
        ({"spec": "liger"}, TypeError, "MhcSpec"),
        ({"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    given = {"x": (2, 4, 8), "layer": lambda y: y, "weight": (24, 32), "alpha": (3,), "bias": (24,), **change}
    given = {name: backend.array(noise(*value)) if isinstance(value, tuple) else value for name, value in given.items()}
    with pytest.raises(error, match=message):
        backend.package.mhc.hyper_connect(**given)


@pytest.mark.parametrize("change", [{"iterations": 0}, {"norm_eps": 0}, {"sinkhorn_eps": 1e-50}, {"transposed": 1}])
def test_a_bad_spec_names_its_field(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        MhcSpec(**change)


def test_specs_are_values():
    assert pickle.loads(pickle.dumps(ODD)) in {dataclasses.replace(ODD)}
    assert MhcSpec.megatron() == MhcSpec() != MhcSpec.deepseek_v4()
