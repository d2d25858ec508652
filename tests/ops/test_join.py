"""`qkv.join` in both frameworks and in the reference."""

import numpy as np
import pytest

from shared_specs import QkNorm, RopeSpec, Tables, reference
from tests.backends import assert_near, backends, frameworks, largest, noise
from tests.ops.test_norm import exact_gradients

SPEC = RopeSpec(8, pairing="adjacent")


def stream(length, layout="bshd", seed=0, width=12):
    """q, k and v, which differ in their heads."""
    sizes = {"b": 2, "s": length, "t": length, "d": width}
    return [
        noise(*[(sizes | {"h": heads})[letter] for letter in layout], seed=seed + at)
        for at, heads in enumerate((3, 1, 2))
    ]


def test_the_reference_is_the_norm_of_each_stream_in_order():
    (text, image), weight = (stream(2), stream(3, seed=3)), noise(12)
    norms = QkNorm(None, None, eps=0.5), QkNorm(weight, -weight)
    q, k, v = reference.qkv.join((text, image), (None, SPEC), (None, [5, 6, 7]), norm=norms)
    np.testing.assert_allclose(
        q[:, :2], text[0] / np.sqrt(np.mean(np.square(text[0], dtype=float), -1)[..., None] + 0.5)
    )
    np.testing.assert_array_equal(k[:, 2:], reference.rms_norm_apply(image[1], -weight, SPEC, [5, 6, 7]))
    np.testing.assert_array_equal(v, np.concatenate([text[2], image[2]], 1))


@backends
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "dtype", "lengths"),
    [
        ("bshd", "bfloat16", (3, 5)),
        ("bhsd", "float32", (1, 6)),
        ("sbhd", "bfloat16", (1, 6)),
        ("thd", "float16", (1, 6)),
        ("bshd", "float32", (0, 2)),
        ("bshd", "float32", (2, 0)),
    ],
)
def test_results_and_gradients(backend, layout, dtype, lengths):
    """The first stream does not rotate. Its odd length leaves the second's place in the result misaligned."""
    xs, axis = [*stream(lengths[0], layout), *stream(lengths[1], layout, 3)], max(layout.find("s"), 0)
    weights, positions = [noise(12, seed=seed) for seed in range(4)], np.arange(lengths[1], dtype=np.int32) * 999
    grads, eps = stream(sum(lengths), layout, 6), (0.5, 1e-6)

    def join(on, arrays, positions, **options):
        norms = QkNorm(*arrays[6:8], eps=eps[0]), QkNorm(*arrays[8:], eps=eps[1])
        streams = arrays[:3], arrays[3:6]
        return list(on.qkv.join(streams, (None, SPEC), (None, positions), norm=norms, layout=layout, **options))

    arrays = [backend.array(x, dtype) for x in xs] + [backend.array(weight) for weight in weights]
    for _ in range(2):  # On a GPU, a second launch takes a shorter way.
        outs, found = backend.outputs_and_gradients(
            lambda arrays: join(backend.package, arrays, backend.positions(positions), backend=backend.name),
            arrays,
            [backend.array(grad, dtype) for grad in grads],
        )
        for out, exact in zip(outs, join(reference, xs + weights, positions), strict=True):
            assert out.dtype == arrays[0].dtype
            assert_near(backend.numpy(out), exact, dtype, 4e-6 * largest(exact))
    for at, turned in enumerate([np.zeros(lengths[0], np.int32), positions]):
        shares = [np.split(grad, lengths[:1], axis)[at] for grad in grads]
        np.testing.assert_array_equal(backend.numpy(found[3 * at + 2]), shares[2])
        for member in range(2):
            x, weight = 3 * at + member, 2 * at + member
            both = exact_gradients(xs[x], weights[weight], shares[member], SPEC, turned, eps[at], layout)
            for got, (want, size), kind in zip((found[x], found[6 + weight]), both, (dtype, "float32"), strict=True):
                assert_near(backend.numpy(got), want, kind, 8e-6 * size)


@backends
def test_each_stream_has_its_own_kind_of_table_and_norm(backend):
    xs = [stream(length, seed=3 * at, width=16) for at, length in enumerate((2, 3, 1))]
    cos, sin, angles = noise(2, 8) / 4, noise(2, 8, seed=1) / 4, noise(5, 8)

    def join(on, array, **options):
        specs = Tables(array(cos), array(sin), rotary_dim=8), Tables.from_angles(array(angles), rotary_dim=16), SPEC
        norms = [
            QkNorm(None, array(noise(16)), zero_centered=True),
            QkNorm(array(noise(48)), array(noise(16)), across_heads=True),
            QkNorm(None, None),
        ]
        return on.qkv.join([[*map(array, each)] for each in xs], specs, (None, [4, 0, 2], 7), norm=norms, **options)

    outs = join(backend.package, backend.array, backend=backend.name)
    for out, exact in zip(outs, join(reference, np.asarray), strict=True):
        assert_near(backend.numpy(out), exact, "float32", 4e-6 * largest(exact))


_NORM, _TEXT = QkNorm(None, None), stream(2)


@frameworks
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"streams": []}, TypeError, r"a \(q, k, v\) for each stream"),
        ({"streams": [_TEXT, _TEXT[:2]]}, TypeError, r"a \(q, k, v\) for each stream"),
        ({"spec": SPEC}, TypeError, "spec must be a tuple or list with an entry for each stream"),
        ({"norm": _NORM}, TypeError, "norm must be a tuple or list"),
        ({"norm": [_NORM, None]}, TypeError, r"norm\[1\] must be a QkNorm"),
        ({"positions": [[0, 1]]}, ValueError, "positions has 1 entries and streams has 2"),
        ({"positions": [[0, 1], [0, 1]]}, ValueError, r"spec\[0\] is None"),
        ({"positions": [None, [0, 1, 2]]}, ValueError, r"positions\[1\] has shape"),
        ({"streams": [_TEXT, stream(2, width=8)]}, ValueError, "may differ only in dimension 1"),
        ({"streams": [_TEXT, [*_TEXT[:2], stream(3)[2]]]}, ValueError, r"streams\[1\]'s v .* different tokens"),
        ({"streams": [_TEXT, [x.astype(np.float16) for x in _TEXT]]}, TypeError, "cast them to one dtype"),
        ({"layout": "thd"}, ValueError, "needs 3 dimensions"),
    ],
)
def test_bad_input(backend, change, error, message):
    given = {"streams": [_TEXT] * 2, "spec": [None, SPEC], "positions": [None, [0, 1]], "norm": [_NORM] * 2} | change
    given["streams"] = [[*map(backend.array, each)] for each in given["streams"]]
    with pytest.raises(error, match=message):
        backend.package.qkv.join(**given)


@pytest.mark.exhaustive
@pytest.mark.jax
@pytest.mark.flax
def test_jax_takes_parameters_under_jit():
    import jax
    from flax import nnx

    import jax_rope

    def join(on, streams, weight):
        return on.qkv.join(streams, (SPEC, None), (np.arange(2), None), norm=[QkNorm(weight, weight)] * 2)

    streams, weight = [stream(2), stream(3)], noise(12)
    outs = jax.jit(lambda streams: join(jax_rope, streams, nnx.Param(jax.numpy.asarray(weight))))(streams)
    for out, exact in zip(outs, join(reference, streams, weight), strict=True):
        assert_near(np.asarray(out), exact, "float32", 4e-6 * largest(exact))
