"""An op's kernel as autograd, `torch.func` and the tracers see it.

A compiled program calls the operators at every step, so they are registered by hand: `torch.library.custom_op` takes
longer on the host than the launch does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_rope._runtime import calls, compat, compiled_writes, derivatives, mutation, plans, repeats
from torch_rope._runtime.calls import Call
from torch_rope._runtime.derivatives import Optionals, Tape
from torch_rope._runtime.op import LIBRARY, TAGS, Given, Op, Tensors, flatten, is_tracked, overwritten
from torch_rope._runtime.repeats import Route


@repeats.repeatable
def kernel(op: Op[Given], given: Given) -> Tensors:
    """The kernel, by the cheapest route that everything watching the call can follow."""
    call, tensors = Call.of(op, given), flatten(given)
    if op.linear and compat.is_transformed():
        return _Transformed.apply(Tape(call, tensors, functools.partial(_below_autograd, call)), *tensors)
    if op.overwrites:
        checked = functools.partial(_overwrite, call)
        is_plain = compat.has_memory(tensors) and not is_tracked(tensors)
        return repeats.take(plans.guarded(call, tensors, (), checked) if is_plain else Route(checked), tensors)
    if compat.has_memory(tensors):
        return repeats.take(_taped(_with_views(plans.route(call, tensors), op, given), call, tensors), tensors)
    if is_tracked(tensors) and type(op).views is not Op.views and compat.can_trace_functions():
        # An operator may not return a view of its argument, so the views join its results inside a function.
        tape = Tape(call, tensors, lambda tensors: [*_below_autograd(call, tensors), *op.views(call.operands(tensors))])
        return _Differentiated.apply(tape, *tensors)
    return [*_operator(call, tensors), *op.views(given)]


def _operator(call: Call, tensors: Tensors) -> Tensors:
    """The kernel as a call that tracers can record."""
    return torch.ops.rope_kernels.kernel(list(tensors), calls.text(*call))


def _below_autograd(call: Call, tensors: Tensors) -> Tensors:
    if compat.has_memory(tensors):
        return plans.route(call, tensors).run(tensors)
    with compat.below_autograd():
        return _operator(call, tensors)


def _with_views(route: Route, op: Op[Given], given: Given) -> Route:
    start = flatten(given)[0].storage_offset()
    views = [(view.shape, view.stride(), view.storage_offset() - start) for view in op.views(given)]

    def run(tensors: Tensors) -> Tensors:
        x, start = tensors[0], tensors[0].storage_offset()
        return [*route.run(tensors), *[x.as_strided(shape, strides, start + ahead) for shape, strides, ahead in views]]

    return route._replace(run=run) if views else route


def _taped(route: Route, call: Call, tensors: Tensors) -> Route:
    """With a backward pass, if these tensors need one."""
    if not is_tracked(tensors):
        return route
    tape = Tape(call, tensors, route.run)
    return Route(lambda tensors: _Differentiated.apply(tape, *tensors))


def _overwrite(call: Call, tensors: Tensors) -> Tensors:
    """Refuses what may not be overwritten, and tells autograd or the compiler of the rest."""
    op, given = call.op, call.operands(tensors)
    mutation.refuse(op, given)
    for x in overwritten(op, given):
        if is_tracked([x]):
            alone = op.takes([x], *given[1:])
            tape = Tape(Call.of(op, alone), flatten(alone), lambda tensors: tensors[:1])
            _Overwritten.apply(tape, x, *[other.detach() for other in flatten(given[1:])])
    if compat.has_memory(tensors):
        return plans.route(call, tensors).run(tensors)
    return compiled_writes.record(op, given)


@repeats.repeatable
def _backward(call: Call, saved: Optionals, grads: Optionals, needed: Sequence[bool]) -> Optionals:
    return derivatives.backward(call, saved, grads, needed, kernel)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outs = tape.forward(tensors)
        tape.save(ctx, tensors, outs)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call = ctx.tape.call
        grads = grads[: len(grads) - call.op.residuals]
        if not call.op.linear and derivatives.is_differentiated(grads):
            return None, *derivatives.portable_backward(ctx.tape, ctx.saved_tensors, grads)
        return None, *_backward(call, ctx.saved_tensors, grads, ctx.needs_input_grad[1:])


class _Transformed(_Differentiated):
    """The form of function that `torch.func` needs, which takes longer to call."""

    @staticmethod
    def forward(tape: Tape, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        return tuple(tape.forward(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outs: Tensors) -> None:
        inputs[0].save(ctx, inputs[1:], outs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        return derivatives.jvp(ctx.tape, ctx.saved_tensors, tangents, kernel)

    @staticmethod
    def vmap(info: Any, dims: Any, tape: Tape, *tensors: torch.Tensor) -> tuple[tuple[torch.Tensor, ...], int]:
        call = tape.call
        return tuple(call.op.vmap(info.batch_size, call.operands(tensors), call.operands(dims[1:]))), 0


class _Overwritten(_Differentiated):
    """Tells autograd that a linear op is about to overwrite `x`. One function cannot mark two views."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, x: torch.Tensor, *others: torch.Tensor) -> Any:  # type: ignore[override]
        ctx.mark_dirty(x)
        return _Differentiated.forward(ctx, tape, x, *others)


def define(schema: str, parse: Callable[..., tuple[Op[Any], Any]]) -> None:
    """An operator that exported programs store. `parse` finds the op and its operands in the operator's arguments."""

    @repeats.repeatable
    def with_autograd(*arguments: Any) -> list[torch.Tensor]:
        op, given = parse(*arguments)
        call, tensors = Call.of(op, given), flatten(given)
        # A traced program has chosen its backend for good, though it may now be given tensors that need more.
        if compat.has_tangents(tensors):
            raise ValueError("a traced kernel has no forward mode; trace this program with backend='torch'")
        if is_tracked(tensors) and (obstacle := op.obstacle(given)):
            raise ValueError(f"{obstacle.reason}, but this program was traced with the kernel; trace it again")
        is_real = compat.has_memory(tensors)
        route = plans.route(call, tensors) if is_real else Route(functools.partial(_below_autograd, call))
        return list(repeats.take(_taped(route, call, tensors), tensors))

    @repeats.repeatable
    def launch(*arguments: Any) -> list[torch.Tensor]:
        op, given = parse(*arguments)
        return list(repeats.take(plans.route(Call.of(op, given), flatten(given)), flatten(given)))

    def outputs(*arguments: Any) -> list[torch.Tensor]:
        op, given = parse(*arguments)
        return op.outputs(given)

    name = LIBRARY.define(schema, tags=TAGS)
    LIBRARY.impl(name, with_autograd, "Autograd")
    LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rope_kernels::{name}", outputs, lib=LIBRARY)


def _parse(tensors: Tensors, text: str) -> tuple[Op[Any], Any]:
    call = calls.decode(text)
    return call.op, call.operands(tensors)


define("kernel(Tensor[] tensors, str call) -> Tensor[]", _parse)
