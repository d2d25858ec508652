"""One clock for both frameworks: torch's profiler sees every kernel in the process."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.profiler import ProfilerActivity, profile

from shared_specs._testing import timing
from shared_specs._testing.timing import Timing

_FLUSH_BYTES = 256 * 2**20
_FLUSH_KERNEL = "FillFunctor<signed char>"


def finish(result: Any) -> Any:
    jax.block_until_ready(result)
    torch.cuda.synchronize()
    return result


def _flush(buffer: torch.Tensor) -> None:
    """`torch.compile` loads with `evict_last`. Such lines outlast any writes, and would serve the next contender."""
    if error := ctypes.CDLL("libcuda.so.1").cuCtxResetPersistingL2Cache():
        raise RuntimeError(f"the L2 cache cannot be flushed: CUDA error {error}")
    finish(buffer.fill_(1))


def kernel_times(calls: Sequence[Callable[[], Any]], repeats: int, chain: int = 0, rest: float = 0) -> list[Timing]:
    """The summed kernel time of each call, from a flushed L2 cache. Calls take turns, so drift hits all alike.

    If a call is a `chain` of operations, it is the time from its first kernel to the end of its last, per operation.
    The GPU idles for `rest` seconds before each call.
    """
    buffer = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    for call in calls:
        finish(call())
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        # The profiler can miss the first kernels after it starts, so the first round is thrown away.
        for call in [*calls] * (repeats + 1):
            if rest:
                time.sleep(rest)
            _flush(buffer)
            finish(call())
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    rounds: list[list[Any]] = [[]]
    for event in sorted(kernels, key=lambda event: event.time_range.start):
        if _FLUSH_KERNEL in event.name:
            rounds.append([])
        else:
            rounds[-1].append(event.time_range)
    rounds = rounds[1:][-repeats * len(calls) :]
    if len(rounds) != repeats * len(calls) or not all(rounds):
        raise RuntimeError("the profiler lost kernels, so the timings cannot be told apart")
    per_call = [rounds[index :: len(calls)] for index in range(len(calls))]

    def total(spans: Sequence[Any]) -> float:
        return float((spans[-1].end - spans[0].start) / chain if chain else sum(span.elapsed_us() for span in spans))

    return [Timing.of(list(map(total, samples)), len(samples[0]) // (chain or 1)) for samples in per_call]


def graphed(call: Callable[[], Any], count: int) -> Callable[[], Any]:
    """Replays `count` calls."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            call()

    def replay(held: Any = call) -> None:  # The graph reads the tensors that `call` holds.
        graph.replay()

    return replay


def peak_megabytes(call: Any) -> int:
    """What a call allocates, with its results. A JAX call is a `functools.partial` of a jitted function."""
    if hasattr(getattr(call, "func", None), "lower"):
        analysis = call.func.lower(*call.args).compile().memory_analysis()
        return round(int(analysis.temp_size_in_bytes + analysis.output_size_in_bytes) / 1e6)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    finish(call())
    return round((torch.cuda.max_memory_allocated() - before) / 1e6)


wall_times = functools.partial(timing.wall_times, finish=finish)
