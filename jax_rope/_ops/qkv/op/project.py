"""The QKV product and its split as one Op. It has no derivative of its own: `choice` lends it that of those two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles
from jax_rope._ops.qkv.op.split import Packed, Split
from jax_rope._runtime import products
from jax_rope._runtime.op import Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import packing as packing_rules
from shared_specs._rotation import Rotation


class Factors(NamedTuple):
    x: jax.Array
    weights: tuple[jax.Array, ...]  # one or three, as `[groups, a group's heads, width, depth]`
    biases: tuple[jax.Array | None, ...]
    gains: tuple[jax.Array | None, ...]
    sources: Sources


def multiplied(given: Factors) -> list[jax.Array]:
    found = [jnp.tensordot(given.x, weight, (-1, -1)) for weight in given.weights]
    pairs = zip(found, given.biases, strict=True)
    return [each if bias is None else each + jnp.expand_dims(bias, range(each.ndim - 3)) for each, bias in pairs]


def _side_by_side(biases: Sequence[jax.Array | None], weights: Sequence[jax.Array]) -> jax.Array | None:
    if all(bias is None for bias in biases):
        return None
    pairs = zip(biases, weights, strict=True)
    return jnp.concatenate([jnp.zeros(len(each), each.dtype) if bias is None else bias.ravel() for bias, each in pairs])


@dataclass(frozen=True)
class Project(Op):
    """Its results are those of `Split`, and then the products that are `kept`."""

    rotation: Rotation
    layout: str  # with the heads last
    members: Members
    keeps: bool = False

    def kept(self, given: Factors) -> list[int]:
        """The weights whose products a backward pass will need. Members that need none are undefined in them."""
        needed = [at for at, member in enumerate(self.members) if self.keeps and member.needs_source]
        return [0] if needed and len(given.weights) == 1 else needed

    def portable(self, given: Factors) -> list[jax.Array]:
        products = multiplied(given)
        packed = Packed(jnp.concatenate(products, -2), given.gains, given.sources)
        outs = Split(self.rotation, self.layout, self.members).portable(packed)
        return outs + [products[at] for at in self.kept(given)]

    def kernel(self, given: Factors, interpret: bool) -> list[jax.Array]:
        from jax_rope._ops.product import kernel

        weights, members = [each.reshape(-1, each.shape[-1]) for each in given.weights], self.members
        if len(weights) > 1:
            width: Any = members[0].width
            members = packing_rules.packed_members(members, [len(each) // width for each in weights], width)
        angles = Angles.of(self.rotation, given.sources)
        bias = _side_by_side(given.biases, weights)
        outs = kernel.project(members, given.x, weights, bias, given.gains, angles, self.kept(given), interpret)
        return [out.reshape(like.shape) for out, like in zip(outs, jax.eval_shape(self.portable, given), strict=True)]

    def obstacle(self, given: Any) -> Obstacle | None:
        return products.obstacle(given.x, self.members, self.rotation)

    def labels(self, given: Factors) -> Labels:
        dims = self.layout.replace("d", "..")
        labels = {
            "x": self.layout.replace("hd", "."),
            "weights": ["h..."] * len(given.weights),
            "biases": ["h.."] * len(given.weights),
            "gains": ["."] * len(self.members),
            "sources": given.sources.labels(dims),
        }
        return labels, [dims] * (len(self.members) + len(self.kept(given)))
