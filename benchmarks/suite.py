"""The benchmarks and their targets."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks import contenders, timer
from benchmarks.workload import Contender, Workload

TOKENS = 16384


@dataclass(frozen=True)
class Benchmark:
    case: str
    task: str
    contenders: Callable[[Workload], list[Contender]]
    tokens: int = TOKENS
    clock: Callable[[Sequence[Callable[[], Any]], int], list[timer.Timing]] = timer.kernel_times

    @property
    def name(self) -> str:
        return f"{self.case} {self.task}"


def _both_ways(case: str, targets: tuple[float | None, float | None], tokens: int = TOKENS) -> list[Benchmark]:
    return [
        Benchmark(case, task, functools.partial(contenders.out_of_place, backward=backward, targets=targets), tokens)
        for task, backward in (("forward", False), ("backward", True))
    ]


def _packed(sequences: int) -> Callable[[Workload], list[Contender]]:
    return functools.partial(contenders.packed, sequences=sequences, target=1.10)


# Targets are multiples of the first contender's time. A pair of them is for torch and for JAX.
SUITE = (
    *_both_ways("llama-3.1", (1.06, 1.08)),
    *_both_ways("llama-adjacent", (1.06, 1.08)),
    *_both_ways("qwen3.5-vl", (1.06, 1.08)),
    Benchmark("qwen3.5-vl", "in place", functools.partial(contenders.in_place, target=0.40)),
    Benchmark("qwen3.5-vl", "with make_positions, 1 sequence", _packed(1)),
    Benchmark("qwen3.5-vl", "with make_positions, 2048 sequences", _packed(2048)),
    *_both_ways("deepseek-v3", (None, None), tokens=8192),
    Benchmark("llama-3.1", "decode, wall time", functools.partial(contenders.decode, target=0.5), 16, timer.wall_times),
)
