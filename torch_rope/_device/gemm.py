"""A persistent matrix product for Hopper, whose tiles are finished by warps of their own.

Two warp groups multiply, each for half of a tile's tokens. They round the tile, leave it in a tray in shared memory,
and go on to the next, so the tensor cores never wait for what the third group does with it.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from shared_specs._ops import gemm as gemm_rules
from torch_rope._device import columns
from torch_rope._device.gluon import async_load, barrier, reinterpret
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Described, Plan
from torch_rope._runtime.op import Tensors

ROWS, COLUMNS = gl.constexpr(gemm_rules.ROWS), gl.constexpr(gemm_rules.COLUMNS)
_HALF = gl.constexpr(gemm_rules.ROWS // 2)  # the tokens of one multiplying group
_DEPTH = gl.constexpr(64)  # the columns of x in a stage
_STAGES = gl.constexpr(gemm_rules.STAGES)
_REGISTERS = gl.constexpr(168)  # A product 256 wide needs 154 from the start, which leaves no room for a fourth group.
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, gemm_rules.COLUMNS, 16]))


@dataclass(frozen=True)
class Schedule:
    piece: int  # The tray holds a tile in pieces of so many columns,
    chunk: int  # which the finishing warps take by so many tokens.
    band: int  # Tiles go down a band of so many before they go across, so that its tokens stay in L2.
    has_loader: bool  # whether a warp of the third group loads. Otherwise all four finish, and the second group loads.


@dataclass(frozen=True)
class _Shape:
    depth: int
    firsts: tuple[int, ...]  # the product's first column from each weight
    columns: int
    schedule: Schedule


class Place(NamedTuple):
    """Of a tile."""

    run: gl.tensor
    first: gl.tensor  # token, within the run
    column: gl.tensor


class _Ring(NamedTuple):
    """The stages of the operands, with a barrier for each that is loaded, and one for each that is free again."""

    lefts: gl.shared_memory_descriptor
    rights: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class _Tray(NamedTuple):
    pieces: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class _Cursor(NamedTuple):
    """What to load next."""

    step: gl.tensor  # counted over all of a program's tiles
    tile: gl.tensor
    done: gl.tensor  # columns of x
    row: gl.tensor
    column: gl.tensor


@gluon.jit
def _tiles(extent: gl.tuple, SHAPE: gl.constexpr) -> gl.tensor:
    runs, length = extent
    return runs * gl.cdiv(length, ROWS) * ((SHAPE.columns + COLUMNS - 1) // COLUMNS)


@gluon.jit
def _place(tile: gl.tensor, extent: gl.tuple, SHAPE: gl.constexpr) -> Place:
    BAND: gl.constexpr = SHAPE.schedule.band
    IN_BAND: gl.constexpr = BAND * ((SHAPE.columns + COLUMNS - 1) // COLUMNS)
    runs, length = extent
    per_run = gl.cdiv(length, ROWS)
    top, within = tile // IN_BAND * BAND, tile % IN_BAND
    height = gl.maximum(gl.minimum(runs * per_run - top, BAND), 1)  # A cursor ends past the last tile.
    row = top + within % height
    return Place(row // per_run, row % per_run * ROWS, within // height * COLUMNS)


@gluon.jit
def _cursor(step: gl.tensor, tile: gl.tensor, extent: gl.tuple, SHAPE: gl.constexpr) -> _Cursor:
    """At the start of a tile."""
    place = _place(tile, extent, SHAPE)
    return _Cursor(step, tile, gl.to_tensor(0), place.run * extent[1] + place.first, place.column)


@gluon.jit
def _load_stage(at: _Cursor, operands: gl.tuple, ring: _Ring, extent: gl.tuple, SHAPE: gl.constexpr) -> _Cursor:
    """Waits for a free stage, and starts to fill it. Returns the next cursor."""
    x, weights = operands
    BOX: gl.constexpr = weights[0].block_shape[0]
    if at.tile < _tiles(extent, SHAPE):
        stage = at.step % _STAGES
        loaded = ring.loaded.index(stage)
        mbarrier.wait(ring.free.index(stage), at.step // _STAGES & 1 ^ 1)
        mbarrier.expect(loaded, (ROWS + COLUMNS) * _DEPTH * 2)
        boxes = reinterpret(ring.rights, x.dtype, [_STAGES * COLUMNS // BOX, BOX, _DEPTH], _OPERAND)
        for box in gl.static_range(COLUMNS // BOX):
            target = boxes.index(stage * (COLUMNS // BOX) + box)
            _load_weight(weights, at.column + box * BOX, at.done, loaded, target, len(weights) - 1, SHAPE)
        whole = reinterpret(ring.lefts, x.dtype, [_STAGES, ROWS, _DEPTH], _OPERAND)
        async_load(x, [at.row, at.done], loaded, whole.index(stage))
        if at.done + _DEPTH < SHAPE.depth:
            at = _Cursor(at.step + 1, at.tile, at.done + _DEPTH, at.row, at.column)
        else:
            at = _cursor(at.step + 1, at.tile + gl.num_programs(0), extent, SHAPE)
    return at


@gluon.jit
def _load_weight(
    weights: gl.tuple,
    column: gl.tensor,
    done: gl.tensor,
    loaded: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    LAST: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """From whichever of the weights up to `LAST` holds this column of the product."""
    if LAST == 0 or column >= SHAPE.firsts[LAST]:
        async_load(weights[LAST], [column - SHAPE.firsts[LAST], done], loaded, target)
    else:
        _load_weight(weights, column, done, loaded, target, LAST - 1, SHAPE)


@gluon.jit
def _load(operands: gl.tuple, ring: _Ring, extent: gl.tuple, SHAPE: gl.constexpr) -> None:
    at = _cursor(gl.to_tensor(0), gl.program_id(0), extent, SHAPE)
    while at.tile < _tiles(extent, SHAPE):
        at = _load_stage(at, operands, ring, extent, SHAPE)


@gluon.jit
def _bias(biases: gl.tuple, first: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    column = first + gl.arange(0, COLUMNS, gl.SliceLayout(0, _SUMS))
    bias = gl.zeros([COLUMNS], gl.float32, gl.SliceLayout(0, _SUMS))
    for at in gl.static_range(len(biases)):
        end = SHAPE.firsts[at + 1] if at + 1 < len(biases) else SHAPE.columns
        is_own = (column >= SHAPE.firsts[at]) & (column < end)
        bias += gl.load(biases[at] + column - SHAPE.firsts[at], is_own, other=0).to(gl.float32)
    return bias[None, :].broadcast_to(_HALF, COLUMNS)


@gluon.jit
def _multiply(
    operands: gl.tuple,
    biases: gl.tuple,
    ring: _Ring,
    tray: _Tray,
    extent: gl.tuple,
    GROUP: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    LOADS: gl.constexpr = GROUP == 1 and not SHAPE.schedule.has_loader
    PIECES: gl.constexpr = tray.pieces.shape[0]
    ahead = _cursor(gl.to_tensor(0), gl.program_id(0), extent, SHAPE)
    for _ in range(_STAGES if LOADS else 0):
        ahead = _load_stage(ahead, operands, ring, extent, SHAPE)
    step, turn = 0, 0
    product = gl.zeros([_HALF, COLUMNS], gl.float32, _SUMS)  # A tile's first step ignores it, unless it is the bias.
    for tile in range(gl.program_id(0), _tiles(extent, SHAPE), gl.num_programs(0)):
        if len(biases) > 0:
            product = _bias(biases, _place(tile, extent, SHAPE).column, SHAPE)
        total = hopper.warpgroup_mma_init(product)
        for done in range(0, SHAPE.depth, _DEPTH):
            stage = step % _STAGES
            mbarrier.wait(ring.loaded.index(stage), step // _STAGES & 1)
            left, right = ring.lefts.index(2 * stage + GROUP), ring.rights.index(stage).permute([1, 0])
            total = hopper.warpgroup_mma(left, right, total, use_acc=len(biases) > 0 or done > 0, is_async=True)
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))  # The step before has ended.
            mbarrier.arrive(ring.free.index((step + _STAGES - 1) % _STAGES), pred=done > 0)
            if LOADS and done > 0:
                ahead = _load_stage(ahead, operands, ring, extent, SHAPE)
            step += 1
        product = hopper.warpgroup_mma_wait(0, [total])
        mbarrier.arrive(ring.free.index((step + _STAGES - 1) % _STAGES))
        if LOADS:
            ahead = _load_stage(ahead, operands, ring, extent, SHAPE)

        mbarrier.wait(tray.empty.index(0), turn ^ 1)
        pieces = columns.cut(product.to(tray.pieces.dtype), PIECES)
        for at in gl.static_range(PIECES):
            tray.pieces.index(at).slice(GROUP * _HALF, _HALF).store(pieces[at])
        barrier()
        mbarrier.arrive(tray.full.index(0))
        turn ^= 1


@gluon.jit
def _finish(
    tray: _Tray,
    extent: gl.tuple,
    arguments: gl.tuple,
    FINISH: gl.constexpr,
    SETTINGS: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    PIECE: gl.constexpr = SHAPE.schedule.piece
    CHUNK: gl.constexpr = SHAPE.schedule.chunk
    chunks = reinterpret(
        tray.pieces, tray.pieces.dtype, [COLUMNS // PIECE * ROWS // CHUNK, CHUNK, PIECE], tray.pieces.layout
    )
    turn = 0
    for tile in range(gl.program_id(0), _tiles(extent, SHAPE), gl.num_programs(0)):
        place = _place(tile, extent, SHAPE)
        mbarrier.wait(tray.full.index(0), turn)
        FINISH(chunks, place, arguments, SETTINGS)
        barrier()
        mbarrier.arrive(tray.empty.index(0))
        turn ^= 1


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def product(
    operands: gl.tuple,
    biases: gl.tuple,
    extent: gl.tuple,
    arguments: gl.tuple,
    FINISH: gl.constexpr,
    SETTINGS: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """`x @ weight.T + bias`, where `operands` are x and the weights. `extent` counts the runs, and the tokens of one.

    Each tile goes to `FINISH(chunks, its Place, arguments, SETTINGS)`, as all the chunks of each piece in turn.
    No tile spans two runs, so a run's last tile ends in tokens that are to be ignored.
    """
    DTYPE: gl.constexpr = operands[0].dtype
    PIECE: gl.constexpr = SHAPE.schedule.piece
    ring = _Ring(
        gl.allocate_shared_memory(DTYPE, [2 * _STAGES, _HALF, _DEPTH], _OPERAND),
        gl.allocate_shared_memory(DTYPE, [_STAGES, COLUMNS, _DEPTH], _OPERAND),
        _barriers(_STAGES, 1),
        _barriers(_STAGES, 2),
    )
    BY_ROWS: gl.constexpr = gl.SwizzledSharedLayout(8, max(64 // PIECE, 1), min(PIECE // 8, 8), [1, 0])
    pieces = gl.allocate_shared_memory(DTYPE, [COLUMNS // PIECE, ROWS, PIECE], BY_ROWS)
    tray = _Tray(pieces, _barriers(1, 2), _barriers(1, 1))
    hopper.fence_async_shared()
    if SHAPE.schedule.has_loader:
        gl.warp_specialize(
            [
                (_multiply, (operands, biases, ring, tray, extent, gl.constexpr(0), SHAPE)),
                (_multiply, (operands, biases, ring, tray, extent, gl.constexpr(1), SHAPE)),
                (_finish, (tray, extent, arguments, FINISH, SETTINGS, SHAPE)),
                (_load, (operands, ring, extent, SHAPE)),
            ],
            [4, 2, 1],
            [_REGISTERS, _REGISTERS, _REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (operands, biases, ring, tray, extent, gl.constexpr(0), SHAPE)),
                (_multiply, (operands, biases, ring, tray, extent, gl.constexpr(1), SHAPE)),
                (_finish, (tray, extent, arguments, FINISH, SETTINGS, SHAPE)),
            ],
            [4, 4],
            [_REGISTERS, _REGISTERS],
        )


def arguments(plan: Plan, x: torch.Tensor, weights: Tensors, runs: int, schedule: Schedule) -> dict[str, Any]:
    """For `Plan.launch`. x has its tokens in the order in which they are counted."""
    *firsts, total = itertools.accumulate(map(len, weights), initial=0)
    box = math.gcd(COLUMNS.value, *firsts)  # No load spans two weights.
    length = x.shape[:-1].numel() // runs
    tiles = runs * triton.cdiv(length, ROWS.value) * triton.cdiv(total, COLUMNS.value)
    described = [_described(plan, each, box) for each in weights]
    return {
        "programs": min(tiles, backends.processors(plan.device)),
        "x": _described(plan, x, ROWS.value),
        **dict(itertools.zip_longest(("weight", "second_weight", "third_weight"), described)),
        "runs": runs,
        "length": length,
        "SHAPE": _Shape(x.shape[-1], tuple(firsts), total, schedule),
        "num_warps": 4,
        "maxnreg": _REGISTERS.value,
    }


def _described(plan: Plan, tensor: torch.Tensor, rows: int) -> Described:
    """As a matrix. That is a copy if the tensor memory accelerator cannot follow the tensor's strides."""
    is_matrix = tensor.ndim == 2 or 1 in tensor.shape[:2] or tensor.stride(0) == tensor.stride(1) * tensor.shape[1]
    matrix = (tensor if is_matrix else plan.copy(tensor)).flatten(0, -2)
    row_bytes = matrix.stride(0) * matrix.itemsize
    if matrix.stride(1) != 1 or not row_bytes or row_bytes % 16 or not plan.is_aligned(matrix):
        matrix = plan.copy(matrix)
    return Described(matrix, lambda it: TensorDescriptor.from_tensor(it, [rows, _DEPTH.value], _OPERAND.value))
