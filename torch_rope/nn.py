"""`apply`, `qkv.project` and `mhc` as modules."""

from collections.abc import Iterable
from typing import Any

import torch

from shared_specs import MhcSpec, RopeSpec, _layouts, _mhc, _modules
from shared_specs._values import choice, flag
from torch_rope import mhc
from torch_rope._ops.rotate.api import apply
from torch_rope._projection import QkvProjection
from torch_rope._runtime import backends, compat

__all__ = ["HyperConnection", "HyperStack", "QkvProjection", "RotaryEmbedding"]


class RotaryEmbedding(torch.nn.Module):
    """Holds `apply`'s settings and no tensors, so casting, moving or loading a model cannot change its angles."""

    def __init__(self, spec: RopeSpec, *, layout: str = "bshd", backend: str = "auto") -> None:
        super().__init__()
        _modules.check_spec(spec)
        self.spec = spec
        self.layout = choice("layout", layout, _layouts.LAYOUTS)
        self.backend = choice("backend", backend, backends.BACKENDS)

    def forward(self, x: Any, positions: Any, *, inverse: bool = False, inplace: bool = False) -> Any:
        return apply(
            x, self.spec, positions, layout=self.layout, inverse=inverse, backend=self.backend, inplace=inplace
        )

    def extra_repr(self) -> str:
        return f"{self.spec}, layout={self.layout!r}, backend={self.backend!r}"


class HyperConnection(_modules.ConnectionSettings, torch.nn.Module):
    """`layer` inside a hyper-connection, with float32 parameters. Further arguments of a call go to `layer`.

    With `norm`, the layer's input is RMS-normalised with `eps`, and multiplied by the parameter `gain`.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        streams: int,
        width: int,
        spec: MhcSpec = _mhc.DEFAULT,
        *,
        norm: bool = False,
        eps: float = 1e-6,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self._configure(layer, spec, norm, eps)
        self.backend = choice("backend", backend, backends.BACKENDS)
        weight, bias = _modules.connection_shapes(streams, width)
        self.weight, self.alpha, self.bias = (
            torch.nn.Parameter(torch.empty(shape, dtype=torch.float32)) for shape in (weight, (3,), bias)
        )
        if norm:
            self.gain = torch.nn.Parameter(torch.empty(width, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        torch.nn.init.constant_(self.alpha, _modules.INITIAL_ALPHA)
        torch.nn.init.zeros_(self.bias)
        if self.norm:
            torch.nn.init.ones_(self.gain)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return _modules.call_connection(mhc, self, x, *args, **kwargs)


class HyperStack(torch.nn.ModuleList):
    """`HyperConnection` blocks in turn, joined by `mhc.advance`. Further arguments of a call go to every layer.

    A block with a hook, or with a `forward` of its own, is called as it would be alone.

    Args:
        gather: For shifted blocks. It gives the last streams gathered by the last `h_pre`, in place of the streams.
    """

    def __init__(self, blocks: Iterable[HyperConnection], *, gather: bool = False) -> None:
        super().__init__(blocks)
        self.gather = flag("gather", gather)
        _modules.check_stack(list(self), HyperConnection, gather)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return _modules.call_stack(mhc, self, _is_plain_block, self.gather, x, *args, **kwargs)


def _is_plain_block(block: Any) -> bool:
    has_own_forward = type(block).forward is not HyperConnection.forward or "forward" in block.__dict__
    return not has_own_forward and not compat.is_hooked(block)
