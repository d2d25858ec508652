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
from shared_specs._ops import packing as packing_rules

COPY = Tuning(block_bytes=8192)


def _heads(grouped: jax.Array) -> jax.Array:
    return jax.lax.collapse(grouped, -3, -1)


def _sliced(member: Any, packed: Any) -> Sliced:
    """With None for `packed`, it is only a cut."""
    window = member.window
    if window.in_channels:
        return Sliced(
            None if packed is None else packed[..., 0], window, range(window.first, window.first + member.width)
        )
    return Sliced(None if packed is None else _heads(packed), window)


def _only_rotates(member: Any) -> bool:
    """Whether it takes the rotation's own kernel."""
    return bool(member.rotates and member.at_most_rotates and not member.window.in_channels)


def _copy(member: Member, x: Heads, angles: Angles, members: Members, interpret: bool) -> Job:
    """Its dimensions are merged as those of the other `members` are, so that all can write to one array."""
    tokens = angles.sources.token_shape
    if _members.across_heads(members):
        return copying.job(x, whole_tokens(x.shape, tokens, len(x.shape) - 2), interpret)
    return copying.job(x, choose_tiling(x.shape, tokens, x.dtype.itemsize, False, COPY, member.window), interpret)


def forward(
    members: Sequence[Any], packed: jax.Array, weights: Sequence[Any], angles: Angles, layout: str, interpret: bool
) -> list[jax.Array]:
    def job(member: Any, weight: Any) -> Job:
        x = _sliced(member, packed)
        if _only_rotates(member):
            return rotate.job(x, angles, interpret)
        if member.has_steps:
            return Passes(member, x, weight, angles, layout, interpret, backward=False).forward()
        return _copy(member, x, angles, tuple(members), interpret)

    outs = jobs.run("rope_split_qkv", list(map(job, members, weights)), True, interpret)
    return [out.reshape(*packed.shape[:-2], -1, each.width) for each, (out,) in zip(members, outs, strict=True)]


def backward(
    members: Any,
    grads: Sequence[jax.Array],
    packed: Any,
    weights: Sequence[Any],
    angles: Angles,
    layout: str,
    interpret: bool,
) -> tuple[jax.Array, tuple[Any, ...]]:
    """`angles` are transposed. A member that shares its heads gets a gradient of its own, which is then added."""
    work, passes = [], {}
    for at, (member, grad) in enumerate(zip(members, map(_heads, grads), strict=True)):
        if _only_rotates(member):
            work.append(rotate.job(grad, angles, interpret, member.window))
        elif member.has_steps:
            x = _sliced(member, packed) if member.needs_source else grad  # That is never read.
            passes[at] = Passes(member, x, weights[at], angles, layout, interpret, True, member.window)
            work.append(passes[at].backward(grad))
        else:
            work.append(_copy(member, grad, angles, members, interpret))
    sharing = [at for at in range(len(members)) if packing_rules.shares_heads(members, at)]
    targets = [None if at in sharing else _sliced(member, None) for at, member in enumerate(members)]
    # The programs of `Passes` are long. If v's copies follow them, they fill the GPU as those end.
    outs = jobs.run("rope_split_qkv_backward", work, not passes, interpret, targets)
    weight_grads = [passes[at].weight_gradient(*out[1:]) if at in passes else None for at, out in enumerate(outs)]

    packed_grad = outs[0][0].reshape(*grads[0].shape[:-2], -1, members[0].unit)
    for at in sharing:
        own, first = outs[at][0].reshape(*packed_grad.shape[:-2], -1, members[0].unit), members[at].window.first
        summed = packed_grad[..., first : first + own.shape[-2], :] + own
        packed_grad = jax.lax.dynamic_update_slice_in_dim(packed_grad, summed, first, -2 % packed_grad.ndim)
    return packed_grad, tuple(weight_grads)
