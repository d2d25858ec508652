"""Times both rotation kernels under their default block sizes and others: `python -m benchmarks.tune`."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
from absl import app, flags

import jax_rope
import torch_rope
from benchmarks import sweep, timer
from benchmarks.workload import Workload
from jax_rope._device.tiling import Tuning as PallasTuning
from jax_rope._ops.rotate import config as pallas_config
from shared_specs import RopeSpec
from shared_specs._rotation import decode
from torch_rope._device.tiling import Tuning as TritonTuning
from torch_rope._ops.rotate import config as triton_config
from torch_rope._runtime import plans, repeats

_CASES = flags.DEFINE_list("cases", ["llama-3.1"], "Shared cases, each as name[:layout[:source[:inplace]]].")
_TOKENS = flags.DEFINE_integer("tokens", 16384, "Tokens per call.")
_SWEEP = flags.DEFINE_string("sweep", None, "Instead of --cases, the sweep's rows that match this regular expression.")

_BY_HEAD = [replace(triton_config.BY_HEAD, max_heads=heads) for heads in (2, 4, 8)]
_TRITON = [
    replace(tuning, block_bytes=size * warps, warps=warps)
    for tuning in (triton_config.BY_TOKEN, *_BY_HEAD)
    for size, warps in itertools.product((2048, 4096, 8192), (1, 2))
]
_PALLAS = [
    PallasTuning(size, vector, heads, least_bytes=least)
    for size, vector, heads, least in itertools.product((4096, 8192), (8, 16), (64, 8, 4), (0, 4096))
] + [replace(pallas_config.tuning(decode(RopeSpec(128)._keys[0])), outer_heads=n) for n in (1, 2)]


def _triton(work: Workload, tuning: TritonTuning, inplace: bool) -> Callable[[], Any]:
    """Each variant keeps its plan in caches of its own."""
    routes = dict[Any, Any]()
    xs = tuple(x.clone() for x in work.xs) if inplace else work.xs

    @mock.patch.multiple(triton_config, BY_TOKEN=tuning, BY_HEAD=tuning)
    @mock.patch.object(plans, "_routes", routes)
    @mock.patch.object(repeats, "_repeats", routes)
    def call() -> Any:
        return work.rotate(torch_rope, xs, work.sources, backend="triton", inplace=inplace)

    return call


def _pallas(work: Workload, tuning: PallasTuning) -> Callable[[], Any]:
    jax.clear_caches()
    with mock.patch.object(pallas_config, "tuning", return_value=tuning):
        lowered = jax.jit(functools.partial(work.rotate, jax_rope, backend="pallas")).lower(
            work.jax_xs, work.jax_sources
        )
    return functools.partial(lowered.compile(), work.jax_xs, work.jax_sources)


def _compare(title: str, work: Workload, inplace: bool = False) -> None:
    calls: dict[Any, Callable[[], Any]] = {tuning: _triton(work, tuning, inplace) for tuning in _TRITON}
    if not inplace:
        calls |= {tuning: _pallas(work, tuning) for tuning in _PALLAS}
    check = work.checker()
    for call in calls.values():
        check(timer.finish(call()))
    copy, *timings = timer.kernel_times([work.copy().call, *calls.values()], repeats=7)
    print(f"{title}: copy {copy.median:.1f} us")
    for tuning, timing in zip(calls, timings, strict=True):
        print(f"  {type(tuning).__module__.split('_')[0]:6}{timing.median / copy.median:.3f} {tuning}", flush=True)


def _compare_case(name: str, layout: str = "bshd", source: str = "positions", inplace: str = "") -> None:
    _compare(f"{name} {layout} {source} {inplace}", Workload(name, _TOKENS.value, layout, source), bool(inplace))


def main(_: list[str]) -> None:
    if _SWEEP.value is None:
        for case in _CASES.value:
            _compare_case(*case.split(":"))
        return
    chosen = [name for name in sweep.CASES if re.search(_SWEEP.value, name)]
    if not chosen:
        raise app.UsageError(f"--sweep={_SWEEP.value} matches none of {list(sweep.CASES)}")
    for name in chosen:
        _compare(name, sweep.workload(**sweep.CASES[name]))


if __name__ == "__main__":
    app.run(main)
