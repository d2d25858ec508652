"""Runs a layer's own `forward` with stand-ins for its hyper-connections and for the norms that follow them.

Such a layer gathers, normalises and mixes its streams in several statements. The stand-ins only take note of those,
and a kernel runs once its result is needed. They are no tensors, so any use that was not foreseen raises.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_rope import MhcSpec, mhc
from torch_rope.integrations._overlay import Overlaid
from torch_rope.integrations.transformers import _pending
from torch_rope.integrations.transformers._norm_probe import Norm

_remembered_spec = functools.lru_cache(maxsize=64)(MhcSpec)


def settings(connection: Any) -> dict[str, Any]:
    """The fields of its `MhcSpec`, as they are now."""
    norm = connection.input_norm
    return {
        "iterations": connection.hc_sinkhorn_iters,
        "norm_eps": getattr(norm, eps_name(norm)),
        "eps_inside_root": True,
        "pre_eps": connection.hc_eps,
        "sinkhorn_eps": connection.hc_eps,
    }


def eps_name(norm: Any) -> str:
    return "eps" if "eps" in norm.__dict__ else "variance_epsilon"


class _StandIn:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.mul:  # Dynamo traces `seam * branch` as this.
            return args[1].__mul__(args[0])
        return args[0] if function is torch.matmul else NotImplemented


class _Mixed(_StandIn):
    """Stands for the streams after a layer."""

    def __init__(self, carry: Any, branch: torch.Tensor) -> None:
        self.carry, self.branch = carry, branch


class _Seam(_StandIn):
    """Stands for all three results of `connection(streams)`. A trial has shown what the layer does with each."""

    def __init__(self, connection: Any, streams: torch.Tensor | _Mixed, backend: str) -> None:
        self.connection, self.streams, self.backend = connection, streams, backend
        self.carry: Any = None
        self.branch: Any = None

    def normalised(self, norms: Sequence[Norm], module: Any) -> torch.Tensor:
        like = self.streams.carry.streams if isinstance(self.streams, _Mixed) else self.streams
        if (norm := _pending.fusable(module, like, norms)) is None:
            return module(self._gathered())
        gain = module.weight.float() + 1 if norm.zero_centered else module.weight
        line = self._gathered(gain=gain, eps=getattr(module, norm.eps))
        return line.to(torch.promote_types(line.dtype, module.weight.dtype)) if norm.promotes else line

    def _gathered(self, **norm: Any) -> torch.Tensor:
        connection = self.connection
        make = MhcSpec if torch.compiler.is_compiling() else _remembered_spec  # Dynamo warns of a cache.
        rest = connection.fn, connection.scale, connection.base, make(**settings(connection))
        if isinstance(self.streams, _Mixed):
            line, self.carry = mhc.advance(self.streams.carry, self.streams.branch, *rest, **norm, backend=self.backend)
        else:
            line, self.carry = mhc.enter(self.streams, *rest, **norm, backend=self.backend)
        return line

    def to(self, _: torch.dtype) -> "_Seam":
        return self

    def unsqueeze(self, _: int) -> "_Seam":
        return self

    def transpose(self, *_: int) -> "_Seam":
        return self

    def __mul__(self, branch: torch.Tensor) -> "_Seam":
        self.branch = branch.squeeze(-2)
        return self

    def __add__(self, _: "_Seam") -> _Mixed:
        streams = self.carry.streams.to(torch.promote_types(self.carry.streams.dtype, self.branch.dtype))
        return _Mixed(mhc.Carry(streams, self.carry.h_pre, self.carry.h_post, self.carry.h_res), self.branch)


class _Layer(Overlaid):
    """Stands for `self`. Its norms take a `_Seam` too."""

    # Newer transformers checkpoints in whichever wrapper is its class's `forward`, and that one has run by now.
    forward = None

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._original, name)
        if name in self._connections:
            return lambda streams: (_Seam(value, streams, self._backend),) * 3
        if name.endswith("norm"):
            return lambda x: x.normalised(self._norms, value) if isinstance(x, _Seam) else value(x)
        return value


def running(
    forward: Callable[..., Any], connections: Sequence[str], norms: Sequence[Norm], backend: str
) -> Callable[..., Any]:
    """`forward`, on the kernels. `connections` are the attributes that hold hyper-connections."""

    def resolved(value: Any) -> Any:
        return mhc.leave(value.carry, value.branch, backend=backend) if isinstance(value, _Mixed) else value

    def run(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(_Layer(layer, _connections=connections, _norms=norms, _backend=backend), *args, **kwargs)
        return tuple([resolved(each) for each in result]) if type(result) is tuple else resolved(result)

    return run
