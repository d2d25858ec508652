"""MXFP8 quantisation: device functions, and a kernel that does nothing else."""

import triton
import triton.language as tl

from shared_specs._ops import mxfp8 as mxfp8_rules
from torch_rope._device import intrinsics
from torch_rope._runtime.launch import Launcher, Tensors

BLOCK = tl.constexpr(mxfp8_rules.BLOCK)
_CARRY, _SHIFT, _LAST_AT_ZERO = map(tl.constexpr, (mxfp8_rules.CARRY, mxfp8_rules.SHIFT, mxfp8_rules.LAST_AT_ZERO))
_INFINITY, _INFINITE_SCALE, _NAN_SCALE = map(
    tl.constexpr, (mxfp8_rules.INFINITY, mxfp8_rules.INFINITE_SCALE, mxfp8_rules.NAN_SCALE)
)


@triton.jit
def _quantize(blocks: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    bits = intrinsics.largest_magnitude(blocks, AXIS)
    scale = tl.where(bits <= _LAST_AT_ZERO, 0, ((bits + _CARRY) >> 23) - _SHIFT)
    # The bits of 2**(127 - scale), which for an infinite block is subnormal.
    inverse = tl.where(bits < _INFINITY, (254 - scale) << 23, tl.where(bits == _INFINITY, 1 << 22, bits))
    scale = tl.where(bits < _INFINITY, scale, tl.where(bits == _INFINITY, _INFINITE_SCALE, _NAN_SCALE))
    return intrinsics.e4m3(blocks * tl.expand_dims(inverse.to(tl.float32, bitcast=True), AXIS)), scale.to(tl.uint8)


@triton.jit
def by_rows(value: tl.tensor) -> tl.tuple:
    """The bits of the codes of a float32 `[tokens, channels]`, and its scales as `[tokens, channels / 32]`."""
    codes, scales = _quantize(tl.reshape(value, value.shape[0], value.shape[1] // BLOCK, BLOCK), 2)
    return tl.reshape(codes, value.shape), scales


@triton.jit
def by_columns(value: tl.tensor) -> tl.tuple:
    """The same, with scales as `[tokens / 32, channels]`."""
    codes, scales = _quantize(tl.reshape(value, value.shape[0] // BLOCK, BLOCK, value.shape[1]), 1)
    return tl.reshape(codes, value.shape), scales


@triton.jit(do_not_specialize=["tokens"])
def mxfp8_quantize(
    ins: tl.tuple,
    outs: tl.tuple,
    tokens: tl.int64,
    width: tl.int64,
    WHICH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """All tensors are contiguous, as `[any, tokens, width]`."""
    across, down = tl.cdiv(width, CHANNELS), tl.cdiv(tokens, TOKENS)
    column, rest = tl.program_id(0) % across, (tl.program_id(0) // across).to(tl.int64)
    batch, row = rest // down, rest % down
    token = row * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = column * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    at, live = (batch * tokens + token) * width + channel, (token < tokens) & (channel < width)
    value = intrinsics.widen(tl.load(ins[0] + at, live, other=0))
    if WHICH != "columnwise":
        codes, scales = by_rows(value)
        tl.store(outs[0] + at, codes, live)
        block = column * (CHANNELS // BLOCK) + tl.arange(0, CHANNELS // BLOCK)[None, :]
        blocks = width // BLOCK
        tl.store(outs[1] + (batch * tokens + token) * blocks + block, scales, (token < tokens) & (block < blocks))
    if WHICH != "rowwise":
        codes, scales = by_columns(value)
        tl.store(outs[len(outs) - 2] + at, codes, live)
        group, groups = row * (TOKENS // BLOCK) + tl.arange(0, TOKENS // BLOCK)[:, None], tl.cdiv(tokens, BLOCK)
        live_scales = (group < groups) & (channel < width)
        tl.store(outs[len(outs) - 1] + (batch * groups + group) * width + channel, scales, live_scales)


def plan(ins: Tensors, outs: Tensors, sources: Tensors, which: str, axis: int) -> Launcher:
    shape = ins[0].shape
    if which == "rowwise":
        batch, tokens, width, tile = 1, shape.numel() // mxfp8_rules.BLOCK, mxfp8_rules.BLOCK, (128, 32)
    else:
        batch, tokens, width, tile = shape[:axis].numel(), shape[axis], shape[axis + 1 :].numel(), (32, 64)
    programs = batch * triton.cdiv(tokens, tile[0]) * triton.cdiv(width, tile[1])
    return Launcher(
        mxfp8_quantize, programs, (tokens, width, which, *tile), {"num_warps": 4 if which == "rowwise" else 1}
    )
