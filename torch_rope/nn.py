"""`apply` as a module."""

from typing import Any

import torch

from shared_specs import _checks
from shared_specs._spec import RopeSpec
from shared_specs._values import choice
from torch_rope import _api, _dispatch

__all__ = ["RotaryEmbedding"]


class RotaryEmbedding(torch.nn.Module):
    """Holds `apply`'s settings and no tensors, so casting, moving or loading a model cannot change its angles."""

    def __init__(self, spec: RopeSpec, *, layout: str = "bshd", backend: str = "auto") -> None:
        super().__init__()
        _checks.rotation_key(spec, inverse=False)
        self.spec = spec
        self.layout = choice("layout", layout, _checks.LAYOUTS)
        self.backend = choice("backend", backend, _dispatch.BACKENDS)

    def forward(self, x: Any, positions: Any, *, inverse: bool = False, inplace: bool = False) -> Any:
        return _api.apply(
            x, self.spec, positions, layout=self.layout, inverse=inverse, backend=self.backend, inplace=inplace
        )

    def extra_repr(self) -> str:
        return f"{self.spec}, layout={self.layout!r}, backend={self.backend!r}"
