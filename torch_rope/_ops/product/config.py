"""How the finishing warps share a tile, measured on an H200."""

from dataclasses import dataclass

from shared_specs._ops.gemm import ROWS
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._rotation import Rotation
from torch_rope._device import tiling
from torch_rope._device.gemm import Schedule

_LEAST_DEPTH_FOR_A_LOADER = 2048  # Below it, two warps take longer to finish a tile than the next takes to multiply.
_MANY_COLUMNS = 8192


@dataclass(frozen=True)
class Threads:
    tokens: int  # that a thread holds
    channels: int  # that it holds side by side
    lanes: int  # that share a token
    warps: int


def choose(depth: int, columns: int, piece: int, rotation: Rotation, which: str) -> tuple[Threads, Schedule]:
    """`which` names the directions to quantise, if any."""
    has_loader = depth >= _LEAST_DEPTH_FOR_A_LOADER and not which
    warps = 2 if has_loader else 4
    channels, values = (16, 64) if which else (8, 32)  # A thread stores 16 bytes at once.
    lanes = max(tiling.padded(rotation.pairs or piece // 2), 32) // channels
    tokens = max(values * lanes // piece, 1)
    if which in ("columnwise", "both"):  # A block of tokens stays within one warp.
        tokens = BLOCK * lanes // 32
    chunk = min(tokens * warps * 32 // lanes, ROWS)
    band = 8 if has_loader else 32 if columns > _MANY_COLUMNS else 4
    return Threads(chunk * lanes // (32 * warps), channels, lanes, warps), Schedule(piece, chunk, band, has_loader)
