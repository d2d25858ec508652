"""Runs an engine with and without the plugin, on Qwen3s with random weights. It downloads nothing."""

import argparse
import importlib.metadata
import itertools
import json
import math
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.engines import measure, report
from benchmarks.engines.contender import Contender
from benchmarks.engines.workload import CASES, MODELS

_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
_START = time.monotonic()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.engines", description=__doc__)
    parser.add_argument("engine", choices=_GROUPS)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=["Qwen3-1.7B", "Qwen3-8B"], help="the default two need 80 GB"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments for the engine, in JSON")
    parser.add_argument("--rounds", type=int, default=25, help="timed turns of each engine in each case")
    parser.add_argument("--seconds", type=float, default=math.inf, help="end the rounds this long after the start")
    parser.add_argument("--output", type=Path, default="build/engines", help="the folder for results and logs")
    arguments = parser.parse_args()
    if not isinstance(arguments.options, dict):
        parser.error(f"--options must be a JSON object, and is {arguments.options!r}")
    if arguments.rounds < measure.FEWEST_ROUNDS:
        parser.error(f"--rounds must be at least {measure.FEWEST_ROUNDS}, and is {arguments.rounds}")
    if not any(importlib.metadata.distributions(name=arguments.engine)):
        parser.error(f"{arguments.engine} is not installed")
    if "rope_kernels" not in importlib.metadata.entry_points(group=_GROUPS[arguments.engine]).names:
        parser.error(f"{arguments.engine} cannot find the plugin: pip install --no-deps -e .")
    if not shutil.which("nvidia-smi"):
        parser.error("the benchmark needs an NVIDIA GPU")
    return arguments


def _say(text: str) -> None:
    print(f"{time.monotonic() - _START:4.0f} s  {text}", flush=True)


def _start(arguments: argparse.Namespace, scratch: str, run: dict[str, Any]) -> dict[str, measure.Contenders]:
    """Starts all engines at once, and returns those of each model whose engines have all started."""
    engine, models = arguments.engine, {name: MODELS[name] for name in arguments.models}
    started: dict[str, measure.Contenders] = {name: {} for name in models}
    for name, model in models.items():
        for kind in model.contenders:
            log = arguments.output / f"{engine}-{name}-{kind.replace(' ', '')}.log"
            started[name][kind] = Contender(engine, model, kind.startswith("plugin"), arguments.options, scratch, log)
    for name, contenders in list(started.items()):
        for kind, contender in contenders.items():
            if error := contender.started.exception():
                run["faults"].append(f"{name}: {kind} did not start: {error!r}. Its log is in {arguments.output}")
                started.pop(name, None)
            else:
                run["gpu"] = contender.started.result()
            _say(f"{name}: {kind} has {f'failed: {error!r}' if error else 'started'}")
    return started


def _rows(started: dict[str, measure.Contenders], rounds: int, seconds: float) -> Iterator[tuple[str, str, Any]]:
    for model, contenders in started.items():
        yield "differences", model, measure.differences(contenders)
    cells = list(itertools.product(started, CASES))
    for done, (model, case) in enumerate(cells):
        share = (_START + seconds - time.monotonic()) / (len(cells) - done)
        yield "wall", f"{model}, {case}", measure.wall_times(started[model], CASES[case], rounds, share)
    # The profiler comes last, because launches stay slower once it has been loaded.
    for contenders in started.values():
        measure.together(contenders, "load_profiler")
    for case, model in itertools.product(CASES, started):  # A run that is cut short has still seen each model.
        yield "kernels", f"{model}, {case}", measure.kernels(started[model], CASES[case])


def main() -> None:
    arguments = _arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = arguments.output / f"{arguments.engine}.json"
    run: dict[str, Any] = {
        "gpu": None,
        "versions": {name: importlib.metadata.version(name) for name in (arguments.engine, "torch", "triton")},
        "options": arguments.options,
        "differences": {},
        "wall": {},
        "kernels": {},
        "faults": [],
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for key, name, row in _rows(_start(arguments, scratch, run), arguments.rounds, arguments.seconds):
                run[key][name] = row
                run["faults"] += report.faults(key, name, row)
                results.write_text(json.dumps(run, indent=1) + "\n")
                results.with_suffix(".md").write_text(report.tables(run), encoding="utf-8")
                _say(report.line(key, name, row))
        finally:
            for process in multiprocessing.active_children():  # SGLang's own processes end with their parent.
                process.kill()
    if run["differences"]:
        print("\n" + report.tables(run))
    sys.exit("\n".join(run["faults"]) or None)


if __name__ == "__main__":
    main()
