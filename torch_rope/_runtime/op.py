"""What an operation declares. The runtime derives autograd, compilation, sharding and the launch from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from shared_specs import _checks
from shared_specs._backends import Obstacle, choose_and_warn
from torch_rope._runtime import backends, compat
from torch_rope._runtime.launch import Plan

Tensors = Sequence[torch.Tensor]
Gradients = Mapping[str, torch.Tensor | Tensors]  # by the name of their operand
# A letter for each dimension that a mesh may split, and otherwise a dot: for the operands by name, and for each result.
Labels = tuple[Mapping[str, str | Sequence[str]], Sequence[str]]
Given = TypeVar("Given")

LIBRARY = torch.library.Library("rope_kernels", "FRAGMENT")
TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]  # of the operators that launch

_NESTED = (tuple, list)
OPS: dict[str, type["Op[Any]"]] = {}  # by name


class Backward(NamedTuple, Generic[Given]):
    saved: Given  # with None for the operands that were not saved
    residuals: Tensors
    grads: Tensors  # of the other results
    needed: frozenset[str]  # the operands that want a gradient


class Op(Generic[Given]):
    """A frozen dataclass of settings. Its methods are `given` the tensors, as a named tuple of the type `takes`.

    Exported programs hold its `name`, and the names of its settings and operands. A new one needs a default.

    Attributes:
        linear: Whether the first operand is a tuple, and each result a linear function of one of its tensors. Such an
            op has `transposed` and `vmap` in place of `backward`, and its kernel serves every transform.
        saves: The operands that the backward pass needs, if not all. The results are linear in the others.
        residuals: How many of the last results have no gradient, and are saved for the backward pass.
        saves_results: The places of other results that the backward pass needs. It finds them before the residuals.
        overwrites: The first operands, which the op writes to. Unless it is linear, it then has no derivative.
        aliases: What the caller calls an operand, where that is not its name.
    """

    name: ClassVar[str]
    takes: ClassVar[Any]
    linear: ClassVar[bool] = False
    saves: ClassVar[tuple[str, ...] | None] = None
    residuals: ClassVar[int] = 0
    saves_results: ClassVar[tuple[int, ...]] = ()
    overwrites: ClassVar[tuple[str, ...]] = ()
    aliases: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPS[cls.name] = cls

    def labels(self, given: Given) -> Labels:
        """An operand has one label for all its tensors, or a list. One that is left out is whole on every rank."""
        raise NotImplementedError

    def portable(self, given: Given) -> Tensors:
        """The results, in plain differentiable torch."""
        raise NotImplementedError

    def fallback(self, given: Given, backend: str) -> Tensors:
        """What runs in place of the kernel. It may run other ops on the caller's `backend`."""
        return self.portable(given)

    def obstacle(self, given: Given) -> Obstacle | None:
        """What keeps these operands from the kernel."""
        return None

    def outputs(self, given: Given) -> list[torch.Tensor]:
        """New tensors for the kernel to fill."""
        raise NotImplementedError

    def views(self, given: Given) -> Tensors:
        """Results that follow the kernel's, and are views of the first tensor. `backward` takes their gradients too.

        An exported program holds the kernel apart from the views, and `backward` then gets only the kernel's.
        """
        return ()

    def kernel(self, plan: Plan, given: Given, outs: Tensors) -> None:
        """Adds the launches to `plan`. It runs once for each geometry, on tensors that have no memory."""
        raise NotImplementedError

    def backward(self, back: Backward[Given]) -> Gradients:
        raise NotImplementedError

    def transposed(self) -> "Op[Given]":
        raise NotImplementedError

    def vmap(self, size: int, given: Given, dims: Any) -> Tensors:
        """The results, with the mapped dimension first. `dims` is like `given`, and says where each tensor has it."""
        raise NotImplementedError

    def uses_kernel(self, given: Given, backend: str) -> bool:
        """Raises if the kernel was asked for by name and cannot run, and warns if falling back is a surprise."""
        found = backends.device_obstacle(flatten(given)[0].device, backend == backends.KERNEL) or self.obstacle(given)
        if found is None and not self.linear and compat.is_transformed():
            found = Obstacle("the fused kernels cannot run under torch.func or forward-mode differentiation")
        return choose_and_warn(backend, backends.KERNEL, backends.PORTABLE, found) == backends.KERNEL


def flatten(operand: Any) -> list[Any]:
    """The tensors in nested tuples and lists, in order."""
    found = []
    for each in operand if isinstance(operand, _NESTED) else [operand]:
        if each is not None:
            found += flatten(each) if isinstance(each, _NESTED) else [each]
    return found


def mapped(function: Callable[[Any], Any], operand: Any) -> Any:
    """`operand`, with `function` of each tensor in its place. Lists become tuples."""
    if not isinstance(operand, _NESTED):
        return None if operand is None else function(operand)
    found = [mapped(function, each) for each in operand]
    return type(operand)(*found) if hasattr(operand, "_fields") else tuple(found)


def with_tensors(given: Given, tensors: Sequence[Any]) -> Given:
    """`given`, with these in place of its own."""
    remaining = iter(tensors)
    return mapped(lambda _: next(remaining), given)


def owners(given: Any) -> list[str]:
    """For each tensor, the name of the operand that holds it."""
    return [name for name, operand in zip(given._fields, given, strict=True) for _ in flatten(operand)]


def by_name(operand: Any, name: str = "") -> dict[str, Any]:
    """The tensors, under the names that a message calls them by."""
    if not isinstance(operand, _NESTED):
        return {} if operand is None else {name: operand}
    parts = operand._asdict() if hasattr(operand, "_asdict") else _checks.by_name(operand, name)
    return {key: leaf for part in parts for key, leaf in by_name(parts[part], part).items()}


def overwritten(op: Op[Any], given: Any) -> list[torch.Tensor]:
    return flatten([getattr(given, name) for name in op.overwrites])


def working_dtype(*tensors: torch.Tensor) -> torch.dtype:
    """That of a portable form's arithmetic. An export would record `promote_types`, which Dynamo cannot trace."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def is_tracked(tensors: Tensors) -> bool:
    """Whether autograd records an operation on these."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
