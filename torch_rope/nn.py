"""`apply`, `qkv.project` and `mhc` as modules."""

from collections.abc import Iterable
from typing import Any

import torch

from shared_specs import _layouts, _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag, normal
from torch_rope import mhc, qkv
from torch_rope._ops.rotate.api import apply
from torch_rope._runtime import backends, compat
from torch_rope._runtime.op import flatten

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


class QkvProjection(torch.nn.Module):
    """`qkv.project` with its weights, from a layer's input to the q, k and v that attention takes.

    Args:
        features: The channels of the input.
        spec: None for a layer that does not rotate.
        head_dim: The channels of a head. By default, all of them rotate: `spec.rotary_dim`.
        v_dim, gate, k_is_v: As in `qkv.split`.
        bias: Whether the product has one.
        qk_norm: Whether q and k are normalised. The four arguments after `gains` are then as in `QkNorm`.
        gains: Whether that norm has weights.
    """

    # For a module that was stored without them.
    head_dim: int | None = None
    v_dim: int | None = None
    gate: str | None = None
    k_is_v = values = is_norm_bare = False

    def __init__(
        self,
        features: int,
        spec: RopeSpec | None,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int | None = None,
        v_dim: int | None = None,
        gate: str | None = None,
        k_is_v: bool = False,
        bias: bool = False,
        qk_norm: bool = False,
        gains: bool = True,
        eps: float = 1e-6,
        zero_centered: bool = False,
        across_heads: bool = False,
        values: bool = False,
        order: str = "blocked",
        layout: str = "bshd",
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if spec is not None:
            rotate_rules.check_module_spec(spec)
        self.spec, self.heads, self.kv_heads, self.order = spec, heads, kv_heads, order
        self.head_dim, self.v_dim, self.gate, self.k_is_v = qkv_rules.module_width(spec, head_dim), v_dim, gate, k_is_v
        norm = qkv_rules.module_norm(qk_norm, eps, zero_centered, across_heads, values, gains)
        self.eps, self.zero_centered, self.across_heads = norm.eps, norm.zero_centered, norm.across_heads
        self.values, self.is_norm_bare = norm.values, not gains
        self.layout = choice("layout", layout, _layouts.LAYOUTS)
        self.backend = choice("backend", backend, backends.BACKENDS)
        shape, gain_shapes = qkv_rules.module_shapes(features, self)

        def parameter(shape: tuple[int, ...], wanted: bool) -> Any:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None

        self.weight, self.bias = parameter(shape, True), parameter(shape[:1], flag("bias", bias))
        self.q_weight, self.k_weight = (parameter(gain, qk_norm and gains) for gain in gain_shapes)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = qkv_rules.initial_bound(self.weight.shape[1])
        for parameter in flatten([self.weight, self.bias]):
            torch.nn.init.uniform_(parameter, -bound, bound)
        for gain in flatten([self.q_weight, self.k_weight]):
            torch.nn.init.constant_(gain, 0.0 if self.zero_centered else 1.0)

    def forward(self, x: torch.Tensor, positions: Any = None, *, q_factor: Any = None) -> tuple[torch.Tensor, ...]:
        keywords = qkv_rules.module_keywords(self)
        return qkv.project(x, self.weight, self.spec, positions, bias=self.bias, q_factor=q_factor, **keywords)

    def extra_repr(self) -> str:
        return (
            f"{self.weight.shape[1]}, {self.spec}, heads={self.heads}, kv_heads={self.kv_heads}, order={self.order!r}"
        )
