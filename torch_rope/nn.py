"""`apply`, `qkv.project` and `mhc` as modules."""

from collections.abc import Iterable
from typing import Any

import torch

from shared_specs import _layouts, _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag, normal
from torch_rope import mhc
from torch_rope._ops.rotate.api import apply
from torch_rope._projection import QkvProjection
from torch_rope._runtime import backends, compat

__all__ = ["HyperConnection", "HyperStack", "QkvProjection", "RotaryEmbedding"]


class RotaryEmbedding(torch.nn.Module):
    """Holds `apply`'s settings and no tensors, so casting, moving or loading a model cannot change its angles."""

    def __init__(self, spec: RopeSpec, *, layout: str = "bshd", backend: str = "auto") -> None:
        super().__init__()
        rotate_rules.check_module_spec(spec)
        self.spec = spec
        self.layout = choice("layout", layout, _layouts.LAYOUTS)
        self.backend = choice("backend", backend, backends.BACKENDS)

    def forward(self, x: Any, positions: Any, *, inverse: bool = False, inplace: bool = False) -> Any:
        return apply(
            x, self.spec, positions, layout=self.layout, inverse=inverse, backend=self.backend, inplace=inplace
        )

    def extra_repr(self) -> str:
        return f"{self.spec}, layout={self.layout!r}, backend={self.backend!r}"


class HyperConnection(torch.nn.Module):
    """`layer` inside a hyper-connection, with float32 parameters. Further arguments of a call go to `layer`.

    With `norm`, the layer's input is RMS-normalised with `eps`, and multiplied by the parameter `gain`.
    """

    norm = False  # for a module that was stored without one
    eps = 1e-6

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
        _mhc.key(spec)
        mhc_rules.check_layer(layer)
        self.layer, self.spec, self.backend = layer, spec, choice("backend", backend, backends.BACKENDS)
        self.norm, self.eps = flag("norm", norm), normal("eps", eps)
        weight, bias = mhc_rules.parameter_shapes(streams, width)
        self.weight, self.alpha, self.bias = (
            torch.nn.Parameter(torch.empty(shape, dtype=torch.float32)) for shape in (weight, (3,), bias)
        )
        if norm:
            self.gain = torch.nn.Parameter(torch.empty(width, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        torch.nn.init.constant_(self.alpha, mhc_rules.INITIAL_ALPHA)
        torch.nn.init.zeros_(self.bias)
        if self.norm:
            torch.nn.init.ones_(self.gain)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        def layer(gathered: torch.Tensor) -> Any:
            return self.layer(gathered, *args, **kwargs)

        if not self.norm:
            return mhc.hyper_connect(x, layer, self.weight, self.alpha, self.bias, self.spec, backend=self.backend)
        mhc_rules.check_block(layer, self.spec)
        line, carry = self._input(mhc.enter, x)
        return mhc.leave(carry, layer(line), backend=self.backend)

    def _input(self, step: Any, *before: Any) -> Any:
        """`step` is `enter` or `advance`."""
        options = {"gain": self.gain if self.norm else None, "eps": self.eps, "backend": self.backend}
        return step(*before, self.weight, self.alpha, self.bias, self.spec, **options)


class HyperStack(torch.nn.ModuleList):
    """`HyperConnection` blocks in turn, joined by `mhc.advance`. Further arguments of a call go to every layer.

    A block with a hook, or with a `forward` of its own, is called as it would be alone.

    Args:
        gather: For shifted blocks. It gives the last streams gathered by the last `h_pre`, in place of the streams.
    """

    def __init__(self, blocks: Iterable[HyperConnection], *, gather: bool = False) -> None:
        super().__init__(blocks)
        self.gather = flag("gather", gather)
        mhc_rules.check_stack(list(self), HyperConnection, gather)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        carry: Any = None
        branch: Any = None
        backend = "auto"
        block: Any
        for block in self:
            if not _is_plain_block(block):
                x = block(x if carry is None else mhc.leave(carry, branch, backend=backend), *args, **kwargs)
                carry = None
                continue
            line, carry = block._input(mhc.enter, x) if carry is None else block._input(mhc.advance, carry, branch)
            branch, backend = block.layer(line, *args, **kwargs), block.backend
        x = x if carry is None else mhc.leave(carry, branch, backend=backend)
        return mhc.aggregate(x, carry.h_pre, backend=backend) if self.gather else x


def _is_plain_block(block: Any) -> bool:
    has_own_forward = type(block).forward is not HyperConnection.forward or "forward" in block.__dict__
    return not has_own_forward and not compat.is_hooked(block)
