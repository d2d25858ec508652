"""The derivatives of a kernel, from what its op declares. `run` takes an op and its operands to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_rope._runtime import compat
from torch_rope._runtime.calls import Call
from torch_rope._runtime.op import Backward, Op, Tensors, flatten, owners

_Run = Callable[[Op[Any], Any], Tensors]
Optionals = Sequence[torch.Tensor | None]


class Tape:
    """What autograd needs of a call, worked out once for all that take its route."""

    def __init__(self, call: Call, tensors: Tensors, forward: Callable[[Tensors], Tensors]) -> None:
        self.call = call
        self.forward = forward
        self.types = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        saves = call.op.saves
        self._is_saved = [saves is None or name in saves for name in owners(call.places)]

    def save(self, ctx: Any, tensors: Tensors, outs: Tensors) -> None:
        ctx.tape = self
        op = self.call.op
        saved = [
            # Autograd cannot save a tensor that was made in inference mode.
            (tensor.clone() if tensor.is_inference() else tensor) if is_saved else None
            for tensor, is_saved in zip(tensors, self._is_saved, strict=True)
        ]
        residuals = outs[len(outs) - op.residuals :]
        ctx.save_for_backward(*saved, *[outs[at] for at in op.saves_results], *residuals)
        ctx.set_materialize_grads(not op.linear)
        if not op.linear:
            ctx.mark_non_differentiable(*residuals)
        elif compat.transforms_active():
            ctx.save_for_forward(*saved)
        elif not all(needed := ctx.needs_input_grad[1 : 1 + len(outs)]):
            ctx.mark_non_differentiable(*[out for out, wanted in zip(outs, needed, strict=True) if not wanted])


def backward(call: Call, saved: Optionals, grads: Optionals, needed: Sequence[bool], run: _Run) -> Optionals:
    """One entry for each tensor. `saved` has one too, and then the residuals."""
    op, count = call.op, len(needed)
    if op.linear:
        return [*_linear(op.transposed(), call.operands(saved), grads, run), *[None] * (count - len(grads))]
    names = owners(call.places)
    wanted = frozenset(name for name, is_needed in zip(names, needed, strict=True) if is_needed)
    back = Backward(call.operands(saved), flatten(saved[count:]), flatten(grads), wanted)
    with compat.without_autocast(back.grads[0].device):
        found = op.backward(back)
    by_owner = {name: iter(flatten(found.get(name))) for name in names}
    return [next(by_owner[name], None) for name in names]


def is_differentiated(grads: Tensors) -> bool:
    """Whether the backward pass that is running is itself differentiated or batched."""
    return torch.is_grad_enabled() or compat.func_transforms() or any(map(compat.is_legacy_batched, grads))


def portable_backward(tape: Tape, saved: Optionals, grads: Tensors) -> Optionals:
    """Any value serves for what was not saved."""
    tensors = dict(enumerate(_or_zeros(saved, tape.types)))
    floats = {at: tensor for at, tensor in tensors.items() if tensor.is_floating_point()}

    def forward(floats: dict[int, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        given = tape.call.operands(list((tensors | floats).values()))
        return tuple(tape.call.op.portable(given))[: len(grads)]

    with compat.without_autocast(grads[0].device):
        (found,) = torch.func.vjp(forward, floats)[1](tuple(grads))
    return [found.get(at) for at in tensors]


def jvp(tape: Tape, saved: Optionals, tangents: Optionals, run: _Run) -> tuple[torch.Tensor, ...]:
    call = tape.call
    found = _linear(call.op, call.operands(saved), call.operands(tangents)[0], run)
    return tuple(_or_zeros(found, tape.types))


def _linear(op: Op[Any], saved: Any, values: Optionals, run: _Run) -> Optionals:
    """`op` of each of `values` that is not None, in place of the first operand of `saved`."""
    present = flatten(values)
    if not present:
        return values
    given = op.takes(present, *saved[1:])
    # The vmap behind `is_grads_batched` cannot be taught an operator.
    if any(map(compat.is_legacy_batched, present)) or op.obstacle(given):
        with compat.without_autocast(present[0].device):
            results = iter(op.portable(given))
    else:
        results = iter(run(op, given))
    return [None if value is None else next(results) for value in values]


def _or_zeros(tensors: Optionals, types: Sequence[Any]) -> list[torch.Tensor]:
    return [
        torch.zeros(shape, dtype=dtype, device=device) if tensor is None else tensor
        for tensor, (shape, dtype, device) in zip(tensors, types, strict=False)
    ]
