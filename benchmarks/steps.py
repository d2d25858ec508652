"""What the benchmarks of whole steps share. Their models have real widths, few layers and random weights."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.passes import within
from benchmarks.workload import Contender

Step = Callable[[], torch.Tensor]
_TOLERANCE = 0.05  # of the result's norm, for bfloat16 rounding through the layers


def twin(model: Any) -> Any:
    """A copy that can be patched by itself, but has the same weights in the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def compared(steps: dict[str, Step], target: float = 1.0, exact: torch.Tensor | None = None) -> list[Contender]:
    """Each is checked against the "unpatched" step, and `target` is for the "patched" one.

    Where that step's own rounding is too coarse, pass the `exact` result. None may then be further from it.
    """
    stock = steps["unpatched"]().float()
    own_error = 0.0 if exact is None else float((stock - exact).norm() / exact.norm())
    near = within([stock if exact is None else exact], max(_TOLERANCE, own_error))

    def check(result: torch.Tensor) -> None:
        near([result])

    return [
        Contender(name, step, None if name == "unpatched" else check, target if name == "patched" else None)
        for name, step in steps.items()
    ]


def training(model: torch.nn.Module, loss: Callable[[Any], torch.Tensor], compiled: bool) -> Step:
    """It returns the first layer's gradient, which has passed every rotation. The weights do not move."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=True)
    first = next(weight for name, weight in model.named_parameters() if re.search("q_(a_)?proj|linear_qkv", name))
    loss = compiled_apart(loss) if compiled else loss

    def step() -> Any:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        return first.grad

    return step


def compiled_apart(function: Any, **options: Any) -> Any:
    """Dynamo keeps its results with a function's code. In a copy, no call first fails another contender's guards."""
    own = type(function)(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(own, dynamic=False, **options)
