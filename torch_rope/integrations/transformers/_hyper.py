"""Finds the layers whose hyper-connections the kernels compute, by a trial call, and says when they may."""

import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_rope._runtime import compat
from torch_rope.integrations import _norms
from torch_rope.integrations._stock import Stock
from torch_rope.integrations.transformers import _flow, _norm_probe, _streams
from torch_rope.integrations.transformers._guard import DECORATORS, ModuleStock

_PARAMETERS = ("fn", "scale", "base")
_WIDTH = 8  # of the streams in a trial


def connections_of(layer: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """A name only nominates one. The trial decides."""
    return {name: each for name, each in layer.named_children() if type(each).__name__.endswith("HyperConnection")}


class Hyper:
    """The hyper-connections of a model's `layers` of one class. Unless it has a `refusal`, the kernels compute them."""

    def __init__(self, cls: type, layers: Sequence[torch.nn.Module], backend: str) -> None:
        self.names = tuple(connections_of(layers[0]))
        first: Any = getattr(layers[0], self.names[0])
        self.label = f"{type(first).__module__}.{type(first).__name__}"
        self._cls: Any = cls
        self._backend = backend
        self._types = type(first), type(getattr(first, "input_norm", None))
        self._stocks = [ModuleStock().watch(each, "__call__", "forward") for each in self._types]
        children = [pair for layer in layers for pair in layer.named_children()]
        self.norms = _norm_probe.identify([each for name, each in children if _flow.NORM.fullmatch(name)])
        self.refusal = Stock(*DECORATORS).watch(cls, "forward").replaced() or self._tried(layers)

    def forward(self) -> Callable[..., Any]:
        stock = self._cls.forward
        fused = _streams.running(stock, self.names, self.norms, self._backend)

        @functools.wraps(stock)
        def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            x: Any = args[0] if args else kwargs.get("hidden_states")
            is_plain = type(x) in compat.PLAIN and x.ndim == 4 and x.dtype in _norms.DTYPES
            takes = is_plain and not torch.jit.is_tracing() and self.obstacle(layer, x.device) is None
            return (fused if takes else stock)(layer, *args, **kwargs)

        return forward

    def obstacle(self, layer: Any, device: torch.device | None = None) -> str | None:
        """Why the layer has to run as it is just now. Without the `device` of its streams, weights may be sharded."""
        for name in self.names:
            connection: Any = getattr(layer, name, None)
            modules = connection, getattr(connection, "input_norm", None)
            for module, cls, stock in zip(modules, self._types, self._stocks, strict=True):
                if type(module) is not cls:
                    return f"{name} is no longer a plain {self._types[0].__name__}"
                if reason := stock.obstacle(module, name):
                    return reason
            fields = _streams.settings(connection)
            if not (fields["norm_eps"] > 0 and fields["sinkhorn_eps"] > 0 and fields["iterations"] > 0):
                return f"{name} has an eps or a number of iterations that is not positive"
            for each in _PARAMETERS if device is not None else ():
                weight = getattr(connection, each)
                if type(weight) not in compat.PLAIN or weight.device != device or weight.dtype not in _norms.DTYPES:
                    return f"{name}.{each} is not a plain tensor beside the streams"
        return None

    def _tried(self, layers: Sequence[torch.nn.Module]) -> str | None:
        """Layers of one class may differ in a setting, such as their kind of attention."""
        if reason := self._stocks[0].replaced() or self._stocks[1].replaced():
            return reason
        kinds = {tuple(each for each in vars(layer).values() if isinstance(each, str)): layer for layer in layers}
        # A new thread has none of the caller's state: no inference mode, autocast or default device.
        with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
            agrees = all(pool.map(self._agrees, kinds.values()))
        return None if agrees else "a trial call shows another kind of hyper-connection than mHC"

    def _agrees(self, layer: torch.nn.Module) -> bool:
        for results in (None, 2, 3):
            try:
                self._compare(_stand_in(layer, self._cls, self.names, results))
            except Exception:  # Whatever it raises, attention has other results, or this is not mHC.
                continue
            return True
        return False

    def _compare(self, layer: Any) -> None:
        x = _noise(2, 3, getattr(layer, self.names[0]).hc_mult, _WIDTH)
        found = []
        for forward in (self._cls.forward, _streams.running(self._cls.forward, self.names, (), "torch")):
            result = forward(layer, x)
            out = result[0] if isinstance(result, tuple) else result
            found.append((result, torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])))
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def _noise(*shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) - 0.5)


def _bare(module: torch.nn.Module, cls: type) -> Any:
    """One with the module's settings, and none of its weights, children or hooks."""
    bare: torch.nn.Module = object.__new__(cls)
    torch.nn.Module.__init__(bare)
    plain = {name: value for name, value in vars(module).items() if isinstance(value, (int, float, str))}
    vars(bare).update(plain)
    return bare


def _stand_in(layer: Any, cls: type, names: Sequence[str], results: int | None) -> Any:
    """A small layer. Its attention gives a tuple of so many `results`, and its settings are large enough to show."""

    def child(name: str, shift: int, hidden_states: torch.Tensor, **_: Any) -> Any:
        out = torch.sin(hidden_states + shift)
        return (out, *[None] * (results - 1)) if results and name.endswith("attn") else out

    small = _bare(layer, cls)
    for index, (name, module) in enumerate(layer.named_children()):
        if name not in names:
            setattr(small, name, functools.partial(child, name, index))
            continue
        setattr(small, name, connection := _bare(module, type(module)))
        connection.input_norm = _bare(module.input_norm, type(module.input_norm))
        connection.hc_sinkhorn_iters, connection.hc_eps = 2, 0.03
        setattr(connection.input_norm, _streams.eps_name(module.input_norm), 0.2 + index)
        logits = module.hc_mult * (module.hc_mult + 2)
        connection.fn = _noise(logits, module.hc_mult * _WIDTH)
        connection.scale, connection.base = _noise(3), _noise(logits)
    return small
