"""Register layouts and shuffles. All use of Mosaic GPU below the Pallas level is here."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector

from jax_rope import _maths
from jax_rope._kernels.tiling import THREADS, Tiling

_WARP = 32


@dataclass(frozen=True)
class Tile:
    """A `[block[0], block[1], channels]` array, spread over the threads in vectors of `per_vector` channels."""

    tiling: Tiling
    channels: int
    per_vector: int

    @classmethod
    def spread(cls, tiling: Tiling, channels: int, widest: int) -> Self:
        """The tile with the widest vectors, up to `widest`, that leave no thread without channels of its own."""
        per_thread = math.gcd(math.prod(tiling.block), THREADS) * channels // THREADS
        return cls(tiling, channels, min(widest, channels, max(per_thread, 2)))

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.tiling.block, self.channels)

    @property
    def doubled(self) -> "Tile":
        """The tile in which each thread holds both channels of the pairs that it holds in this one."""
        return replace(self, channels=2 * self.channels, per_vector=2 * self.per_vector)

    @property
    def layout(self) -> Any:
        # Threads go to the channels first, so accesses coalesce, and to the heads last, so one thread's angles
        # serve several. Those left over repeat the others' work.
        sizes = (*self.tiling.block, self.channels // self.per_vector)
        token_dim = self.tiling.token_dim
        threads, spare = [1, 1, 1], THREADS
        for dim in (2, token_dim, 1 - token_dim):
            threads[dim] = math.gcd(sizes[dim], spare)
            spare //= threads[dim]
        lanes, spare_lanes = [1, 1, 1], _WARP
        for dim in (2, 1, 0):
            lanes[dim] = math.gcd(threads[dim], spare_lanes)
            spare_lanes //= lanes[dim]
        tiles = [(first, second, third * self.per_vector) for first, second, third in (threads, lanes)]
        layout = mgpu.TiledLayout(
            plgpu.Tiling((*tiles, (self.per_vector,))),
            warp_dims=(plgpu.Replicated(spare // spare_lanes), -7, -6, -5),
            lane_dims=(plgpu.Replicated(spare_lanes), -4, -3, -2),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)

    def load(self, ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def load_along(self, ref: Any, *dims: int) -> jax.Array:
        """Loads a `ref` that spans `dims` and repeats it along the tile's others, which costs no instructions."""
        others = tuple(other for other in range(3) if other not in dims)
        line = plgpu.load(ref, layout=self.layout.reduce(others), optimized=False)
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(line, self.shape, dims), self.layout)

    def store(self, ref: Any, value: jax.Array) -> None:
        # Plain assignment refuses single elements, and from jax 0.12 anything but whole cache lines.
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self.layout))
        def write(_: Any, memory: Any, registers: Any) -> None:
            registers.store_untiled(memory, optimized=False)

        write(ref, value)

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
        layout = self.layout.to_mgpu()
        registers = np.empty(first.registers.size, object)
        for index, (a, b) in enumerate(zip(first.registers.flat, second.registers.flat, strict=True)):
            registers[index] = vector.shuffle(a, b, picks)
        registers = registers.reshape(layout.registers_shape(self.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


class InterpretedTile(Tile):
    """The same moves for the interpreter, which has no registers and cannot run inlined code."""

    def load(self, ref: Any) -> jax.Array:
        return ref[...]

    def load_along(self, ref: Any, *dims: int) -> jax.Array:
        return jax.lax.broadcast_in_dim(ref[...], self.shape, dims)

    def store(self, ref: Any, value: jax.Array) -> None:
        ref[...] = value

    def deinterleave(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _maths.deinterleave(x)

    def interleave(self, u: jax.Array, v: jax.Array) -> jax.Array:
        return _maths.interleave(u, v)
