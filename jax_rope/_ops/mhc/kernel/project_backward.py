"""One pass that writes the streams' whole gradient, and may take it on through the mixing that made them.

`mhc_operands.ProjectionGradient` explains the names.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rope._device import mma
from jax_rope._device.indexing import indices, span
from jax_rope._device.mma import bfloat16_parts
from jax_rope._device.reduce import weighted, widened
from jax_rope._ops.mhc import config
from jax_rope._ops.mhc.kernel import rows
from jax_rope._ops.mhc.kernel.rows import RUN
from jax_rope._runtime import launch

_WIDE = ("x", "earlier", "branch", "mixed", "line")
_MAPPINGS = ("h_pre", "h_res", "factors", "earlier_res", "earlier_post")


def _operands(given: Any, n: int) -> dict[str, Any]:
    """With one dimension of tokens, and whole runs of channels."""
    width, tokens = given.weight.shape[1] // n, math.prod(given.x.shape[:-2])
    precise = given.x.dtype != jnp.bfloat16  # Otherwise the result's own rounding is as coarse as one part.
    counts = {"x" if given.branch is None else "earlier": n, "mixed": n, "line": 1, "branch": 1}
    arrays = {name: array for name, array in given._asdict().items() if array is not None}
    return {
        **{name: rows.streams(arrays[name], count, width) for name, count in counts.items() if name in arrays},
        **{name: arrays[name].reshape(tokens, -1) for name in _MAPPINGS if name in arrays},
        **({"gain": rows.in_runs(given.gain)} if "gain" in arrays else {}),
        "by_square": given.grad[..., -1].reshape(tokens, 1) * (2 / (n * width)),
        "by_logit": bfloat16_parts(rows.in_runs(given.grad[..., :-1].reshape(tokens, 1, -1)), precise),
        "weights": bfloat16_parts(mma.arranged(rows.by_stream(given.weight, n).T), precise),
    }


def run(given: Any, interpret: bool) -> dict[str, jax.Array]:
    """The gradients, by the names of a `Seam`."""
    shape, dtype = given.x.shape, given.x.dtype
    n = 1 if given.mixed is None else shape[-2]
    operands, tuning = _operands(given, n), config.PROJECT_BACKWARD if given.branch is None else config.SEAM_BACKWARD
    tokens, width = len(operands["by_square"]), given.weight.shape[1] // n
    block, runs, groups = rows.block(tokens, tuning.tokens), -(-width // RUN), -(-len(given.weight) // RUN)
    down, tile = -(-tokens // block), rows.tile(block, RUN, 8, 4, interpret)
    at_once, steps = tuning.steps(runs, down)
    grid = down, runs // (at_once * steps)

    types: dict[str, Any] = {"x": ((tokens, n, runs * RUN), dtype)}
    if given.gain is not None:
        types["gain"] = (down, tile.warps, runs * RUN), jnp.float32
    if given.branch is not None:
        types["branch"] = (tokens, 1, runs * RUN), given.branch.dtype
        types["dots"] = (grid[1], tokens, n * n + n), jnp.float32

    def mhc_project_backward(number: Any, refs: dict[str, Any], *results: Any) -> None:
        outs, (row, part) = dict(zip(types, results, strict=False)), indices(number, grid)
        at, shared = span(row, block, tokens), results[-1]
        lefts = [[rows.load(tile, each, at, group)[0] for each in refs["by_logit"]] for group in range(groups)]
        maps = {name: rows.numbers(tile, refs[name], at) for name in ("by_square", *_MAPPINGS) if name in refs}

        def gradients(run: Any, dots: list[jax.Array]) -> tuple[dict[str, Any], list[jax.Array]]:
            """What one run of channels stores, and `dots` with its share."""
            found: dict[str, Any] = {}
            loaded = {name: rows.load(tile, refs[name], at, run) for name in _WIDE if name in refs}
            blocks = {
                (j, group, which): refs["weights"][which].at[j * runs + run, group]
                for j, group, which in np.ndindex(shared.shape[:3])
            }
            mma.staged(tile, blocks, shared)
            if "branch" in refs:  # Mixing the streams again takes less time than reading them.
                earlier, (branch,) = loaded["earlier"], loaded["branch"]
                xs = rows.mixed(earlier, maps["earlier_res"], branch, maps["earlier_post"])
            else:
                xs = loaded["x"]
            totals = [maps["by_square"][0] * widened(x) for x in xs]
            if "mixed" in refs:
                later, line = list(map(widened, loaded["mixed"])), widened(loaded["line"][0])
                if "gain" in refs:
                    (scale, slope), gathered = maps["factors"], weighted(maps["h_pre"], map(widened, xs))
                    found["gain"] = scale * line * gathered
                    gain = widened(tile.load_along(refs["gain"].at[jax.ds(run * RUN, RUN)], 2))
                    line = scale * line * gain - slope * gathered
                later = rows.flipped(later, maps["h_res"]) if "h_res" in refs else later
                totals = [total + each + h * line for total, each, h in zip(totals, later, maps["h_pre"], strict=True)]
            for j in range(n):
                for group, left in enumerate(lefts):
                    right = [mma.load(tile, shared.at[j, group, which]) for which in range(shared.shape[2])]
                    totals[j] = mma.dot(tile, left, right, totals[j])
            if "branch" not in refs:
                return {**found, "x": totals}, dots
            products = [(widened(each) * total).sum(2) for each in (*earlier, branch) for total in totals]
            found |= {
                "x": rows.flipped(totals, maps["earlier_res"]),
                "branch": [weighted(maps["earlier_post"], totals)],
            }
            return found, [dot + product for dot, product in zip(dots, products, strict=True)]

        def step(index: Any, dots: list[jax.Array]) -> list[jax.Array]:
            first, pieces = (part * steps + index) * at_once, []
            for run in range(at_once):
                found, dots = gradients(first + run, dots)
                pieces.append(found)
            for run, found in enumerate(pieces):
                if "gain" in found:  # The last block repeats some of its neighbour's tokens.
                    own = jnp.where(tile.iota(0) + at.start >= row * block, found.pop("gain"), 0.0)
                    tile.store_column_sums(outs["gain"].at[row, :, jax.ds((first + run) * RUN, RUN)], own)
                for name, values in found.items():
                    rows.store(tile, outs[name], at, first + run, values)
            return dots

        zeros = [tile.zeros().sum(2) for _ in range(n * n + n if "dots" in outs else 0)]
        for index, dot in enumerate(lax.fori_loop(0, steps, step, zeros)):
            tile.store(outs["dots"].at[part, at, jax.ds(index, 1)], dot, (0, 1))

    scratch = [mma.scratch(n, groups, len(operands["weights"]))]
    results = launch.run(
        mhc_project_backward, (operands,), list(types.values()), math.prod(grid), interpret, scratch_types=scratch
    )
    found = dict(zip(types, results, strict=True))
    found["x"] = found["x"][..., :width].reshape(shape)
    if "gain" in found:
        found["gain"] = found["gain"].sum((0, 1))[:width]
    if "branch" in found:
        found["branch"] = found["branch"][..., :width].reshape(given.branch.shape)
        h_res, h_post = jnp.split(found.pop("dots").sum(0), [n * n], -1)
        found |= {"h_res": h_res.reshape(*shape[:-1], n), "h_post": h_post.reshape(shape[:-1])}
    return found
