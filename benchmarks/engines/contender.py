"""An engine in a process of its own, since a plugin is on or off for a whole process."""

import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.engines import workload
from benchmarks.engines.workload import Case, Model

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_WATCHED_STEPS = 16
_measured: "_Measured"  # in the engine's process


class Contender:
    """Starts at once. `ask` calls a method of `_Measured` in the engine's process, after what was asked before."""

    def __init__(
        self, engine: str, model: Model, plugin: bool, options: dict[str, Any], scratch: str, log: Path
    ) -> None:
        folder = tempfile.mkdtemp(dir=scratch)
        model.save(Path(folder))
        # Engines that compile at once must not share a folder for it.
        environment = _ENVIRONMENT | {"ROPE_KERNELS_PLUGIN": str(int(plugin)), "VLLM_CACHE_ROOT": f"{folder}/cache"}
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self._process.submit(_start, engine, folder, model, options, environment, log)

    def ask(self, method: str, *args: Any) -> Future[Any]:
        return self._process.submit(_answer, method, *args)


def _start(
    engine: str, folder: str, model: Model, options: dict[str, Any], environment: dict[str, str], log: Path
) -> str:
    global _measured
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        started = importlib.import_module(f"benchmarks.engines.{engine}_engine").Engine(folder, model, options)
    except Exception as error:  # The compiler's errors cannot be pickled.
        traceback.print_exc()
        raise RuntimeError(repr(error)) from None
    started.probe("randomise")
    _measured = _Measured(started, model)
    return started.probe("gpu")


def _answer(method: str, *args: Any) -> Any:
    return getattr(_measured, method)(*args)


class _Measured:
    """A step of decoding is found by difference: a run with the steps, less one that stops at the first token."""

    def __init__(self, engine: Any, model: Model) -> None:
        self._engine = engine
        self._model = model
        self._seed = 0

    def log_probabilities(self) -> list[float]:
        self._engine.forget()
        batches = map(self._model.prompts, workload.CHECKED_BATCHES)
        return [value for batch in batches for value in self._engine.log_probabilities(batch, workload.CHECKED_STEPS)]

    def reversed_log_probabilities(self) -> list[float]:
        self._engine.probe("reverse_rotation")
        found = self.log_probabilities()
        self._engine.probe("reverse_rotation")
        self._engine.forget()
        return found

    def warm_up(self, case: Case) -> None:
        """The first run fills the prefix cache, and the second compiles what a run that hits it needs."""
        for _ in range(2):
            self._seconds(self._prompts(case), min(case.steps, 2))

    def wall_milliseconds(self, case: Case) -> float:
        prompts = self._prompts(case)
        first = self._seconds(prompts, 0)
        return 1e3 * ((self._seconds(prompts, case.steps) - first) / case.steps if case.steps else first)

    def load_profiler(self) -> None:
        self._watch(self._model.prompts([1]), 0)

    def kernels(self, case: Case) -> dict[str, Any]:
        """As `probe.summarise`, for one step or one prompt."""
        prompts = self._prompts(case)
        if not case.steps:
            return self._watch(prompts, 0)
        self._seconds(prompts, 0)
        first, whole = self._watch(prompts, 0), self._watch(prompts, _WATCHED_STEPS)
        step = {"busy": (whole["busy"] - first["busy"]) / _WATCHED_STEPS}
        repeated = [name for name, count in whole["launches"].items() if count > first["launches"].get(name, 0)]
        for field in ("launches", "microseconds"):
            step[field] = {name: (whole[field][name] - first[field].get(name, 0)) / _WATCHED_STEPS for name in repeated}
        return step

    def _prompts(self, case: Case) -> list[list[int]]:
        """Decoding finds its prompts in the prefix cache, which leaves little to subtract. A timed prompt must not."""
        self._seed += 1
        return self._model.prompts([case.length] * case.sequences, 0 if case.steps else self._seed)

    def _seconds(self, prompts: list[list[int]], steps: int) -> float:
        start = time.perf_counter()
        self._engine.generate(prompts, 1 + steps)
        seconds = time.perf_counter() - start
        self._engine.probe("wait")  # An engine may run a step ahead, into the next one's turn.
        return seconds

    def _watch(self, prompts: list[list[int]], steps: int) -> dict[str, Any]:
        self._engine.probe("watch")
        self._engine.generate(prompts, 1 + steps)
        return self._engine.probe("watched")
