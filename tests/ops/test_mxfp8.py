"""`mxfp8.quantize` in both frameworks."""

import ml_dtypes
import numpy as np
import pytest

from shared_specs import reference
from tests.backends import backends, frameworks, noise
from tests.covering import exhaustive

FIELDS = ("rowwise", "rowwise_scales", "columnwise", "columnwise_scales")


def assert_same_bits(backend, actual, exact):
    for name in FIELDS:
        if getattr(exact, name) is None:
            assert getattr(actual, name) is None
        else:
            np.testing.assert_array_equal(backend.bytes(getattr(actual, name)), getattr(exact, name), name)


def check(backend, values, dtype, which="both", **options):
    x = backend.array(values, dtype)
    actual = backend.package.mxfp8.quantize(x, which, backend=backend.name, **options)
    exact = reference.mxfp8.quantize(backend.numpy(x).astype(np.float32), which, **options)
    assert_same_bits(backend, actual, exact)
    return actual, exact


def edge_blocks():
    """Rows of 32 whose largest magnitude is on an edge of the scale rule, with codes on ties and below the least."""
    edges = np.array([0, 1e-45, 1e-39, 2.0**-126, 448 * 2.0**-127, 448 * 2.0**-126, 1, 448, 65504, 3.4e38], np.float32)
    peaks = np.concatenate([edges, np.nextafter(edges, np.float32(0)), np.nextafter(edges, np.float32(np.inf))])
    peaks = np.append(peaks, np.nextafter(peaks[24], np.float32(1)))
    codes = [448, -447, 432, 17, 19, -1.0625, 1.1875, 2.0**-6, 3 * 2.0**-10, -(2.0**-10), 1.01 * 2.0**-10, -1e-9, -0.0]
    rows = (peaks[:, None].astype(float) * np.resize(codes, 32) / 448).astype(np.float32)
    special = np.resize(np.float32([1, -3e38, 0, 1e-40, -2e36]), (3, 32))
    special[:, 7] = np.inf, -np.inf, np.nan
    return np.concatenate([rows, special])


# The quick suite turns LLVM's optimiser off, and Pallas's interpreter then flushes a column's bfloat16 subnormals.
@backends
@pytest.mark.parametrize("dtype", ["float32", "float16", exhaustive("bfloat16")])
@pytest.mark.filterwarnings("ignore:overflow")
def test_zeros_subnormals_saturation_inf_and_nan(backend, dtype):
    check(backend, edge_blocks(), dtype, "rowwise")
    check(backend, edge_blocks().T, dtype, "columnwise")


@backends
def test_every_bfloat16_value(backend):
    values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        check(backend, values.reshape(-1, 128), "bfloat16")


@pytest.mark.at_most(8)
@backends
@pytest.mark.parametrize(
    ("shape", "which", "axis"),
    [
        ((64,), "rowwise", None),
        ((70, 96), "both", None),
        ((2, 33, 3, 32), "both", None),
        ((2, 3, 40, 32), "both", 2),
        ((37, 2, 3, 7), "columnwise", -4),
        ((0, 32), "both", None),
        ((5, 0, 32), "both", None),
    ],
)
def test_shapes_and_dequantize(backend, shape, which, axis):
    values = noise(*shape) * 2.0 ** np.random.default_rng(1).integers(-12, 12, shape)
    actual, exact = check(backend, values.astype(np.float32), "bfloat16", which, axis=axis)
    for direction in ("rowwise", "columnwise"):
        if which in (direction, "both"):
            np.testing.assert_array_equal(backend.numpy(actual.dequantize(direction)), exact.dequantize(direction))
        else:
            with pytest.raises(ValueError, match="was not quantised"):
                actual.dequantize(direction)


@frameworks
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_only_infinity_is_dequantised_to_infinity(backend, dtype):
    largest = ml_dtypes.finfo(dtype).max
    x = np.float32([[largest], [-largest], [np.inf]]).repeat(32, 1)
    found = backend.package.mxfp8.quantize(backend.array(x, dtype), backend=backend.name).dequantize()
    np.testing.assert_array_equal(backend.numpy(found), x)


@backends
def test_the_gradient_goes_straight_through(backend):
    def forward(xs):
        both = backend.package.mxfp8.quantize(xs[0], "both", backend=backend.name)
        return [both.dequantize(), both.dequantize("columnwise")]

    x, grads = noise(5, 32), [noise(5, 32, seed=seed) for seed in (1, 2)]
    outs, (found,) = backend.outputs_and_gradients(forward, [backend.array(x)], [backend.array(g) for g in grads])
    np.testing.assert_array_equal(backend.numpy(outs[0]), reference.mxfp8.quantize(x).dequantize())
    np.testing.assert_array_equal(backend.numpy(found), sum(grads))


@frameworks
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "message"),
    [
        ((2, 48), "float32", {}, ValueError, "multiple of 32"),
        ((32,), "float32", {"which": "columnwise"}, ValueError, "at least 2 dimensions"),
        ((2, 32), "float32", {"which": "rows"}, ValueError, "which"),
        ((2, 32), "float32", {"which": "both", "axis": 1}, ValueError, "other than the last"),
        ((2, 32), "int32", {}, TypeError, "MXFP8 is made from"),
    ],
)
def test_bad_arguments(backend, shape, dtype, options, error, message):
    with pytest.raises(error, match=message):
        backend.package.mxfp8.quantize(backend.array(np.ones(shape, np.float32), dtype), **options)


@pytest.mark.jax
@pytest.mark.mosaic  # An older JAX has no such product on a CPU.
def test_scaled_matmul_reads_the_scales_as_a_view():
    import jax

    import jax_rope

    a, b = (jax_rope.mxfp8.quantize(noise(1, 8, 64, seed=seed), backend="xla") for seed in (0, 1))
    scales = [each.rowwise_scales.view(jax.numpy.float8_e8m0fnu) for each in (a, b)]
    product = jax.nn.scaled_matmul(a.rowwise, b.rowwise, *scales)
    np.testing.assert_allclose(product[0], np.float64(a.dequantize()[0]) @ np.float64(b.dequantize()[0]).T, atol=1e-3)
