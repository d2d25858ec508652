"""Compiled functions that overwrite views of one pool, and are then given other views of it."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_rope
from tests.covering import covering, exhaustive
from tests.machine import DEVICE, run
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import count, tensor
from tests.runtime.torch_side.overwriting import SPEC, store

LAYERS = 10  # more than the programs that Dynamo keeps of one function


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def write(k, v, backend):
    x = k[2, :2] * 2
    return torch_rope.cache.write(x, x + 1, x + 2, k, v, count(2, 1), SPEC, count(2), backend=backend).q


def rotate(q, k, backend):
    return 2 * torch_rope.apply((q, k), SPEC, count(4), inplace=True, backend=backend)[0]


def shift(k, v, backend):
    """The second view is only read."""
    return torch_rope.cache.shift(k, count(2, 1), SPEC, 5, backend=backend) + v


def checkpointed_write(k, v, backend):
    with torch.no_grad():
        return checkpoint(write, k, v, backend, use_reentrant=False)


def effects(step, backend, pool):
    return [step(*pool[layer].unbind(1), backend) for layer in range(len(pool))], pool


@covering(
    step=[write, rotate, shift, checkpointed_write],
    backend=["triton", "torch"],
    compiler=["aot_eager", exhaustive("inductor")],
    dynamic=[None, True],
)
def test_each_layer_of_a_pool_is_written_where_it_lies(step, backend, compiler, dynamic):
    compiled = torch.compile(step, fullgraph=True, backend=compiler, dynamic=dynamic)
    found = [effects(each, backend, tensor(LAYERS, 3, 2, 4, 2, 8)) for each in (compiled, step)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-5)


def test_views_of_one_pool_and_separate_caches_may_take_turns():
    compiled = torch.compile(write, fullgraph=True, backend="aot_eager")

    def in_turns(step):
        first, second = tensor(3, 2, 4, 2, 8), tensor(3, 2, 4, 2, 8, seed=1)
        for k, v in ((first[:, 0], first[:, 1]), (first[:, 0], second[:, 1]), (second[:, 1], second[:, 0])):
            step(k, v, "torch")
        return first, second

    torch.testing.assert_close(in_turns(compiled), in_turns(write))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_arguments_that_overlap_only_in_a_later_call_are_refused(backend):
    compiled, memory = torch.compile(rotate, backend="aot_eager"), tensor(4, 4, 2, 8)
    compiled(tensor(3, 4, 2, 8), tensor(3, 4, 2, 8), backend)
    with pytest.raises(Exception, match=r"x\[0\] and x\[1\] overlap"):
        compiled(memory[:3], memory[1:], backend)
    assert torch.equal(memory, tensor(4, 4, 2, 8))


@pytest.mark.parametrize("inference", [False, True])
def test_a_value_may_be_a_clone_of_the_key_that_is_overwritten(inference):
    def step(q, k, cache):
        options = {"inplace": True, "return_key": True, "backend": "triton"}
        return torch_rope.cache.write(q, k, k.clone(), cache, None, count(2, 1), SPEC, count(2), **options).k + 1

    @torch.inference_mode(inference)
    def outcome(function):
        given = tensor(2, 4, 8), tensor(2, 2, 8, seed=1), tensor(3, 4, 2, 16)
        return function(*given), given

    torch.testing.assert_close(outcome(torch.compile(step, fullgraph=True)), outcome(step))


_PAGES = 4096
# Each has the dtype of the cache, what is cut from a pool of bytes outside the function, and what inside.
_BYTES = {
    "whole": (torch.float8_e4m3fn, lambda pool: pool[0].clone(), lambda cache: cache),
    "cut inside": (torch.float8_e4m3fn, lambda pool: pool, lambda pool: pool[1]),
    "16 bits": (torch.bfloat16, lambda pool: pool, lambda pool: pool[1].view(-1, 4, 2, 16)),
    "cut outside": (torch.float8_e5m2, lambda pool: pool[1], lambda cache: cache),
}


@covering(name=_BYTES, backend=["triton", "torch"], inference=[False, True])
@pytest.mark.slow
def test_a_pool_of_bytes_that_is_viewed_inside_is_not_copied(name, backend, inference):
    dtype, outside, inside = _BYTES[name]

    def step(x, pool):
        cache = inside(pool.view(dtype))
        q = torch_rope.cache.write(x, x, -x, cache, None, count(2), SPEC, count(2), backend=backend).q
        return q, cache[1, 0].float()

    compiled = torch.compile(step, fullgraph=True)
    with torch.inference_mode(inference):
        got, wanted = (torch.zeros(2, _PAGES, 4, 2, 16, dtype=torch.uint8, device=DEVICE) for _ in range(2))
        got, wanted, x = outside(got), outside(wanted), tensor(2, 2, 8)
        torch.testing.assert_close((compiled(x, got), got), (step(x, wanted), wanted))
        with spy.launches(run=False) as launches:
            assert spy.largest_allocation(compiled, x, got) < _PAGES * 32
    assert wanted.any()
    assert len(launches) == (backend == "triton" and name != "cut outside")


def _twice(layer):
    seen = []
    for scale in (2, 3):
        before = layer[0, 0] * scale
        store(*layer.unbind(1), scale)
        seen.append(before - layer[0, 0])
    return seen


def _from_a_clone(layer):
    before = layer[0].clone()
    return store(layer[:, 0], layer[:, 1]), before - layer[0]


def _from_another_dtype(layer):
    before = layer.view(torch.int16)[0] ^ 1
    return store(layer[:, 0], layer[:, 1]), (before ^ layer.view(torch.int16)[0]) == 1


def _between_writes_of_bytes(layer):
    cache = layer.view(torch.float32)
    store(cache[:, 0], cache[:, 1])
    between = cache[0, 0] * 2
    store(cache[:, 0], cache[:, 1], 2)
    return cache[0, 0] - between, between + 1


def _in_a_new_cache(layer):
    new = layer[:2] @ torch.eye(8, device=DEVICE)
    before = new * 2
    return store(new[:, 0], new[:, 1]), before - new


def _one_by_one(*caches):
    x = caches[0][1, :2] * 2
    for k, v in zip(caches[::2], caches[1::2], strict=True):
        q = torch_rope.cache.write(x, x + 1, x + 2, k, v, count(2, 1), SPEC, count(2), backend="triton").q
        x = (q + k[count(2)].sum(1) * v[count(2)].sum(1)).tanh()
    return x


def _after_copying_pages(layer):
    layer[0] = layer[5]
    layer[count(2, 6)] = layer[count(2)]
    return store(*layer.unbind(1))


def _around_assignments(layer):
    layer.view(-1, 8)[count(2, 40)] = 3
    q = store(*layer.unbind(1))
    layer[1:4] = layer[:3].clone()
    layer[0, 1].mul_(2)
    return q + store(*layer.unbind(1), 2)


def _as_bits_around_assignments(layer):
    seen = []
    for pages in (slice(1), count(1)):
        before = layer[0].view(torch.int16) ^ 1
        layer[pages] = len(seen) + 0.5
        seen.append(((before ^ layer[0].view(torch.int16)) == 1, store(*layer.unbind(1))))
    return seen


def _in_a_checkpoint(layer):
    with torch.no_grad():
        return checkpoint(store, *layer[1:].unbind(1), use_reentrant=False)


def _transposed_later(layer):
    k, v = layer[:, 0], layer[:, 1]
    return store(k, v), k.transpose_(1, 2)[0] * 2


def _as_halves(layer):
    return store(*layer.view(torch.bfloat16)[..., :8].unbind(1))


# A pool is `[layers, pages, 2, page_size, heads, width]`. Each has what is cut from it outside, and the step.
_STEPS = {
    "whole": (lambda pool, at: [pool[0]], _twice),
    "cut twice": (lambda pool, at: [pool[at]], _twice),
    "with gaps": (lambda pool, at: [pool[at, ::2]], _twice),
    "cloned": (lambda pool, at: [pool[at]], _from_a_clone),
    "read as bits": (lambda pool, at: [pool[at]], _from_another_dtype),
    "read between": (lambda pool, at: [pool[at].view(torch.uint8)], _between_writes_of_bytes),
    "made inside": (lambda pool, at: [pool[at]], _in_a_new_cache),
    "viewed inside": (lambda pool, at: [pool[at].view(torch.uint8)], _as_halves),
    "viewed outside": (lambda pool, at: pool[at].view(torch.bfloat16)[..., :8].unbind(1), store),
    "left as it is": (
        lambda pool, at: [pool[0, :, 0].clone(), pool[at]],
        lambda k, layer: store(k.contiguous(), layer[:, 1]),
    ),
    "assigned": (lambda pool, at: [pool[0]], _after_copying_pages),
    "cut and assigned": (lambda pool, at: [pool[at]], _after_copying_pages),
    "assigned around": (lambda pool, at: [pool[0]], _around_assignments),
    "cut and assigned around": (lambda pool, at: [pool[at]], _around_assignments),
    "bits and assignments": (lambda pool, at: [pool[at]], _as_bits_around_assignments),
    "checkpointed": (lambda pool, at: [pool[at]], _in_a_checkpoint),
    "transposed": (lambda pool, at: [pool[at]], _transposed_later),
    "returned": (lambda pool, at: [pool[at]], lambda layer: (store(*layer.unbind(1)), layer[:, 0])),
    "listed": (lambda pool, at: pool.view(8, -1, 4, 2, 8)[:6].unbind(), _one_by_one),
    "numbered": (lambda pool, at: [pool, at], lambda pool, at: _twice(pool[at])),
    "cut and numbered": (lambda pool, at: [pool[1:], at - 1], lambda pool, at: _twice(pool[at])),
}


_QUICK = ("cut twice", "cloned", "made inside", "numbered")


@pytest.mark.slow
@covering(
    name=[name if name in _QUICK else exhaustive(name) for name in _STEPS],
    dynamic=[None, exhaustive(True)],
    inference=[False, True],
)
def test_a_cache_is_read_and_written_in_order_without_a_copy(name, dynamic, inference):
    outside, step = _STEPS[name]
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    with torch.inference_mode(inference):
        got, wanted = (tensor(4, _PAGES // 8, 2, 4, 2, 8).bfloat16().float() for _ in range(2))
        for at in (2, 3, 1):
            torch.testing.assert_close(compiled(*outside(got, at)), step(*outside(wanted, at)), atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-5)
        with spy.launches(run=False):
            assert spy.largest_allocation(compiled, *outside(got, 1)) < _PAGES * 8


@pytest.mark.exhaustive
def test_a_read_stays_behind_the_write_when_its_loop_is_fused_with_one_of_another_shape():
    def step(layer, x, slots):
        before = x - x * layer[1, 1, 1:3].tanh()
        q = torch_rope.cache.write(x / 2, x + 1, x - 2, layer[:, 0], layer[:, 1], slots, SPEC, slots).q
        return x - layer[0, 0, 1:3], before - q

    got, wanted, rest = tensor(2, 4, 2, 4, 2, 8), tensor(2, 4, 2, 4, 2, 8), (tensor(2, 2, 8, seed=1), count(2, 1))
    torch.testing.assert_close(torch.compile(step)(got[1], *rest), step(wanted[1], *rest), atol=1e-4, rtol=1e-5)


@covering(compiler=["aot_eager", exhaustive("inductor")], dynamic=[None, True])
def test_a_layer_may_be_changed_in_other_ways_around_a_write(compiler, dynamic):
    def step(layer):
        k, v = layer[:, 0], layer[:, 1]
        layer.mul_(2)
        store(k, v)
        store(layer[1:, 1], layer[1:, 0], 2)
        return k.transpose_(2, 1).sum(0)

    got, wanted = tensor(3, 2, 2, 2, 2, 8), tensor(3, 2, 2, 2, 2, 8)
    compiled = torch.compile(step, fullgraph=True, backend=compiler, dynamic=dynamic)
    torch.testing.assert_close((compiled(got[:, 1]), got), (step(wanted[:, 1]), wanted), atol=1e-4, rtol=1e-5)


_FROM_DISK = """
import torch, torch_rope
from torch._dynamo.utils import counters
from tests.runtime.torch_side.test_compiled_pools import SPEC, count, effects, tensor, write

def step(k, v, backend):
    return torch_rope.apply(write(k, v, backend), SPEC, count(2), layout="thd", backend=backend)

for layer in (1, 2, 1):
    torch.compiler.reset()
    pools = tensor(3, 3, 2, 4, 2, 8), tensor(3, 3, 2, 4, 2, 8)
    found = [effects(each, "triton", pool[layer : layer + 1]) for each, pool in zip((torch.compile(step), step), pools)]
    torch.testing.assert_close((found[0], pools[0]), (found[1], pools[1]), atol=1e-4, rtol=1e-5)
print(*[counters["aot_autograd"][f"autograd_cache_{name}"] for name in ("miss", "hit", "bypass")])
"""


@pytest.mark.slow
def test_the_disk_cache_serves_a_step_and_tells_its_layers_apart(tmp_path):
    settings = {"TORCHINDUCTOR_AUTOGRAD_CACHE": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert run(sys.executable, "-c", _FROM_DISK, **settings).split()[-3:] == ["2", "1", "0"]
