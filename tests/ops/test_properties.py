"""Seeded random calls. A seed draws one form of a kernel, which is then called with new lengths and values."""

import dataclasses
import itertools

import numpy as np
import pytest

from shared_specs import ContextParallel, reference
from shared_specs._parallel import SPLITS
from tests import cutting, draws
from tests.backends import (
    DTYPES,
    Jax,
    Torch,
    assert_promise,
    check_backward,
    check_forward,
    frameworks,
    kernels,
    noise,
)
from tests.draws import pick
from tests.machine import GPU
from tests.ops import test_norm

SEEDS, CALLS, MOST_HEADS, MOST_TOKENS = (32, 36, 40, 300) if GPU else (3, 2, 3, 5)
assert not GPU or 2 * SEEDS * CALLS >= 2000, "the two kernels must take 2,000 random calls on a GPU"


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


def generator(request):
    """Each test, backend and seed has draws of its own."""
    return np.random.default_rng(list(request.node.name.encode()))


def check_calls(backend, random, calls, draw=draws.case):
    case, dtype = draw(random, MOST_HEADS, MOST_TOKENS), pick(random, DTYPES)
    options = {"layout": case.layout, "inverse": pick(random, [False, True])}
    # JAX compiles for each length.
    lengths = [draws.size(random, MOST_TOKENS) for _ in range(2 if isinstance(backend, Jax) else calls)]
    for call in range(calls):
        xs, positions = dataclasses.replace(case, length=lengths[call % len(lengths)]).inputs(call)
        check_forward(backend, xs, case.spec, positions, dtype, **options)
        if call % 6 == 0:
            check_backward(backend, xs, case.spec, positions, dtype, **options)


@kernels
@seeds(SEEDS)
def test_the_kernels_match_the_reference(backend, seed, request):
    check_calls(backend, generator(request), CALLS)


@kernels
@seeds(16 if GPU else 1)
def test_whole_heads_outside_their_tokens_match_the_reference(backend, seed, request):
    check_calls(backend, generator(request), min(CALLS, 12), draws.whole_heads_outside)


@frameworks
@seeds(3)
def test_the_portable_backends_match_the_reference(backend, seed, request):
    check_calls(backend, generator(request), 1)


@kernels
@seeds(8 if GPU else 1)
def test_the_norm_matches_the_reference(backend, seed, request):
    random = generator(request)
    case = draws.case(random, MOST_HEADS, MOST_TOKENS)
    test_norm.check(backend, dataclasses.replace(case, members=case.members[:1]), pick(random, DTYPES))


def scattered(backend, random, values, dtype, filler):
    """A view of `values` with its dimensions in any order in memory and with gaps, and the buffer that holds it."""
    order = random.permutation(values.ndim).tolist()
    cuts = [(int(random.integers(3)), pick(random, [1, 1, 2]), values.shape[dim]) for dim in order]
    buffer = backend.array(np.full([2 * first + step * size for first, step, size in cuts], filler), dtype)
    view = buffer[tuple(slice(first, first + step * size, step) for first, step, size in cuts)]
    return view.permute(np.argsort(order).tolist()).copy_(backend.array(values, dtype)), buffer


@pytest.mark.torch
@pytest.mark.parametrize("name", ["triton", "torch"])
@seeds(32 if GPU else 8)
def test_any_strides_match_the_reference_and_nothing_else_is_written(name, seed, request):
    backend, random, inplace = Torch(name), generator(request), seed % 2 == 1
    case, dtype = draws.case(random, MOST_HEADS, MOST_TOKENS), pick(random, DTYPES)
    xs, positions = case.inputs()
    views, buffers = zip(*(scattered(backend, random, x, dtype, 512.0) for x in xs), strict=True)
    given, _ = scattered(backend, random, positions, case.position_dtype, 0)
    outs = backend.package.apply(views, case.spec, given, layout=case.layout, backend=name, inplace=inplace)
    exact = reference.apply(xs, case.spec, positions, layout=case.layout)
    assert_promise(map(backend.numpy, outs), exact, case.spec, dtype)
    for x, out, view, buffer in zip(xs, outs, views, buffers, strict=True):
        np.testing.assert_array_equal(backend.numpy(view), backend.numpy(out) if inplace else x)
        assert (buffer != 512).sum() == x.size


@kernels
@seeds(8 if GPU else 2)
def test_the_score_depends_only_on_relative_position(backend, seed, request):
    random = generator(request)
    spec, tokens = draws.spec(random), 64 if GPU else 4
    q, k = (noise(tokens, 1, spec.rotary_dim + 2, seed=each) for each in (seed, seed + 1))
    shape = (spec._axis_count, tokens) if spec.axes else (tokens,)
    distances = random.integers(-(2**20), 2**20, shape, np.int32)
    exact = np.sum(
        reference.apply(q, spec, distances, layout="thd") * reference.apply(k, spec, 0 * distances, layout="thd"), -1
    )
    bound = 5e-6 * max(spec.attention_factor, 1) ** 2 * np.linalg.norm(q, axis=-1) * np.linalg.norm(k, axis=-1)
    for reach in (1, 2**16, 2**31 - 2**20):
        start = random.integers(1 - reach, reach, shape, np.int32)
        query, key = (backend.apply([x], spec, at, layout="thd")[0] for x, at in ((q, start + distances), (k, start)))
        assert (np.abs(np.sum(query * key, -1) - exact) <= bound).all()


@dataclasses.dataclass
class Pack:
    random: np.random.Generator
    split: str

    def __post_init__(self):
        self.size = draws.size(self.random, 6)
        lengths = [draws.size(self.random, 12) - 1 for _ in range(draws.size(self.random, 20))]
        self.cu = [0, *itertools.accumulate(self.size * length for length in lengths)]
        self.total = self.cu[-1] + self.size * pick(self.random, [0, 0, 1, 3])
        self.offsets = self.random.integers(-99, 2**30, len(lengths)).tolist()

    def check(self, package, array, numpy):
        random, cu, offsets = self.random, array(np.int32(self.cu)), array(np.int32(self.offsets))
        axis = pick(random, [0, 1, -1])
        x = np.moveaxis(noise(self.total, 2, 3), 0, axis)
        positions, shards = cutting.whole_positions(self.cu, self.total, self.offsets), []
        for cp in (ContextParallel(self.size, rank, self.split) for rank in range(self.size)):
            rows = cutting.held(list(range(self.total)), self.cu, cp.size, cp.rank, cp.split)
            local = package.make_positions(len(rows), offset=offsets, cu_seqlens=cu, cp=cp)
            assert numpy(local).tolist() == [positions[row] for row in rows]
            shards.append(numpy(package.shard(array(x), cp, axis=axis, cu_seqlens=cu)))
            np.testing.assert_array_equal(shards[-1], x.take(np.int64(rows), axis))
        joined = array(np.concatenate(shards, axis).astype(np.float32))
        np.testing.assert_array_equal(numpy(package.unshard(joined, cp, axis=axis, cu_seqlens=cu)), x)


@pytest.mark.parametrize("split", SPLITS)
def test_in_the_reference_unshard_undoes_shard_and_positions_follow_their_tokens(split, request):
    random = generator(request)
    for _ in range(100):
        Pack(random, split).check(reference, np.asarray, np.asarray)


@frameworks
@pytest.mark.parametrize("split", SPLITS)
def test_unshard_undoes_shard_and_positions_follow_their_tokens(backend, split, request):
    random = generator(request)
    for _ in range(1 if isinstance(backend, Jax) else 30):
        Pack(random, split).check(backend.package, backend.array, backend.numpy)
