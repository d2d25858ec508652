"""Each member's steps in one pass, and the backward pass of all of them in another."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from shared_specs import _members
from shared_specs._members import Members
from shared_specs._ops import packing as packing_rules
from shared_specs._rotation import Rotation
from torch_rope._device import angles, indexing, parts, reduce, steps, tiling
from torch_rope._device.angles import Angles
from torch_rope._device.indexing import Strided, Tokens
from torch_rope._device.tiling import Located
from torch_rope._ops.heads import config, packing
from torch_rope._ops.rotate import kernel as rotate_kernel
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors, flatten, mapped

_COPIED_STEPS = tl.constexpr(config.COPIED_STEPS)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_rms_norm(
    xs: tl.tuple,
    weights: tl.tuple,
    outs: tl.tuple,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.int64,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    run, block = indexing.run_and_block(BLOCKS.count)
    for member in tl.static_range(len(BLOCKS.tiles)):
        if indexing.is_of(block, member, BLOCKS):
            at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
            _forward_block(xs[member], weights[member], outs[member], by, block, at, member, BLOCKS, TURN)


@triton.jit
def _forward_block(
    source: Strided,
    weight: tl.tensor,
    target: Strided,
    by: Angles,
    block: tl.tensor,
    at: Tokens,
    MEMBER: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    TILE: tl.constexpr = BLOCKS.tiles[MEMBER]
    head, live = indexing.block_heads(block, at, TILE)
    x = parts.load(indexing.read(source, at, head, TILE), live, TURN.reads_adjacent, TILE, TURN)
    cos_sin = angles.per_head(by, at, TURN, head, live)  # Before the weight, so that a table's load overlaps that of x.
    factor = angles.factor(by, at, TILE)[:, None, None]
    # Each of many parts would wait for its turn in shared memory.
    gain = parts.load_weight(weight, TURN.reads_adjacent, TILE, TURN, BLOCKS.tokens if TILE.kept_parts > 1 else 0)
    x = steps.forward(x, gain, cos_sin, factor, TILE)
    parts.store(indexing.written(target, at, head, TILE), live, x, TURN.writes_adjacent, TILE, TURN)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_rms_norm_backward(
    grads: tl.tuple,
    xs: tl.tuple,
    weights: tl.tuple,
    outs: tl.tuple,
    partials: tl.tuple,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.int64,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """`TURN` is the transposed rotation, so it reads the gradient's pairing and writes that of x.

    A member without steps is copied. Such programs are short, so they come last, and fill the GPU as the others end.
    """
    run, block = indexing.run_and_block(BLOCKS.with_steps)
    runs = tl.cdiv(tokens, BLOCKS.tokens * BLOCKS.steps)
    for member in tl.static_range(len(BLOCKS.tiles)):
        if not BLOCKS.tiles[member].member.has_steps:
            if run >= runs:
                program = tl.program_id(0) - (runs * BLOCKS.with_steps).to(tl.int32)
                _copy_block(grads[member], outs[member], program, tokens, inner_size, member, BLOCKS)
        elif run < runs and indexing.is_of(block, member, BLOCKS):
            heads = grads[member], xs[member], outs[member]
            span = run, tokens, inner_size
            _backward_blocks(
                heads, weights[member], partials[member], by, block, span, member, BLOCKS, TURN, num_stages
            )


@triton.jit
def _copy_block(
    grad: Strided,
    target: Strided,
    program: tl.tensor,
    end: tl.tensor,
    inner_size: tl.tensor,
    MEMBER: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`program` counts from the first that copies."""
    TILE: tl.constexpr = BLOCKS.tiles[MEMBER]
    COPIED: tl.constexpr = BLOCKS.count - BLOCKS.with_steps
    TOKENS: tl.constexpr = _COPIED_STEPS * BLOCKS.tokens
    block = BLOCKS.with_steps + program % COPIED
    if indexing.is_of(block, MEMBER, BLOCKS):
        at = indexing.locate((program // COPIED).to(tl.int64) * TOKENS, end, inner_size, TOKENS)
        head, live = indexing.block_heads(block, at, TILE)
        written = indexing.written(target, at, head, TILE)
        indexing.copy(indexing.heads(grad, at, head), written, live, 0, TILE.kept, min(TILE.block_kept, 1024))


@triton.jit
def _backward_blocks(
    heads: tl.tuple,
    weight: tl.tensor,
    partials: tl.tensor,
    by: Angles,
    block: tl.tensor,
    span: tl.tuple,
    MEMBER: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILE: tl.constexpr = BLOCKS.tiles[MEMBER]
    grads, source, target = heads
    run, end, inner_size = span
    gain = parts.load_weight(weight, TURN.writes_adjacent, TILE, TURN)
    sums = parts.zeros(BLOCKS.tokens, TILE, TURN)
    for step in tl.range(BLOCKS.steps, num_stages=STAGES):
        at = indexing.locate((run * BLOCKS.steps + step) * BLOCKS.tokens, end, inner_size, BLOCKS.tokens)
        head, live = indexing.block_heads(block, at, TILE)
        x: tl.tuple = []
        if TILE.member.needs_source:
            x = parts.load(indexing.read(source, at, head, TILE), live, TURN.writes_adjacent, TILE, TURN)
        grad = parts.load(indexing.heads(grads, at, head), live, TURN.reads_adjacent, TILE, TURN)
        cos_sin, factor = angles.per_head(by, at, TURN, head, live), angles.factor(by, at, TILE)[:, None, None]
        grad, terms = steps.backward(grad, x, gain, cos_sin, factor, TILE)
        parts.store(indexing.written(target, at, head, TILE), live, grad, TURN.writes_adjacent, TILE, TURN)
        if partials is not None:
            sums = steps.plus(sums, terms)
    if partials is not None:
        LENGTH: tl.constexpr = TILE.width * (TILE.heads if TILE.member.across_heads else 1)
        row = run * (TILE.end_block - TILE.first_block) + (block - TILE.first_block)
        row_heads, exists = parts.like_weight(partials + row * LENGTH, TILE)
        parts.store(row_heads, exists, [_total(part, TILE) for part in sums], TURN.writes_adjacent, TILE, TURN)


@triton.jit
def _total(part: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Over all that shares a weight."""
    return tl.sum(part if TILE.member.across_heads else tl.sum(part, 1, keep_dims=True), 0, keep_dims=True)


def forward(plan: Plan, members: Members, given: Any, outs: Tensors, rotation: Rotation, layout: str) -> None:
    """`given` is `Unfinished`. Only the members that take a step have `outs`."""
    xs = _members.with_steps(members, _located(members, given.x, layout))
    given = given._replace(weight=_members.with_steps(members, given.weight))
    members = _members.with_steps(members, members)
    if _members.at_most_rotate(members):
        rotate_kernel.launch_members(
            plan, members, xs, _located(members, outs, layout), given.sources, rotation, layout
        )
        return
    walk = indexing.Walk(xs[0].tensor, layout)
    tuning = config.forward(_members.across_heads(members), rotation.tables > 0)
    blocks = tiling.choose(members, xs, layout, rotation, tuning)
    programs = blocks.runs(walk.tokens) * blocks.count
    plan.launch(rope_rms_norm, programs, outs=walk.over(*outs), **_arguments(plan, walk, blocks, xs, given, rotation))


def backward(
    plan: Plan, members: Members, given: Any, x_grad: Any, weight_grads: Tensors, rotation: Rotation, layout: str
) -> None:
    """A member that shares its heads with an earlier one gets a gradient of its own, which is then added."""
    x_grads = _located(members, x_grad, layout)
    sharing = [at for at in range(len(members)) if packing_rules.shares_heads(members, at)]
    for at in sharing:
        x_grads[at] = Located(plan.scratch(*given.grad[at].shape, dtype=x_grad.dtype))
    _backward(plan, members, given, x_grads, weight_grads, rotation, layout)
    for at in sharing:
        plan.call(torch.Tensor.add_, packing.view(members[at], x_grad, layout), x_grads[at].tensor)


def _backward(
    plan: Plan,
    members: Members,
    given: Any,
    x_grads: Sequence[Located],
    weight_grads: Tensors,
    rotation: Rotation,
    layout: str,
) -> None:
    """Each program sums its own share of a weight's gradient into a row of `partials`, so no order is left open."""
    if _members.at_most_rotate(members):
        grads = _located(members, given.grad, layout)
        rotate_kernel.launch_members(plan, members, grads, x_grads, given.sources, rotation, layout)
        return
    xs = _located(members, given.grad if given.x is None else given.x, layout)
    xs = [Located(grad) if x.tensor is None else x for x, grad in zip(xs, given.grad, strict=True)]  # never read
    walk = indexing.Walk(xs[0].tensor, layout)
    tuning = config.backward(_members.across_heads(members))
    blocks = tiling.between(tiling.choose(members, x_grads, layout, rotation, tuning), xs, x_grads)
    runs = blocks.runs(walk.tokens)
    copying_runs = triton.cdiv(walk.tokens, config.COPIED_STEPS * blocks.tokens)
    partials = tuple(
        None if weight is None else plan.scratch(runs * (tile.end_block - tile.first_block), len(weight))
        for tile, weight in zip(blocks.tiles, given.weight, strict=True)
    )
    plan.launch(
        rope_rms_norm_backward,
        runs * blocks.with_steps + copying_runs * (blocks.count - blocks.with_steps),
        grads=walk.over(*given.grad),
        outs=walk.over(*[each.tensor for each in x_grads]),
        partials=partials,
        num_stages=blocks.stages,
        **_arguments(plan, walk, blocks, xs, given, rotation),
    )
    if weight_grads:
        reduce.add_up(plan, flatten(partials), weight_grads)


def _located(members: Members, x: torch.Tensor | Tensors, layout: str) -> list[Located]:
    """From the packed tensor, or from one for each member."""
    if isinstance(x, torch.Tensor):
        return [Located(packing.as_heads(x, member.unit, layout), member.window) for member in members]
    return [Located(each) for each in x]


def _arguments(
    plan: Plan, walk: indexing.Walk, blocks: tiling.Blocks, xs: Sequence[Located], given: Any, rotation: Rotation
) -> dict[str, Any]:
    return {
        "xs": walk.over(*[x.tensor for x in xs]),
        "weights": mapped(plan.contiguous, given.weight),
        **angles.arguments(plan, walk, given.sources, rotation),
        **walk.counts,
        **blocks.arguments,
    }
