"""Keeps the patch's copies of a class's methods in use only while the code that they were made from is."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from shared_specs._backends import warn_once
from shared_specs._stock import call_method, home, is_bound, is_defined_as
from torch_rope.integrations._stock import Stock

DECORATORS = ("transformers.", "kernels.", "torch._dynamo.")
# Beside the `forward` that it sets on the instance, the `kernels` package notes here where that came from.
HUB_KERNEL = "_kernel_repo"
ON_THE_HUB = "a hub kernel has replaced its forward. Call model.set_use_kernels(False), or load with use_kernels=False"


class Globals:
    """A function's globals as attributes. They need not be those of an imported module."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


class ModuleStock(Stock):
    """For a module that a kernel stands in for, on the device of its weights.

    Under a `device_map`, accelerate wraps every such module. Unless it offloads the weights, that only moves the input.
    """

    def __init__(self) -> None:
        super().__init__(*DECORATORS)

    def _is_its_own(self, instance: Any, name: str) -> bool:
        own = instance.__dict__
        if name != "forward" or not isinstance(own[name], functools.partial) or "_hf_hook" not in own:
            return super()._is_its_own(instance, name)
        hook = own["_hf_hook"]
        only_moves = type(hook).__name__ == "AlignDevicesHook" and not (hook.offload or hook.no_grad)
        is_accelerates = home(own[name].func) == type(hook).__module__ == "accelerate.hooks"
        return only_moves and is_accelerates and is_bound(own["_old_forward"], instance, name)


class Guard:
    def __init__(self) -> None:
        self.stock = Stock()
        self.cells = Stock()  # of decorators' closures, which the compiler must not meet as objects
        self._modules: list[tuple[torch.nn.Module, Stock]] = []

    def add_rotary(self, function: Callable[..., Any]) -> None:
        """With the `kernels` package installed, the function is wrapped in a module."""
        pin_helpers(self.stock, function)
        if isinstance(function, torch.nn.Module):
            self._modules.append((function, Stock().pin(type(function), "forward")))

    def obstacle(self, layer: Any) -> str | None:
        """Why a layer has to run its class's methods as they are now."""
        for module, stock in self._modules:
            if reason := stock.obstacle(module, "its rotary function"):
                return reason
            for private in getattr(layer, "_kernel_funcs", {}).values():  # Each layer has a copy of that module.
                if "forward" in private.__dict__:
                    warn_of_hub_kernel(private)
                    return ON_THE_HUB
        return self.stock.replaced() or self.cells.replaced_unguarded()

    def guarded(self, cls: type, name: str, copy: FunctionType, is_static: bool) -> Any:
        """The method that runs `copy` in place of the one that `cls` has under `name`."""
        self.stock.pin(cls, name)

        def method(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.obstacle(layer) is None:
                return copy(layer, *args, **kwargs)
            return call_method(cls, name, layer, *args, **kwargs)

        def static(*args: Any, **kwargs: Any) -> Any:
            return (copy if self.obstacle(None) is None else getattr(cls, name))(*args, **kwargs)

        # Dynamo counts its recompiles for each code object, and would give all classes one allowance.
        method.__code__ = method.__code__.replace(co_name=name)
        return staticmethod(functools.wraps(copy)(static)) if is_static else functools.wraps(copy)(method)


def warn_of_hub_kernel(module: Any) -> None:
    """transformers adds those unasked, so unlike a hook they are news to the user."""
    if not torch.compiler.is_compiling() and HUB_KERNEL in getattr(module, "__dict__", ()):
        warn_once(f"rope-kernels is leaving a QK-norm or a rotation as it is: {ON_THE_HUB}.")


def pin_helpers(stock: Stock, function: Any) -> None:
    for owner, name in _helpers(function, set()):
        stock.pin(owner, name)


def foreign_code(namespace: dict[str, Any], name: str) -> str | None:
    """What others have replaced of a global function and its helpers. No trial shows what that will do later."""
    for owner, each in [(Globals(namespace), name), *_helpers(namespace[name], set())]:
        value = _without_module(getattr(owner, each))
        module = vars(owner).get("__name__", "")
        pattern = f"transformers.*.{each}" if module.startswith("transformers.") else f"*.{each}"
        is_torchs = isinstance(owner, ModuleType) or isinstance(value, type) or inspect.isbuiltin(value)
        if not is_torchs and not is_defined_as(value, [pattern], DECORATORS):
            return f"other code has replaced {module}.{each}"
    return None


def _without_module(function: Any) -> Any:
    forward: Any = getattr(type(function), "forward", None)
    if not home(forward).startswith("kernels."):
        return function
    return inspect.getclosurevars(forward).nonlocals.get("func", function)


def _helpers(function: Any, seen: set[Any]) -> Iterator[tuple[Any, str]]:
    """Where a function finds what it calls, and where those of its own package do."""
    function = inspect.unwrap(_without_module(function))
    if type(function) is not FunctionType or function in seen:
        return
    seen.add(function)
    namespace = function.__globals__
    names = sorted({name for code in nested(function.__code__) for name in code.co_names})
    for name in filter(namespace.__contains__, names):
        value = namespace[name]
        if isinstance(value, ModuleType):
            yield from ((value, each) for each in names if type(vars(value).get(each)) is FunctionType)
        elif callable(value):
            yield Globals(namespace), name
            if _package(value) == _package(function):
                yield from _helpers(value, seen)


def _package(function: Any) -> str:
    return home(inspect.unwrap(_without_module(function))).partition(".")[0]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
