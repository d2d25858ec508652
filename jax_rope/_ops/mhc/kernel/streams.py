"""One pass over the streams, for every sum and product that mixing them takes, forward or backward."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import indexing, tiling
from jax_rope._device.reduce import weighted
from jax_rope._ops.mhc import config
from jax_rope._ops.mhc.kernel import rows
from jax_rope._runtime import launch

_WIDE = ("x", "other", "line", "bias", "gain", "mixed", "gathered")  # the arrays that have channels


def run(given: dict[str, jax.Array], wanted: dict[str, Any], flipped: bool, interpret: bool) -> dict[str, jax.Array]:
    """`wanted` holds the type of each result. `op.mixing.Pass` explains the names."""
    n, batch = given["x"].shape[-2], given["x"].ndim - 2
    ins = {name: rows.in_runs(array) if name in _WIDE else array for name, array in given.items()}
    width, dots = ins["x"].shape[-1], [name for name in wanted if name not in _WIDE]
    span = math.gcd(width, config.STREAMS)
    per_vector = 16 // max(array.dtype.itemsize for name, array in ins.items() if name in _WIDE[:3])
    lanes = min(tiling.WARP, span // per_vector)
    tile = rows.tile(block := tiling.THREADS // lanes, span, per_vector, lanes, interpret)
    ins = {name: x if name in ("bias", "gain") else rows.flat(x, x.ndim - batch, block) for name, x in ins.items()}
    tokens = len(ins["x"])
    grid = -(-tokens // block), width // span
    if "line" in ins:
        ins["line"] = ins["line"][:, None]

    def mhc_streams(number: Any, refs: dict[str, Any], *results: Any) -> None:
        outs, (row, part) = dict(zip(wanted, results, strict=True)), indexing.indices(number, grid)
        at, channels = indexing.span(row, block, tokens), jax.ds(part * span, span)

        def load(name: str, count: int) -> list[jax.Array]:
            windows = (refs[name].at[at, jax.ds(j, 1), channels] for j in range(count if name in refs else 0))
            return [tile.load(window).astype(jnp.float32) for window in windows]

        def number_at(name: str, *index: int) -> jax.Array:
            return tile.load_along(refs[name].at[(at, *index)], 0).astype(jnp.float32)

        xs, others, lines = load("x", n), load("other", n), load("line", 1)
        if "bias" in refs:
            lines = [lines[0] + tile.load_along(refs["bias"].at[channels], 2).astype(jnp.float32)]
        if "gain" in refs:
            lines = [lines[0] * tile.load_along(refs["gain"].at[channels], 2).astype(jnp.float32)]
        gathered = [weighted((number_at("gather", j) for j in range(n)), xs)] if "gather" in refs else []
        found: dict[str, list[jax.Array]] = {name: gathered if name == "gathered" else [] for name in outs}
        for i in range(n if "mixed" in outs else 0):
            terms = [
                (number_at("matrix", *((i, j) if flipped else (j, i))), xs[j]) for j in range(n * ("matrix" in refs))
            ]
            terms += [(number_at("spread", i), lines[0])] if "spread" in refs else []
            found["mixed"].append(weighted(*zip(*terms, strict=True)))
        factors = {
            "line_dots": (xs, lines),
            "other_dots": (others, xs) if flipped else (xs, others),
            "gathered_dots": (xs + gathered, gathered),
        }
        for name in dots:
            firsts, seconds = factors[name]
            found[name] = [(first * second).sum(2) for first in firsts for second in seconds]
        for name, values in found.items():
            for j, value in enumerate(values):
                if name in dots:
                    tile.store(outs[name].at[part, at, jax.ds(j, 1)], value, (0, 1))
                else:
                    tile.store(outs[name].at[at, jax.ds(j, 1), channels], value.astype(outs[name].dtype))

    counts = {"mixed": n, "gathered": 1, "line_dots": n, "other_dots": n * n, "gathered_dots": n + 1}
    types = [
        ((grid[1], tokens, counts[name]) if name in dots else (tokens, counts[name], width), out.dtype)
        for name, out in wanted.items()
    ]
    results = dict(zip(wanted, launch.run(mhc_streams, (ins,), types, math.prod(grid), interpret), strict=True))
    results |= {name: results[name].sum(0).reshape(tokens, *wanted[name].shape[batch:]) for name in dots}
    results |= {name: results[name][:, 0] for name in wanted if name == "gathered"}
    return {name: rows.restored(results[name], out.shape, out.ndim - batch) for name, out in wanted.items()}
