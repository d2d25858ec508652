"""Register layouts and shuffles. All use of Mosaic GPU below the Pallas level is here, or in `scatter`."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jax_rope._device.tiling import THREADS, WARP, Tiling


def _shared_out(count: int, sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    """Gives each dimension in `order` as many of `count` as divide its size."""
    shares = [1, 1, 1]
    for dim in order:
        shares[dim] = math.gcd(sizes[dim], count // math.prod(shares))
    return shares


def _as_array(registers: Any, layout: Any, shape: Sequence[int], is_signed: bool | None = None) -> Any:
    layout = layout.to_mgpu()
    registers = registers.reshape(layout.registers_shape(tuple(shape)))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def _elements(register: Any) -> list[Any]:
    return [vector.extract(register, [], [index]) for index in range(register.type.shape[0])]


def _two_rows(lefts: Sequence[Any], rights: Sequence[Any], totals: Sequence[Any]) -> list[Any]:
    """An `mma` takes two of a thread's rows, and gives two of its eight columns. A lone row goes in twice."""
    f32, words = ir.F32Type.get(), ir.VectorType.get([4], ir.IntegerType.get_signless(32))
    upper, lower, *columns = (_elements(vector.bitcast(words, each)) for each in (lefts[0], lefts[-1], *rights))
    sums = [_elements(totals[0]), _elements(totals[-1])]
    for first, column in zip(range(0, 8, 2), columns, strict=True):
        found = [*sums[0][first : first + 2], *sums[1][first : first + 2]]
        for at in (0, 2):
            four = llvm.inline_asm(
                llvm.StructType.get_literal([f32] * 4),
                [upper[at], lower[at], upper[at + 1], lower[at + 1], *column[at : at + 2], *found],
                "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, "
                "{$10,$11,$12,$13};",
                "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            )
            found = [llvm.extractvalue(f32, four, [index]) for index in range(4)]
        sums[0][first : first + 2], sums[1][first : first + 2] = found[:2], found[2:]
    return [vector.from_elements(total.type, row) for total, row in zip(totals, sums, strict=False)]


def _store(ref: Any, value: jax.Array, layout: Any) -> None:
    """Plain assignment refuses single elements, and from jax 0.12 anything but whole cache lines."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def write(_: Any, memory: Any, registers: Any) -> None:
        registers.store_untiled(memory, optimized=False)

    write(ref, value)


def barrier(interpret: bool) -> None:
    """Among the threads of a warpgroup, of which the interpreter has only one."""
    if not interpret:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def store_sums(ref: Any, sums: jax.Array, interpret: bool) -> None:
    """From the registers where `wgmma` leaves them, to the first columns of `[groups, a group's rows, columns]`.

    The whole warpgroup has stored its share when this returns.
    """
    rows, columns = sums.shape
    if interpret:
        ref[:, :, :columns] = sums.reshape(*ref.shape[:2], columns)
    else:
        _store(ref.reshape(rows, ref.shape[2]).at[:, :columns], sums, plgpu.Layout.WGMMA)
    barrier(interpret)


@dataclass(frozen=True)
class Tile:
    """A `[block[0], block[1], channels]` array, spread over the threads in vectors of `per_vector` channels."""

    tiling: Tiling
    channels: int
    per_vector: int
    lanes: int = 0  # if not 0, each row stays on that many neighbouring threads of one warp
    warps_along: int | None = None  # with `lanes`, the only dimension that may span warps

    @classmethod
    def spread(cls, tiling: Tiling, channels: int, widest: int) -> Self:
        """The tile with the widest vectors, up to `widest`, that leave no thread without channels of its own."""
        per_thread = math.gcd(math.prod(tiling.block), THREADS) * channels // THREADS
        return cls(tiling, channels, min(widest, channels, max(per_thread, 2)))

    @classmethod
    def on_lanes(cls, tiling: Tiling, lanes: int, channels: int, widest: int) -> Self:
        """Such tiles put a row on the same threads, whatever their channels."""
        return cls(tiling, channels, min(widest, channels, max(channels // lanes, 2)), lanes)

    def for_shared_memory(self, itemsize: int) -> Self:
        """For rows that are aligned to 8 bytes. Mosaic moves runs of 4-byte vectors with `stmatrix`, which needs 16."""
        is_matrix = self.per_vector * itemsize == 4 and self.channels * itemsize >= 16
        return replace(self, per_vector=2 * self.per_vector) if is_matrix else self

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.tiling.block, self.channels)

    @property
    def doubled(self) -> "Tile":
        """The tile in which each thread holds both channels of the pairs that it holds in this one."""
        return replace(self, channels=2 * self.channels, per_vector=2 * self.per_vector)

    @property
    def halved(self) -> "Tile":
        return replace(self, channels=self.channels // 2, per_vector=self.per_vector // 2)

    @property
    def layout(self) -> Any:
        return self._layout(*self._threads)

    @property
    def _threads(self) -> tuple[list[int], list[int]]:
        """How many lanes, and how many warps, lie along each dimension."""
        sizes = (*self.tiling.block, self.channels // self.per_vector)
        return self._on_lanes(sizes) if self.lanes else self._spread(sizes)

    @property
    def warps(self) -> int:
        return math.prod(self._threads[1])

    def _layout(self, lanes: Sequence[int], warps: Sequence[int]) -> Any:
        repeats = max(self.lanes // lanes[2], 1)  # Threads that are left over repeat the others' work.
        tiles = [(a, b, c * self.per_vector) for a, b, c in (map(operator.mul, lanes, warps), lanes)]
        layout = mgpu.TiledLayout(
            plgpu.Tiling((*tiles, (self.per_vector,))),
            warp_dims=(plgpu.Replicated(THREADS // WARP // math.prod(warps)), -7, -6, -5),
            lane_dims=(plgpu.Replicated(WARP // math.prod(lanes) // repeats), -4, -3, plgpu.Replicated(repeats), -2),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)

    def _spread(self, sizes: Sequence[int]) -> tuple[list[int], list[int]]:
        """Threads go to the channels first, so accesses coalesce, and to the heads last, which share their angles."""
        threads = _shared_out(THREADS, sizes, (2, self.tiling.token_dim, 1 - self.tiling.token_dim))
        lanes = _shared_out(WARP, threads, (2, 1, 0))
        return lanes, list(map(operator.floordiv, threads, lanes))

    def _on_lanes(self, sizes: Sequence[int]) -> tuple[list[int], list[int]]:
        """Mosaic reduces across warps in few layouts, and through shared memory, so no kernel asks it to."""
        order = (self.tiling.token_dim, 1 - self.tiling.token_dim)
        lanes = [*_shared_out(WARP // self.lanes, sizes, order)[:2], math.gcd(sizes[2], self.lanes)]
        rest = list(map(operator.floordiv, sizes, lanes))
        return lanes, _shared_out(THREADS // WARP, rest, order if self.warps_along is None else [self.warps_along])

    def load(self, ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def along(self, dims: Sequence[int]) -> Any:
        others = tuple(other for other in range(3) if other not in dims)
        return self.layout.reduce(others) if others else self.layout

    def _cast(self, value: jax.Array) -> jax.Array:
        return plgpu.layout_cast(value, self.layout)

    def repeat(self, value: jax.Array, dims: Sequence[int]) -> jax.Array:
        """Repeats a `value` that spans `dims` along the tile's others, which costs no instructions."""
        return self._cast(jax.lax.broadcast_in_dim(value, self.shape, dims))

    def _relabelled(self, rows: jax.Array, target: "Tile") -> jax.Array:
        """One value for each row, as the same registers in the layout that `target` has for them."""
        layout = target.along((0, 1))
        result = plgpu.ShapeDtypeStruct(rows.shape, rows.dtype, layout=layout)

        @plgpu.inline_mgpu(arg_types=(self.along((0, 1)),), return_type=result)
        def relabel(_: Any, array: Any) -> Any:
            return _as_array(array.registers, layout, rows.shape)

        return relabel(rows)

    def row_sums(self, value: jax.Array) -> jax.Array:
        """In one layout for all tiles `on_lanes`."""
        return self._relabelled(value.sum(2), replace(self, channels=self.lanes, per_vector=1))

    def per_row(self, sums: jax.Array) -> jax.Array:
        """Repeats what `row_sums` gives along the channels."""
        return self.repeat(replace(self, channels=self.lanes, per_vector=1)._relabelled(sums, self), (0, 1))

    def store_column_sums(self, ref: Any, value: jax.Array) -> None:
        """Each warp adds up its own rows, so `ref` is `[self.warps, channels]`."""
        lanes, shape = self._threads[0], (self.warps, math.prod(self.tiling.block) // self.warps, self.channels)
        by_warp = self._layout((1, lanes[0] * lanes[1], lanes[2]), (self.warps, 1, 1))

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self.layout))
        def write(_: Any, memory: Any, array: Any) -> None:
            _as_array(array.registers, by_warp, shape).reduce("add", 1).store_untiled(memory, optimized=False)

        write(ref, value)

    def block_sum(self, sums: jax.Array) -> jax.Array:
        """The total of what `row_sums` gives, as a scalar. The warps pass theirs through shared memory."""
        rows = replace(self, channels=self.lanes, per_vector=1)

        def through(shared: Any) -> jax.Array:
            rows.store_column_sums(shared, rows.repeat(sums, (0, 1)))
            self.barrier()
            found = functools.reduce(operator.add, [shared[warp, 0] for warp in range(rows.warps)])
            self.barrier()  # The next sum takes the same memory.
            return found

        return pl.run_scoped(through, plgpu.SMEM((rows.warps, self.lanes), sums.dtype))

    def load_joined(self, ref: Any, first: int) -> jax.Array:
        """From `ref` with its heads joined into one."""
        return self.load(ref.reshape(ref.shape[0], 1, -1).at[:, :, first : first + self.channels])

    def barrier(self) -> None:
        barrier(isinstance(self, InterpretedTile))

    def zeros(self) -> jax.Array:
        return self._cast(jnp.zeros(self.shape, jnp.float32))

    def iota(self, dim: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, dim, layout=self.layout)

    def load_along(self, ref: Any, *dims: int) -> jax.Array:
        return self.repeat(plgpu.load(ref, layout=self.along(dims), optimized=False), dims)

    def store(self, ref: Any, value: jax.Array, dims: Sequence[int] = (0, 1, 2)) -> None:
        """`ref` and `value` span `dims`."""
        _store(ref, value, self.along(dims))

    def multiply_add(self, a: jax.Array, b: jax.Array, b_tile: "Tile", total: jax.Array) -> jax.Array:
        """`total + a @ b.T` for the tiles of `mma`, with `b` as `mma.arranged` leaves it."""
        result = plgpu.ShapeDtypeStruct(self.shape, total.dtype, layout=self.layout)

        @plgpu.inline_mgpu(arg_types=(self.layout, b_tile.layout, self.layout), return_type=result)
        def multiply(_: Any, *arrays: Any) -> Any:
            lefts, rights, totals = (list(array.registers.flat) for array in arrays)
            registers = np.empty(len(totals), object)
            for row in range(0, len(totals), 2):
                for offset, register in enumerate(_two_rows(lefts[row : row + 2], rights, totals[row : row + 2])):
                    registers[row + offset] = register
            return _as_array(registers, self.layout, self.shape)

        return multiply(a, b, total)

    def deinterleave(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The even and odd channels of `x`, which is `self.doubled`. Pallas has no strided slice of a value."""
        half = plgpu.ShapeDtypeStruct(self.shape, x.dtype, layout=self.layout)

        @plgpu.inline_mgpu(arg_types=(self.doubled.layout,), return_type=(half, half))
        def split(_: Any, both: Any) -> tuple[Any, ...]:
            return tuple(self._shuffled(both, both, list(range(first, 2 * self.per_vector, 2))) for first in (0, 1))

        return split(x)

    def interleave(self, u: jax.Array, v: jax.Array) -> jax.Array:
        both = plgpu.ShapeDtypeStruct(self.doubled.shape, u.dtype, layout=self.doubled.layout)
        picks = [pair + side * self.per_vector for pair in range(self.per_vector) for side in (0, 1)]

        @plgpu.inline_mgpu(arg_types=(self.layout, self.layout), return_type=both)
        def join(_: Any, first: Any, second: Any) -> Any:
            return self.doubled._shuffled(first, second, picks)

        return join(u, v)

    def _shuffled(self, first: Any, second: Any, picks: list[int]) -> Any:
        """A tile like this one, made of `picks` from each register of `first` followed by its match in `second`."""
        registers = np.empty(first.registers.size, object)
        for index, (a, b) in enumerate(zip(first.registers.flat, second.registers.flat, strict=True)):
            registers[index] = vector.shuffle(a, b, picks)
        return _as_array(registers, self.layout, self.shape)


class InterpretedTile(Tile):
    """The same moves for the interpreter, which has no registers and cannot run inlined code."""

    def load(self, ref: Any) -> jax.Array:
        return ref[...]

    def load_along(self, ref: Any, *dims: int) -> jax.Array:
        return self.repeat(ref[...], dims)

    def _cast(self, value: jax.Array) -> jax.Array:
        return value

    def _relabelled(self, rows: jax.Array, target: Tile) -> jax.Array:
        return rows

    def store_column_sums(self, ref: Any, value: jax.Array) -> None:
        ref[...] = value.reshape(self.warps, -1, self.channels).sum(1)

    def load_joined(self, ref: Any, first: int) -> jax.Array:
        return ref[...].reshape(ref.shape[0], 1, -1)[:, :, first : first + self.channels]

    def iota(self, dim: int) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, self.shape, dim)

    def store(self, ref: Any, value: jax.Array, dims: Sequence[int] = (0, 1, 2)) -> None:
        ref[...] = value

    def multiply_add(self, a: jax.Array, b: jax.Array, b_tile: Tile, total: jax.Array) -> jax.Array:
        columns = b.reshape(4, 4, 2, -1).swapaxes(0, 1).reshape(b.shape[0], -1)
        return total + jnp.einsum("rhk,ck->rhc", a, columns, preferred_element_type=total.dtype)

    def deinterleave(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x[..., ::2], x[..., 1::2]

    def interleave(self, u: jax.Array, v: jax.Array) -> jax.Array:
        return jnp.stack([u, v], -1).reshape(self.doubled.shape)


def tile_type(interpret: bool) -> type[Tile]:
    return InterpretedTile if interpret else Tile
