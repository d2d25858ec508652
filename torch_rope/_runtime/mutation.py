"""When an op may overwrite its operands. Everything that can refuse the call does so before the first write."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from torch_rope._runtime import compat, overlap
from torch_rope._runtime.op import Op, Tensors, by_name, flatten, is_tracked, overwritten, with_tensors


def refuse(op: Op[Any], given: Any) -> None:
    refuse_overlap(op, given)
    tensors = flatten(given)
    if not op.linear and is_tracked(tensors):
        raise ValueError(f"{op.name} has no derivative; call it under torch.no_grad(), or detach its arguments")
    if compat.func_transforms():
        given = with_tensors(given, tensors := list(map(compat.unwrapped, tensors)))
        refuse_overlap(op, given)
    targets, real = overwritten(op, given), compat.has_addresses(tensors)
    if real and _is_read_only(targets):
        name = next(name for name, x in named(op, given) if x.is_inference())
        raise ValueError(
            f"{name} was made in inference mode, so it cannot be overwritten outside; clone it{_or_copy(op)}"
        )
    # A compiler turns the write into a new value, so nothing that autograd saved can change.
    if _is_unwatched() and not torch.compiler.is_compiling():
        raise ValueError(
            "under non-reentrant checkpointing or other saved-tensor hooks, autograd cannot notice that "
            f"a value that it needs was overwritten; call it under torch.no_grad(){_or_copy(op)}"
        )
    for x in targets if real and not compat.transforms_active() else ():
        try:
            if is_tracked([x]):
                _Untouched.apply(x)
        except RuntimeError as error:
            raise ValueError(f"autograd does not allow inplace=True on x, so use inplace=False: {error}") from error


def write(targets: Tensors, values: Tensors) -> None:
    """Copies all the values or none. A transform objects only to a write, so each is first tried on no channels."""
    pairs = list(zip(targets, values, strict=True))
    for target, value in pairs if compat.transforms_active() else ():
        try:
            target[..., :0].copy_(value[..., :0])
        except RuntimeError as error:
            raise ValueError(f"this transform does not allow inplace=True, so use inplace=False: {error}") from error
    for target, value in pairs:
        target.copy_(value)


def refuse_overlap(op: Op[Any], given: Any) -> None:
    operands, count = named(op, given), len(overwritten(op, given))
    real = compat.has_addresses(flatten(given))
    for name, x in operands[:count]:
        if overlap.repeats_memory(x):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and strides {x.stride()}, so it is expanded or overlaps itself; "
                f"clone it{_or_copy(op)}"
            )
    for first, second in _pairs(count, len(operands)):
        if overlap.share_memory(operands[first][1], operands[second][1], real):
            names = f"{operands[first][0]} and {operands[second][0]}"
            raise ValueError(f"{names} overlap in memory; clone one{_or_copy(op)}")


def named(op: Op[Any], given: Any) -> list[tuple[str, torch.Tensor]]:
    return [(op.aliases.get(name, name), x) for name, x in by_name(given).items()]


def _or_copy(op: Op[Any]) -> str:
    """Only a rotation can do without overwriting anything."""
    return ", or use inplace=False" if op.linear else ""


def permission(tensors: Tensors, count: int) -> Callable[[Tensors], bool]:
    """Whether `refuse` would let the first `count` be overwritten, for untracked tensors of the same geometry."""
    if any(map(overlap.repeats_memory, tensors[:count])):
        return lambda _: False
    overlaps = overlap.detector(tensors, _pairs(count, len(tensors)))
    return lambda tensors: not (_is_read_only(tensors[:count]) or _is_unwatched() or overlaps(tensors))


def _pairs(written: int, total: int) -> list[tuple[int, int]]:
    return [(first, second) for first, second in itertools.combinations(range(total), 2) if first < written]


def _is_read_only(targets: Tensors) -> bool:
    return not torch.is_inference_mode_enabled() and any(x.is_inference() for x in targets)


def _is_unwatched() -> bool:
    return torch.is_grad_enabled() and compat.saved_tensors_are_hooked()


class _Untouched(torch.autograd.Function):
    """Claims to overwrite `x`, to hear whether autograd allows it. It objects only once the write is done."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad
