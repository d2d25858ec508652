"""RMS normalisation of each head and its rotation in one pass, and the backward pass of both."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rope._device.angles import Angles
from jax_rope._device.indexing import Block, merged, merged_sources
from jax_rope._device.rms_norm import Parts, WholeHeads, times
from jax_rope._device.rotate import Pairs, interleave
from jax_rope._ops.qk_norm import config
from jax_rope._runtime import launch
from jax_rope._runtime.slices import Heads


def forward(x: Heads, weight: jax.Array, angles: Angles, eps: float, zero_centered: bool, interpret: bool) -> jax.Array:
    heads = WholeHeads(x, angles, config.TUNING, interpret)
    cut, read, write = (
        heads.tiling,
        Pairs.read(angles.rotation, heads.width),
        Pairs.written(angles.rotation, heads.width),
    )

    def rope_rms_norm(number: Any, x: Any, weight: Any, angles: Angles, out: Any) -> None:
        block = Block(number, cut)
        parts, gains = heads.load(block.loader(x), read), heads.gains(weight, read, zero_centered)
        unit, _ = heads.normalise(parts, eps)
        block.store(out, heads.pieces(heads.rotate(times(unit, gains), angles, block), write, out.dtype))

    operands = merged(x, cut), weight, angles.with_sources(merged_sources(angles.sources, cut))
    (out,) = launch.run(rope_rms_norm, operands, [((*cut.shape, heads.width), x.dtype)], cut.blocks, interpret)
    return out.reshape(x.shape)


def backward(
    grad: jax.Array, x: Heads, weight: jax.Array, angles: Angles, eps: float, zero_centered: bool, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """`angles` are transposed. Each program sums its own share of the weight's gradient, so no order is left open."""
    heads, steps = WholeHeads(x, angles, config.TUNING, interpret), config.BACKWARD_STEPS
    in_grad, in_x = Pairs.read(angles.rotation, heads.width), Pairs.written(angles.rotation, heads.width)
    cut, dim = heads.tiling, heads.tiling.token_dim - 2

    def rope_rms_norm_backward(
        program: Any, grad: Any, x: Any, weight: Any, angles: Angles, x_grad: Any, partials: Any
    ) -> None:
        def step(number: Any, sums: Parts) -> Parts:
            block = Block(number, cut)
            parts = heads.load(block.loader(x), in_x)
            back = heads.rotate(heads.load(block.loader(grad), in_grad), angles, block)
            unit, scale = heads.normalise(parts, eps)
            gained = times(back, heads.gains(weight, in_x, zero_centered))
            block.store(x_grad, heads.pieces(heads.normalise_backward(gained, unit, scale), in_x, x.dtype))
            terms = times(back, unit)
            if cut.shape[dim] % cut.block[dim]:  # The last block repeats tokens, which must count once.
                repeated = block.index[dim] * cut.block[dim] - block.at[dim].start
                numbers = (tile.iota(cut.token_dim) for tile in heads.tiles)
                terms = [jnp.where(each >= repeated, term, 0) for each, term in zip(numbers, terms, strict=True)]
            return list(map(operator.add, sums, terms))

        end = lax.min((program + 1) * steps, jnp.int32(cut.blocks))
        sums = lax.fori_loop(program * steps, end, step, [tile.zeros() for tile in heads.tiles])
        for tile, first, value in heads.pieces(sums, in_x._replace(adjacent=False), jnp.float32):
            tile.store_column_sums(partials.at[program, :, jax.ds(first, tile.channels)], value)

    programs = -(-cut.blocks // steps)
    operands = merged(grad, cut), merged(x, cut), weight, angles.with_sources(merged_sources(angles.sources, cut))
    outs = [((*cut.shape, heads.width), x.dtype), ((programs, heads.tiles[0].warps, heads.width), jnp.float32)]
    x_grad, partials = launch.run(rope_rms_norm_backward, operands, outs, programs, interpret)
    before, u, v, after = jnp.split(partials.sum((0, 1)), [in_x.start + side * in_x.pairs for side in range(3)])
    pairs = [interleave(u, v)] if in_x.adjacent else [u, v]
    return x_grad.reshape(x.shape), jnp.concatenate([before, *pairs, after])
