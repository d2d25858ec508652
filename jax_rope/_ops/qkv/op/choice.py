"""Which Ops a call takes. Arrays end in `[groups, a group's heads, width]`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.heads.op import Finish, Unfinished
from jax_rope._ops.qkv.op.project import Factors, Project, multiplied
from jax_rope._ops.qkv.op.split import Packed, Split, as_heads, counts, cut
from jax_rope._ops.rotate.op import Rotate, Unrotated
from jax_rope._runtime import dispatch, products, sharding
from jax_rope._runtime.op import labels_of
from jax_rope._runtime.sources import Sources
from shared_specs import _members
from shared_specs._ops import packing as packing_rules


def split(op: Split, given: Packed, backend: str) -> list[jax.Array]:
    *tokens, groups, _, width = given.packed.shape
    is_across = _members.across_heads(op.members)
    # The kernel's blocks are then whole tokens, in which it can only copy the members after q and k.
    has_more = len(op.members) > 3 or any(each.unit == 1 or each.has_steps for each in op.members[2:])
    is_shared = any(packing_rules.shares_heads(op.members, at) for at in range(len(op.members)))
    if not any(member.has_steps for member in op.members) or (is_across and (has_more or is_shared)):
        return _finished(op, backend, given.weights, given.sources, cut(op.members, given.packed))
    if not is_across or groups == 1:
        return dispatch.call(op, given, backend)
    # That norm needs its heads side by side, as one group.
    packed = jnp.concatenate(list(map(as_heads, cut(op.members, given.packed))), -2)[..., None, :, :]
    members = packing_rules.packed_members(op.members, [groups * count for count in counts(op.members)], width)
    outs = dispatch.call(dataclasses.replace(op, members=members), given._replace(packed=packed), backend)
    return [out.reshape(*tokens, groups, count, width) for out, count in zip(outs, counts(op.members), strict=True)]


def project(op: Project, given: Factors, backend: str, may_fuse: bool) -> list[jax.Array]:
    training = dataclasses.replace(op, keeps=any(member.needs_source for member in op.members))

    def in_two_ops(given: Factors, kept: Sequence[jax.Array] = ()) -> list[jax.Array]:
        found = multiplied(given)
        for at, product in zip(training.kept(given), kept, strict=False):
            found[at] = dispatch.attached(product, found[at])
        if len(found) == 1:
            return split(
                Split(op.rotation, op.layout, op.members), Packed(found[0], given.gains, given.sources), backend
            )
        return _finished(op, backend, given.gains, given.sources, found)

    def local(given: Factors) -> list[jax.Array]:
        channels = sum(math.prod(each.shape[:-1]) for each in given.weights)
        if may_fuse and products.fuses(op, given, channels, backend):
            return products.fused(op, training, in_two_ops, backend, given)
        return in_two_ops(given)

    return sharding.on_typed_shards(local, given, *labels_of(op, given))


def _finished(
    op: Project | Split, backend: str, gains: Sequence[Any], sources: Sources, found: Sequence[jax.Array]
) -> list[jax.Array]:
    """From an array for each member. Those that take the same steps share a launch."""
    outs = list(found)
    for steps in dict.fromkeys(member.steps for member in op.members if member.has_steps):
        alike = [at for at, member in enumerate(op.members) if member.steps == steps]
        xs = tuple(as_heads(found[at]) for at in alike)
        if steps.at_most_rotates:
            finished = dispatch.call(Rotate(op.rotation), Unrotated(xs, sources._replace(factor=None)), backend)
        else:
            unfinished = Unfinished(xs, tuple(gains[at] for at in alike), sources)
            finished = dispatch.call(Finish(op.rotation, op.layout, steps), unfinished, backend)
        for at, out in zip(alike, finished, strict=True):
            outs[at] = out.reshape(found[at].shape)
    return outs
