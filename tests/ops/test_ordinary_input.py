"""Arguments in the forms that models really have them in."""

import numpy as np
import pytest

from shared_specs import DynamicNTK, LongRope, RopeSpec, Tables, Yarn, reference
from shared_specs._layouts import LAYOUTS
from shared_specs._rotation import PAIRINGS
from tests.backends import assert_promise, backends, frameworks, noise, warns_on_a_cpu
from tests.covering import covering
from tests.serving import on

SPEC = RopeSpec(32, placement="trailing")
LONG = RopeSpec(4, scaling=LongRope([1, 2], [3, 4], 16, factor=4.0))


@backends
@covering(pairing=PAIRINGS, scaling=[Yarn(4.0, 64), DynamicNTK(2.0, 16)])
def test_an_inverted_spec_undoes_the_spec(backend, pairing, scaling):
    spec = RopeSpec(8, scaling=scaling, pairing=pairing, amplitude=1.5, axes=(0, 1, 1, 0)).at_length(99)
    x, positions = noise(1, 3, 2, 12), np.int32([[[0, 7, 2**31 - 1]], [[5, -9, 1000]]])
    rotated = backend.apply([x], spec, positions)
    np.testing.assert_allclose(backend.apply(rotated, spec.inverted(), positions)[0], x, atol=2e-5)


_YARN = RopeSpec(8, scaling=Yarn(4.0, 64), amplitude=0.75, pairing="adjacent_to_half", placement="trailing")
_ANGLES = np.float32([[0], [9], [777]]) * np.float32(_YARN.inv_freq)
_UNEQUAL = np.hstack([_ANGLES, _ANGLES + 0.5])  # The two channels of a pair have entries of their own.
_FORM = {"rotary_dim": 8, "pairing": _YARN.pairing, "placement": _YARN.placement}
ROTATIONS = {
    "a spec": (_YARN, np.int32([0, 9, 777])),
    "angles": (Tables.from_angles(_ANGLES, amplitude=1.5, **_FORM), None),
    "cos and sin that hold an amplitude": (Tables(1.25 * np.cos(_ANGLES), 1.25 * np.sin(_ANGLES), **_FORM), None),
    "an entry for each channel": (Tables(1.25 * np.cos(_UNEQUAL), np.sin(_UNEQUAL), **_FORM), np.int32([2, 0, 1])),
    "conjugate tables": (Tables.from_angles(_UNEQUAL, amplitude=0.5, **_FORM).conjugate(), None),
}


@pytest.mark.at_most(10)
@backends
@pytest.mark.parametrize("name", ROTATIONS)
def test_inverse_undoes_the_call(backend, name):
    x = noise(1, 3, 2, 12)
    rotated = reference.apply(x, *ROTATIONS[name])
    np.testing.assert_allclose(reference.apply(rotated, *ROTATIONS[name], inverse=True), x, atol=1e-12)
    by = [on(backend, each) for each in ROTATIONS[name]]
    back = backend.package.apply(backend.array(rotated, "float32"), *by, inverse=True, backend=backend.name)
    np.testing.assert_allclose(backend.numpy(back), x, atol=2e-5)


@backends
def test_conjugate_tables_turn_the_other_way(backend):
    x, (tables, _) = noise(1, 3, 2, 12), ROTATIONS["angles"]
    found = backend.package.apply(backend.array(x), on(backend, tables).conjugate(), backend=backend.name)
    exact = reference.apply(x, Tables.from_angles(-_ANGLES, amplitude=1.5, **_FORM))
    np.testing.assert_allclose(backend.numpy(found), exact, atol=2e-5)


@pytest.mark.parametrize("spec", [RopeSpec(8, amplitude=0.0), Tables.from_angles(_ANGLES, amplitude=0.0, **_FORM)])
def test_nothing_undoes_an_amplitude_of_zero(spec):
    with pytest.raises(ValueError, match="amplitude of 0"):
        reference.apply(noise(1, 3, 2, 12), spec, [0, 1, 2], inverse=True)


@frameworks
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_at_length_takes_the_largest_position_as_an_array(backend, dtype):
    n = backend.array(np.arange(20, dtype=dtype)).max() + 1
    assert LONG.at_length(8).at_length(n) == LONG.at_length(np.array(20)) == LONG.at_length(20)


@backends
@covering(layout=LAYOUTS, batch=[1, 2], axes=[None, (0, 1, 1, 0)])
def test_tables_that_broadcast_against_x(backend, layout, batch, axes):
    def shape(**sizes):
        return [{"s": 3, "t": 3, **sizes}[letter] for letter in layout]

    x, angles = noise(*shape(b=2, h=2, d=8)), noise(*[2] * bool(axes), *shape(b=batch, h=1, d=4), seed=1)
    by_pair = angles if axes is None else np.stack([angles[axis, ..., k] for k, axis in enumerate(axes)], -1)
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * by_pair.astype(np.float64))
    exact, options = np.concatenate([turned.real, turned.imag], -1), {"rotary_dim": 8, "layout": layout, "axes": axes}
    np.testing.assert_allclose(reference.apply_angles(x, angles, **options), exact, atol=1e-12)
    out = backend.package.apply_angles(backend.array(x), backend.array(angles), backend=backend.name, **options)
    assert_promise([backend.numpy(out)], [exact], RopeSpec(8))


@frameworks
def test_a_table_for_another_layout_is_refused(backend):
    x, table = backend.array(noise(1, 3, 3, 8)), backend.array(noise(1, 3, 1, 4))
    with pytest.raises(ValueError, match=r"cos has shape \(1, 3, 1, 4\).*\(1, 1, 3, 4\)"):
        backend.package.apply_cos_sin(x, table, table, rotary_dim=8, layout="bhsd")


@backends
@covering(form=["int", "float", "numpy", "array"])
def test_a_scalar_position_serves_one_token(backend, form):
    position = {"int": int, "float": float, "numpy": np.int64, "array": lambda n: backend.array(np.int32(n))}[form](77)
    x, weight = noise(2, 1, 1, 32), noise(32, 32, seed=1) / 8

    def calls(on, position, array, **options):
        return [
            on.apply(array(x), SPEC, position, **options),
            on.rms_norm_apply(array(x), array(weight[0]), SPEC, position, **options),
            on.mla.split_kv(array(x), array(x), SPEC, position, v_dim=16, **options)[0],
        ]

    outs = calls(backend.package, position, backend.array, backend=backend.name)
    for out, exact in zip(outs, calls(reference, [77], np.asarray), strict=True):
        np.testing.assert_allclose(backend.numpy(out), exact, atol=1e-4)
    np.testing.assert_array_equal(reference.apply(x, SPEC, 77), reference.apply(x, SPEC, [77]))


@frameworks
def test_a_scalar_row_serves_one_token(backend):
    x, angles = noise(1, 2, 8), noise(5, 4, seed=1)
    out = backend.package.apply_angles(backend.array(x), backend.array(angles), rotary_dim=8, rows=3, layout="thd")
    assert_promise(
        [backend.numpy(out)], [reference.apply_angles(x, angles[3:4], rotary_dim=8, layout="thd")], RopeSpec(8)
    )


@frameworks
def test_complex_input_is_not_told_to_cast(backend):
    x, table = backend.array(noise(1, 3, 2, 8)), backend.array(np.ones((3, 4), np.complex64))
    for call in (
        lambda: backend.package.apply_cos_sin(x, table, table, rotary_dim=8),
        lambda: backend.package.apply_angles(x, table, rotary_dim=8),
        lambda: backend.package.apply(table[None, :, None], RopeSpec(4), [0, 1, 2]),
    ):
        with pytest.raises(TypeError, match=r"drop its imaginary part.*Tables\.from_complex"):
            call()


@frameworks
def test_nan_comes_with_a_message_where_the_host_can_see_why(backend):
    x, on = backend.array(noise(2, 1, 4)), backend.package
    with warns_on_a_cpu(r"positions\[1\] is inf"):
        by_position = on.apply(x, RopeSpec(4), backend.array(np.float32([0, np.inf])), layout="thd")
    with warns_on_a_cpu(r"rows\[1\] is 5"):
        by_row = on.apply_angles(x, x[:, 0], rotary_dim=4, rows=backend.array(np.int32([0, 5])), layout="thd")
    for out in (by_position, by_row):
        assert np.isnan(backend.numpy(out)).all((1, 2)).tolist() == [False, True]
