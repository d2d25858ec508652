"""What the ops of mHC share."""

from typing import Any

import torch

from shared_specs import _mhc
from shared_specs._backends import Obstacle
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import label
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Given, Labels, flatten, with_tensors, working_dtype


def labels(given: Any, tokens: int, *results: str) -> Labels:
    """For tensors that have `tokens` dimensions of tokens, and results of these names."""
    return {name: label(name, tokens) for name in given._fields}, [label(name, tokens) for name in results]


def obstacle(given: Any, streams: int, key: str | None = None) -> Obstacle | None:
    if any(tensor.dtype == torch.float64 for tensor in flatten(given)):
        return Obstacle("the kernel does not compute in float64")
    return mhc_rules.obstacle(streams, _mhc.decode(key).iterations if key else 0)


def widened(*tensors: torch.Tensor) -> list[torch.Tensor]:
    dtype = working_dtype(*tensors)
    return [tensor.to(dtype) for tensor in tensors]


def like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def dense(plan: Plan, given: Given) -> Given:
    """Aligned too, so that the width alone says whether a thread loads several channels at once."""
    return with_tensors(
        given, [x if x.is_contiguous() and plan.is_aligned(x) else plan.copy(x) for x in flatten(given)]
    )
