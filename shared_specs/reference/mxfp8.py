"""MXFP8. NumPy has no 8-bit floats, so codes are their bits, as uint8."""

from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs import _checks
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK, INFINITE_SCALE, LARGEST_CODE, NAN_CODE, NAN_SCALE

__all__ = ["Mxfp8", "quantize"]

_Bytes = npt.NDArray[np.uint8]

# What each code without a sign stands for: 4 bits of exponent with a bias of 7, and 3 of mantissa.
_EXPONENT, _MANTISSA = np.divmod(np.arange(NAN_CODE), 8)
_MAGNITUDES = np.append(np.ldexp(_MANTISSA + 8.0 * (_EXPONENT > 0), np.maximum(_EXPONENT, 1) - 10), np.nan)


class Mxfp8(mxfp8_rules.Fields):
    """Codes and scales, by rows, by columns or both."""

    def dequantize(self, which: str = "rowwise") -> npt.NDArray[np.float64]:
        codes, scales, axis = self._pick(which)
        if self.scale_layout == "blocked":
            scales = scales[blocked_scales.offsets(codes.shape, self._axis, axis, np.arange)]
        values = np.where(codes & 0x80, -1, 1) * _MAGNITUDES[codes & 0x7F]
        return np.ldexp(values, _spread(scales, axis, codes.shape[axis]) - 127)


def quantize(x: Any, which: str = "rowwise", *, axis: int | None = None, scale_layout: str = "plain") -> Mxfp8:
    """Each block's scale is `2**ceil(log2(largest / 448))`, and a code is the nearest to its value over that."""
    _checks.check_ndarrays(x=x)
    token_axis = mxfp8_rules.check("x", x, which, axis)
    blocked_scales.check_quantize(x, which, axis, token_axis, scale_layout)
    parts: list[_Bytes] = []
    for each in mxfp8_rules.block_axes(which, x.ndim, token_axis):
        with np.errstate(invalid="ignore", divide="ignore"):
            codes, scales = _along(x.astype(np.float32), each)
        parts += codes, _blocked(scales, x.shape, token_axis, each) if scale_layout == "blocked" else scales
    return Mxfp8(*mxfp8_rules.fields(which, parts), token_axis, scale_layout=scale_layout)


def _blocked(scales: _Bytes, shape: tuple[int, ...], token_axis: int, block_axis: int) -> _Bytes:
    out = np.zeros(blocked_scales.size(*blocked_scales.grid(shape, token_axis, block_axis)), np.uint8)
    out[blocked_scales.offsets(shape, token_axis, block_axis, np.arange)] = scales
    return out


def _spread(scales: _Bytes, axis: int, size: int) -> npt.NDArray[np.int32]:
    return np.take(scales, np.arange(size) // BLOCK, axis).astype(np.int32)


def _along(x: npt.NDArray[np.float32], axis: int) -> tuple[_Bytes, _Bytes]:
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], BLOCK), axis)
    exponents = np.ceil(np.log2((largest * np.float32(1 / LARGEST_CODE)).astype(np.float64)))
    scales = np.where(np.isnan(largest), NAN_SCALE, np.clip(exponents + 127, 0, INFINITE_SCALE)).astype(np.uint8)
    spread = _spread(scales, axis, x.shape[axis])
    magnitude = np.minimum(np.ldexp(np.abs(x).astype(np.float64), 127 - spread), LARGEST_CODE)
    spacing = np.ldexp(1.0, np.frexp(np.maximum(magnitude, 2.0**-6))[1] - 4)
    codes = np.searchsorted(_MAGNITUDES, np.round(magnitude / spacing) * spacing) + 0x80 * np.signbit(x)
    return np.where(spread == NAN_SCALE, NAN_CODE, codes).astype(np.uint8), scales
