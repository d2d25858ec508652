"""The QKV product, with the bias and each member's steps as its epilogue."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import gemm, steps
from jax_rope._device.angles import Angles
from shared_specs._members import Window

_BAND = 4  # In a taller one, a program stays in one column for long, and those that have v end early.


def project(
    members: Sequence[Any], given: Any, angles: Angles, kept: Sequence[int], interpret: bool
) -> list[jax.Array]:
    """Each member as `[tokens, channels]`, and then the products of the weights that are `kept`.

    Those hold only the members whose gradient needs them.
    """
    width, depth = members[0].width, given.x.shape[-1]
    weights = [each.reshape(-1, depth) for each in given.weights]
    if len(weights) == 1:
        parts = [gemm.Part(0, each.window.heads(len(weights[0]) // width), each.window) for each in members]
    else:
        parts = [gemm.Part(at, len(each) // width, Window(0, 1, 1)) for at, each in enumerate(weights)]

    def epilogue(at: int, tile: gemm.Finished, biases: Any, gains: Any, angles: Angles, *outs: Any) -> None:
        member, part, values = members[at], parts[at], tile.values
        columns = [part.in_weight(head) * width for head in tile.heads]
        if (bias := biases[part.weight]) is not None:
            added = [tile.fragment.load_along(bias.at[jax.ds(column, width)], 2) for column in columns]
            values = [value + each.astype(jnp.float32) for value, each in zip(values, added, strict=True)]
        if kept and member.needs_source:
            for column, value in zip(columns, values, strict=True):
                tile.store(outs[len(members) + kept.index(part.weight)], column, value)
        gain = None if gains[at] is None else [tile.fragment.load_along(gains[at], 2).astype(jnp.float32)] * len(values)
        factors = [angles.factor([tile.tokens], tile.fragment)] * len(values) if member.has_factor else None
        values = steps.forward(tile, member, values, gain, angles, factors)
        for head, value in zip(tile.heads, values, strict=True):
            tile.store(outs[at], head * width, value)

    x, angles = gemm.padded(given.x, angles)
    channels = [part.heads * width for part in parts] + [len(weights[at]) for at in kept]
    types = [((len(x), count), x.dtype) for count in channels]
    operands = jax.tree.map(jnp.ravel, given.biases), given.gains, angles
    outs = gemm.product("rope_project_qkv", x, weights, parts, width, epilogue, operands, types, _BAND, interpret)
    return [out[: given.x.size // depth] for out in outs]
