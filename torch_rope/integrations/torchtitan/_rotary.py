"""torchtitan's rotary modules on the kernel. They inherit the `cache` buffer, and read it where it lies."""

from dataclasses import dataclass
from typing import Any, ClassVar

import spmd_types as spmd
import torch
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.common import rope as host
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE, RoPE

from torch_rope import Tables, apply
from torch_rope.integrations.torchtitan._stock import Stock, can_run

# What the `forward` of torchtitan's rotary classes may run.
_STEPS = (
    "_reshape_cache",
    "_compute_mrope_cache",
    "_reshape_for_broadcast",
    "apply_rotary_emb",
    "_rotate_half",
    "_RotatePairs",
)


class OnKernel(RoPE):
    """Goes before one of torchtitan's rotary classes among the bases."""

    steps: ClassVar[Stock]  # what `rotate` stands in for
    forwards: ClassVar[Stock]  # and what calls those steps in torchtitan's class
    call: ClassVar[Stock]  # what else a layer skips, if it calls `rotate` itself

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.steps = Stock().watch(cls, *_STEPS).watch(host._RotatePairs, "forward", "backward", "rotate")
        cls.forwards = Stock().watch(cls.__bases__[-1], "forward")
        cls.call = Stock().watch(cls, "__call__", "forward")

    def tables(self, x: torch.Tensor, positions: torch.Tensor | None, placement: str) -> tuple[Tables, Any]:
        """The `tables, rows` for the tokens of `x`."""
        raise NotImplementedError

    def obstacle(self, x: torch.Tensor) -> str | None:
        if is_in_batch_invariant_mode():
            return "batch-invariant mode is on, and the kernel makes no such promise"
        # torchtitan compiles its own rotation, so that beats our portable one.
        if self.config.backend == "auto" and (not x.is_cuda or torch.version.hip):
            return "the kernel needs an NVIDIA GPU"
        return self.steps.replaced(self) or self.forwards.replaced()

    def rotate(
        self, xs: tuple[torch.Tensor, ...], positions: Any, placement: str = "leading", inverse: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """Heads may be wider than the cache. Their other channels are copied in the same pass."""
        with spmd.no_typecheck():  # The checker has no rule for our operators.
            tables, rows = self.tables(xs[0], positions, placement)
            tables = tables.conjugate() if inverse else tables  # In torchtitan it only negates the angles.
            outs = apply(xs, tables, rows, layout="thd", backend=self.config.backend)
        if spmd.is_type_checking():
            for out, x in zip(outs, xs, strict=True):
                spmd.assert_type_like(out, x)
        return outs

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        *,
        inverse: bool = False,
    ) -> Any:
        xs = (query,) if key is None else (query, key)
        fits = all(x.ndim == 3 and x.shape[-1] == self.config.dim for x in xs)
        if not can_run(self, self.obstacle(query) if fits else "its input is not [tokens, heads, dim]"):
            return super().forward(query, key, positions, inverse=inverse)
        outs = self.rotate(xs, positions, inverse=inverse)
        return outs[0] if key is None else outs


def rotary_obstacle(rope: Any, x: torch.Tensor, width: int, *known: type) -> str | None:
    """Why a layer cannot take its rotary module's tables straight to the kernel, to rotate `width` channels."""
    if type(rope) not in known:
        return f"rope is a {type(rope).__name__}, which the kernel does not stand for"
    if found := rope.call.obstacle(rope, "rope"):
        return found
    return rope.obstacle(x) if rope.config.dim == width else "its rope is not as wide as the channels that it rotates"


def _rows_for(x: torch.Tensor, positions: torch.Tensor | None, cache: torch.Tensor) -> torch.Tensor:
    return cache[: x.shape[0]] if positions is None else cache


def cos_sin_tables(rows: torch.Tensor, placement: str) -> Tables:
    """Each row holds the cosines twice, and then the sines twice."""
    cos, _, sin, _ = rows.chunk(4, -1)
    return Tables(cos, sin, rotary_dim=rows.shape[-1] // 2, placement=placement)


class KernelComplexRoPE(OnKernel, ComplexRoPE):
    @dataclass(kw_only=True, slots=True)
    class Config(ComplexRoPE.Config):
        backend: str = "auto"

    def tables(self, x: torch.Tensor, positions: torch.Tensor | None, placement: str) -> tuple[Tables, Any]:
        cos, sin = _rows_for(x, positions, torch.view_as_real(self.cache)).unbind(-1)
        return Tables(cos, sin, rotary_dim=self.config.dim, pairing="adjacent", placement=placement), positions


class KernelCosSinRoPE(OnKernel, CosSinRoPE):
    @dataclass(kw_only=True, slots=True)
    class Config(CosSinRoPE.Config):
        backend: str = "auto"

    def tables(self, x: torch.Tensor, positions: torch.Tensor | None, placement: str) -> tuple[Tables, Any]:
        return cos_sin_tables(_rows_for(x, positions, self.cache), placement), positions
