"""Contenders for the forward or the backward pass of a function of several tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from benchmarks.workload import Contender, to_jax

Tensors = Sequence[torch.Tensor]
ROUNDED, PEER = 0.004, 0.02  # tolerances for ours and for the others, of the result's norm


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def copy_of(moved: int) -> Contender:
    """One elementwise pass that reads and writes `moved` bytes in all."""
    return Contender("copy", noise(moved // 4).neg, None)


def _to_torch(array: Any) -> torch.Tensor:
    return array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def within(wanted: Tensors, tolerance: float, pick: Callable[[Any], Any] = list) -> Callable[[Any], None]:
    """A check that what `pick` takes from a result is near `wanted`, in proportion to its norm."""

    def check(result: Any) -> None:
        for got, want in zip(pick([_to_torch(array) for array in result]), wanted, strict=True):
            if not (error := float((got.reshape(want.shape) - want).norm() / want.norm())) <= tolerance:
                raise AssertionError(f"wrong output: it differs by {error:.3g} of its norm")

    return check


class Passes:
    """Each function takes `ins` and then sources of its own, and returns a sequence. `exact` runs in float32.

    A contender times the `backward` pass if asked, and the forward pass otherwise or with `forward`.
    """

    def __init__(
        self, ins: Tensors, exact: Callable[..., Any], sources: Sequence[Any], backward: bool, forward: bool = False
    ) -> None:
        self.ins, self.backward, self.forward = ins, backward, forward or not backward
        wide = [x.detach().float().requires_grad_(backward) for x in ins]
        outs = exact(*wide, *sources)
        self.grads = [noise(*out.shape) for out in outs]
        found = torch.autograd.grad(outs, wide, [grad.float() for grad in self.grads]) if backward else ()
        self.wanted = [each.detach() for each in (*outs[: len(outs) * self.forward], *found)]

    def in_torch(
        self, name: str, function: Callable[..., Any], sources: Tensors, tolerance: float, target: float | None = None
    ) -> Contender:
        ins = [x.detach().requires_grad_(self.backward) for x in self.ins]
        earlier = None if self.forward else function(*ins, *sources)

        def call() -> list[torch.Tensor]:
            outs = earlier or function(*ins, *sources)
            grads = [grad.reshape(out.shape) for grad, out in zip(self.grads, outs, strict=True)]
            found = torch.autograd.grad(outs, ins, grads, retain_graph=not self.forward) if self.backward else ()
            return [*outs[: len(outs) * self.forward], *found]

        return Contender(name, call, within(self.wanted, tolerance), target)

    def in_jax(
        self, name: str, function: Callable[..., Any], sources: Tensors, tolerance: float, target: float | None = None
    ) -> Contender:
        def run(ins: Any, sources: Any, grads: Any) -> Any:
            outs, back = jax.vjp(lambda *ins: tuple(function(*ins, *sources)), *ins)
            grads = tuple(grad.astype(out.dtype) for grad, out in zip(grads, outs, strict=False))
            return [*outs[: len(outs) * self.forward], *(back(grads) if self.backward else ())]

        call = functools.partial(jax.jit(run), *map(to_jax, (self.ins, sources, self.grads if self.backward else ())))
        return Contender(name, call, within(self.wanted, tolerance), target)
