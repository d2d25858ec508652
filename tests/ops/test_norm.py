"""`rms_norm_apply` in both frameworks."""

import dataclasses

import numpy as np
import pytest

from shared_specs import RopeSpec, reference
from shared_specs._testing.cases import CASES
from tests.backends import DTYPES, assert_near, backends, frameworks, kernels, largest, noise, transposed
from tests.machine import GPU

SPEC, POSITIONS = RopeSpec(8), np.arange(3, dtype=np.int32)


def exact_gradients(x, weight, grad, spec, positions, eps, layout):
    """Each with the size of the terms that it sums. `weight` is the whole gain."""
    back = reference.apply(grad, transposed(spec), positions, layout=layout)
    scale = 1 / np.sqrt(np.mean(np.square(x, dtype=float), -1, keepdims=True) + eps)
    unit, gained = x * scale, back * weight
    x_grad = scale * (gained - unit * np.mean(gained * unit, -1, keepdims=True))
    tokens = tuple(range(x.ndim - 1))
    terms = (largest(back) * np.abs(unit)).sum(tokens)
    return (x_grad, scale * largest(back) * largest(weight)), ((back * unit).sum(tokens), terms)


def check(backend, case, dtype, weight_dtype="float32", eps=1e-6, zero_centered=False):
    (xs, positions), (grads, _) = case.inputs(), case.inputs(1)
    weights = [noise(x.shape[-1], seed=index) for index, x in enumerate(xs)]
    options = {"eps": eps, "zero_centered": zero_centered, "layout": case.layout}

    def forward(arrays):
        members, gains = arrays[: len(xs)], arrays[len(xs) :]
        given = backend.positions(positions)
        return backend.package.rms_norm_apply(members, gains, case.spec, given, backend=backend.name, **options)

    arrays = [backend.array(x, dtype) for x in xs] + [backend.array(weight, weight_dtype) for weight in weights]
    outs, found = backend.outputs_and_gradients(forward, arrays, [backend.array(grad, dtype) for grad in grads])
    assert [each.dtype for each in (*outs, *found)] == [each.dtype for each in arrays[: len(xs)] + arrays]
    for index, exact in enumerate(reference.rms_norm_apply(xs, weights, case.spec, positions, **options)):
        assert_near(backend.numpy(outs[index]), exact, dtype, 4e-6 * largest(exact))
        gain = weights[index] + zero_centered
        both = exact_gradients(xs[index], gain, grads[index], case.spec, positions, eps, case.layout)
        for got, (want, size), kind in zip(found[index :: len(xs)], both, (dtype, weight_dtype), strict=True):
            assert_near(backend.numpy(got), want, kind, 8e-6 * size)
    return [backend.numpy(grad) for grad in found]


def small(case):
    """The interpreters take a long time for each block."""
    if GPU:
        return case
    members = tuple((min(heads, 5), width) for heads, width in case.members)
    return dataclasses.replace(case, members=members, length=min(case.length, 19))


@pytest.mark.at_most(8)
@backends
@pytest.mark.parametrize(("index", "name"), list(enumerate(CASES)), ids=list(CASES))
def test_every_spec_forward_and_backward(backend, index, name):
    dtype = DTYPES[index % 3]
    check(
        backend, small(CASES[name]), dtype, (dtype, "float32")[index % 2], (1e-6, 0.25)[index % 4 // 2], index % 5 < 2
    )


@pytest.mark.exhaustive
@kernels
def test_weight_gradients_of_many_blocks_repeat_bit_for_bit(backend):
    case = dataclasses.replace(CASES["llama-3.1"], members=((3, 128),), length=1031 if GPU else 67)
    first, second = (check(backend, case, "bfloat16") for _ in range(2))
    np.testing.assert_array_equal(first[1], second[1])


@backends
def test_a_zero_head_stays_zero_and_a_bad_position_is_nan(backend):
    x, positions = noise(1, 3, 2, 12), np.array([0, -(2**31), 5], np.int32)
    x[0, 0, 1] = 0
    arrays = (backend.array(x), backend.array(np.ones(12, np.float32)))
    out = backend.numpy(backend.package.rms_norm_apply(*arrays, SPEC, backend.array(positions), backend=backend.name))
    assert not out[0, 0, 1].any()
    assert np.isnan(out[0, 1, :, :8]).all()
    assert np.isnan(out).sum() == 2 * 8


@backends
def test_a_tiny_eps_leaves_the_gradient_of_a_zero_head_finite(backend):
    def forward(arrays):
        return [
            backend.package.rms_norm_apply(
                *arrays, SPEC, POSITIONS, eps=1e-30, layout=np.str_("thd"), backend=backend.name
            )
        ]

    arrays = [backend.array(x) for x in (noise(3, 1, 8) * 0, noise(8), noise(3, 1, 8))]
    assert np.isfinite(backend.numpy(backend.outputs_and_gradients(forward, arrays[:2], arrays[2:])[1][0])).all()


@backends
@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 3, 0, 8)])
def test_empty_input_gives_a_zero_weight_gradient(backend, shape):
    def forward(arrays):
        return [backend.package.rms_norm_apply(*arrays, SPEC, POSITIONS, backend=backend.name)]

    x = backend.array(noise(*shape))
    (out,), grads = backend.outputs_and_gradients(forward, [x, backend.array(noise(8))], [x])
    assert out.shape == shape
    np.testing.assert_array_equal(backend.numpy(grads[1]), np.zeros(8))


@frameworks
@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(8,)], {}, ValueError, "one for each member"),
        ([(8,), (16,)], {}, ValueError, r"weight\[1\] has shape \(16,\)"),
        ([(8,), (1, 8)], {}, ValueError, "normalised by itself"),
        ([(8,), (8,)], {"eps": 0.0}, ValueError, "eps"),
        ([(8,), (8,)], {"eps": 1e-50}, ValueError, "normal float32"),
        ([(8,), (8,)], {"zero_centered": "no"}, TypeError, "zero_centered"),
        ([(8,), (8,)], {"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_bad_arguments(backend, shapes, options, error, message):
    x, weights = backend.array(noise(1, 3, 2, 8)), [backend.array(noise(*shape)) for shape in shapes]
    with pytest.raises(error, match=message):
        backend.package.rms_norm_apply((x, x), weights, SPEC, POSITIONS, **options)
