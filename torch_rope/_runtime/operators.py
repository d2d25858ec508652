"""An op's kernel as autograd, `torch.func` and the tracers see it.

A compiled program calls the operators at every step, so they are registered by hand: `torch.library.custom_op` takes
longer on the host than the launch does.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_rope._runtime import compat, derivatives, mutation, repeats
from torch_rope._runtime.op import Given, Op, Tensors, decode, flatten, is_tracked, overwritten

LIBRARY = torch.library.Library("rope_kernels", "FRAGMENT")


def kernel(op: Op[Given], given: Given) -> Tensors:
    """The kernel, by the cheapest route that everything watching the call can follow."""
    tensors = flatten(given)
    if op.linear and compat.is_transformed():
        return _Transformed.apply(op, *tensors)
    if compat.has_memory(tensors):
        if op.overwrites:
            _mark_overwritten(op, given)
        elif is_tracked(tensors):
            return _Differentiated.apply(op, *tensors)
        return repeats.launch(op, tensors)
    if not op.overwrites:
        return op.operator(tensors)
    # A compiler can reuse the memory of an operator's arguments only if it returns no list.
    targets, outs = overwritten(op, given), op.outputs(given)
    torch.ops.rope_kernels.overwrite(targets, tensors[len(targets) :], outs, op.text)
    return outs


def _below_autograd(op: Op[Any], tensors: Tensors) -> Tensors:
    if compat.has_memory(tensors):
        return repeats.launch(op, tensors)
    with compat.below_autograd():
        return op.operator(tensors)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op[Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outs = _below_autograd(op, tensors)
        derivatives.save(ctx, op, tensors, outs)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *derivatives.backward(ctx, grads, kernel)


class _Transformed(_Differentiated):
    """The form of function that `torch.func` needs, which takes longer to call."""

    @staticmethod
    def forward(op: Op[Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        return tuple(_below_autograd(op, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outs: Tensors) -> None:
        derivatives.save(ctx, inputs[0], inputs[1:], outs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        return derivatives.jvp(ctx, tangents, kernel)

    @staticmethod
    def vmap(info: Any, dims: Any, op: Op[Any], *tensors: torch.Tensor) -> tuple[tuple[torch.Tensor, ...], int]:
        return tuple(op.vmap(info.batch_size, op.operands(tensors), op.operands(dims[1:]))), 0


class _Overwritten(_Differentiated):
    """Tells autograd that a linear op is about to overwrite `x`. One function cannot mark two views."""

    @staticmethod
    def forward(ctx: Any, op: Op[Any], x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        ctx.mark_dirty(x)
        derivatives.save(ctx, op, (x, *others), [x])
        return x


def _mark_overwritten(op: Op[Any], given: Any) -> None:
    for x in overwritten(op, given):
        if is_tracked([x]):
            _Overwritten.apply(op, x, *[other.detach() for other in flatten(given[1:])])


def _refuse_to_differentiate(op: Op[Any], given: Any) -> None:
    """A traced program has chosen its backend for good, though it may now be given tensors that need more."""
    if obstacle := op.obstacle(given):
        raise ValueError(f"{obstacle.reason}, but this program was traced with the kernel; trace it again")


def define(schema: str, parse: Callable[..., tuple[Op[Any], Tensors]]) -> None:
    """An operator that exported programs store. `parse` finds the op and its tensors in the operator's arguments."""

    @repeats.repeatable
    def with_autograd(*arguments: Any) -> list[torch.Tensor]:
        op, tensors = parse(*arguments)
        if not is_tracked(tensors):
            return list(_below_autograd(op, tensors))
        _refuse_to_differentiate(op, op.operands(tensors))
        return list(_Differentiated.apply(op, *tensors))

    def outputs(*arguments: Any) -> list[torch.Tensor]:
        op, tensors = parse(*arguments)
        return op.outputs(op.operands(tensors))

    _register(schema, with_autograd, lambda *arguments: repeats.launch(*parse(*arguments)), outputs)


def _register(
    schema: str, with_autograd: Callable[..., Any], real: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    LIBRARY.impl(name, with_autograd, "Autograd")
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rope_kernels::{name}", fake, lib=LIBRARY)


def _overwrite_with_autograd(targets: Tensors, others: Tensors, outs: Tensors, text: str) -> None:
    op = decode(text)
    if is_tracked([*targets, *others]):
        given = op.operands([*targets, *others])
        _refuse_to_differentiate(op, given)
        mutation.refuse(op, given)
        _mark_overwritten(op, given)
    torch.autograd.graph.increment_version(targets)
    with compat.below_autograd():
        torch.ops.rope_kernels.overwrite(targets, others, outs, text)


@repeats.repeatable
def _overwrite(targets: Tensors, others: Tensors, outs: Tensors, text: str) -> None:
    op = decode(text)
    mutation.refuse_overlap(op, op.operands([*targets, *others]))
    repeats.launch(op, [*targets, *others], outs)


define("fused(Tensor[] tensors, str step) -> Tensor[]", lambda tensors, text: (decode(text), tensors))
_register(
    "overwrite(Tensor(a!)[] targets, Tensor[] others, Tensor(b!)[] outs, str step) -> ()",
    _overwrite_with_autograd,
    _overwrite,
    lambda *_: None,
)
