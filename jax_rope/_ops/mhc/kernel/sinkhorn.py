"""Sinkhorn's iteration, with one matrix on each thread. Its backward pass recomputes the iterates."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rope._device.indexing import span
from jax_rope._device.jobs import Job
from jax_rope._device.tiling import THREADS
from jax_rope._ops.mhc.kernel import rows
from jax_rope._runtime import launch
from shared_specs._mhc import MhcSpec

_ROWS, _COLUMNS = 2, 1  # the dimension along which each is summed


def _job(body: Callable[..., None], logits: jax.Array, *others: jax.Array) -> Job:
    ins = tuple(rows.flat(each, 2, THREADS) for each in (logits, *others))
    return Job(body, -(-len(ins[0]) // THREADS), ins, [(ins[0].shape, logits.dtype)])


class Kernels:
    def __init__(self, n: int, spec: MhcSpec, interpret: bool) -> None:
        self.tile, self.interpret = rows.tile(THREADS, n, 1, 1, interpret, side=n), interpret
        self.iterations, self.eps = spec.iterations, spec.sinkhorn_eps

    def forward(self, logits: jax.Array) -> jax.Array:
        return self._launch(self.forward_job(logits), logits.shape)

    def forward_job(self, logits: jax.Array) -> Job:
        def mhc_sinkhorn(number: Any, logits: Any, out: Any) -> None:
            at = span(number, THREADS, out.shape[0])
            last = self._iterate(self._softmax(logits.at[at]) + self.eps, self.iterations - 1)
            result = last * self._inverse(last, _COLUMNS)
            self.tile.store(out.at[at], result.astype(out.dtype))

        return _job(mhc_sinkhorn, logits)

    def backward(self, logits: jax.Array, grad: jax.Array) -> jax.Array:
        def mhc_sinkhorn_backward(number: Any, logits: Any, grad: Any, out: Any) -> None:
            at = span(number, THREADS, out.shape[0])
            softmax = self._softmax(logits.at[at])
            last = self._iterate(softmax + self.eps, self.iterations - 1)
            grad = self._back(self.tile.load(grad.at[at]).astype(jnp.float32), last, _COLUMNS)
            grad = self._back_through(grad, softmax + self.eps, self.iterations - 1, math.isqrt(self.iterations))
            result = softmax * (grad - self._spread((grad * softmax).sum(_ROWS), _ROWS))
            self.tile.store(out.at[at], result.astype(out.dtype))

        return self._launch(_job(mhc_sinkhorn_backward, logits, grad), logits.shape)

    def _launch(self, job: Job, shape: tuple[int, ...]) -> jax.Array:
        (out,) = launch.run(job.body, job.operands, job.outs, job.programs, self.interpret)
        return rows.restored(out, shape, 2)

    def _spread(self, line: jax.Array, dim: int) -> jax.Array:
        return self.tile.repeat(line, (0, 3 - dim))

    def _inverse(self, matrix: jax.Array, dim: int, eps: float | None = None) -> jax.Array:
        return self._spread(1 / (matrix.sum(dim) + (self.eps if eps is None else eps)), dim)

    def _softmax(self, ref: Any) -> jax.Array:
        logits = self.tile.load(ref).astype(jnp.float32)
        powers = jnp.exp(logits - self._spread(logits.max(_ROWS), _ROWS))
        return powers * self._inverse(powers, _ROWS, 0.0)

    def _iterate(self, matrix: jax.Array, count: Any) -> jax.Array:
        def step(_: Any, matrix: jax.Array) -> jax.Array:
            matrix *= self._inverse(matrix, _COLUMNS)
            return matrix * self._inverse(matrix, _ROWS)

        return lax.fori_loop(0, count, step, matrix)

    def _back(self, grad: jax.Array, matrix: jax.Array, dim: int) -> jax.Array:
        """Through the normalisation of `matrix`."""
        scale = self._inverse(matrix, dim)
        return (grad - self._spread((grad * (matrix * scale)).sum(dim), dim)) * scale

    def _back_through(self, grad: jax.Array, start: jax.Array, count: Any, stride: int) -> jax.Array:
        """Through `count` iterations from `start`, in runs of `stride`. Each run recomputes its own start."""

        def one_run(done: Any, grad: jax.Array) -> jax.Array:
            end = count - done * stride
            first = jnp.maximum(end - stride, 0)
            matrix = self._iterate(start, first)
            if stride > 1:
                return self._back_through(grad, matrix, end - first, 1)
            return self._back(self._back(grad, matrix * self._inverse(matrix, _COLUMNS), _ROWS), matrix, _COLUMNS)

        return lax.fori_loop(0, -(-count // stride) if stride > 1 else count, one_run, grad)
