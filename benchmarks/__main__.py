import dataclasses
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

import torch
from absl import app, flags

from benchmarks import report, timer
from benchmarks.suite import DIFFUSION, SUITE, Benchmark
from benchmarks.workload import until_timed

_ONLY = flags.DEFINE_string("only", "", "Run the benchmarks whose 'table: name' matches this regular expression.")
_REPEATS = flags.DEFINE_integer("repeats", 25, "Timed calls per contender.", lower_bound=2)
_OUTPUT = flags.DEFINE_string("output", "build/benchmarks", "The folder for results.json and results.md.")
_PACKAGES = ("torch", "triton", "jax", "liger-kernel", "transformers", "megatron-core")


def _rows(benchmark: Benchmark) -> list[dict[str, Any]]:
    contenders = benchmark.contenders()
    for contender in contenders:
        output = timer.finish(contender.call())
        if contender.check is not None:
            contender.check(output)
    timings = benchmark.clock([contender.call for contender in contenders], _REPEATS.value)
    return [
        {
            "table": benchmark.table,
            "benchmark": benchmark.name,
            "contender": contender.name,
            **dataclasses.asdict(timing),
            "ratio": timing.median / timings[0].median,
            "target": contender.target,
            **({"megabytes": timer.peak_megabytes(contender.call)} if benchmark.memory else {}),
        }
        for contender, timing in zip(contenders, timings, strict=True)
    ]


def main(_: list[str]) -> None:
    chosen = [benchmark for benchmark in SUITE if re.search(_ONLY.value, f"{benchmark.table}: {benchmark.name}")]
    if not chosen:
        raise app.UsageError(f"--only={_ONLY.value} matches none of {[benchmark.name for benchmark in SUITE]}")
    if not torch.cuda.is_available():
        raise app.UsageError("the benchmarks need an NVIDIA GPU")
    packages = _PACKAGES + ("diffusers",) * any(benchmark.table == DIFFUSION for benchmark in chosen)
    try:
        versions = {name: importlib.metadata.version(name) for name in packages}
    except importlib.metadata.PackageNotFoundError as error:
        raise app.UsageError(f"the benchmarks need the peers: pip install {error.name}") from error
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    run = {
        "gpu": torch.cuda.get_device_name(),
        "versions": versions,
        "repeats": _REPEATS.value,
        "rows": rows,
    }
    folder = Path(_OUTPUT.value)
    folder.mkdir(parents=True, exist_ok=True)
    for benchmark in chosen:
        with until_timed:
            rows += _rows(benchmark)
        torch.cuda.empty_cache()  # JAX cannot use what torch holds.
        (folder / "results.json").write_text(json.dumps(run, indent=1) + "\n")
        (folder / "results.md").write_text(report.tables(run), encoding="utf-8")
    print(report.tables(run))


if __name__ == "__main__":
    app.run(main)
