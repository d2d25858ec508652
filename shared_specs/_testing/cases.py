"""The shapes that the tests and benchmarks of both frameworks share."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs._axes import mrope_axes
from shared_specs._rotation import POSITION_LIMIT
from shared_specs._scaling import DynamicNTK, Linear, Llama3, LongRope, Proportional, Yarn
from shared_specs._spec import RopeSpec


@dataclass(frozen=True)
class Case:
    name: str
    spec: RopeSpec
    members: tuple[tuple[int, int], ...]  # (heads, width) of each
    layout: str = "bshd"
    batch: int = 2
    length: int = 3
    per_batch: bool = True
    position_dtype: str = "int32"

    def shapes(self) -> list[tuple[int, ...]]:
        sizes = {"b": self.batch, "s": self.length, "t": self.length}
        return [tuple({**sizes, "h": h, "d": d}[axis] for axis in self.layout) for h, d in self.members]

    def position_shape(self) -> tuple[int, ...]:
        axes = (self.spec._axis_count,) if self.spec.axes else ()
        if self.layout == "thd" or not (self.per_batch or axes):
            return (*axes, self.length)
        return (*axes, self.batch if self.per_batch else 1, self.length)

    def inputs(self, seed: int = 0) -> tuple[list[npt.NDArray[np.float32]], npt.NDArray[Any]]:
        """Random members that every float dtype holds exactly, and positions of every magnitude and sign."""
        random = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        members = [(random.integers(-255, 256, shape) / 64).astype(np.float32) for shape in self.shapes()]
        shape = self.position_shape()
        positions = random.choice([-1, 1, 1, 1], shape) * 2 ** random.uniform(0, 30.9, shape)
        # The largest float32 below the limit is 128 short of it.
        positions.flat[-1:] = POSITION_LIMIT - (128 if self.position_dtype == "float32" else 1)
        return members, positions.astype(self.position_dtype)


def _qk(q_heads: int, k_heads: int, width: int) -> tuple[tuple[int, int], ...]:
    return (q_heads, width), (k_heads, width)


_LLAMA3 = Llama3(8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
_DEEPSEEK = Yarn(40.0, 4096, mscale=1.0, mscale_all_dim=1.0)
_LONGROPE = LongRope([1 + pair / 50 for pair in range(48)], [1.0 + pair for pair in range(48)], 4096, factor=32.0)

MODELS = (
    Case("llama-3.1", RopeSpec(128, 500_000.0, scaling=_LLAMA3), _qk(32, 8, 128), per_batch=False),
    Case("llama-adjacent", RopeSpec(128, 500_000.0, scaling=_LLAMA3, pairing="adjacent"), _qk(32, 8, 128)),
    Case("qwen2-vl", RopeSpec(128, 1e6, axes=mrope_axes([16, 24, 24])), _qk(28, 4, 128), "bhsd"),
    Case("qwen3-vl", RopeSpec(128, 5e6, axes=mrope_axes([24, 20, 20], "interleaved")), _qk(32, 8, 128), "sbhd"),
    Case("qwen3.5-vl", RopeSpec(64, 1e7, axes=mrope_axes([11, 11, 10], "interleaved")), _qk(32, 2, 256)),
    Case("qwen3.5-vision", RopeSpec.axial([36, 36]), _qk(16, 16, 72), "thd", length=7),
    Case(
        "deepseek-v3",
        RopeSpec(64, scaling=_DEEPSEEK, pairing="adjacent_to_half", placement="trailing"),
        ((128, 192), (1, 64)),
        "sbhd",
        per_batch=False,
    ),
    Case("gpt-j", RopeSpec(64, pairing="adjacent"), _qk(16, 16, 256), position_dtype="int64"),
    Case("phi-2", RopeSpec(32), _qk(32, 32, 80), "bhsd", per_batch=False),
    Case("phi-3", RopeSpec(96, scaling=_LONGROPE).at_length(8192), _qk(32, 32, 96), "thd"),
    Case("gpt-oss", RopeSpec(64, 150_000.0, scaling=Yarn(32.0, 4096, truncate=False)), _qk(64, 8, 64)),
    Case("gemma-4", RopeSpec(512, 1e6, scaling=Proportional(0.25)), _qk(8, 1, 512), batch=1),
    Case("flux", RopeSpec.axial([16, 56, 56], pairing="adjacent"), _qk(24, 24, 128), position_dtype="float32"),
)

AWKWARD = (
    Case("one-pair", RopeSpec(2), ((1, 2),), batch=1, length=1),
    Case("odd-everything", RopeSpec(10, scaling=Linear(3.0)), ((7, 13), (3, 11)), batch=3, length=5),
    Case("odd-offset", RopeSpec(6, placement="trailing", amplitude=0.5), ((5, 9),), "bhsd", length=17),
    Case("three-members", RopeSpec(24, pairing="half_to_adjacent"), ((9, 40), (3, 24), (1, 88)), "thd", length=19),
    Case("prime-heads", RopeSpec(64, scaling=DynamicNTK(2.0, 2048)).at_length(5000), _qk(71, 1, 64), batch=1),
    Case("fractions", RopeSpec(32, placement="trailing"), _qk(3, 2, 48), "sbhd", position_dtype="float64"),
    Case("own-frequencies", RopeSpec(8, frequencies=[0.0, -1.5, 7.0, 1e-9], axes=[1, 0, 3, 1]), ((2, 8),)),
    Case("long-and-thin", RopeSpec(16, pairing="adjacent"), ((1, 16),), batch=1, length=301),
    Case("wide", RopeSpec(1040, placement="trailing"), ((2, 2200),), batch=1, length=2),
)

CASES = {case.name: case for case in MODELS + AWKWARD}
