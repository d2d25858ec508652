"""`cache.write`, `cache.write_mla` and `cache.shift` on every backend."""

import dataclasses
import importlib

import numpy as np
import pytest

from shared_specs import QkNorm, RopeSpec, Tables, Yarn, mrope_axes, reference
from shared_specs._testing.accuracy import half_ulp
from tests.backends import Jax, Torch, frameworks, noise, recent_backends, recent_kernels
from tests.covering import covering, exhaustive
from tests.machine import GPU
from tests.serving import E4M3, E5M2, check, gain, mla_call, on, slots_for, typed, write_call

_ANGLES = noise(7, 16) * 3
_YARN = RopeSpec(32, scaling=Yarn(4.0, 64), pairing="adjacent_to_half")
_MROPE = RopeSpec(16, axes=mrope_axes([2, 3, 3], "interleaved"))
_TRAILING = RopeSpec(16, placement="trailing")
_NORM = QkNorm(gain(32), gain(32, 1))

WRITES = {
    "plain": write_call(),
    "a norm, and both in one row": write_call(norm=_NORM, shared=True, return_key=True),
    "heads first, in 8 bits": write_call(
        _YARN, cache=E4M3, cache_layout="hnd", k_scale=0.3, v_scale=np.float32([0.002, 3]), norm=_NORM
    ),
    "axes, on part of a head": write_call(_MROPE, (2, 2), (3, 1), (32, 24), "float16", "float32", layout="sbhd"),
    "tables and rows": write_call(Tables(np.cos(_ANGLES), np.sin(_ANGLES), rotary_dim=32), cache=E5M2, shared=True),
}
_MORE_WRITES = {
    "across heads": write_call(
        norm=QkNorm(gain(128), gain(64), across_heads=True, zero_centered=True), return_key=True
    ),
    "no gain, trailing": write_call(RopeSpec(8, placement="trailing", pairing="adjacent"), norm=QkNorm(None, None)),
    "one page for each sequence": write_call(None, (2, 1), pages=(2, 5), layout="bhsd", cache_layout="hnd"),
    "one sequence": write_call(None, (1, 3), slots=np.int32([7, 0, 11]), positions=np.float32([0.5, 3, 1e6])),
    "one token": write_call(None, (1,), (1, 1), dtype="float32", cache="bfloat16"),
    "no tokens": write_call(None, (0,), norm=_NORM),
    "odd sizes": write_call(
        RopeSpec(6), (5,), (5, 3), (13, 7), "float32", E5M2, True, v_scale=np.float32(0.5).reshape(())
    ),
    "narrow values": write_call(None, (5,), (6, 4), (72, 8), shared=True, norm=QkNorm(gain(72), None)),
    "angles": write_call(Tables.from_angles(_ANGLES[:3], rotary_dim=32, amplitude=1.5), positions=None),
    "qwen3": write_call(None, (5,), (32, 8), (128, 128), norm=QkNorm(gain(128), gain(128, 1)), cache=E4M3),
    "gemma": write_call(None, (3,), (8, 4), (256, 256), norm=QkNorm(gain(256), gain(256, 1), zero_centered=True)),
    "no key heads": write_call(None, (3,), (2, 0)),
    "a slot for padding": write_call(None, (4,), slots=np.int32([0, 5, 0, -1]), padding_slot=0),
    "only padding": write_call(slots=np.int32([-1, -7, -1])),
    "unsigned slots": write_call(slots=np.uint8([3, 200, 0])),
    "a prefill": write_call(None, (70,), (8, 2), (128, 128), pages=(5, 16), norm=QkNorm(gain(128), None)),
}


@pytest.mark.at_most(12)
@recent_backends
@pytest.mark.parametrize("name", [*WRITES, *map(exhaustive, _MORE_WRITES)])
def test_a_write_matches_the_reference(backend, name):
    check(backend, "write", (WRITES | _MORE_WRITES)[name])


def test_the_reference_writes_what_the_steps_give():
    call = write_call(
        norm=_NORM, shared=True, cache_layout="hnd", cache=E4M3, k_scale=0.5, v_scale=np.float32([1, 2**-9])
    )
    found = reference.cache.write(**call)
    q, k = reference.rms_norm_apply(
        (call["q"], call["k"]), (_NORM.q_weight, _NORM.k_weight), call["spec"], call["positions"], layout="thd"
    )
    wanted = call["k_cache"].astype(float)
    for token, slot in enumerate(call["slots"]):
        if slot >= 0:
            wanted[slot // 4, :, slot % 4] = np.hstack([k[token] * 2, call["v"][token].astype(float) * [[1], [512]]])
    assert (found.k, found.v_cache, wanted.max() > 448) == (None, None, True)
    np.testing.assert_array_equal(found.q, q)
    np.testing.assert_array_equal(found.k_cache, wanted.clip(-448, 448))


@recent_backends
def test_a_slot_past_the_end_stores_nothing_and_makes_its_query_nan(backend):
    found = check(backend, "write", write_call(_MROPE, slots=np.int32([12, 11, 2**31 - 1]), return_key=True))
    assert np.isnan(backend.numpy(found.q)).all((1, 2)).tolist() == [True, False, True]


@pytest.mark.torch
@pytest.mark.parametrize("backend", [Torch("triton"), Torch("torch")], ids=lambda backend: backend.name)
def test_a_64_bit_slot_does_not_wrap(backend):
    found = check(backend, "write", write_call(slots=np.int64([2**32 + 1, 5 - 2**32, 2])))
    assert np.isnan(backend.numpy(found.q)).all((1, 2)).tolist() == [True, False, False]


@recent_backends
@covering(dtype=[E4M3, E5M2], scale=[1.0, 3.0, 0.1])
def test_a_value_is_divided_and_rounded_once_and_saturates(backend, dtype, scale):
    """Among the values is every tie between two codes."""
    codes = np.unique(
        np.nan_to_num(np.arange(256, dtype=np.uint8).view(typed(0, dtype).dtype).astype(float), posinf=0, neginf=0)
    )
    ties = np.resize((codes[1:] + codes[:-1]) / 2 * scale, 256)
    values = typed(np.concatenate([ties, [np.nan, np.inf, -np.inf, 1e30, -1e6, -0.0, 1e-30], noise(249)]), "float32")
    call = write_call(None, (1,), (2, 2), (32, 256), cache=dtype, v_scale=scale, v=values.reshape(1, 2, 256), slots=[5])
    found = backend.package.cache.write(**on(backend, call), backend=backend.name).v_cache
    wanted = typed(np.clip(values / np.float32(scale), codes[0], codes[-1]), dtype)
    got = backend.bytes(found)[1, 1].ravel()
    assert np.isnan(got.view(wanted.dtype)[256])
    np.testing.assert_array_equal(np.delete(got, 256), np.delete(wanted.view(np.uint8), 256))


@frameworks
def test_a_slot_for_padding_and_a_cache_without_heads_store_nothing(backend):
    for name in ("a slot for padding", "no key heads"):
        check(backend, "write", _MORE_WRITES[name])


@pytest.mark.jax
@pytest.mark.parametrize("scale", [np.float32([0, 2]), np.array(0.0, np.float32), np.float32([np.nan])], ids=str)
def test_a_numpy_scale_is_refused_as_a_number_would_be(scale):
    backend = Jax("xla")
    with pytest.raises(ValueError, match=r"k_scale must be (positive|finite)"):
        backend.package.cache.write(**on(backend, write_call(cache=E4M3)), k_scale=scale)


@recent_backends
def test_a_scale_on_the_device_that_is_not_positive_gives_nan(backend):
    found = check(backend, "write", write_call(cache=E4M3, k_scale=np.float32([0, 2]), v_scale=np.float32([-1])))
    assert np.isnan(backend.numpy(found.k_cache)).any((0, 1, 3)).tolist() == [True, False]


MLA = {
    "plain": mla_call(pairing="adjacent_to_half"),
    "a norm, in 8 bits": mla_call(weight=gain(64), eps=1e-5, cache=E4M3, scale=np.float32([0.25])),
}
_MORE_MLA = {
    "deepseek": mla_call(2, 16, (192, 512, 64), weight=typed(gain(512), "bfloat16")),
    "a narrow latent": mla_call(5, 2, (32, 6, 32), "float32", weight=gain(6), pairing="half"),
    "a batch": mla_call(
        4,
        q=noise(2, 3, 2, 48),
        latent=noise(2, 2, 64),
        k_rope=noise(2, 2, 16),
        layout="bhsd",
        positions=np.int32([4, 9]),
    )
    | {"slots": slots_for((2, 2), 16)},
}


@pytest.mark.at_most(4)
@recent_backends
@pytest.mark.parametrize("name", [*MLA, *map(exhaustive, _MORE_MLA)])
def test_a_latent_write_matches_the_reference(backend, name):
    check(backend, "write_mla", (MLA | _MORE_MLA)[name])


def test_the_reference_stores_the_latent_and_then_the_rotated_key():
    call = mla_call(weight=gain(64), slots=[6, -1, 1])
    latent, k_rope = (
        call["latent"].astype(float),
        reference.apply(call["k_rope"], call["spec"], call["positions"], layout="thd"),
    )
    rows = np.hstack([latent / np.sqrt((latent**2).mean(1, keepdims=True) + 1e-6) * gain(64), k_rope[:, 0]])
    np.testing.assert_allclose(reference.cache.write_mla(**call).cache.reshape(-1, 80)[[6, 1]], rows[[0, 2]], 1e-14)


def _shift_call(spec, shape, dtype="bfloat16", tokens=(3,), **options):
    offsets = np.random.default_rng(0).integers(-999, 999, (*[3] * bool(spec._axis_count), *tokens), np.int32)
    return {
        "k_cache": typed(noise(*shape), dtype),
        "slots": slots_for(tokens, 12),
        "spec": spec,
        "offsets": offsets,
    } | options


SHIFTS = {
    "an amplitude and a change of pairing": _shift_call(_YARN, (3, 4, 2, 32)),
    "8 bits, beside the values": _shift_call(
        RopeSpec(16, placement="trailing"), (3, 2, 4, 64), E4M3, offsets=-5, width=32, cache_layout="hnd"
    ),
    "rows that move onto each other": _shift_call(
        _YARN, (3, 4, 2, 56), tokens=(5,), slots=np.int32([1, 2, 3, 7, 8]), source=np.int32([0, 1, 2, -1, 12]), width=40
    ),
    "a slot that repeats": _shift_call(
        Tables(2 * np.cos(_ANGLES), 2 * np.sin(_ANGLES), rotary_dim=32),
        (3, 4, 2, 32),
        slots=np.int32([[4, 5, 0], [4, 5, 9]]),
        offsets=3,
    ),
}
_MORE_SHIFTS = {
    "axes": _shift_call(_MROPE, (3, 4, 3, 24), "float32", (2, 2)),
    "a latent cache": _shift_call(
        RopeSpec(16, pairing="adjacent", placement="trailing"), (3, 4, 80), E5M2, cache_layout="latent"
    ),
    "tables": _shift_call(
        Tables(2 * np.cos(_ANGLES), 2 * np.sin(_ANGLES), rotary_dim=32), (3, 4, 2, 32), offsets=[6, 0, 2]
    ),
    "slots outside": _shift_call(
        RopeSpec(6), (3, 4, 1, 7), "float16", slots=np.int32([12, -1, 3]), offsets=np.array(7, np.int32)
    ),
    "a latent that moves": _shift_call(
        RopeSpec(16, placement="trailing"), (3, 4, 80), E4M3, source=[3, 3, 0], cache_layout="latent"
    ),
    "a list that repeats": _shift_call(RopeSpec(32), (3, 4, 2, 32), slots=[4, 7, 4], offsets=[-3, 9, -3]),
    "no tokens": _shift_call(RopeSpec(32), (3, 4, 2, 32), slots=[], offsets=5, source=[]),
    "llama": _shift_call(RopeSpec(128), (3, 4, 8, 128), tokens=(9,)),
}


@recent_backends
@pytest.mark.parametrize("name", [*SHIFTS, *map(exhaustive, _MORE_SHIFTS)])
def test_a_shift_matches_the_reference(backend, name):
    check(backend, "shift", (SHIFTS | _MORE_SHIFTS)[name])


@pytest.mark.parametrize("by_tables", [False, True])
def test_shifted_keys_are_those_written_at_the_later_positions(by_tables):
    spec, angles = dataclasses.replace(_YARN, placement="trailing"), np.arange(60)[:, None] * _YARN.inv_freq
    if by_tables:
        tables = [spec.attention_factor * each(angles) for each in (np.cos, np.sin)]
        spec = Tables(*tables, rotary_dim=32, pairing=spec.pairing, placement="trailing")
    call = write_call(spec, widths=(48, 16), shared=True, positions=np.array([1, 2, 3]))
    shifted = reference.cache.shift(reference.cache.write(**call).k_cache, call["slots"], spec, [50, 0, 7], width=48)
    np.testing.assert_allclose(shifted, reference.cache.write(**call | {"positions": [51, 2, 10]}).k_cache, atol=1e-12)


@frameworks
@pytest.mark.parametrize("dtype", ["bfloat16", E4M3])
def test_a_context_slides_for_ten_thousand_steps_and_stays_accurate(backend, dtype):
    """The sinks in slots 0 and 1 move up at each step, from their untouched copies in slots 2 and 3."""
    spec, steps, keys = RopeSpec(16), 10_000, noise(2, 1, 16)
    first = typed(reference.apply(keys, spec, [0, 1], layout="thd"), dtype)
    cache, slots, source = on(backend, np.concatenate([first, first])[None]), *map(backend.array, ([0, 1], [2, 3]))

    def step(offset, cache):
        return backend.package.cache.shift(cache, slots, spec, offset, source=source, backend=backend.name)

    if isinstance(backend, Jax):
        cache = importlib.import_module("jax").lax.fori_loop(1, steps + 1, step, cache)
    else:
        for offset in range(1, steps + 1, 1 if GPU else 101):  # No step depends on an earlier one.
            cache = step(offset, cache)
    exact = reference.apply(keys, spec, [steps, steps + 1], layout="thd")
    error = np.linalg.norm(backend.numpy(cache)[0, :2] - exact) / np.linalg.norm(exact)
    assert error < 2 * half_ulp(np.float64(1), dtype)
    np.testing.assert_array_equal(backend.numpy(cache)[0, 2:], first.astype(float))


_BAD_WRITES = {
    "k_cache has shape .* k needs": {"k_cache": noise(3, 4, 2, 16)},
    "v_cache has shape .* v and k_cache need": {"v_cache": noise(3, 5, 2, 32)},
    "side by side need": {"v_cache": None},
    r"pages, heads, page_size": {"cache_layout": "hnd"},
    "cache_layout must be one of": {"cache_layout": "NHD"},
    "view a flat pool": {"k_cache": noise(12, 2, 32)},
    "view the bytes": {"v_cache": np.zeros((3, 4, 2, 32), np.uint8)},
    "same number of heads": {"v": noise(3, 1, 32)},
    "different tokens": {"v": noise(2, 2, 32)},
    "^q has shape .* narrower than rotary_dim": {"spec": RopeSpec(64)},
    "padding_slot must be at least 0": {"padding_slot": -1},
    "A weight for each head is not supported": {"norm": QkNorm(noise(4, 32), None)},
    "v_scale is for an 8-bit cache": {"v_scale": 1.0},
    "k_scale must be positive": {"k_scale": 0.0},
    "k_scale must be a real number": {"k_scale": [1.0]},
    "one for each of 2 heads": {"k_scale": np.ones(3, np.float32)},
    "k_scale has dtype int32": {"k_scale": np.ones(2, np.int32)},
    "one for each token": {"slots": np.int32([0, 1])},
    "slots has dtype float32": {"slots": np.float32([0, 1, 2])},
    r"slots\[2\] is 12, but the cache has only 12": {"slots": [0, 1, 12]},
    "slots has 4 more than once": {"slots": [4, -1, 4]},
    "positions has shape .* but q": {"positions": np.int32([1, 2])},
    "norm.k_weight has shape": {"norm": QkNorm(None, gain(16))},
    "return_key must be": {"return_key": 1},
    "backend must be": {"backend": "fast"},
}
_BAD_MLA = {
    "use 'trailing'": {"spec": RopeSpec(16)},
    "k_rope has shape .* one row of 16": {"k_rope": noise(3, 2, 16)},
    "side by side need": {"cache": noise(3, 4, 64)},
    "weight has shape": {"weight": gain(16)},
    "eps must be positive": {"eps": 0.0},
    "scale is for an 8-bit cache": {"scale": 2.0},
}
_BAD_SHIFTS = {
    "width must be at most 32": {"width": 64},
    "narrower than rotary_dim": {"width": 16},
    "offsets has shape .* each slot's key": {"offsets": [1, 2]},
    r"offsets\[1\] is 2147483648": {"offsets": [0, 2**31, 0]},
    "1 more than once, with different entries in offsets": {"slots": [1, 1, 2], "offsets": [4, 5, 4]},
    "1 more than once, with different entries in source": {"slots": [1, 1, 2], "offsets": 4, "source": [0, 3, 3]},
    "source has shape": {"source": [1, 2]},
    "source has dtype": {"source": np.float32([1, 2, 3])},
    r"source\[2\] is 12, but the cache has only 12": {"source": [1, 2, 12]},
    "view a flat pool .* or pass cache_layout='latent'": {"k_cache": noise(12, 2, 32), "spec": _TRAILING},
    "pass width, the key's own": {"spec": _TRAILING},
    "and no width": {"k_cache": noise(3, 4, 80), "spec": _TRAILING, "width": 16, "cache_layout": "latent"},
    "needs placement='trailing'": {"k_cache": noise(3, 4, 80), "cache_layout": "latent"},
    r"pass \[tokens\]": {"slots": np.zeros((1, 1, 3), np.int32)},
}
_GOOD = {
    "write": (write_call(k_cache=typed(noise(3, 4, 2, 32), E4M3)), _BAD_WRITES),
    "write_mla": (mla_call(), _BAD_MLA),
    "shift": (_shift_call(_YARN, (3, 4, 2, 32)), _BAD_SHIFTS),
}


@recent_kernels
@pytest.mark.parametrize("function", _GOOD)
def test_bad_input_is_refused_before_anything_is_written(backend, function):
    good, changes = _GOOD[function]
    for message, change in changes.items():
        given = on(backend, {"backend": backend.name} | good | change)
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(backend.package.cache, function)(**given)
        for name in {"k_cache", "v_cache", "cache"} & good.keys() - change.keys():
            np.testing.assert_array_equal(backend.numpy(given[name]), good[name].astype(float))


@frameworks
def test_the_sequences_of_a_batch_cannot_share_slots(backend):
    with pytest.raises(ValueError, match=r"needs \(2, 3\): one for each token"):
        backend.package.cache.write(**on(backend, write_call(None, (2, 3), slots=np.int32([0, 1, 2]))))


@frameworks
def test_there_is_no_derivative(backend):
    call = on(backend, write_call(dtype="float32"))

    def forward(members):
        return [backend.package.cache.write(**call | {"q": members[0]}).q]

    with pytest.raises((TypeError, ValueError), match=r"has no derivative|is not differentiable"):
        backend.outputs_and_gradients(forward, [call["q"]], [call["q"]])
