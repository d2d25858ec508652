"""Compares the engines of one model. They share the GPU, so only one is timed at once."""

import statistics
import time
from typing import Any

from benchmarks.engines import report
from benchmarks.engines.contender import Contender
from benchmarks.engines.workload import Case

FEWEST_ROUNDS = 3
Contenders = dict[str, Contender]


def together(contenders: Contenders, method: str, *args: Any) -> dict[str, Any]:
    asked = {name: contender.ask(method, *args) for name, contender in contenders.items()}
    return {name: answer.result() for name, answer in asked.items()}


def differences(contenders: Contenders) -> dict[str, float]:
    """The mean distance of log-probabilities from stock's. The control is the plugin, turning q and k backwards."""
    found = together(contenders, "log_probabilities")
    found[report.CONTROL] = contenders["plugin"].ask("reversed_log_probabilities").result()
    stock = found.pop("stock")
    return {
        name: statistics.fmean(abs(ours - theirs) for ours, theirs in zip(values, stock, strict=True))
        for name, values in found.items()
    }


def wall_times(contenders: Contenders, case: Case, rounds: int, seconds: float) -> dict[str, list[float]]:
    """Milliseconds in each round, of which there are fewer if `seconds` run out. The engines take turns to go first."""
    end = time.monotonic() + seconds
    together(contenders, "warm_up", case)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for done in range(rounds):
        if done >= FEWEST_ROUNDS and time.monotonic() > end:
            break
        for name in order:
            times[name].append(contenders[name].ask("wall_milliseconds", case).result())
        order.append(order.pop(0))
    return times


def kernels(contenders: Contenders, case: Case) -> dict[str, Any]:
    return {name: contender.ask("kernels", case).result() for name, contender in contenders.items()}
