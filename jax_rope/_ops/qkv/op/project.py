"""The QKV product and its split as one Op. It has no derivative of its own: `choice` lends it that of those two."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles
from jax_rope._ops.qkv.op.split import Packed, Split
from jax_rope._runtime import backends
from jax_rope._runtime.op import Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import qkv as qkv_rules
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
        from jax_rope._ops.qkv.kernel import project as kernel

        outs = kernel.project(self.members, given, Angles.of(self.rotation, given.sources), self.kept(given), interpret)
        return [out.reshape(like.shape) for out, like in zip(outs, jax.eval_shape(self.portable, given), strict=True)]

    def obstacle(self, given: Any) -> Obstacle | None:
        if self.rotation.pairing == "half_to_adjacent":
            return Obstacle("the fused projection does not take pairing='half_to_adjacent'", expected=True)
        return qkv_rules.fusion_obstacle(given.x, self.members, self.rotation) or backends.wgmma_obstacle()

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
