"""One launch for several members, each with blocks of its own."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from jax_rope._device.indexing import divide
from jax_rope._runtime import launch
from jax_rope._runtime.slices import Sliced

_PROGRAMS_PER_TURN = 32  # of the smallest job. Rounding the others' shares up then idles few programs.


class Job(NamedTuple):
    body: Callable[..., Any]  # of a program's number, and the references of `operands` and then of `outs`
    programs: int
    operands: tuple[Any, ...]
    outs: Sequence[tuple[Sequence[int], Any]]  # shapes and dtypes


def together(jobs: Sequence[Job]) -> Job:
    """Of jobs with equally many programs, whose bodies return the step that stores. All their loads then overlap."""

    def body(number: Any, operands: Any, *outs: Any) -> None:
        rest = iter(outs)
        stores = [
            job.body(number, *refs, *itertools.islice(rest, len(job.outs)))
            for job, refs in zip(jobs, operands, strict=True)
        ]
        for store in stores:
            store()

    return Job(body, jobs[0].programs, ([job.operands for job in jobs],), [out for job in jobs for out in job.outs])


def run(
    name: str, jobs: Sequence[Job], in_turns: bool, interpret: bool, targets: Sequence[Sliced | None] = ()
) -> list[list[jax.Array]]:
    """Each job's results. The first results of jobs with `targets` are one packed array, and each writes its own cut.

    Memory is fastest in the order in which it lies. So jobs go `in_turns` if they share an array, or a table's rows.
    """
    turns = -(-min(job.programs for job in jobs) // _PROGRAMS_PER_TURN) if in_turns else 1
    shares = [-(-job.programs // turns) for job in jobs]
    cuts = targets or [None] * len(jobs)
    own = [job.outs[cut is not None :] for job, cut in zip(jobs, cuts, strict=True)]
    types = [out for outs in own for out in outs]
    if cuts[0] is not None:
        ((*tokens, heads, width), dtype), window = jobs[0].outs[0], cuts[0].window
        types.insert(
            0, ((*tokens, heads // window.size, window.total, *([] if window.in_channels else [width])), dtype)
        )

    def by_job(outs: Sequence[Any], view: Callable[[Any, Sliced], Any]) -> list[list[Any]]:
        rest = iter(outs[bool(targets) :])
        firsts = [[] if cut is None else [view(outs[0], cut)] for cut in cuts]
        return [[*first, *(next(rest) for _ in each)] for first, each in zip(firsts, own, strict=True)]

    def body(number: Any, operands: Any, *outs: Any) -> None:
        turn, slot = divide(number, sum(shares))
        views = by_job(outs, lambda packed, cut: dataclasses.replace(cut, array=packed))
        for job, share, refs, results in zip(jobs, shares, operands, views, strict=True):
            program = turn * share + slot
            is_mine = (slot >= 0) & (slot < share) & (program < job.programs)
            pl.when(is_mine)(functools.partial(job.body, program, *refs, *results))
            slot -= share

    body.__name__ = name
    outs = launch.run(body, ([job.operands for job in jobs],), types, turns * sum(shares), interpret)
    return by_job(outs, lambda packed, _: packed)
