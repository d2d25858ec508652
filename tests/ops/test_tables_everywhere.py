"""`Tables` in each call that takes a spec."""

import numpy as np
import pytest

from shared_specs import QkNorm, RopeSpec, Tables, reference
from tests.backends import Jax, backends, frameworks, noise
from tests.covering import covering

SPEC, POSITIONS = RopeSpec(64, pairing="adjacent_to_half", placement="trailing"), np.int32([[4, 0, 2], [1, 1, 3]])
ANGLES = np.float32(np.arange(5)[:, None] * SPEC.inv_freq)


def _quantised(on, x, weight, *by, **options):
    return [on.mla.project_q(x[:, :, 0], weight, *by, heads=1, quantize="both", **options).dequantize("columnwise")]


# Of a package, x, a weight, and the spec and positions or the tables and rows.
CALLS = {
    "apply": lambda on, x, _, *by, **options: [on.apply(x, *by, **options)],
    "norm": lambda on, x, weight, *by, **options: on.rms_norm_apply([x, x], [weight[0], None], *by, **options),
    "split_kv": lambda on, x, _, *by, **options: on.mla.split_kv(x, x[:, :, :1], *by, v_dim=16, **options),
    "project_q": lambda on, x, weight, *by, **options: [on.mla.project_q(x[:, :, 0], weight, *by, heads=1, **options)],
    "quantised project_q": _quantised,
    "qkv": lambda on, x, weight, *by, **options: on.qkv.split(
        x.reshape(2, 3, -1), *by, heads=1, kv_heads=1, norm=QkNorm(weight[0], None), **options
    ),
    "qkv without a norm": lambda on, x, _, *by, **options: on.qkv.split(
        x.reshape(2, 3, -1), *by, heads=1, kv_heads=1, **options
    ),
}
X, WEIGHT = noise(2, 3, 3, 64), noise(64, 64, seed=1) / 16


def tables_of(*arrays):
    options = {"rotary_dim": 64, "pairing": SPEC.pairing, "placement": SPEC.placement}
    return Tables(*arrays, **options) if len(arrays) == 2 else Tables.from_angles(*arrays, **options)


def assert_alike(backend, actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        assert np.linalg.norm(backend.numpy(got) - want) <= tolerance * np.linalg.norm(want)


@backends
@covering(name=CALLS, form=["angles", "cos and sin"], rows=[False, True])
def test_tables_give_what_their_spec_gives(backend, name, form, rows):
    angles = ANGLES if rows else ANGLES[POSITIONS]
    arrays = [angles] if form == "angles" else [np.cos(angles), np.sin(angles)]
    exact, tolerance = CALLS[name](reference, X, WEIGHT, SPEC, POSITIONS), 0.02 if "quantised" in name else 1e-3
    by_tables = CALLS[name](reference, X, WEIGHT, tables_of(*arrays), POSITIONS if rows else None)
    assert_alike(Jax("xla"), by_tables, exact, tolerance)

    def results(*by):
        def forward(given):
            return list(CALLS[name](backend.package, *given, *by, backend=backend.name))

        given = [backend.array(each, "float16") for each in (X, WEIGHT)]
        grads = [backend.array(noise(*out.shape), "float16") for out in exact]
        return backend.outputs_and_gradients(lambda first: forward([*first, given[1]]), given[:1], grads)

    outs, grads = results(tables_of(*map(backend.array, arrays)), backend.array(POSITIONS) if rows else None)
    assert_alike(backend, outs, exact, tolerance)
    assert_alike(backend, grads, map(backend.numpy, results(SPEC, backend.array(POSITIONS))[1]), 1e-3)


@backends
@covering(per_channel=[False, True])
def test_tables_serve_a_quantised_query_that_takes_two_steps(backend, per_channel):
    """No fused product takes float32."""
    angles = np.tile(ANGLES, 2 if per_channel else 1)
    spec, arrays = RopeSpec(64, placement="trailing"), (np.cos(angles), np.sin(angles))
    tables = Tables(*map(backend.array, arrays), rotary_dim=64, placement="trailing")
    given = backend.array(X), backend.array(WEIGHT), tables, backend.array(POSITIONS)
    found = _quantised(backend.package, *given, backend=backend.name)
    assert_alike(backend, found, _quantised(reference, X, WEIGHT, spec, POSITIONS), 0.02)


@pytest.mark.filterwarnings("ignore:rope-kernels")
@backends
@covering(name=CALLS)
def test_a_learned_table_gets_its_gradient(backend, name):
    """The results are affine in cos, so the reference's difference is its derivative. Quantising passes it through."""
    cos, sin, direction = np.cos(ANGLES), np.sin(ANGLES), noise(*ANGLES.shape, seed=5)
    ends = [
        CALLS[name.removeprefix("quantised ")](reference, X, WEIGHT, tables_of(at, sin), POSITIONS)
        for at in (cos, cos + direction)
    ]
    ends = [outs[: 2 if "norm" in name or "qkv" in name else 1] for outs in ends]  # Values do not depend on a table.
    grads = [noise(*out.shape, seed=7) for out in ends[0]]

    def forward(learned):
        given = [backend.array(each, "float16") for each in (X, WEIGHT)]
        by = tables_of(learned[0], backend.array(sin)), backend.array(POSITIONS)
        outs = CALLS[name](backend.package, *given, *by, backend=backend.name.replace("triton", "auto"))
        return list(outs[: len(grads)])

    (found,) = backend.outputs_and_gradients(
        forward, [backend.array(cos)], [backend.array(grad, "float16") for grad in grads]
    )[1]
    wanted = sum(((after - before) * grad).sum() for before, after, grad in zip(*ends, grads, strict=True))
    assert (backend.numpy(found) * direction).sum() == pytest.approx(
        wanted, abs=2e-3 * np.linalg.norm(backend.numpy(found)) * 2
    )


@frameworks
def test_explain_takes_tables(backend):
    x, tables = backend.array(X), tables_of(backend.array(ANGLES))
    assert backend.package.explain(x, tables, POSITIONS) == backend.package.explain(x, SPEC, POSITIONS)
    with pytest.raises(ValueError, match="pass rows"):
        backend.package.explain(x, tables)


@backends
@covering(layout=["bshd", "sbhd", "bhsd"], gains=[False, True])
def test_rms_norm_apply_across_heads_and_without_gain(backend, layout, gains):
    xs = [np.moveaxis(noise(2, 2, heads, 24), 2, layout.index("h")) for heads in (6, 1)]
    weights, spec = [noise(heads * 24, seed=1) for heads in (6, 1)], RopeSpec(16)
    rows = [np.moveaxis(x, layout.index("h"), 2).astype(float) for x in xs]
    units = [row / np.sqrt(np.mean(row**2, (2, 3), keepdims=True) + 1e-6) for row in rows]
    gained = [unit * weight.reshape(-1, 24) for unit, weight in zip(units, weights, strict=True)] if gains else units
    exact = reference.apply([np.moveaxis(each, 2, layout.index("h")) for each in gained], spec, [3, 9], layout=layout)

    def call(on, array, **options):
        given = list(map(array, weights)) if gains else None
        return on.rms_norm_apply(list(map(array, xs)), given, spec, [3, 9], across_heads=True, layout=layout, **options)

    assert_alike(Jax("xla"), call(reference, np.asarray), exact, 1e-12)
    assert_alike(backend, call(backend.package, backend.array, backend=backend.name), exact, 1e-6)


@frameworks
def test_a_learned_table_gets_its_gradient_through_an_inverse(backend):
    cos, sin, direction = 1.25 * np.cos(np.float64(ANGLES)), np.sin(np.float64(ANGLES)), noise(*ANGLES.shape, seed=5)
    ends = [reference.apply(X, tables_of(cos + at * direction, sin), POSITIONS, inverse=True) for at in (-1e-6, 1e-6)]

    def forward(learned):
        tables = tables_of(learned[0], backend.array(sin, "float32"))
        return [backend.package.apply(backend.array(X), tables, backend.array(POSITIONS), inverse=True)]

    (found,) = backend.outputs_and_gradients(forward, [backend.array(cos, "float32")], [backend.array(X)])[1]
    wanted = ((ends[1] - ends[0]) / 2e-6 * X).sum()
    assert (backend.numpy(found) * direction).sum() == pytest.approx(wanted, rel=1e-4)
