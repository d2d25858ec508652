"""torchtitan's rotary modules on the kernel. They inherit the `cache` buffer, and read it where it lies."""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE, RoPE

from shared_specs._backends import warn_once
from torch_rope import Tables, apply
from torch_rope._runtime.compat import is_hooked


def can_run(module: Any, obstacle: str | None) -> bool:
    """Whether there is no obstacle. If there is, it warns once."""
    if obstacle and not torch.compiler.is_compiling():
        warn_once(f"rope-kernels leaves {type(module).__name__} to torchtitan's code: {obstacle}.")
    return obstacle is None


def bypass_obstacle(name: str, module: Any, *known: type) -> str | None:
    """Why a layer must call this child, and not do its work in the kernel."""
    if type(module) not in known:
        return f"its {name} is a {type(module).__name__}, which the kernel does not stand for"
    if is_hooked(module):
        return f"its {name} has a hook, which must see its input and result"
    if (sharding := module._sharding_config) and (
        sharding.in_dst_shardings not in (None, sharding.in_src_shardings)
        or sharding.out_dst_shardings not in (None, sharding.out_src_shardings)
    ):
        return f"its {name} redistributes its input or result"
    return None


class OnKernel(RoPE):
    """Goes before one of torchtitan's rotary classes among the bases."""

    def tables(self, x: torch.Tensor, positions: torch.Tensor | None, placement: str) -> tuple[Tables, Any]:
        """The `tables, rows` for the tokens of `x`."""
        raise NotImplementedError

    def obstacle(self, x: torch.Tensor) -> str | None:
        if is_in_batch_invariant_mode():
            return "batch-invariant mode is on, and the kernel makes no such promise"
        # torchtitan compiles its own rotation, so that beats our portable one.
        if self.config.backend == "auto" and (not x.is_cuda or torch.version.hip):
            return "the kernel needs an NVIDIA GPU"
        return None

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
    if found := bypass_obstacle("rope", rope, *known):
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
