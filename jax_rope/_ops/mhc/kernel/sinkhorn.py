"""Sinkhorn's iteration, with one matrix on each thread. Its backward pass recomputes the iterates."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rope._device import indexing as walk
from jax_rope._device import tiling
from jax_rope._ops.mhc.kernel import rows
from jax_rope._runtime import launch
from shared_specs._mhc import MhcSpec

_ROWS, _COLUMNS = 2, 1  # the dimension along which each is summed


def run(logits: jax.Array, grad: jax.Array | None, spec: MhcSpec, interpret: bool) -> jax.Array:
    n, block, eps = logits.shape[-1], tiling.THREADS, spec.sinkhorn_eps
    tile, ins = rows.tile(block, n, 1, 1, interpret, side=n), [rows.flat(each, 2, block) for each in (logits, grad)]
    tokens = len(ins[0])

    def spread(line: jax.Array, dim: int) -> jax.Array:
        return tile.repeat(line, (0, 3 - dim))

    def inverse(matrix: jax.Array, dim: int, eps: float = eps) -> jax.Array:
        return spread(1 / (matrix.sum(dim) + eps), dim)

    def iterate(matrix: jax.Array, count: Any) -> jax.Array:
        def step(_: Any, matrix: jax.Array) -> jax.Array:
            matrix *= inverse(matrix, _COLUMNS)
            return matrix * inverse(matrix, _ROWS)

        return lax.fori_loop(0, count, step, matrix)

    def back(grad: jax.Array, matrix: jax.Array, dim: int) -> jax.Array:
        """Through the normalisation of `matrix`."""
        scale = inverse(matrix, dim)
        return (grad - spread((grad * (matrix * scale)).sum(dim), dim)) * scale

    def back_through(grad: jax.Array, start: jax.Array, count: Any, stride: int) -> jax.Array:
        """Through `count` iterations from `start`, in runs of `stride`. Each run recomputes its own start."""

        def one_run(done: Any, grad: jax.Array) -> jax.Array:
            end = count - done * stride
            first = jnp.maximum(end - stride, 0)
            matrix = iterate(start, first)
            if stride > 1:
                return back_through(grad, matrix, end - first, 1)
            return back(back(grad, matrix * inverse(matrix, _COLUMNS), _ROWS), matrix, _COLUMNS)

        return lax.fori_loop(0, -(-count // stride) if stride > 1 else count, one_run, grad)

    def mhc_sinkhorn(number: Any, logits: Any, grad: Any, out: Any) -> None:
        at = walk.span(number, block, tokens)
        logits = tile.load(logits.at[at]).astype(jnp.float32)
        powers = jnp.exp(logits - spread(logits.max(_ROWS), _ROWS))
        softmax = powers * inverse(powers, _ROWS, 0.0)
        last = iterate(softmax + eps, spec.iterations - 1)

        if grad is None:
            result = last * inverse(last, _COLUMNS)
        else:
            grad = back(tile.load(grad.at[at]).astype(jnp.float32), last, _COLUMNS)
            grad = back_through(grad, softmax + eps, spec.iterations - 1, math.isqrt(spec.iterations))
            result = softmax * (grad - spread((grad * softmax).sum(_ROWS), _ROWS))
        tile.store(out.at[at], result.astype(out.dtype))

    (out,) = launch.run(mhc_sinkhorn, ins, [(ins[0].shape, logits.dtype)], -(-tokens // block), interpret)
    return rows.restored(out, logits.shape, 2)
