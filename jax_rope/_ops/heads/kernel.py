"""Each member's steps in one pass, and the backward pass of all of them in another."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rope._device import jobs, steps
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import Block, merged
from jax_rope._device.jobs import Job
from jax_rope._device.parts import WholeHeads
from jax_rope._device.rotate import interleave
from jax_rope._device.steps import Parts
from jax_rope._ops.heads import config
from jax_rope._runtime.slices import Heads
from shared_specs._members import Member, Window


class Passes:
    """The jobs of one member. For the backward pass, `angles` are transposed."""

    def __init__(
        self,
        member: Member,
        x: Heads,
        weight: Any,
        angles: Angles,
        layout: str,
        interpret: bool,
        backward: bool,
        written: Window | None = None,
    ) -> None:
        tuning = config.tuning(angles.rotation, backward)
        self._member = member
        self._heads = heads = WholeHeads(member, x, weight, angles, layout.index("h"), tuning, interpret, written)
        self._result = (*heads.tiling.shape, heads.width), x.dtype

    def forward(self) -> Job:
        heads = self._heads

        def body(number: Any, x: Any, weight: Any, angles: Angles, out: Any) -> None:
            block = Block(number, heads.tiling)
            parts = heads.load(block.loader(x), heads.read)
            gain = heads.load_weight(weight, heads.read)
            by_token = heads.cos_sin(angles, block.tokens), heads.factors(angles, block.tokens)
            finished = steps.forward(heads, self._member, parts, gain, *by_token)
            block.store(out, heads.pieces(finished, heads.written, out.dtype))

        return Job(body, heads.tiling.blocks, heads.operands, [self._result])

    def backward(self, grad: jax.Array) -> Job:
        """Each program sums its own share of the weight's gradient, so no order is left open."""
        heads, cut, in_x = self._heads, self._heads.tiling, self._heads.written
        across_heads = self._member.across_heads
        per_program = config.backward_steps(across_heads)

        def body(program: Any, grad: Any, x: Any, weight: Any, angles: Angles, x_grad: Any, *partials: Any) -> None:
            def step(number: Any, sums: Parts) -> Parts:
                block = Block(number, cut)
                parts = heads.load(block.loader(x), in_x) if self._member.needs_source else []
                grads = heads.load(block.loader(grad), heads.read)
                by_token = heads.cos_sin(angles, block.tokens), heads.factors(angles, block.tokens)
                grads, terms = steps.backward(
                    heads, self._member, grads, parts, heads.load_weight(weight, in_x), *by_token
                )
                block.store(x_grad, heads.pieces(grads, in_x, x_grad.dtype))
                return list(map(operator.add, sums, self._counted_once(terms, block))) if partials else []

            end = lax.min((program + 1) * per_program, jnp.int32(cut.blocks))
            sums = lax.fori_loop(program * per_program, end, step, [tile.zeros() for tile in heads.tiles if partials])
            if partials:
                for tile, first, value in heads.pieces(sums, in_x._replace(adjacent=False), jnp.float32):
                    store = tile.store if across_heads else tile.store_column_sums
                    store(partials[0].at[program, ..., jax.ds(first, tile.channels)], value)

        programs = -(-cut.blocks // per_program)
        rows = cut.block if across_heads else (heads.tiles[0].warps,)
        partials = [] if heads.operands.weight is None else [((programs, *rows, heads.width), jnp.float32)]
        return Job(body, programs, (merged(grad, cut), *heads.operands), [self._result, *partials])

    def _counted_once(self, terms: Parts, block: Block) -> Parts:
        """Zero for the tokens that a last block repeats."""
        cut = block.tiling
        dim = cut.token_dim - 2
        if cut.shape[dim] % cut.block[dim] == 0:
            return terms
        repeated = block.index[dim] * cut.block[dim] - block.at[dim].start
        numbers = (tile.iota(cut.token_dim) for tile in self._heads.tiles)
        return [jnp.where(number >= repeated, term, 0) for number, term in zip(numbers, terms, strict=True)]

    def weight_gradient(self, partials: jax.Array | None = None) -> jax.Array | None:
        """From the results of `backward` after the first."""
        if partials is None:
            return None
        sums = partials.sum(0 if self._member.across_heads else (0, 1))
        in_x = self._heads.written
        before, u, v, after = jnp.split(sums, [in_x.start + side * in_x.pairs for side in range(3)], -1)
        return (jnp.concatenate([before, interleave(u, v), after], -1) if in_x.adjacent else sums).ravel()


def forward(
    member: Member, xs: Sequence[Heads], weights: Sequence[Any], angles: Angles, layout: str, interpret: bool
) -> list[jax.Array]:
    passes = [
        Passes(member, x, weight, angles, layout, interpret, False) for x, weight in zip(xs, weights, strict=True)
    ]
    outs = jobs.run("rope_rms_norm", [each.forward() for each in passes], bool(angles.sources.tables), interpret)
    return [out.reshape(x.shape) for x, (out,) in zip(xs, outs, strict=True)]


def backward(
    member: Member,
    grads: Sequence[jax.Array],
    xs: Sequence[Heads],
    weights: Sequence[Any],
    angles: Angles,
    layout: str,
    interpret: bool,
) -> list[tuple[jax.Array, jax.Array | None]]:
    passes = [Passes(member, x, weight, angles, layout, interpret, True) for x, weight in zip(xs, weights, strict=True)]
    outs = jobs.run("rope_rms_norm_backward", list(map(Passes.backward, passes, grads)), False, interpret)
    return [
        (out.reshape(grad.shape), each.weight_gradient(*partials))
        for each, grad, (out, *partials) in zip(passes, grads, outs, strict=True)
    ]
