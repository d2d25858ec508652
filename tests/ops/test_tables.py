"""`apply_cos_sin` and `apply_angles` on every backend."""

import numpy as np
import pytest

from shared_specs import RopeSpec, Tables, mrope_axes, reference
from tests.backends import DTYPES, assert_promise, backends, frameworks, noise
from tests.tables import TABLE_CASES


def call(backend, function, x, *tables, rows=None, **options):
    rows = backend.positions(rows) if isinstance(rows, np.ndarray) else rows
    arrays = [backend.array(array, "float32") for array in (x, *tables)]
    return backend.numpy(getattr(backend.package, function)(*arrays, rows=rows, backend=backend.name, **options))


@pytest.mark.at_most(24)
@backends
@pytest.mark.parametrize("case", TABLE_CASES, ids=str)
def test_forward_and_backward(backend, case):
    turn = TABLE_CASES.index(case)
    dtype, inverse = DTYPES[turn % 3], turn % 5 == 0
    xs, tables, rows = case.inputs(inverse)
    given = [backend.array(table, DTYPES[turn // 3 % 3] if len(tables) == 2 else None) for table in tables]
    options = {**case.options, "inverse": inverse, "rows": None if rows is None else backend.array(rows)}
    members = [backend.array(x, dtype) for x in xs]

    def forward(members):
        return getattr(backend.package, case.function)(members, *given, backend=backend.name, **options)

    outs, grads = backend.outputs_and_gradients(forward, members, members)
    assert [(out.shape, out.dtype) for out in outs] == [(x.shape, x.dtype) for x in members]
    case.assert_close(
        map(backend.numpy, outs), case.exact(xs, tables, rows, inverse=inverse), xs, dtype, inverse=inverse
    )
    exact = case.exact_gradients(xs, tables, rows, inverse=inverse)
    case.assert_close(map(backend.numpy, grads), exact, xs, dtype, backward=True, inverse=inverse)


@pytest.mark.parametrize("pairing", ["half", "adjacent", "adjacent_to_half"])
def test_the_reference_agrees_with_apply(pairing):
    spec = RopeSpec(12, pairing=pairing, placement="trailing", axes=mrope_axes([1, 2, 3]), amplitude=1.5)
    x, positions = noise(2, 5, 3, 16), np.arange(30).reshape(3, 2, 5)
    exact = reference.apply(x, spec, positions)
    options = {"rotary_dim": 12, "pairing": pairing, "placement": "trailing"}
    for angles, rows in [(positions[..., None], None), (np.tile(np.arange(30)[:, None], (3, 1, 1)), positions)]:
        out = reference.apply_angles(x, angles * spec.inv_freq, rows=rows, amplitude=1.5, axes=spec.axes, **options)
        np.testing.assert_allclose(out, exact, atol=1e-12)
    angles = np.moveaxis(positions[list(spec.axes)], 0, -1) * spec.inv_freq
    for table in (angles, np.repeat(angles, 2, -1) if pairing == "adjacent" else np.tile(angles, 2)):
        out = reference.apply_cos_sin(x, 1.5 * np.cos(table), 1.5 * np.sin(table), **options)
        np.testing.assert_allclose(out, exact, atol=1e-12)


@backends
def test_each_output_channel_has_its_own_entries(backend):
    out = call(backend, "apply_cos_sin", [[[1, 10]]], [[2, 3]], [[5, 7]], rotary_dim=2, layout="thd")
    assert out.tolist() == [[[1 * 2 - 10 * 5, 10 * 3 + 1 * 7]]]


@backends
def test_large_angles_are_exact_and_those_out_of_range_give_nan(backend):
    angles = np.array([[131071], [2**31 - 128], [-1e9], [2**31], [np.inf], [np.nan]])
    out = call(backend, "apply_angles", np.tile([1, 0, 7], (6, 1, 1)), angles, rotary_dim=2, layout="thd")[:, 0]
    np.testing.assert_allclose(out[:3, :2], np.hstack([np.cos(angles[:3]), np.sin(angles[:3])]), atol=2e-6, rtol=0)
    assert np.isnan(out[3:, :2]).all()
    assert (out[:, 2] == 7).all()


@backends
@pytest.mark.parametrize("function", ["apply_cos_sin", "apply_angles"])
def test_a_row_outside_the_table_gives_nan_on_the_device_and_raises_on_the_host(backend, function):
    x, tables = noise(5, 2, 12), [noise(16, 4)] * (1 + (function == "apply_cos_sin"))
    rows, options = np.array([15, 16, -1, 0, -(2**31)], np.int32), {"rotary_dim": 8, "layout": "thd"}
    out = call(backend, function, x, *tables, rows=rows, **options)
    assert np.isnan(out[..., :8]).all((1, 2)).tolist() == [False, True, True, False, True]
    assert_promise([out], [getattr(reference, function)(x, *tables, rows=rows, **options)], RopeSpec(8))
    with pytest.raises(ValueError, match=r"rows\[1\] is 16"):
        call(backend, function, x, *tables, rows=rows.tolist(), **options)


@backends
def test_megatrons_raw_mrope_angles_batched_and_packed(backend):
    """`[3, B, S, R / 2]`, and for packed tokens `[3, 1, T, R / 2]` with this rank's rows of it."""
    spec = RopeSpec(16, axes=mrope_axes([4, 2, 2], "interleaved"))
    positions = np.random.default_rng(0).integers(0, 9, (3, 2, 12))
    raw, x = positions[..., None] * spec.inv_freq, noise(12, 2, 3, 24)
    out = call(backend, "apply_angles", x, raw, rotary_dim=16, axes=spec.axes, layout="sbhd")
    np.testing.assert_allclose(out, reference.apply(x, spec, positions, layout="sbhd"), atol=1e-5)
    rows = [0, 1, 6, 7, 8, 11]
    out = call(backend, "apply_angles", x[:6, 0], raw[:, 0], rows=rows, rotary_dim=16, axes=spec.axes, layout="thd")
    np.testing.assert_allclose(out, reference.apply(x[:6, 0], spec, positions[:, 0, rows], layout="thd"), atol=1e-5)


@backends
def test_cos_and_sin_with_axes(backend):
    """A serving engine's one table, from which each axis picks its own rows."""
    spec, x = RopeSpec(16, axes=mrope_axes([4, 2, 2], "interleaved")), noise(5, 3, 16)
    rows = np.random.default_rng(0).integers(0, 9, (3, 5), np.int32)
    angles = np.tile(np.arange(9)[:, None] * spec.inv_freq, (3, 1, 1))
    cos, sin = (backend.array(np.float32(part(angles))) for part in (np.cos, np.sin))
    tables = Tables(cos, sin, rotary_dim=16, axes=spec.axes)
    out = backend.package.apply(backend.array(x), tables, backend.array(rows), layout="thd", backend=backend.name)
    np.testing.assert_allclose(backend.numpy(out), reference.apply(x, spec, rows, layout="thd"), atol=1e-5)


@backends
@pytest.mark.parametrize("rows", [None, []])
def test_no_tokens(backend, rows):
    assert call(backend, "apply_angles", noise(2, 0, 3, 8), noise(0, 4), rows=rows, rotary_dim=8).shape == (2, 0, 3, 8)


@frameworks
@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(3, 8)] * 2, {"rotary_dim": 64}, ValueError, r"cos has shape \(3, 8\).* 32 .* or 64"),
        ([(4, 32)] * 2, {}, ValueError, r"cos has shape \(4, 32\).*pass rows="),
        ([(1, 32)] * 2, {}, ValueError, r"cos has shape \(1, 32\)"),
        ([(3, 2, 32)] * 2, {}, ValueError, r"cos has shape \(3, 2, 32\)"),
        ([(3, 32), (3, 64)], {}, ValueError, r"and sin \(3, 64\)"),
        ([(2, 3, 32)] * 2, {"rows": [0, 1, 2]}, ValueError, "with rows it needs"),
        ([(0, 32)] * 2, {"rows": np.zeros(3, np.int32)}, ValueError, "with rows it needs"),
        ([(9, 32)] * 2, {"rows": [0, 1]}, ValueError, r"rows has shape \(2,\)"),
        ([(9, 32)] * 2, {"rows": [0.0, 1.0, 2.0]}, TypeError, "rows has dtype float64"),
        ([(3, 32)] * 2, {"rotary_dim": 63}, ValueError, "rotary_dim must be even"),
        ([(3, 64)] * 2, {"rotary_dim": 128}, ValueError, "narrower than rotary_dim=128"),
        ([(3, 32)] * 2, {"pairing": "neox"}, ValueError, "pairing must be one of"),
        ([(3, 32)], {"axes": [0, 1]}, ValueError, "axes needs one entry per pair"),
        ([(3, 3, 32)], {"axes": [0, 1] * 16}, ValueError, r"angles has shape \(3, 3, 32\)"),
        ([(3, 32)], {"amplitude": np.inf}, ValueError, "amplitude must be finite"),
    ],
)
def test_bad_input(backend, shapes, options, error, message):
    function = "apply_angles" if len(shapes) == 1 else "apply_cos_sin"
    with pytest.raises(error, match=message):
        call(
            backend, function, noise(2, 3, 1, 64), *[noise(*shape) for shape in shapes], **{"rotary_dim": 64} | options
        )


@frameworks
def test_tables_must_be_precise_arrays(backend):
    x, table = backend.array(noise(3, 1, 8)), backend.array(noise(3, 4))
    with pytest.raises(TypeError, match="angles has dtype bfloat16"):
        backend.package.apply_angles(x, backend.array(noise(3, 4), "bfloat16"), rotary_dim=8, layout="thd")
    with pytest.raises(TypeError, match="sin has dtype int32"):
        backend.package.apply_cos_sin(x, table, backend.array(noise(3, 4), "int32"), rotary_dim=8, layout="thd")
    with pytest.raises(TypeError, match="sin must be a"):
        backend.package.apply_cos_sin(x, table, None, rotary_dim=8, layout="thd")


@frameworks
def test_the_gradient_of_one_16_bit_table_sums_its_rows_in_float32(backend):
    x, sin = backend.array(np.ones((4096, 1, 2)), "float32"), backend.array(np.ones((1, 1)), "bfloat16")

    def rotate(tables):
        rows = backend.array(np.zeros(4096, np.int32))
        return [
            backend.package.apply_cos_sin(x, *tables, sin, rotary_dim=2, rows=rows, layout="thd", backend=backend.name)
        ]

    _, (grad,) = backend.outputs_and_gradients(rotate, [backend.array(np.ones((1, 1)), "bfloat16")], [x])
    assert backend.numpy(grad).tolist() == [[8192]]
