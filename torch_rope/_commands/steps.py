"""What all timed steps share. Their models have real widths, few layers and random weights."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch

Step = Callable[[], torch.Tensor]


def finish(_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def twin(model: Any) -> Any:
    """A copy that can be patched by itself, but has the same weights in the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def training(model: torch.nn.Module, loss: Callable[[Any], torch.Tensor], compiled: bool) -> Step:
    """It returns an early weight's gradient, which has passed every rotation. The weights do not move."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=True)
    queries = (weight for name, weight in model.named_parameters() if re.search("q_(a_)?proj|linear_qkv|to_q", name))
    first = next(queries, next(model.parameters()))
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
