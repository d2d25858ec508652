"""Whether a module is a plain RMS norm. Drop-ins ask at each call, since hooks or adapters may come later."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_rope._runtime import compat
from torch_rope.integrations._stock import Stock

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Kind:
    """A class whose modules are RMS norms, while they run its stock code and have these settings."""

    cls: type
    stock: Stock
    eps: str = "eps"  # the attribute that holds it
    settings: tuple[tuple[str, Any], ...] = ()  # attributes, each with its value
    width: int | None = None  # if only one is known to work


_Kind = TypeVar("_Kind", bound=Kind)


def kind(cls: type, stock: Stock, eps: str = "eps", **settings: Any) -> Kind:
    """Has `stock` watch what a call of such a module runs."""
    stock.watch(cls, "__call__", "forward")
    if issubclass(cls, torch.nn.RMSNorm):
        stock.watch(torch.nn.functional, "rms_norm")
    return Kind(cls, stock, eps, tuple(settings.items()))


def match(module: Any, subject: str, kinds: Sequence[_Kind], gathered: bool = False) -> _Kind | str:
    """The kind that a module is of just now, or why it has to run by itself.

    Args:
        subject: What the reason calls the module.
        gathered: Whether a sharded weight will be whole again when the module runs.
    """
    weight = getattr(module, "weight", None)
    for each in kinds:
        if type(module) is each.cls and _has_settings(module, weight, each):
            break
    else:
        return f"{subject} ({type(module).__name__}) is not known to be a plain RMS norm, as it is now"
    if reason := each.stock.obstacle(module, subject):
        return reason
    if weight is None or (gathered and hasattr(weight, "device_mesh")):
        return each
    is_plain = type(weight) in compat.PLAIN and weight.dtype in DTYPES
    return each if is_plain else f"{subject} has a weight that is not a plain 16- or 32-bit tensor"


def obstacle(layer: Any, names: tuple[str, str], kinds: Sequence[Kind]) -> str | None:
    """Why one kernel cannot stand for the norms of q and k, which a layer has under these names."""
    epsilons = []
    for name in names:
        module = getattr(layer, name, None)
        if isinstance(found := match(module, name, kinds), str):
            return found
        epsilons.append(getattr(module, found.eps))
    return None if epsilons[0] == epsilons[1] else f"{names[0]} and {names[1]} differ in eps"


def shape(module: Any) -> tuple[int, ...]:
    """The dimensions that a norm with no weight runs over, as torch or diffusers names them."""
    return getattr(module, "normalized_shape", None) or getattr(module, "dim", ())


def _has_settings(module: Any, weight: Any, kind: Kind) -> bool:
    dimensions = shape(module) if weight is None else weight.shape
    if len(dimensions) != 1 or (kind.width is not None and (weight is None or dimensions[0] != kind.width)):
        return False
    for name, value in kind.settings:
        if getattr(module, name, None) != value:
            return False
    return bool(getattr(module, kind.eps, None))
