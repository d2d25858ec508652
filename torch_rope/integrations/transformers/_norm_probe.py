"""Finds out whether a module is an RMS norm that the kernel computes, by calling a stand-in with a random weight."""

import itertools
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torch_rope.integrations._norms import Kind
from torch_rope.integrations._stock import Stock
from torch_rope.integrations.transformers._guard import HUB_KERNEL, ModuleStock, pin_helpers

_Settings = tuple[tuple[str, Any], ...]

MAX_WIDTH = 8192  # The kernel takes no wider head.
# A `forward` on the instance may come and go, so each call checks for one. Liger also sets the two that only print.
_WRAPPING = "forward", HUB_KERNEL, "extra_repr", "_get_name", "_hf_hook", "_old_forward"
_BOOKKEEPING = frozenset([*vars(torch.nn.Module()), *_WRAPPING])
# Of x and of the weight.
_DTYPES = list(itertools.product((torch.float32, torch.bfloat16), repeat=2))
_IGNORED_BY_AUTOCAST = ("__get__", "to", "float", "type_as", "add", "mul")


@dataclass(frozen=True, kw_only=True)
class Norm(Kind):
    """What a trial showed every module of this kind to compute."""

    zero_centered: bool
    promotes: bool  # whether a wider weight widens the result
    follows_autocast: bool  # whether autocast might change the result's dtype


def identify(modules: Iterable[torch.nn.Module]) -> tuple[Norm, ...]:
    kinds = dict.fromkeys(filter(None, map(_kind, modules)))
    # A new thread has none of the caller's state: no inference mode, autocast or default device.
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        return tuple(filter(None, pool.map(lambda kind: _probe(*kind), kinds)))


def _kind(module: torch.nn.Module) -> tuple[type, _Settings, int] | None:
    """None if the module has any other state than one weight and plain values."""
    state = [name for name, _ in (*module.named_parameters(), *module.named_buffers(), *module.named_children())]
    settings = tuple((name, value) for name, value in vars(module).items() if name not in _BOOKKEEPING)
    if state != ["weight"] or not isinstance(module.weight, torch.Tensor) or not all(map(_is_plain, settings)):
        return None
    shape = module.weight.shape
    return (type(module), settings, shape[0]) if len(shape) == 1 and 0 < shape[0] <= MAX_WIDTH else None


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else value is None or isinstance(value, (int, float, str))


def _probe(cls: type, settings: _Settings, width: int) -> Norm | None:
    module: torch.nn.Module = object.__new__(cls)
    torch.nn.Module.__init__(module)
    vars(module).update(settings)
    if (stock := _stock(cls)) is None:
        return None
    candidates = [(name, value) for name, value in settings if type(value) is float and 2.0**-100 < value < 1]
    for (name, eps), zero_centered, promotes in itertools.product(candidates, (False, True), (False, True)):
        try:
            for training, dtypes in itertools.product((False, True), _DTYPES):
                _compare(module.train(training), width, eps, zero_centered, promotes, *dtypes)
            module.weight = torch.nn.Parameter(torch.ones(width, dtype=torch.bfloat16))
            with _NarrowOperations() as narrow:
                module.forward(torch.ones(1, 1, 1, width, dtype=torch.bfloat16))
        except Exception:  # Whatever it raises, it is not this norm.
            continue
        return Norm(
            cls,
            stock,
            name,
            settings,
            width,
            zero_centered=zero_centered,
            promotes=promotes,
            follows_autocast=narrow.seen,
        )
    return None


def _stock(cls: type) -> Stock | None:
    """The class's methods and their helpers. None if a trial of `forward` would not show what later calls do."""
    bases = [base for base in cls.__mro__ if base not in torch.nn.Module.__mro__]
    names = {name for base in bases for name, member in vars(base).items() if isinstance(member, FunctionType)}
    methods = sorted({"forward", *names} - {"__init__", "extra_repr", "reset_parameters"})
    stock = ModuleStock().watch(cls, "__call__", *methods)
    for base, name in itertools.product(bases, methods):
        pin_helpers(stock, vars(base).get(name))
    return None if "__call__" in names or stock.replaced() else stock


def _compare(
    module: torch.nn.Module,
    width: int,
    eps: float,
    zero_centered: bool,
    promotes: bool,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> None:
    """Raises unless results and gradients match, for heads from far below the root of `eps` to far above 1."""
    random, exact = np.random.default_rng(0), dtype == weight_dtype == torch.float32
    scales = torch.tensor([0.01 * eps**0.5, eps**0.5, 1, 1e4])[:, None]
    for shape in ((2, 3, 4, width), (5, 4, width)):
        unit, weight, grad = (torch.from_numpy(random.uniform(-1, 1, each)).float() for each in (shape, width, shape))
        module.weight = torch.nn.Parameter(weight.to(weight_dtype))
        x = (unit.requires_grad_() * scales).to(dtype)
        given = x.clone()
        theirs = module.forward(given)
        ours = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        ours = ours * (module.weight.float() + zero_centered)
        ours = ours.to(torch.promote_types(dtype, weight_dtype) if promotes else dtype)
        found, wanted = (
            (out, *torch.autograd.grad(out, (unit, module.weight), grad, retain_graph=True)) if exact else out
            for out in (theirs, ours)
        )
        tolerance = 2e-5 if exact else 0.03
        torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
        torch.testing.assert_close(given, x, atol=0, rtol=0)


class _NarrowOperations(TorchFunctionMode):
    """Notices a 16-bit operation that autocast might widen. Each device has its own list, so the CPU cannot try it."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        narrow = any(isinstance(each, torch.Tensor) and each.itemsize < 4 for each in args)
        self.seen |= narrow and func.__name__ not in _IGNORED_BY_AUTOCAST
        return func(*args, **(kwargs or {}))
