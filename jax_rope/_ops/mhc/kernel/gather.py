"""A layer's input, with a block for each token. Other blocks of the launch run Sinkhorn meanwhile."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rope._device import jobs, reduce, tiling
from jax_rope._ops.mhc import config
from jax_rope._ops.mhc.kernel import rows, sinkhorn
from shared_specs._mhc import MhcSpec


def run(given: Any, spec: MhcSpec, eps: float, interpret: bool) -> tuple[jax.Array, jax.Array]:
    """`given` is an `Ungathered`."""
    *tokens, n, width = given.x.shape
    matrices = sinkhorn.Kernels(n, spec, interpret).forward_job(given.logits)
    (matrix,), (line,) = jobs.run("mhc_gather", [matrices, _job(given, eps, interpret)], False, interpret)
    line = line.reshape(len(line), -1)[:, :width].reshape(*tokens, width)
    return line, rows.restored(matrix, given.logits.shape, 2)


def _job(given: Any, eps: float, interpret: bool) -> jobs.Job:
    """A token's channels are cut into rows, so that all the block's warps share them."""
    n, width = given.x.shape[-2:]
    x = rows.streams(given.x, n, width)
    span, per_vector = math.gcd(x.shape[-1], config.STREAMS), 16 // x.dtype.itemsize
    lanes = min(tiling.WARP, span // per_vector)
    count = x.shape[-1] // span
    side = math.gcd(count, tiling.THREADS // lanes)
    tile = replace(rows.tile(1, span, per_vector, lanes, interpret, side=side), warps_along=1)
    held = max(size for size in range(1, config.HELD + 1) if count // side % size == 0)
    steps = count // (side * held)

    def body(token: Any, x: Any, gather: Any, gain: Any, out: Any) -> None:
        at = jax.ds(token, 1)
        weights = [gather[token, j] for j in range(n)]

        def windows(step: Any) -> list[Any]:
            return [jax.ds((step * held + each) * side, side) for each in range(held)]

        def gathered(step: Any) -> list[jax.Array]:
            loaded = [[tile.load(x.at[at, j, window]) for j in range(n)] for window in windows(step)]
            return [reduce.weighted(weights, map(reduce.widened, xs)) for xs in loaded]

        def squares(lines: list[jax.Array]) -> jax.Array:
            return tile.block_sum(tile.row_sums(reduce.total(line * line for line in lines)))

        def store(step: Any, total: Any) -> Any:
            lines = gathered(step)
            if gain is not None:
                gains = [reduce.widened(tile.load(gain.at[:, window])) for window in windows(step)]
                scale = lax.rsqrt((total if steps > 1 else squares(lines)) * (1 / width) + eps)
                lines = [line * scale * each for line, each in zip(lines, gains, strict=True)]
            for window, line in zip(windows(step), lines, strict=True):
                tile.store(out.at[at, window], line.astype(out.dtype))
            return total

        total = jnp.float32(0)
        if gain is not None and steps > 1:  # Such a token is gathered twice.
            total = lax.fori_loop(0, steps, lambda step, total: total + squares(gathered(step)), total)
        lax.fori_loop(0, steps, store, total)

    gain = None if given.gain is None else rows.in_runs(given.gain).reshape(1, count, span)
    operands = x.reshape(-1, n, count, span), given.gather.reshape(-1, n).astype(jnp.float32), gain
    return jobs.Job(body, len(x), operands, [((len(x), count, span), x.dtype)])
