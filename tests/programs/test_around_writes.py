"""Seeded programs that read and write one pool in a random order, compiled and not.

A program is a list of actions. Each takes a key and a value cache and two earlier values, and gives a new one. All are
used only at the end, which leaves the compiler free to move them. Two are returned as they are, and must keep their
values through later calls. No program may copy its cache.
"""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_rope
from shared_specs import RopeSpec
from tests.covering import exhaustive
from tests.machine import DEVICE
from tests.runtime.torch_side import spy

pytestmark = pytest.mark.torch
SPEC = RopeSpec(8)
PAGES = 256


def slots():
    return torch.arange(2, 0, -1, device=DEVICE)


def write(backend):
    return lambda k, v, x, y: (
        torch_rope.cache.write(x / 2, x + 1, y - 2, k, v, slots(), SPEC, slots(), backend=backend).q
    )


def shift(backend):
    return lambda k, v, x, y: torch_rope.cache.shift(k, slots(), SPEC, 3, backend=backend)[0, :2] + x


def rotate_a_product(k, v, x, y):
    product = x @ y[0, :1].expand(8, 8).tanh()
    before = product * 2
    return before - torch_rope.apply(product, SPEC, slots(), layout="thd", inplace=True, backend="triton")


def rotate_the_cache(backend):
    return lambda k, v, x, y: (
        torch_rope.apply(k[0, 1:3], SPEC, slots(), layout="thd", inplace=True, backend=backend) * 2
    )


def rotate_a_clone(k, v, x, y):
    return rotate_the_cache("torch")(k[:1].clone(), v, x, y)


def write_in_a_checkpoint(k, v, x, y):
    with torch.no_grad():
        return checkpoint(write("triton"), k, v, x, y, use_reentrant=False)


def write_and_transpose(k, v, x, y):
    return write("triton")(k, v, x, y) + k.transpose_(1, 2)[0, :, 1:3]


def write_a_clone(k, v, x, y):
    keys, values = k[:1].clone(), v[:1].clone()
    write("triton")(keys, values, x, y)
    return keys[0, 1:3]


def assign(index, value):
    def action(k, v, x, y):
        k[index()] = value(k, v, x)
        return x

    return action


ASSIGNMENTS = [
    assign(lambda: (0, slice(1, 3)), lambda k, v, x: x),
    assign(lambda: 0, lambda k, v, x: v[1]),
    assign(lambda: 1, lambda k, v, x: k[0] * 2),
    assign(lambda: (0, slice(1, 4)), lambda k, v, x: k[0, :3].clone()),
    lambda k, v, x, y: v[0].index_copy_(0, slots(), x.clone())[1:3] + y,
    lambda k, v, x, y: k[0, 1:3].mul_(0.5) + y,
]
READS = [
    lambda k, v, x, y: k[0, 1:3],
    lambda k, v, x, y: k[0, 1:3] * 2,
    lambda k, v, x, y: v[0, 1:3].clone(),
    lambda k, v, x, y: v[0, slots()],
    lambda k, v, x, y: k[:2, 1:3].sum(0),
    lambda k, v, x, y: k[0, 1:3] @ torch.eye(8, device=DEVICE),
    lambda k, v, x, y: (k[0, 1:3].view(torch.int16) | 1).view(torch.float32),
    lambda k, v, x, y: torch.cat([v[0, 2:3], k[0, 1:2]]),
    lambda k, v, x, y: k[0].split(2)[0] + x,
    lambda k, v, x, y: x - y * v[0, 1:3].tanh(),
]
ROTATIONS = [rotate_the_cache("triton"), rotate_the_cache("torch")]
CACHE_WRITES = [*[write("triton"), write("torch")] * 2, shift("triton"), shift("torch"), *ROTATIONS]
CACHE_WRITES += [write_in_a_checkpoint, write_and_transpose]
WRITES = [*CACHE_WRITES, rotate_a_product, write_a_clone, rotate_a_clone]
# The key and value caches in a layer, which is `[pages, 2, page_size, heads, width]`.
CACHES = [
    lambda layer: (layer[:, 0], layer[:, 1]),
    lambda layer: (layer[1:, 1], layer[1:, 0]),
    lambda layer: (layer[::2, 0], layer[1::2, 0]),
]
# What the program is given of a pool, and how it finds its layer in that.
LAYERS = [
    (lambda pool, at: [pool[0]], lambda layer: layer),
    (lambda pool, at: [pool[at]], lambda layer: layer),
    (lambda pool, at: [pool[at, ::2]], lambda layer: layer),
    (lambda pool, at: [pool, at], lambda pool, at: pool[at]),
    (lambda pool, at: [pool[1:], at - 1], lambda pool, at: pool[at]),
    (lambda pool, at: [pool[0].view(torch.uint8)], lambda layer: layer.view(torch.float32)),
    (lambda pool, at: [pool[at].view(torch.uint8)], lambda layer: layer.view(torch.float32)),
    (lambda pool, at: [pool[at]], lambda layer: layer @ torch.eye(8, device=DEVICE)),
]


def draw(chance, find_layer):
    count = chance.randint(3, 8)
    kinds = chance.sample([WRITES, *chance.choices([READS, WRITES, ASSIGNMENTS], [3, 2, 1], k=count - 1)], count)
    actions = [
        (chance.choice(kind), chance.choice(CACHES), chance.randint(0, at), chance.randint(0, at))
        for at, kind in enumerate(kinds)
    ]
    pairs = list(zip(*(chance.sample(range(count + 1), count + 1) for _ in range(2)), strict=True))
    returned = chance.sample(range(count + 1), 2)

    def program(x, *given):
        layer, values = find_layer(*given), [x]
        for action, caches, first, second in actions:
            values.append(action(*caches(layer), values[first], values[second]))
        mixed = [values[first] - 2 * values[second] for first, second in pairs]
        return mixed, x - layer[0, 0, 1:3], [values[at] for at in returned]

    return program, {action for action, *_ in actions}


def _must_not_copy(actions, find_layer, given):
    """How it copies for its own assignments is up to torch, if it does so without our writes or through a cast."""
    if given.dtype == torch.uint8:
        is_torchs = actions & {*ASSIGNMENTS, *ROTATIONS}
    else:
        is_torchs = actions & {*ASSIGNMENTS} and actions.isdisjoint(CACHE_WRITES)
    return not is_torchs and find_layer is not LAYERS[-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [seed if seed == 9 else exhaustive(seed) for seed in range(100)])
def test_reads_and_writes_keep_their_order(seed):
    torch.compiler.reset()
    torch.manual_seed(seed)
    chance = random.Random(seed)
    cut, find_layer = chance.choice(LAYERS)
    program, actions = draw(chance, find_layer)
    compiled = torch.compile(program, fullgraph=True, dynamic=chance.choice([None, None, True]))
    with torch.inference_mode(chance.random() < 0.4):
        got, x = torch.randn(4, PAGES, 2, 4, 2, 8, device=DEVICE), torch.randn(2, 2, 8, device=DEVICE)
        wanted, found = got.clone(), []
        for at in (2, 3, 3):
            found.append((compiled(x, *cut(got, at)), program(x, *cut(wanted, at))))
            torch.testing.assert_close(*zip(*found, (got, wanted), strict=True), atol=1e-3, rtol=1e-3)
        if _must_not_copy(actions, find_layer, cut(got, 3)[0]):
            with spy.launches(run=False):
                assert spy.largest_allocation(compiled, x, *cut(got, 3)) < PAGES * 32
