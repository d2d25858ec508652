"""The `check` command of both frameworks: which trials run, on which backend, and in which process."""

import argparse
import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from shared_specs import RopeSpec, UnsupportedError
from shared_specs._testing import report
from shared_specs._testing.operations import OPERATIONS
from shared_specs._testing.report import Row
from shared_specs._testing.trial import Framework, Trial

_MAIN = ("apply", "qkv.split", "cache.write", "mhc.aggregate")  # Without a GPU, only these run in the dearer mode.
_MOST_JOBS = 4  # Each takes a few GB of the GPU.
_alone: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # Among several processes, their lock.


class Task(NamedTuple):
    make_framework: Callable[[], Framework]
    operation: str
    backend: str
    reason: str
    modes: list[str]


def add_command(commands: Any, backends: tuple[str, ...]) -> None:
    about = "Runs every operation on this machine, and compares it with the NumPy reference."
    parser = commands.add_parser("check", help=about, description=about)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the operations with this in their name")
    parser.add_argument("--full", action="store_true", help="without a GPU, still run each both eager and compiled")
    parser.add_argument("--backend", choices=backends, default="auto", help="by default, the kernel where it can run")
    parser.add_argument("--jobs", type=int, help=f"processes: by default up to {_MOST_JOBS} with a GPU, and else 1")


def _row(task: Task) -> Row:
    framework, operation = task.make_framework(), OPERATIONS[task.operation]
    row, how = Row(task.operation, task.backend, task.reason), {"backend": task.backend}
    if not operation.has_backend:
        row, how = Row(task.operation, "auto", "it takes no backend"), {}
    row.results["bound"] = operation.bound
    if operation.variables:
        row.gradients["bound"] = operation.gradient_bound
    trial = Trial(framework, operation)
    for mode in task.modes:
        try:
            if mode == "large":
                worst, row.time_over_copy = trial.at_scale(_alone, **how)
                row.record(mode, worst)
            else:
                row.record(mode, *trial.errors(mode == "compiled", **how))
        except Exception as error:  # Each compiler has errors of its own, and none may cost the table.
            if isinstance(error, UnsupportedError) and mode == task.modes[0] and task.backend != framework.portable:
                obstacle = str(error).partition(": ")[2].partition(". Use backend")[0]
                return _row(task._replace(backend=framework.portable, reason=obstacle))
            row.problems.append(f"{mode}: {report.one_line(error)}")
            if mode != "large" or "out of memory" not in str(error).lower():  # A full GPU says nothing of a kernel.
                row.verdict = "FAILED"
            break
    return row


def _share(lock: Any) -> None:
    global _alone
    _alone = lock


def _rows_in_processes(tasks: list[Task], jobs: int) -> Iterator[Row]:
    """Nearly all the time goes to compilers, which use one core each. The last tasks are the longest, and start first.

    A process ends with its first failure, since a compiler may have crashed it, or a kernel spoilt its GPU context.
    """
    context = multiprocessing.get_context("spawn")
    new_process = functools.partial(futures.ProcessPoolExecutor, 1, context, _share, (context.Lock(),))
    waiting, idle = list(tasks), [new_process() for _ in range(jobs)]
    running: dict[futures.Future[Row], tuple[Task, futures.ProcessPoolExecutor]] = {}
    while waiting or running:
        while waiting and idle:
            task, process = waiting.pop(), idle.pop()
            running[process.submit(_row, task)] = task, process
        done = next(futures.as_completed(running))
        task, process = running.pop(done)
        if (error := done.exception()) is None:
            row = done.result()
        else:
            row = Row(task.operation, task.backend, task.reason, verdict="FAILED", problems=[report.one_line(error)])
        yield row
        if row.verdict == "FAILED" or not waiting:
            process.shutdown()
            process = new_process()
        idle.append(process)


def _modes(framework: Framework, name: str, is_full: bool) -> list[str]:
    modes = [mode for mode in ("eager", "compiled") if is_full or name in _MAIN or mode != framework.dearer]
    return [*modes, "large"] if framework.gpu and OPERATIONS[name].has_backend else modes


def run(make_framework: Callable[[], Framework], options: argparse.Namespace) -> int:
    """Prints the progress and the outcome, and returns the exit status."""
    names = [name for name in OPERATIONS if options.only in name]
    try:
        if not names:
            raise ValueError(f"--only={options.only!r} is in none of these names: {'; '.join(OPERATIONS)}")
        if options.jobs is not None and options.jobs < 1:
            raise ValueError(f"--jobs must be at least 1, got {options.jobs}")
        framework = make_framework()
        x = framework.array(np.ones((1, 1, 1, 128)), "bfloat16")
        chosen = framework.package.explain(x, RopeSpec(128), [0], backend=options.backend)
    except (ValueError, RuntimeError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    is_full = options.full or framework.gpu is not None
    tasks = [
        Task(make_framework, name, chosen.backend, chosen.reason, _modes(framework, name, is_full)) for name in names
    ]
    jobs = options.jobs or (min(_MOST_JOBS, os.cpu_count() or 1) if framework.gpu else 1)
    print(f"Checking on the {chosen.backend!r} backend", file=sys.stderr, flush=True)
    rows: list[Row] = []
    for row in _rows_in_processes(tasks, jobs) if jobs > 1 else map(_row, tasks):
        rows.append(row)
        print(f"[{len(rows)}/{len(tasks)}] {row.operation}: {row.verdict}", file=sys.stderr, flush=True)
    rows.sort(key=lambda row: names.index(row.operation))
    notes = [] if is_full else [f"Without a GPU, only a few also run {framework.dearer}. --full runs all."]
    print(report.as_json(framework, rows) if options.json else report.as_table(framework, rows, chosen.reason, notes))
    return int(any(row.verdict != "ok" for row in rows))
