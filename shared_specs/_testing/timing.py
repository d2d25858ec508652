"""The wall clock of the commands and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Timing:
    """Microseconds per call."""

    median: float
    low: float  # first quartile
    high: float  # third quartile
    kernels: int | None = None

    @classmethod
    def of(cls, samples: Sequence[float], kernels: int | None = None) -> "Timing":
        low, median, high = (round(value, 2) for value in statistics.quantiles(samples, n=4))
        return cls(median, low, high, kernels)


def wall_times(
    calls: Sequence[Callable[[], Any]], repeats: int, burst: int = 200, *, finish: Callable[[Any], Any]
) -> list[Timing]:
    """The wall time of each call when many are issued in a row. `finish` waits for a result."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            for _ in range(burst):
                result = call()
            finish(result)
            times.append((time.perf_counter() - start) / burst * 1e6)
    return [Timing.of(times[1:]) for times in samples]
