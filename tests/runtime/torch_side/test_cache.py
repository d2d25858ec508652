"""The cache calls on the memory that engines really have, under the compiler, and in a CUDA graph."""

import contextlib
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torch_rope
from shared_specs import QkNorm, RopeSpec, Tables, mrope_axes, reference
from tests import engine_memory
from tests.backends import Torch, noise
from tests.covering import covering, exhaustive
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import both_backends, count, tensor
from tests.serving import E4M3, assert_results, check, gain, mla_call, on, slots_for, typed, write_call

TRITON = Torch("triton")
SPEC = RopeSpec(16)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def _engine_table(table, axes):
    """Each row has cos and then sin. Every axis reads the same table."""
    if axes:
        table = np.broadcast_to(table, (3, *table.shape)) if isinstance(table, np.ndarray) else table.expand(3, -1, -1)
    return Tables(table[..., :64], table[..., 64:], rotary_dim=128, axes=axes)


_POOLS = [name if at < 3 else exhaustive(name) for at, name in enumerate(engine_memory.POOLS)]


@pytest.mark.parametrize("pool", _POOLS)
@covering(dtype=["bfloat16", E4M3], backend=["triton", "torch"], has_axes=[False, True])
def test_an_engines_pool_is_written_and_no_byte_around_the_slots(pool, dtype, backend, has_axes):
    """q, k and v are cut from one product, and the positions from a wider buffer."""
    memory = torch.tensor(noise(engine_memory.SIZE), device=DEVICE).to(getattr(torch, dtype))
    k_cache, v_cache, layout = engine_memory.POOLS[pool](memory)
    axes, tokens = mrope_axes([24, 20, 20], "interleaved") if has_axes else None, 20 if GPU else 3
    table = typed(noise(7, 128) / 4, "float32" if "sglang" in pool else "bfloat16")
    options = {"k_scale": gain(8), "v_scale": np.float32(0.25).reshape(())} if dtype == E4M3 else {}
    options |= {"norm": QkNorm(*typed([gain(128), gain(128, 1)], "bfloat16")), "return_key": "sglang" in pool}
    options |= {"slots": slots_for((tokens,), engine_memory.SLOTS).astype(np.int64), "cache_layout": layout}
    call = write_call(_engine_table(table, axes), (tokens,), (32, 8), (128, 128), pages=(6, 16), **options)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    call |= {name: None if each is None else typed(TRITON.numpy(each), dtype) for name, each in caches.items()}
    given = on(TRITON, call) | caches | {"spec": _engine_table(on(TRITON, table), axes)}
    packed = torch.cat([given[name] for name in "qkv"], 1)
    given |= dict(zip("qkv", packed.split([32, 8, 8], 1), strict=True))
    given["positions"] = torch.nn.functional.pad(given["positions"].long(), (0, 65 - tokens))[..., :tokens]

    before = memory.clone()
    found = torch_rope.cache.write(**given, backend=backend)
    assert_results(TRITON, found._asdict(), reference.cache.write(**call)._asdict(), call)
    for new, old in zip((k_cache, v_cache), engine_memory.POOLS[pool](before), strict=False):
        if new is not None:
            new.copy_(old)
    assert torch.equal(memory.view(torch.uint8), before.view(torch.uint8))


@both_backends
@pytest.mark.parametrize("return_key", [False, True])
def test_inplace_overwrites_what_is_returned(backend, return_key):
    call = write_call(RopeSpec(32, pairing="adjacent_to_half"), return_key=return_key)
    given = on(TRITON, call)
    found = torch_rope.cache.write(**given, backend=backend, inplace=True)
    assert_results(TRITON, found._asdict(), reference.cache.write(**call)._asdict(), call)
    assert found.q is given["q"] and found.k_cache is given["k_cache"]
    assert found.k is given["k"] if return_key else torch.equal(given["k"], on(TRITON, call["k"]))
    check(Torch(backend), "write_mla", mla_call(inplace=True))


@pytest.mark.parametrize(
    ("function", "call"),
    [
        ("write", write_call(norm=QkNorm(gain(32), None), cache=E4M3, k_scale=np.float32([2]), v_scale=0.5)),
        ("write", write_call(shared=True, inplace=True)),
        ("write_mla", mla_call(weight=gain(64), cache=E4M3, scale=np.float32([2]))),
        (
            "shift",
            {"k_cache": noise(3, 4, 2, 16), "slots": np.int32([3, 1]), "spec": SPEC, "offsets": np.int32([4, 9])},
        ),
    ],
)
def test_a_repeated_call_goes_straight_to_its_launch(function, call):
    check(TRITON, function, call)
    with spy.checks_forbidden():
        check(TRITON, function, call | {"slots": np.ascontiguousarray(call["slots"][::-1])})


@both_backends
def test_caches_that_overlap_are_refused(backend):
    given = on(TRITON, write_call()) | {"backend": backend}
    torch_rope.cache.write(**given)
    for change, message in [
        ({"v_cache": given["k_cache"]}, "k_cache and v_cache overlap"),
        ({"v": given["k_cache"][0, :3]}, "k_cache and v overlap"),
        ({"k_cache": given["k_cache"][:1].expand(3, -1, -1, -1)}, "k_cache has shape .* expanded"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch_rope.cache.write(**given | change)
    given = on(TRITON, mla_call()) | {"backend": backend}
    with pytest.raises(ValueError, match=r"^cache and latent overlap"):
        torch_rope.cache.write_mla(**given | {"latent": given["cache"][:, 0, :64]})


def _step(packed, k_cache, v_cache, slots, positions, backend="triton"):
    """It reads the cache afterwards, as attention does."""
    q, k, v = packed.split([2, 2, 2], 1)
    q = torch_rope.cache.write(q, k, v, k_cache, v_cache, slots, SPEC, positions, backend=backend).q
    return q, 2 * k_cache[1, 0].float()


def _layer_of(packed, pool, *rest):
    return _step(packed, *pool[1], *rest)


_PAGES = 4096
# Each has a step, what it takes from a pool of [layers, k and v, pages, 4, 2, 16], and whether the kernel writes.
_COMPILED = {
    "two tensors": (_step, lambda pool: [each.clone() for each in pool[0]], True),
    "one row for both": (_step, lambda pool: [pool.view(-1, 4, 2, 32), None], True),
    "permuted": (_step, lambda pool: [pool.view(-1, 2, 4, 32).transpose(1, 2), None], True),
    "cut inside the graph": (_layer_of, lambda pool: [pool], True),
    "cut outside the graph": (_step, lambda pool: [pool[1].view(-1, 4, 2, 32), None], False),
    "k and v cut outside": (_step, lambda pool: list(pool[1]), False),
}


@covering(name=_COMPILED, dtype=[torch.bfloat16, torch.float8_e4m3fn], inference=[True, False])
@pytest.mark.slow
def test_the_compiler_copies_no_cache(name, dtype, inference):
    step, caches_of, is_kernel = _COMPILED[name]
    compiled = torch.compile(step, fullgraph=True)

    def arguments(slots):
        caches = caches_of(tensor(2, 2, _PAGES, 4, 2, 16).to(dtype))
        return tensor(3, 6, 16, dtype=torch.bfloat16), *caches, torch.tensor(slots, device=DEVICE), count(3)

    with torch.inference_mode(inference):
        got, wanted = arguments([4, -1, 9]), arguments([4, -1, 9])
        results = [(function(*given), given[1].float()) for function, given in ((compiled, got), (step, wanted))]
        torch.testing.assert_close(*results)
        with spy.launches(run=False) as launches:
            largest = spy.largest_allocation(compiled, *got)
    assert (largest < _PAGES * 64, len(launches)) == (True, is_kernel)


def test_one_compiled_program_takes_any_number_of_tokens():
    def step(q, latent, k_rope, cache, slots, positions):
        spec = RopeSpec(16, placement="trailing")
        q = torch_rope.cache.write_mla(q, latent, k_rope, cache, slots, spec, positions, backend="triton").q
        return q, torch_rope.cache.shift(cache, slots, spec, positions, cache_layout="latent", backend="triton").clone()

    def arguments(tokens):
        shapes = (tokens, 2, 24), (tokens, 32), (tokens, 16), (3, 4, 48)
        return *[tensor(*shape) for shape in shapes], count(tokens), count(tokens, 99)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*arguments(tokens)), step(*arguments(tokens)))


@pytest.mark.parametrize("offsets", [-7, exhaustive(100_000.1), exhaustive([3, -4])], ids=str)
def test_a_compiled_shift_takes_offsets_from_the_host(offsets):
    def shift(cache):
        return torch_rope.cache.shift(cache, [5, 2], SPEC, offsets, backend="torch")

    compiled = torch.compile(shift, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(tensor(3, 4, 2, 16)), shift(tensor(3, 4, 2, 16)))


def test_a_compiled_call_takes_empty_lists():
    def step(x, cache):
        q = torch_rope.cache.write(x, x, x, cache, None, [], SPEC, [], backend="torch").q
        return q, torch_rope.cache.shift(cache, [], SPEC, 3, source=[], backend="torch")

    q, cache = torch.compile(step, fullgraph=True, backend="eager")(tensor(0, 2, 16), tensor(3, 4, 2, 32))
    assert q.shape == (0, 2, 16) and torch.equal(cache, tensor(3, 4, 2, 32))


@pytest.mark.parametrize(
    ("program", "layer"), [("eager", 0), ("compiled", 0), ("compiled", 1), ("cut again", 1), ("exported", 1)]
)
def test_a_call_that_is_all_padding_loses_no_write_of_another_thread(program, layer):
    """On a GPU, each thread has a stream of its own."""
    cache, x, rounds = torch.zeros(2, 2, 4, 8, 4096, device=DEVICE)[layer], tensor(2, 8, 2048), 300
    slots, is_done = torch.tensor([-1, -1], device=DEVICE), threading.Event()

    class Pad(torch.nn.Module):
        def forward(self, cache, slots):
            cache = cache[:1] if program == "cut again" else cache
            return torch_rope.cache.write(x, x, x, cache, None, slots, SPEC, slots, backend="torch").q

    def keep_padding():
        with torch.cuda.stream(torch.cuda.Stream()) if GPU else contextlib.nullcontext():
            while not is_done.is_set():
                step(cache, slots)

    torch.compiler.reset()
    step = torch.export.export(Pad(), (cache, slots)).module() if program == "exported" else Pad()
    step = torch.compile(step, fullgraph=True) if program in ("compiled", "cut again") else step
    step(cache, slots)
    with ThreadPoolExecutor(1) as pool:
        padding = pool.submit(keep_padding)
        for _ in range(rounds):
            cache[0, 0].add_(1)
            time.sleep(0.001)
        is_done.set()
        padding.result()
    assert (cache[0, 0] == rounds).all()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_step_writes_its_cache(strict):
    class Step(torch.nn.Module):
        def forward(self, *arguments):
            return _step(*arguments)

    def arguments(start):
        return tensor(3, 6, 16), tensor(3, 4, 2, 16), tensor(3, 4, 2, 16, seed=1), count(3, start), count(3)

    torch.export.save(torch.export.export(Step(), arguments(0), strict=strict), file := io.BytesIO())
    program, got, wanted = torch.export.load(io.BytesIO(file.getvalue())).module(), arguments(4), arguments(4)
    torch.testing.assert_close((program(*got), got), (_step(*wanted), wanted))


@pytest.mark.gpu
@covering(backend=["triton", "torch"], compiled=[False, True])
def test_a_cuda_graph_replays_with_new_slots_and_positions(backend, compiled):
    def write(given):
        return torch_rope.cache.write(**given, backend=backend)

    call = write_call(norm=QkNorm(gain(32), gain(32, 1)), cache=E4M3, k_scale=0.5, v_scale=np.float32([2]))
    given, function = on(TRITON, call), torch.compile(write, fullgraph=True) if compiled else write
    function(on(TRITON, call))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = function(given)
    call |= {"slots": np.int32([-1, 12, 7]), "positions": np.int32([5, 6, 10**6]), "v_scale": np.float32([4])}
    for name in ("slots", "positions", "v_scale"):
        given[name].copy_(on(TRITON, call[name]))
    graph.replay()
    assert_results(TRITON, found._asdict(), reference.cache.write(**call)._asdict(), call)
