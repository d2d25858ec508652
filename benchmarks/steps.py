"""Makes contenders of whole steps, each checked against the unpatched one."""

import torch

from benchmarks.passes import within
from benchmarks.workload import Contender
from torch_rope._commands.steps import Step

_TOLERANCE = 0.05  # of the result's norm, for bfloat16 rounding through the layers


def compared(steps: dict[str, Step], target: float = 1.0, exact: torch.Tensor | None = None) -> list[Contender]:
    """Each is checked against the "unpatched" step, and `target` is for the "patched" one.

    Where that step's own rounding is too coarse, pass the `exact` result. None may then be further from it.
    """
    stock = steps["unpatched"]().float()
    own_error = 0.0 if exact is None else float((stock - exact).norm() / exact.norm())
    near = within([stock if exact is None else exact], max(_TOLERANCE, own_error))

    def check(result: torch.Tensor) -> None:
        near([result])

    unchecked = None if exact is None else "unpatched"  # Its own error is the tolerance.
    return [
        Contender(name, step, None if name == unchecked else check, target if name == "patched" else None)
        for name, step in steps.items()
    ]
