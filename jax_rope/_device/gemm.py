"""A persistent matrix product for Hopper, whose tiles are finished by a warpgroup of their own.

Two warpgroups multiply, each for half of a tile's tokens, and the second also loads. They round the tile, leave it in a
tray in shared memory, and go on to the next, so the tensor cores never wait for what the third does with it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_rope._device import intrinsics
from jax_rope._device.indexing import divide
from jax_rope._runtime import backends, launch
from shared_specs._ops.gemm import COLUMNS, ROWS, STAGES

DEPTH = 64  # the columns of x in a stage
_HALF = ROWS // 2  # the tokens of one multiplying warpgroup
_LOADER, _FINISHER = 1, 2
_BAND = 16  # Tiles go down a band of so many before they go across, so that its tokens stay in L2.


class Finished(NamedTuple):
    """A tile in the tray."""

    ref: Any
    width: int
    row: Any  # its first token
    column: Any


class _Ring(NamedTuple):
    """The stages of the operands, with a barrier for each that is loaded, and one for each that is free again."""

    lefts: Any
    rights: Any
    loaded: Any
    free: Any


class _Tray(NamedTuple):
    tile: Any
    full: Any
    empty: Any


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Which tiles a program takes. There are no masks, so a last tile that would be short moves back."""

    tokens: int
    firsts: tuple[int, ...]  # the product's first column from each weight
    columns: int
    steps: int  # for each tile
    processors: int

    @property
    def width(self) -> int:
        return min(COLUMNS, self.columns)

    @property
    def box(self) -> int:
        """The columns of one load, which never spans two weights."""
        return self.width if len(self.firsts) == 1 else math.gcd(self.width, self.columns, *self.firsts)

    @property
    def _counts(self) -> tuple[int, int]:
        return pl.cdiv(self.tokens, ROWS), pl.cdiv(self.columns, COLUMNS)

    @property
    def programs(self) -> int:
        return min(math.prod(self._counts), self.processors)

    def turns(self, program: Any) -> Any:
        return divide(math.prod(self._counts) - program + self.programs - 1, self.programs)[0]

    def place(self, program: Any, turn: Any) -> tuple[Any, Any]:
        """A tile's first token and column."""
        down, across = self._counts
        bands, within = divide(program + turn * self.programs, _BAND * across)
        in_whole, in_last = divide(within, _BAND), divide(within, down % _BAND or _BAND)
        column, row = (lax.select(bands < down // _BAND, *each) for each in zip(in_whole, in_last, strict=True))
        row = lax.min((bands * _BAND + row) * ROWS, jnp.int32(self.tokens - ROWS))
        column = lax.min(column * COLUMNS, jnp.int32(self.columns - self.width))
        return pl.multiple_of(row, 8), pl.multiple_of(column, 8)


def _load_stage(grid: _Grid, program: Any, x: Any, weights: Sequence[Any], ring: _Ring, step: Any) -> None:
    """`step` counts over all the program's tiles."""
    turn, done = divide(step, grid.steps)
    row, column = grid.place(program, turn)
    stage, terms = divide(step, STAGES)[1], jax.ds(done * DEPTH, DEPTH)

    def copy(source: Any, first: Any, target: Any) -> None:
        plgpu.copy_gmem_to_smem(source.at[jax.ds(first, target.shape[0]), terms], target, ring.loaded.at[stage])

    @pl.when(turn < grid.turns(program))
    def _() -> None:
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(ring.free.at[stage]))
        copy(x, row, ring.lefts.at[stage])
        for start in range(0, grid.width, grid.box):
            for weight, first in zip(weights, grid.firsts, strict=True):
                own, target = pl.multiple_of(column + start - first, 8), ring.rights.at[stage, jax.ds(start, grid.box)]
                holds = len(weights) == 1 or (own >= 0) & (own < weight.shape[0])
                pl.when(holds)(functools.partial(copy, weight, own, target))


def _multiply(
    grid: _Grid, turns: Any, load_stage: Callable[[Any], None], ring: _Ring, tray: _Tray, interpret: bool
) -> None:
    role = lax.axis_index("role")
    own, in_tray = (jax.ds(role * half, half) for half in (_HALF, tray.tile.shape[0] // 2))

    def release(step: Any) -> None:
        plgpu.barrier_arrive(ring.free.at[divide(step, STAGES)[1]])
        pl.when(role == _LOADER)(lambda: load_stage(step + STAGES))

    def summed(start: Any, total: Any) -> jax.Array:
        @pl.loop(start, start + grid.steps)
        def _(step: Any) -> None:
            stage = divide(step, STAGES)[1]
            plgpu.barrier_wait(ring.loaded.at[stage])
            plgpu.wgmma(total, ring.lefts.at[stage, own], ring.rights.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # The step before has ended.
            pl.when(step > start)(lambda: release(step - 1))

        return total[...]

    pl.when(role == _LOADER)(lambda: pl.loop(jnp.int32(0), jnp.int32(STAGES))(load_stage))

    @pl.loop(0, turns)
    def _(turn: Any) -> None:
        start = turn * grid.steps
        sums = pl.run_scoped(functools.partial(summed, start), plgpu.ACC((_HALF, grid.width), jnp.float32))
        release(start + grid.steps - 1)
        pl.when(turn > 0)(lambda: plgpu.barrier_wait(tray.empty))
        intrinsics.store_sums(tray.tile.at[in_tray], sums.astype(tray.tile.dtype), interpret)
        plgpu.barrier_arrive(tray.full)

    if interpret:  # It insists that every arrival is awaited.
        plgpu.barrier_wait(tray.empty)
        for stage in range(STAGES):
            was_used = (role == _LOADER) & (stage < turns * grid.steps)
            pl.when(was_used)(functools.partial(plgpu.barrier_wait, ring.free.at[stage]))


def _swizzled(shape: Sequence[int], dtype: Any) -> Any:
    tiling = plgpu.TilingTransform((8, shape[-1]))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(shape[-1] * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(tuple(shape), dtype, transforms=(tiling, swizzle))


def product(
    x: jax.Array,
    weights: Sequence[jax.Array],
    finish: Callable[..., None],
    operands: Any,
    outs: Sequence[tuple[Sequence[int], Any]],
    group: int,
    vector: int,
    interpret: bool,
) -> list[jax.Array]:
    """`x @ weight.T`, with the weights side by side. x has at least a tile of tokens, in runs of 8.

    It calls `finish(a Finished, *operands, *outs)` on references.
    The tray has its tokens in groups of `group`. Each is padded by the longest `vector` that `finish` loads, which
    puts the next on other banks.
    """
    *firsts, columns = itertools.accumulate(map(len, weights), initial=0)
    processors = 2 if interpret else backends.processors()
    grid = _Grid(len(x), tuple(firsts), columns, x.shape[1] // DEPTH, processors)

    def rope_project(program: Any, x: Any, weights: Any, operands: Any, *rest: Any) -> None:
        *outs, ring, tray = rest
        role, turns = lax.axis_index("role"), grid.turns(program)
        load_stage = functools.partial(_load_stage, grid, program, x, weights, ring)
        pl.when(role < _FINISHER)(lambda: _multiply(grid, turns, load_stage, ring, tray, interpret))

        @pl.when(role == _FINISHER)
        def _() -> None:
            @pl.loop(0, turns)
            def _(turn: Any) -> None:
                plgpu.barrier_wait(tray.full)
                finish(Finished(tray.tile, grid.width, *grid.place(program, turn)), *operands, *outs)
                intrinsics.barrier(interpret)
                plgpu.barrier_arrive(tray.empty)

    ring = _Ring(
        _swizzled((STAGES, ROWS, DEPTH), x.dtype),
        _swizzled((STAGES, grid.width, DEPTH), x.dtype),
        plgpu.Barrier(num_arrivals=1 + grid.width // grid.box, num_barriers=STAGES),
        plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
    )
    tile = plgpu.SMEM((ROWS // group, group, grid.width + vector), x.dtype)
    tray = _Tray(tile, plgpu.Barrier(num_arrivals=2), plgpu.Barrier())
    more = {"scratch_types": [ring, tray], "num_threads": _FINISHER + 1, "thread_name": "role"}
    return launch.run(rope_project, (x, weights, operands), outs, grid.programs, interpret, **more)
