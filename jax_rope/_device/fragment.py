"""A `Tile` in the registers where `wgmma` leaves a product, so that an epilogue can use the other device functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm, vector

from jax_rope._device.intrinsics import InterpretedTile, Tile, as_array
from jax_rope._device.tiling import Tiling


class Fragment(Tile):
    """`[tokens, channels]`. A warp has 16 of every 64 tokens, and four lanes share a token, with a vector each in turn.

    It has no dimension for heads, so the `dims` that its methods take are 0 for the tokens and 2 for the channels.
    """

    @classmethod
    def of(cls, tokens: int, channels: int) -> Self:
        return cls(Tiling((tokens, 1), (True, False), (tokens, 1)), channels, 2)

    def resized(self, channels: int) -> Self:
        return replace(self, channels=channels)

    @property
    def shape(self) -> Any:
        return self.tiling.block[0], self.channels

    @property
    def layout(self) -> Any:
        tiles = [(rows, 4 * self.per_vector) for rows in (64, 16, 8)]
        return plgpu.Layout.TILED(plgpu.Tiling((*tiles, (self.per_vector,))), (-7,), (-3, -2), -1)

    def along(self, dims: Sequence[int]) -> Any:
        return self.layout if len(dims) > 1 else self.layout.reduce((int(dims[0] == 0),))

    def repeat(self, value: jax.Array, dims: Sequence[int]) -> jax.Array:
        return self._cast(jax.lax.broadcast_in_dim(value, self.shape, [min(dim, 1) for dim in dims]))

    def side_by_side(self, values: Sequence[jax.Array]) -> jax.Array:
        """Each thread keeps its own registers."""
        shape = len(values[0]), sum(value.shape[1] for value in values)

        @plgpu.inline_mgpu(
            arg_types=[self.layout] * len(values),
            return_type=plgpu.ShapeDtypeStruct(shape, values[0].dtype, self.layout),
        )
        def concatenate(_: Any, *arrays: Any) -> Any:
            return as_array(np.concatenate([array.registers for array in arrays], 1), self.layout, shape)

        return concatenate(*values)

    def in_twos(self, value: jax.Array) -> jax.Array:
        """From float32 vectors of one channel to those of two.

        Of eight channels, lane i has i and i + 4, and needs 2i and 2i + 1.
        """
        result = plgpu.ShapeDtypeStruct(self.shape, value.dtype, replace(self, per_vector=2).layout)

        @plgpu.inline_mgpu(arg_types=(self.layout,), return_type=result)
        def regroup(_: Any, array: Any) -> Any:
            integer, lane = ir.IntegerType.get_signless(32), mgpu.utils.thread_idx()

            def bits(number: int) -> Any:
                return mgpu.c(number, integer)

            def fetched(register: Any, side: int) -> Any:
                source = arith.addi(arith.muli(arith.andi(lane, bits(1)), bits(2)), bits(side))
                source, element = arith.addi(arith.andi(lane, bits(28)), source), vector.extract(register, [], [0])
                return nvvm.shfl_sync(bits(-1), element, source, bits(31), nvvm.ShflKind.idx)

            is_low = arith.cmpi(arith.CmpIPredicate.eq, arith.andi(lane, bits(2)), bits(0))
            given = array.registers.reshape(len(array.registers), -1, 2, 2)
            registers = np.empty(given[:, :, 0].shape, object)
            for block, run, row in np.ndindex(registers.shape):
                low, high = given[block, run, :, row]
                pair = [arith.select(is_low, fetched(low, side), fetched(high, side)) for side in (0, 1)]
                registers[block, run, row] = vector.from_elements(ir.VectorType.get([2], pair[0].type), pair)
            return as_array(registers, result.layout, self.shape)

        return regroup(value)

    def _in_blocks(self, warps: int) -> Tile:
        """The same registers of 64 tokens, as blocks that `warps` warps hold. The order inside one is lost."""
        block = 4 // warps, 16 * warps
        return _Blocks(Tiling(block, (True, False), block), self.channels, self.per_vector)

    def _relabel(self, value: jax.Array, source: Tile, target: Tile) -> jax.Array:
        """A fragment's registers go by channel and then by token, and a block's the other way."""
        order = (-1, 2) if source is self else (2, -1)

        @plgpu.inline_mgpu(
            arg_types=(source.layout,), return_type=plgpu.ShapeDtypeStruct(target.shape, value.dtype, target.layout)
        )
        def relabel(_: Any, array: Any) -> Any:
            return as_array(array.registers.reshape(order).T, target.layout, target.shape, array.is_signed)

        return relabel(value)

    def block_maxima(self, value: jax.Array, shared: Any) -> jax.Array:
        """`[2, channels]`, over each 32 tokens. Two warps hold those, and meet in `[4, channels]` of `shared`."""
        by_warp, by_block = self._in_blocks(1), self._in_blocks(2)
        self.barrier()  # The last call has read it.
        by_warp.store(shared, self._relabel(value, self, by_warp).max(1), (0, 2))
        self.barrier()
        pairs, layout = shared.reshape(2, 2, self.channels), by_block.along((0, 2))
        return jnp.maximum(*[plgpu.load(pairs.at[:, warp], layout=layout, optimized=False) for warp in (0, 1)])

    def per_block(self, values: jax.Array) -> jax.Array:
        """Repeats what `block_maxima` gives for each of its tokens."""
        by_block = self._in_blocks(2)
        return self._relabel(by_block.repeat(values, (0, 2)), by_block, self)

    @property
    def blocks(self) -> Tile:
        """The tile whose dimensions 0 and 2 `block_maxima` spans."""
        return self._in_blocks(2)


class _Blocks(Tile):
    @property
    def _threads(self) -> tuple[list[int], list[int]]:
        return [1, 8, 4], [self.tiling.block[0], 4 // self.tiling.block[0], 1]


class InterpretedFragment(Fragment, InterpretedTile):
    def side_by_side(self, values: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(values, 1)

    def in_twos(self, value: jax.Array) -> jax.Array:
        return value

    def block_maxima(self, value: jax.Array, shared: Any) -> jax.Array:
        return value.reshape(2, 32, -1).max(1)

    def per_block(self, values: jax.Array) -> jax.Array:
        return values.repeat(32, 0)

    @property
    def blocks(self) -> Tile:
        return InterpretedTile(**vars(self._in_blocks(2)))


def fragment_type(interpret: bool) -> type[Fragment]:
    return InterpretedFragment if interpret else Fragment
