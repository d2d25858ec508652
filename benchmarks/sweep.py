"""`apply` along each axis of its shapes in turn, in search of cliffs."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
import triton

import jax_rope
import torch_rope
from benchmarks import contenders, peers, timer
from benchmarks.workload import Contender, Workload, to_jax
from shared_specs import RopeSpec
from shared_specs._testing.cases import Case

TARGET = 1.20
CHAIN = 20  # calls in one graph
_ELEMENTS = 2**26


def workload(
    heads: tuple[int, ...] = (32, 8),
    width: int = 128,
    pairing: str = "half",
    tokens: int = 0,
    rotated: int = 0,
    **options: Any,
) -> Workload:
    case = Case("sweep", RopeSpec(rotated or width, pairing=pairing), tuple((count, width) for count in heads))
    return Workload(case, tokens or _ELEMENTS // (sum(heads) * width) // 64 * 64, **options)


CASES: dict[str, dict[str, Any]] = {
    **{f"width {width}": {"heads": (16, 16), "width": width} for width in (64, 72, 80, 96, 128, 192, 256, 512)},
    **{f"{count} heads": {"heads": (count,)} for count in (1, 2, 7, 28, 71, 128)},
    **{layout: {"layout": layout, "batch": 1 if layout == "thd" else 4} for layout in ("sbhd", "bhsd", "thd")},
    **{
        f"bhsd, width {width}": {"layout": "bhsd", "batch": 4, "heads": (16, 16), "width": width} for width in (72, 192)
    },
    **{pairing: {"pairing": pairing} for pairing in ("adjacent", "adjacent_to_half", "half_to_adjacent")},
    "adjacent, width 72": {"pairing": "adjacent", "heads": (16, 16), "width": 72},
    "adjacent, 9 + 3 heads, width 72": {"pairing": "adjacent", "heads": (9, 3), "width": 72},
    **{name: {"dtype": getattr(torch, name)} for name in ("float16", "float32")},
    "float32, width 72": {"dtype": torch.float32, "heads": (16, 16), "width": 72},
    **{
        f"{' + '.join(map(str, heads))} heads, width {width}": {"heads": heads, "width": width}
        for heads, width in (((1,), 72), ((9, 3), 72), ((28, 4), 80), ((14, 2), 96))
    },
    "32 + 32 heads, 20 of 80 rotated": {"heads": (32, 32), "width": 80, "rotated": 20},
    "bhsd, 2 heads, width 72": {"layout": "bhsd", "batch": 4, "heads": (2,), "width": 72},
    "bhsd, length 3, width 72": {"layout": "bhsd", "batch": 9706, "heads": (16, 16), "width": 72},
    "16,384 tokens": {"tokens": 16384},
    "163,840 tokens": {"tokens": 163840},
    "1,048,576 tokens, 4 + 1 heads": {"tokens": 2**20, "heads": (4, 1)},
}


def large(options: dict[str, Any]) -> list[Contender]:
    return contenders.out_of_place(workload(**options), False, (TARGET, TARGET))


def packed_qkv() -> list[Contender]:
    """q and k are slices of one array, which every contender takes whole."""
    work = workload()
    qkv, check, loose = torch.cat([*work.xs, work.xs[1]], 2), work.checker(), work.checker(exact=False)

    def ours(package: Any, backend: str, qkv: Any, positions: Any) -> Any:
        return package.apply((qkv[:, :, :32], qkv[:, :, 32:40]), work.spec, positions, backend=backend)

    def plain(xp: Any, qkv: Any, cos: Any, sin: Any) -> Any:
        return peers.textbook((qkv[:, :, :32], qkv[:, :, 32:40]), cos, sin, work.spec, xp)

    def jitted(function: Callable[..., Any], *tensors: torch.Tensor) -> Callable[[], Any]:
        return functools.partial(jax.jit(function), *to_jax(tensors))

    compiled, tables = peers.compiled(functools.partial(plain, torch)), peers.cos_sin(work)
    return [
        work.copy(),
        Contender("torch_rope", functools.partial(ours, torch_rope, "triton", qkv, work.positions), check, TARGET),
        Contender("jax_rope", jitted(functools.partial(ours, jax_rope, "pallas"), qkv, work.positions), check, TARGET),
        Contender("torch.compile", functools.partial(compiled, qkv, *map(work.per_channel, tables)), loose),
        Contender("XLA", jitted(functools.partial(plain, jnp), qkv, *tables), loose),
    ]


def small(tokens: int) -> list[Contender]:
    """Each call is a CUDA graph of `CHAIN` rotations, or in JAX a jitted chain of them."""
    work = workload(tokens=tokens)

    def chained(rotate: Callable[..., Any], *sources: Any) -> Callable[[], Any]:
        def chain(xs: Any, *sources: Any) -> Any:
            first = xs = rotate(xs, *sources)
            for _ in range(CHAIN - 1):
                xs = rotate(*jax.lax.optimization_barrier((xs, *sources)))
            return first, xs

        return functools.partial(jax.jit(chain), work.jax_xs, *sources)

    calls = {
        "jax_rope": chained(lambda xs, at: jax_rope.apply(xs, work.spec, at, backend="pallas"), *work.jax_sources),
        "XLA": chained(functools.partial(peers.textbook, spec=work.spec, xp=jnp), *to_jax(peers.cos_sin(work))),
    }

    def in_graph(each: Contender) -> Contender:
        if each.check is not None:
            each.check(timer.finish(each.call()))
        return Contender(each.name, calls.get(each.name) or timer.graphed(each.call, CHAIN), None)

    return [in_graph(each) for each in contenders.out_of_place(work, False, (None, None))]


def first_calls() -> list[Contender]:
    """Each call has a new head count, so it compiles its kernel, with nothing on disk."""
    spec, positions, cache = RopeSpec(128), torch.arange(64, device="cuda").int(), tempfile.TemporaryDirectory()
    counts: Iterator[int] = itertools.count(33)

    def members() -> list[torch.Tensor]:
        return [torch.ones(1, 64, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (next(counts), 8)]

    def in_torch() -> Any:
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = cache.name
            return torch_rope.apply(members(), spec, positions, backend="triton")

    def in_jax() -> Any:
        return jax_rope.apply(to_jax(members()), spec, *to_jax([positions]), backend="pallas")

    return [Contender("torch_rope", in_torch, None), Contender("jax_rope", in_jax, None)]
