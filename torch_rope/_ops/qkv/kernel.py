"""The QKV product, with the bias and each member's steps as its epilogue.

A tile holds whole heads, so their member is known only at run time. A branch on it must end before a head's store, or
that overlaps with nothing.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from shared_specs._members import Members
from shared_specs._ops import gemm as gemm_rules
from shared_specs._ops import packing as packing_rules
from shared_specs._rotation import Rotation
from torch_rope._device import angles, columns, gemm, indexing, intrinsics, steps, tiling
from torch_rope._device.angles import Angles, Turn
from torch_rope._device.indexing import Tokens
from torch_rope._runtime.launch import Described, Plan
from torch_rope._runtime.op import Tensors, mapped

_TILE = gemm.Tile(gemm_rules.ROWS, gemm_rules.COLUMNS, stages=4, band=8)
_STORED = tl.constexpr(64)  # columns at once, through shared memory


@dataclasses.dataclass(frozen=True)
class _Branch:
    """The members from `first` to before `end`, which take the same steps with weights of one dtype."""

    first: int
    end: int
    tile: tiling.Tile


@dataclasses.dataclass(frozen=True)
class _Heads:
    """Those of the product's columns. Several weights count as one group, each padded to whole tiles."""

    members: Members
    width: int
    branches: tuple[_Branch, ...]
    bias_lengths: tuple[int, ...]  # for each member
    turn: Turn


@triton.jit
def _choose(options: tl.tuple, member: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """The option of a member that is from `FIRST` to before `END`."""
    chosen = options[FIRST]
    for at in tl.static_range(FIRST + 1, END):
        if member >= at:
            chosen = options[at]
    return chosen


@triton.jit
def _store(out: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, value: tl.tensor) -> None:
    if value.shape[1] > _STORED:
        left, right = columns.halves(value)
        _store(out, row, column, left)
        _store(out, row, column + left.shape[1], right)
    else:
        out.store([row, column], intrinsics.narrow(value, out.dtype))


@triton.jit
def _owner(head: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The member of one of the product's heads, its number among that member's, and the length of its bias."""
    group, within = head // HEADS.members[0].window.total, head % HEADS.members[0].window.total
    member, own, bias_length = 0, 0, 0
    for at in tl.static_range(len(HEADS.members)):
        is_reached = at == 0 or within >= HEADS.members[at].window.first
        member = tl.where(is_reached, at, member)
        own = tl.where(is_reached, group * HEADS.members[at].window.size + within - HEADS.members[at].window.first, own)
        bias_length = tl.where(is_reached, HEADS.bias_lengths[at], bias_length)
    return member, own, bias_length


@triton.jit
def _through_steps(
    value: tl.tensor,
    member: tl.tensor,
    place: tl.tuple,
    by_token: tl.tuple,
    given: tl.tuple,
    AT: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    BRANCH: tl.constexpr = HEADS.branches[AT]
    TILE: tl.constexpr = BRANCH.tile
    TURN: tl.constexpr = HEADS.turn
    _, raws, _, gains = given
    row, column = place
    cos_sin, factor = by_token
    if member >= BRANCH.first and member < BRANCH.end:
        gain: tl.tuple = []
        if gains[BRANCH.first] is not None:  # It arrives while the rest goes on.
            channels = _choose(gains, member, BRANCH.first, BRANCH.end) + tl.arange(0, HEADS.width)
            gain = [tl.load(channels).to(tl.float32)[None, :]]
        if raws[BRANCH.first] is not None:
            _store(_choose(raws, member, BRANCH.first, BRANCH.end), row, column, value)
        value = steps.forward([value], gain, cos_sin, factor, TILE, TURN)[0]
    return value


@triton.jit
def _finish(
    value: tl.tensor, head: tl.tensor, row: tl.tensor, by_token: tl.tuple, given: tl.tuple, HEADS: tl.constexpr
) -> None:
    """`head` is the number of the first head of `value`, among the product's."""
    if value.shape[1] > HEADS.width:
        left, right = columns.halves(value)
        _finish(left, head, row, by_token, given, HEADS)
        _finish(right, head + left.shape[1] // HEADS.width, row, by_token, given, HEADS)
    else:
        outs, _, biases, _ = given
        member, own, bias_length = _owner(head, HEADS)
        if len(biases) > 0:
            channel = (head if len(biases) == 1 else own) * HEADS.width + tl.arange(0, HEADS.width)
            bias = tl.load(_choose(biases, member, 0, len(biases)) + channel, channel < bias_length, other=0)
            value += bias.to(tl.float32)[None, :]
        for at in tl.static_range(len(HEADS.branches)):
            value = _through_steps(value, member, (row, own * HEADS.width), by_token, given, at, HEADS)
        _store(_choose(outs, member, 0, len(outs)), row, own * HEADS.width, value)


@triton.jit
def _epilogue(
    tile: tl.tensor, run: tl.tensor, first: tl.tensor, column: tl.tensor, arguments: tl.tuple, HEADS: tl.constexpr
) -> None:
    TURN: tl.constexpr = HEADS.turn
    given, by, length, inner_size = arguments
    outer, inner, live = indexing.locate(first, length, inner_size, tile.shape[0])
    tokens = Tokens(outer.to(tl.int64), inner.to(tl.int64), live)
    cos_sin = angles.per_token(by, tokens, TURN) if TURN.pairs > 0 else ()
    factor: tl.tensor = ()
    if len(HEADS.branches) > 0:
        QUERY: tl.constexpr = HEADS.branches[0].tile
        factor = angles.factor(by, tokens, QUERY)[:, None]
    _finish(tile, column * (tile.shape[1] // HEADS.width), first, (cos_sin, factor), given, HEADS)


@triton.jit(do_not_specialize=["length", "inner_size"])
def rope_project_qkv(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    k_weight: tl.tensor_descriptor,
    v_weight: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    raw_q: tl.tensor_descriptor,
    raw_k: tl.tensor_descriptor,
    raw_v: tl.tensor_descriptor,
    biases: tl.tuple,
    gains: tl.tuple,
    by: Angles,
    runs: tl.int32,
    length: tl.int32,
    inner_size: tl.int32,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Triton takes no descriptors inside a tuple. Those that a call lacks are None."""
    given = (q, k, v), (raw_q, raw_k, raw_v), biases, gains
    weights = weight if k_weight is None else (weight, k_weight, v_weight)
    gemm.product(x, weights, runs, length, SHAPE, _epilogue, (given, by, length, inner_size), HEADS)


def launch(
    plan: Plan, members: Members, given: Any, outs: Tensors, raws: Sequence[Any], rotation: Rotation, layout: str
) -> None:
    """`given` holds the operands of `Project`. `raws` has a place, or None, for each member before its steps."""
    x = plan.contiguous(given.x).flatten(0, -2)
    product = gemm.Product(plan, x, given.weight, "td", _TILE, by_batch=False)
    walk = indexing.Walk(outs[0], layout)
    width = outs[0].shape[-1]
    if not len(x):
        return
    if len(given.weight) > 1:
        counts = [triton.cdiv(len(each), _TILE.columns) * _TILE.columns // width for each in given.weight]
        members = packing_rules.packed_members(members, counts, width)

    def stored(out: torch.Tensor) -> Described:
        rows = out.movedim(layout.index("h"), -2).view(len(x), -1)
        return Described(rows, lambda it: TensorDescriptor.from_tensor(it, [_TILE.rows, _STORED.value]))

    def named(names: str, values: Sequence[Any]) -> dict[str, Any]:
        return dict(itertools.zip_longest(names.split(), values))

    by, turn = angles.arguments(plan, walk, given.sources, rotation).values()
    lengths = [len(bias) for bias in given.bias] or [0]
    bias_lengths = tuple(lengths * (len(members) // len(lengths)))
    plan.launch(
        rope_project_qkv,
        product.programs,
        **product.arguments | named("weight k_weight v_weight", product.weights),
        **named("q k v raw_q raw_k raw_v", mapped(stored, [*outs, *raws])),
        biases=mapped(plan.contiguous, given.bias),
        gains=mapped(plan.contiguous, given.gain),
        by=by,
        inner_size=walk.inner_size,
        HEADS=_Heads(members, width, _branches(members, given.gain, width), bias_lengths, turn),
    )


def _branches(members: Members, gains: Sequence[Any], width: int) -> tuple[_Branch, ...]:
    kinds = [(member.steps, getattr(gain, "dtype", None)) for member, gain in zip(members, gains, strict=True)]
    branches, first = [], 0
    for (member, _), alike in itertools.groupby(kinds):
        end = first + len(list(alike))
        if member.has_steps:
            branches.append(_Branch(first, end, tiling.Tile(member, heads=1, width=width, in_one_part=True)))
        first = end
    return tuple(branches)
