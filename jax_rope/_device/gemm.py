"""A persistent matrix product, which hands each finished tile of whole heads to an epilogue.

One warpgroup fetches the operands into a ring of stages, and runs ahead into the next tile while the epilogue works.
Two more multiply, each for half of a tile's tokens.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_rope._device.angles import Angles
from jax_rope._device.fragment import Fragment, fragment_type
from jax_rope._device.indexing import divide
from jax_rope._device.rotate import Pairs, rotate_pairs
from jax_rope._runtime import backends, launch
from jax_rope._runtime.sources import picked
from shared_specs._members import Window
from shared_specs._ops.gemm import COLUMNS, ROWS
from shared_specs._ops.mxfp8 import BLOCK

DEPTH = STORED = 64  # the columns of x in a stage, and those of a result that go out at once
_CONSUMERS, _MOST_STAGES = 2, 6
_SHARED_MEMORY = 224 * 1024  # for the stages and the results. The rest holds barriers and small sums.


class Part(NamedTuple):
    """Heads that the epilogue treats alike. No tile spans two parts."""

    weight: int  # which one
    heads: int
    window: Window  # on the weight's heads

    def in_weight(self, head: Any) -> Any:
        run, within = divide(head, self.window.size)
        return run * self.window.total + self.window.first + within


class Finished:
    """One warpgroup's share of a tile. As a `steps.Holder`, its parts are whole heads."""

    def __init__(
        self, fragment: Fragment, first: Any, heads: Sequence[Any], product: jax.Array, stage: Any, shared: Any
    ) -> None:
        width = fragment.channels
        self.fragment, self.tokens, self.heads, self.shared = fragment, jax.ds(first, len(product)), heads, shared
        self.values = [product[:, at * width : (at + 1) * width] for at in range(len(heads))]
        self._stage, self._stores = stage, 0

    def mean(self, a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return [(one * other).sum(1) * (1 / self.fragment.channels) for one, other in zip(a, b, strict=True)]

    def scaled(self, values: Sequence[jax.Array], by: Sequence[jax.Array]) -> list[jax.Array]:
        return [value * self.fragment.repeat(each, [0]) for value, each in zip(values, by, strict=True)]

    def rotated(self, values: Sequence[jax.Array], angles: Angles) -> list[jax.Array]:
        """The heads share their cos and sin, of which a thread holds only some at a time."""
        rotation, whole = angles.rotation, self.fragment
        read, written = Pairs.read(rotation, whole.channels), Pairs.written(rotation, whole.channels)
        size = min(rotation.pairs, 4096 // whole.shape[0])
        kept, end = rotation.kept_start(), whole.channels - 2 * rotation.pairs
        tile = dataclasses.replace(whole, channels=size, per_vector=1 if read.adjacent else 2)
        pieces = [{kept: value[:, kept : kept + end]} if end else {} for value in values]
        for first in range(0, rotation.pairs, size):
            cos_sin = angles.load([self.tokens], tile, first)
            for value, placed in zip(values, pieces, strict=True):
                pair = read.load(lambda part, start, value=value: value[:, start : start + part.channels], tile, first)  # type: ignore[misc]
                for part, start, piece in written.place(tile, first, *rotate_pairs(*pair, *cos_sin)):
                    placed[start] = tile.in_twos(piece) if part.per_vector == 1 else piece
        return [whole.side_by_side([placed[start] for start in sorted(placed)]) for placed in pieces]

    def store(self, ref: Any, column: Any, value: jax.Array) -> None:
        """Into `[tokens, channels]`, through two buffers of shared memory in turn."""
        for first in range(0, value.shape[1], STORED):
            buffer = self._stage.at[self._stores % 2]
            plgpu.wait_smem_to_gmem(min(self._stores, 1), wait_read_only=True)
            buffer[...] = value[:, first : first + STORED].astype(ref.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, ref.at[self.tokens, jax.ds(pl.multiple_of(column + first, STORED), STORED)])
            self._stores += 1


def _swizzled(shape: Sequence[int], dtype: Any) -> Any:
    tiling = plgpu.TilingTransform((8, shape[-1]))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(shape[-1] * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(tuple(shape), dtype, transforms=(tiling, swizzle))


def product(
    name: str,
    x: jax.Array,
    weights: Sequence[jax.Array],
    parts: Sequence[Part],
    width: int,
    epilogue: Callable[..., None],
    operands: Any,
    outs: Sequence[tuple[Sequence[int], Any]],
    band: int,
    interpret: bool,
) -> list[jax.Array]:
    """`x @ weight.T`, for `[tokens, depth]` as `padded` leaves it, in heads of `width` channels.

    It calls `epilogue(the part's number, finished, *operands, *outs)`. All that `Finished.store` writes has the dtype
    of the first of `outs`. A last tile that would be short repeats tokens or a head, since there are no masks.
    Tiles go down a `band` of that many before they go across, so that its tokens stay in L2.
    """
    tokens, steps = len(x), x.shape[1] // DEPTH
    per_tile, own_rows = COLUMNS // width, ROWS // _CONSUMERS
    *firsts, across = itertools.accumulate((-(-part.heads // per_tile) for part in parts), initial=0)
    down = -(-tokens // ROWS)
    programs = min(down * across, 2 if interpret else backends.processors())
    staged = _CONSUMERS * 2 * own_rows * STORED * jnp.dtype(outs[0][1]).itemsize
    stages = min(_MOST_STAGES, (_SHARED_MEMORY - staged) // ((ROWS + per_tile * width) * DEPTH * 2))

    def tiles_of(program: Any) -> Any:
        return divide(down * across - program + programs - 1, programs)[0]

    def each_tile(program: Any, work: Callable[[Any, Any, Any], None]) -> None:
        """`work(its first step, its first token, its column)`"""

        def visit(turn: Any, _: None) -> None:
            bands, within = divide(program + turn * programs, band * across)
            height = lax.min(down - bands * band, jnp.int32(band))
            row = (bands * band + lax.rem(within, height)) * ROWS
            work(turn * steps, pl.multiple_of(lax.min(row, jnp.int32(tokens - ROWS)), 8), lax.div(within, height))

        lax.fori_loop(0, tiles_of(program), visit, None)

    def for_its_part(column: Any, work: Callable[[int, list[Any]], None]) -> None:
        for at, (part, first) in enumerate(zip(parts, firsts, strict=True)):
            heads = [lax.min((column - first) * per_tile + each, jnp.int32(part.heads - 1)) for each in range(per_tile)]
            pl.when((column >= first) & (column < [*firsts, across][at + 1]))(functools.partial(work, at, heads))

    def body(program: Any, x: Any, weights: Any, operands: Any, *rest: Any) -> None:
        *outs, lefts, rights, staging, shared, full, empty = rest
        group = lax.axis_index("group")

        def fetch(start: Any, row: Any, column: Any) -> None:
            def of_part(at: int, heads: list[Any]) -> None:
                @pl.loop(0, steps)
                def _(step: Any) -> None:
                    slot, terms = divide(start + step, stages)[1], jax.ds(step * DEPTH, DEPTH)
                    pl.when(start + step >= stages)(lambda: plgpu.barrier_wait(empty.at[slot]))
                    barrier = full.at[slot]
                    plgpu.copy_gmem_to_smem(x.at[jax.ds(row, ROWS), terms], lefts.at[slot], barrier)
                    for place, head in enumerate(heads):
                        source = weights[parts[at].weight].at[jax.ds(parts[at].in_weight(head) * width, width), terms]
                        plgpu.copy_gmem_to_smem(source, rights.at[slot, jax.ds(place * width, width)], barrier)

            for_its_part(column, of_part)

        def multiply(start: Any, row: Any, column: Any) -> None:
            own = group * own_rows

            def release(step: Any) -> None:
                plgpu.barrier_arrive(empty.at[divide(start + step, stages)[1]])

            def summed(total: Any) -> jax.Array:
                @pl.loop(0, steps)
                def _(step: Any) -> None:
                    slot = divide(start + step, stages)[1]
                    plgpu.barrier_wait(full.at[slot])
                    plgpu.wgmma(total, lefts.at[slot, jax.ds(own, own_rows)], rights.at[slot].transpose((1, 0)))
                    plgpu.wgmma_wait(1)  # So the one before has read its stage.
                    pl.when(step > 0)(lambda: release(step - 1))

                return total[...]

            found = pl.run_scoped(summed, plgpu.ACC((own_rows, per_tile * width), jnp.float32))
            release(steps - 1)

            def finish(at: int, heads: list[Any]) -> None:
                fragment = fragment_type(interpret).of(own_rows, width)
                epilogue(
                    at,
                    Finished(fragment, row + own, heads, found, staging.at[group], shared.at[group]),
                    *operands,
                    *outs,
                )

            for_its_part(column, finish)

        @pl.when(group == _CONSUMERS)
        def _() -> None:
            if not interpret:
                plgpu.set_max_registers(40, action="decrease")
            each_tile(program, fetch)
            if interpret:  # It insists that every arrival is awaited.
                for slot in range(stages):
                    pl.when(slot < tiles_of(program) * steps)(functools.partial(plgpu.barrier_wait, empty.at[slot]))

        @pl.when(group < _CONSUMERS)
        def _() -> None:
            if not interpret:
                plgpu.set_max_registers(232, action="increase")
            each_tile(program, multiply)
            plgpu.wait_smem_to_gmem(0)

    body.__name__ = name
    scratch = [
        _swizzled((stages, ROWS, DEPTH), x.dtype),
        _swizzled((stages, per_tile * width, DEPTH), x.dtype),
        _swizzled((_CONSUMERS, 2, own_rows, STORED), outs[0][1]),
        plgpu.SMEM((_CONSUMERS, 4, BLOCK), jnp.int32),
        plgpu.Barrier(num_arrivals=1 + per_tile, num_barriers=stages),
        plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=stages),
    ]
    more = {"scratch_types": scratch, "num_threads": _CONSUMERS + 1, "thread_name": "group"}
    return launch.run(body, (x, weights, operands), outs, programs, interpret, **more)


def padded(x: jax.Array, angles: Angles) -> tuple[jax.Array, Angles]:
    """`x` as `[tokens, depth]`, and sources with an entry for each token: at least a tile, in runs of 8."""
    shape, sources = x.shape[:-1], picked(angles.sources)
    tokens = x.size // x.shape[-1]
    missing = max(ROWS - tokens, -tokens % 8)

    def flat(array: jax.Array, lead: int, trailing: Sequence[int]) -> jax.Array:
        array = array.reshape(*array.shape[:lead], tokens, *trailing)
        return jnp.pad(array, [(0, missing * (dim == lead)) for dim in range(array.ndim)])

    def per_token(part: jax.Array) -> jax.Array:
        trailing = part.shape[len(shape) + 2 :]
        return flat(jnp.broadcast_to(part, (len(part), *shape, 1, *trailing)), 1, trailing)

    return flat(x, 0, x.shape[-1:]), angles.with_sources(sources.map(per_token))
