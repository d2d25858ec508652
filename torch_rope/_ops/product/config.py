"""How the finishing warps share a tile."""

from dataclasses import dataclass

from shared_specs._ops.gemm import ROWS
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._rotation import Rotation
from torch_rope._device import tiling
from torch_rope._device.gemm import Schedule

TUNE: dict = {}


@dataclass(frozen=True)
class Threads:
    tokens: int  # that a thread holds
    channels: int  # that it holds side by side
    lanes: int  # that share a token
    warps: int


def choose(depth: int, piece: int, rotation: Rotation, which: str) -> tuple[Threads, Schedule]:
    has_loader = TUNE.get("loader", depth >= 4096)
    warps = 2 if has_loader else 4
    channels = TUNE.get("channels", 8)
    lanes = min(max(tiling.padded(rotation.pairs or piece // 2), 32), piece) // channels
    lanes = TUNE.get("lanes", lanes)
    tokens = max(TUNE.get("values", 32) * lanes // piece, 1)
    if which in ("columnwise", "both"):
        tokens = BLOCK * lanes // 32
    chunk = min(tokens * warps * 32 // lanes, ROWS)
    return Threads(tokens, channels, lanes, warps), Schedule(piece, chunk, TUNE.get("band", 8), has_loader)
