"""One launch each way between a packed array and its members, with a job for each."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_rope._device import copying, jobs
from jax_rope._device.angles import Angles
from jax_rope._device.jobs import Job
from jax_rope._device.tiling import Tuning, choose_tiling, whole_tokens
from jax_rope._ops.heads.kernel import Passes
from jax_rope._ops.rotate import kernel as rotate
from jax_rope._runtime.slices import Heads, Sliced
from shared_specs import _members
from shared_specs._members import Member, Members

COPY = Tuning(block_bytes=8192)


def _heads(grouped: jax.Array) -> jax.Array:
    return jax.lax.collapse(grouped, -3, -1)


def _copy(member: Member, x: Heads, angles: Angles, members: Members, interpret: bool) -> Job:
    """Its dimensions are merged as those of the other `members` are, so that all can write to one array."""
    tokens = angles.sources.token_shape
    if _members.across_heads(members):
        return copying.job(x, whole_tokens(x.shape, tokens, len(x.shape) - 2), interpret)
    return copying.job(x, choose_tiling(x.shape, tokens, x.dtype.itemsize, False, COPY, member.window), interpret)


def forward(
    members: Members, packed: jax.Array, weights: Sequence[Any], angles: Angles, layout: str, interpret: bool
) -> list[jax.Array]:
    def job(member: Any, weight: Any) -> Job:
        x = Sliced(_heads(packed), member.window)
        if not member.at_most_rotates:
            return Passes(member, x, weight, angles, layout, interpret, backward=False).forward()
        return rotate.job(x, angles, interpret) if member.rotates else _copy(member, x, angles, members, interpret)

    outs = jobs.run("rope_split_qkv", list(map(job, members, weights)), True, interpret)
    return [out.reshape(*packed.shape[:-2], -1, packed.shape[-1]) for (out,) in outs]


def backward(
    members: Sequence[Any],
    grads: Sequence[jax.Array],
    packed: Any,
    weights: Sequence[Any],
    angles: Angles,
    layout: str,
    interpret: bool,
) -> tuple[jax.Array, tuple[Any, ...]]:
    """`angles` are transposed."""
    work, passes = [], {}
    for at, (member, grad) in enumerate(zip(members, map(_heads, grads), strict=True)):
        if not member.at_most_rotates:
            x = Sliced(_heads(packed), member.window)
            passes[at] = Passes(member, x, weights[at], angles, layout, interpret, backward=True)
            work.append(passes[at].backward(grad))
        elif member.rotates:
            work.append(rotate.job(grad, angles, interpret, member.window))
        else:
            work.append(_copy(member, grad, angles, tuple(members), interpret))
    # The programs of `Passes` are long. If v's copies follow them, they fill the GPU as those end.
    outs = jobs.run("rope_split_qkv_backward", work, not passes, interpret, [member.window for member in members])
    weight_grads = [passes[at].weight_gradient(*out[1:]) if at in passes else None for at, out in enumerate(outs)]
    return outs[0][0].reshape(*grads[0].shape[:-2], -1, grads[0].shape[-1]), tuple(weight_grads)
