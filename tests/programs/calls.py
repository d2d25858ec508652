"""A seeded random call of each operation, for three layers, and the check of what a program makes of them."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from shared_specs._rotation import PAIRINGS
from shared_specs._testing.accuracy import half_ulp
from tests import draws, launches
from tests.draws import pick
from tests.machine import GPU

LAYERS = 3
MOST_HEADS, MOST_TOKENS = (12, 200) if GPU else (2, 6)
SEEDS = range(2 if GPU else 1)
_CACHES = ("bfloat16", "float32", "float8_e4m3fn")
_MHC_STEPS = ("hyper_connect", "advance", "coefficients", "aggregate", "combine", "sinkhorn")


def _heads(random):
    return draws.size(random, MOST_HEADS)


def _spec(random, pairs=None, **changes):
    return dataclasses.replace(draws.spec(random, pairs or 4 * draws.size(random, 16 if GPU else 2)), **changes)


def _width(random, spec):
    return spec.rotary_dim + pick(random, [0, 0, 8, 64])


def _dtype(random):
    return pick(random, ["bfloat16", "float16", "float32"])


def _pages(random):
    """They hold all the tokens, from any first slot that is drawn."""
    size = pick(random, [1, 4, 16])
    return (MOST_TOKENS + 8) // size + 1, size


def _rotation(random, **options):
    spec = _spec(random)
    shapes = [(None, _heads(random), _width(random, spec)) for _ in range(2)]
    return launches.rotation(spec, shapes, _dtype(random), inverse=pick(random, [False, True]), **options)


def _tables(random):
    pairs = 4 * draws.size(random, 16)
    table = pick(random, [None, 7]), pick(random, [pairs, 2 * pairs])
    options = {"rotary_dim": 2 * pairs, "pairing": pick(random, PAIRINGS)}
    function = pick(random, ["apply_cos_sin", "apply_angles"])
    return launches.tables(function, (None, _heads(random), 2 * pairs + 8), table, _dtype(random), **options)


def _norm(random):
    spec = _spec(random)
    shapes = [(None, _heads(random), _width(random, spec)) for _ in range(2)]
    return launches.norm(spec, shapes, _dtype(random), across_heads=pick(random, [False, False, True]))


def _split(random):
    spec, kv_heads = _spec(random), draws.size(random, 3)
    options = {"order": pick(random, ["blocked", "grouped"]), "norm": pick(random, [None, "per head", "across"])}
    heads = kv_heads * draws.size(random, 4)
    return launches.qkv(spec, heads, kv_heads, _width(random, spec), _dtype(random), **options)


def _front_end(random):
    spec, kv_heads, k_is_v = _spec(random), draws.size(random, 3), pick(random, [False, True])
    options = {"order": pick(random, ["blocked", "grouped"]), "gate": pick(random, [None, "per_head", "per_group"])}
    options |= {"k_is_v": k_is_v, "v_dim": None if k_is_v else pick(random, [None, 8 * draws.size(random, 16)])}
    options |= {"norm": pick(random, [None, {}, {"values": True}]), "factor": pick(random, [0.75, "per token"])}
    sizes = kv_heads * draws.size(random, 4), kv_heads, _width(random, spec)
    return launches.front_end(pick(random, [spec, spec, None]), *sizes, _dtype(random), **options)


def _tables_by_head(random):
    pairs, options = 4 * draws.size(random, 16), {"pairing": pick(random, PAIRINGS)}
    shape = None, _heads(random), 2 * pairs + pick(random, [0, 8])
    return launches.tables_by_head(shape, pairs, _dtype(random), pick(random, [False, True]), **options)


def _join(random):
    spec = _spec(random)
    return launches.join(spec, _heads(random), _width(random, spec), draws.size(random, 9))


def _project(random):
    width, three = pick(random, [64, 128, 256]) if GPU else 64, pick(random, [False, True])
    spec, kv_heads = _spec(random, width // pick(random, [2, 4])), draws.size(random, 2)
    options = {name: pick(random, [False, True]) for name in ("bias", "norm")}
    options |= {"three": three, "order": "blocked" if three else pick(random, ["blocked", "grouped"])}
    options |= {"gate": pick(random, [None, None, "per_head", "per_group"])}
    heads, depth = kv_heads * draws.size(random, 3), 64 * draws.size(random, 5)
    return launches.project_qkv(spec, heads, kv_heads, width, depth, **options)


def _write(random):
    spec = _spec(random)
    sizes = (_heads(random), draws.size(random, 4)), (_width(random, spec), 8 * draws.size(random, 16))
    options = {name: pick(random, [False, True]) for name in ("shared", "return_key")}
    options |= {"cache": pick(random, _CACHES), "cache_layout": pick(random, ["nhd", "hnd"])}
    options |= {"values": pick(random, [False, True]), "q_factor": pick(random, [None, 0.75])}
    return launches.write(spec, *sizes, _pages(random), first=pick(random, [-1, 5]), **options)


def _write_mla(random):
    spec = _spec(random, placement="trailing")
    sizes = _heads(random), _width(random, spec), 8 * draws.size(random, 64)
    return launches.write_mla(spec, *sizes, _pages(random), pick(random, _CACHES), pick(random, [-1, 5]))


def _shift(random):
    spec, (pages, size) = _spec(random), _pages(random)
    width = _width(random, spec)
    shape = pages, size, _heads(random), width + pick(random, [0, 24])
    source = pick(random, [None, 0, 4])  # A source overlaps the slots.
    return launches.shift(spec, shape, pick(random, _CACHES), first=2, source=source, width=width)


def _split_kv(random):
    v_dim = 8 * draws.size(random, 16)
    sizes = _heads(random), v_dim + 8 * draws.size(random, 16), v_dim
    return launches.split_kv(_spec(random, placement="trailing"), *sizes, _dtype(random))


def _project_q(random, quantised=False):
    pairs = pick(random, [32, 64] if quantised else [16, 32])  # JAX's kernel quantises runs of 32 channels.
    spec = _spec(random, pairs, placement="trailing")
    sizes = _heads(random), spec.rotary_dim * pick(random, [1, 2, 3]), 64 * draws.size(random, 5)
    return launches.project_q(spec, *sizes, quantised=quantised)


def _mhc(step):
    return lambda random: launches.mhc(step, 1 + draws.size(random, 4), 16 * draws.size(random, 40 if GPU else 2))


OPERATIONS = {
    "apply": _rotation,
    "tables": _tables,
    "rms_norm_apply": _norm,
    "qkv.split": _split,
    "qkv.split of a front end": _front_end,
    "tables by head": _tables_by_head,
    "qkv.join": _join,
    "qkv.project": _project,
    "cache.write": _write,
    "cache.write_mla": _write_mla,
    "cache.shift": _shift,
    "mla.split_kv": _split_kv,
    "mla.project_q": _project_q,
    "mla.project_q to MXFP8": lambda random: _project_q(random, quantised=True),
    "mxfp8.quantize": lambda random: launches.quantize((None, _heads(random), 32 * draws.size(random, 4))),
    "make_positions": lambda random: launches.batch_positions(draws.size(random, 40)),
    **{f"mhc.{step}": _mhc(step) for step in _MHC_STEPS},
}
IN_PLACE = {"apply in place": lambda random: _rotation(random, inplace=True)}


class Drawn(NamedTuple):
    call: launches.Call
    tokens: int
    random: np.random.Generator

    def layers(self, backend, tokens=None):
        """New arrays: the operands of each layer. `tokens` may give each layer a number of its own."""
        return [
            [
                backend.array(each.values(count, 10 * layer + at), each.dtype)
                for at, each in enumerate(self.call.operands)
            ]
            for layer, count in enumerate(tokens or [self.tokens] * LAYERS)
        ]


def draw(name, *seed):
    random = np.random.default_rng(zlib.crc32(repr((name, *seed)).encode()))
    call = (OPERATIONS | IN_PLACE)[name](random)
    # JAX's fused products take whole runs of tokens.
    tokens = 32 * draws.size(random, 6 if GPU else 1) if "project" in name else 1 + draws.size(random, MOST_TOKENS - 3)
    return Drawn(call, tokens, random)


def _dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


def assert_same(backend, found, wanted, slack=0.0):
    """Within one step of the dtype, and `slack` times the largest value. Integers and MXFP8's scales are equal."""
    for at, (got, want) in enumerate(zip(found, wanted, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), at
        dtype, got, want = _dtype_name(want), backend.numpy(got), backend.numpy(want)
        assert np.isfinite(want).all(), at
        is_exact = dtype.startswith("int") or "e8m0" in dtype
        bound = 0 if is_exact else 2 * half_ulp(want, dtype) + slack * np.abs(want).max(initial=0)
        wrong = ~(np.abs(got - want) <= bound)
        assert not wrong.any(), f"result {at}: {wrong.mean():.1%} is wrong"


def assert_near_portable(backend, call, found, portable):
    """The portable backends are checked against the reference elsewhere. Neighbouring MXFP8 codes may differ."""
    if call.quantised:
        for got, want in zip(call.numpy(backend, found), call.numpy(backend, portable), strict=True):
            assert np.abs(got - want).max() <= call.slack * np.abs(want).max()
    else:
        assert_same(backend, found, portable, max(call.slack, 2e-2 * call.backward * _rounds_twice(found)))


def _rounds_twice(results):
    """A gradient starts from results that are already rounded, which may differ by a step."""
    return any(_dtype_name(each) in ("bfloat16", "float16") for each in results)
