"""Device functions that Triton's interpreter or compiler needs done another way."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def cos_sin(angle: tl.tensor) -> tl.tuple:
    """The hardware's cos and sin, which err by under 7e-7 within one turn of zero and degrade beyond it."""
    if _INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    return cos, sin


def _interpreted_float8(value: Any, dtype: Any, is_narrowed: bool) -> Any:
    """The interpreter's own casts round wrongly, and know neither NaN nor saturation."""
    data = torch.from_numpy(np.array(value.handle.data))
    narrow = torch.float8_e4m3fn if (dtype if is_narrowed else value.dtype) == tl.float8e4nv else torch.float8_e5m2
    if is_narrowed:  # A GPU's NaN has no sign.
        limit = torch.finfo(narrow).max
        found = data.clamp(-limit, limit).to(narrow).view(torch.uint8).masked_fill(data.isnan(), 0x7F)
    else:
        found = data.view(narrow).float()
    return tl.tensor(type(value.handle)(found.numpy(), dtype), tl.block_type(dtype, value.type.shape))


@triton.jit
def _compiled_float8(value: tl.tensor, dtype: tl.constexpr, is_narrowed: tl.constexpr) -> tl.tensor:
    return value.to(dtype)


_float8 = _interpreted_float8 if INTERPRETED else _compiled_float8


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest `dtype`, which saturates if it has 8 bits. The interpreter would truncate."""
    if dtype.is_fp8():
        result = _float8(value, dtype, True)
    elif _INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To float32. The interpreter gets subnormal bfloat16 numbers wrong."""
    if value.dtype.is_fp8():
        result = _float8(value, tl.float32, False)
    elif _INTERPRETED and value.dtype == tl.bfloat16:
        result = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = value.to(tl.float32)
    return result


@triton.jit
def term(a: tl.tensor, b: tl.tensor, ALONE: tl.constexpr = True) -> tl.tensor:
    """`a * b` in float32, for a sum of which a thread may hold one term `ALONE`.

    The compiler would fuse each lane's own product into its first addition, and round only its partner's. The lanes'
    sums would then differ in the last bit, and race when they are written to one place.
    """
    if _INTERPRETED or not ALONE:
        product = a * b
    else:
        product = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    return product


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_magnitude(value: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The bits of the largest float32 magnitude along an axis, or of a NaN. The interpreter reduces slowly."""
    if _INTERPRETED:
        bits = tl.max(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS)
    else:
        bits = tl.reduce(tl.abs(value), AXIS, _larger).to(tl.int32, bitcast=True)
    return bits


@triton.jit
def divide(value: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Rounded correctly wherever 8 bits can tell. The exact instruction branches, and is several times as long."""
    if _INTERPRETED:
        result = value / by
    else:
        inverse = tl.div_rn(tl.full(by.shape, 1, tl.float32), by)
        guess = value * inverse
        # The remainder of an infinite guess is NaN. In this order of signs, -0 stays -0.
        result = tl.where(
            tl.abs(guess) < 65536.0, tl.fma(tl.fma(guess, by, value * -1.0), inverse * -1.0, guess), guess
        )
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The interpreter would multiply the bits of bfloat16 numbers."""
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def prefetch(at: tl.tensor) -> None:
    """Brings the lines at these addresses into the L2 cache."""
    if not _INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def narrow_once(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`narrow`, for a value that is also widened again and multiplied on tensor cores.

    The compiler would round its numbers one by one, and work it out a second time in the layout of the product.
    """
    if _INTERPRETED or dtype != tl.bfloat16:
        result = narrow(value, dtype)
    else:
        result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [value], tl.bfloat16, False, 2)
    return result


def _interpreted_bound(value: Any) -> int:
    return int(value.handle.data.item())


@triton.jit
def _compiled_bound(value: tl.tensor) -> tl.tensor:
    return value


# A scalar as an argument of `range`, which the interpreter cannot convert with NumPy 2.5.
bound = _interpreted_bound if INTERPRETED else _compiled_bound
