"""Times both rotation kernels under other tilings than their defaults: `python -m benchmarks.tune`."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch
from absl import app, flags

from benchmarks import timer
from benchmarks.workload import Workload
from jax_rope import _maths
from jax_rope._kernels import rotate as pallas_kernel
from jax_rope._kernels import tiling as pallas_tiling
from shared_specs import _checks
from shared_specs._rotation import decode
from torch_rope._kernels import launch
from torch_rope._kernels import tiling as triton_tiling

_CASES = flags.DEFINE_list("cases", ["llama-3.1"], "Shared cases, each as name[:layout[:inplace]].")
_TOKENS = flags.DEFINE_integer("tokens", 16384, "Tokens per call.")

_TRITON = [
    triton_tiling.Tuning(per_warp * warps, heads, warps)
    for per_warp, warps, heads in itertools.product((1024, 2048, 4096), (1, 2, 4), (8, 32))
]
_PALLAS = [
    pallas_tiling.Tuning(size, vector, heads, heads_first)
    for size, vector, (heads, heads_first) in itertools.product(
        (4096, 8192, 16384), (8, 16), ((64, True), (8, True), (4, False))
    )
]


def _triton(work: Workload, tuning: triton_tiling.Tuning, inplace: bool) -> Callable[[], Any]:
    key = work.spec._keys[0]
    xs = tuple(x.clone() for x in work.xs) if inplace else work.xs
    geometries = [launch._geometry(tensor) for tensor in (*xs, *xs, work.positions)]
    launcher = launch.plan(geometries, decode(key), work.layout, inplace, tuning)

    def call() -> tuple[torch.Tensor, ...]:
        outs = xs if inplace else tuple(torch.empty_like(x) for x in xs)
        launcher(xs, outs, work.positions)
        return outs

    return call


def _pallas(work: Workload, tuning: pallas_tiling.Tuning) -> Callable[[], Any]:
    rotation = decode(work.spec._keys[0])

    def run(xs: Any, given: Any) -> list[jax.Array]:
        positions = _maths.Positions(_checks.align_positions(given, work.layout, bool(rotation.axes)))
        table = _maths.frequencies(rotation, positions, xs[0].dtype)
        return [pallas_kernel.rotate(x, positions, table, rotation, tuning=tuning) for x in xs]

    return functools.partial(jax.jit(run), work.jax_xs, work.jax_positions)


def _sweep(name: str, layout: str = "bshd", inplace: str = "") -> None:
    work = Workload(name, _TOKENS.value, layout)
    calls: dict[Any, Callable[[], Any]] = {tuning: _triton(work, tuning, bool(inplace)) for tuning in _TRITON}
    if not inplace:
        calls |= {tuning: _pallas(work, tuning) for tuning in _PALLAS}
    check = work.checker()
    with ThreadPoolExecutor(4) as pool:  # The first call compiles.
        list(pool.map(lambda call: check(timer.finish(call())), calls.values()))
    copy, *timings = timer.kernel_times([work.copy().call, *calls.values()], repeats=7)
    print(f"{name} {layout} {inplace}: copy {copy.median:.1f} us")
    for tuning, timing in zip(calls, timings, strict=True):
        print(f"  {type(tuning).__module__.split('_')[0]:6}{timing.median / copy.median:.3f} {tuning}", flush=True)


def main(_: list[str]) -> None:
    for case in _CASES.value:
        _sweep(*case.split(":"))


if __name__ == "__main__":
    app.run(main)
