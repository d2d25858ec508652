"""What the steps of mHC share."""

from collections.abc import Hashable
from typing import Any

import torch

from shared_specs import _mhc
from shared_specs._backends import Obstacle
from shared_specs._ops import mhc as mhc_rules
from torch_rope._ops.rotate.op import Tensors


def obstacle(tensors: Tensors, streams: int, key: str | None = None) -> Obstacle | None:
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        return Obstacle("the kernel does not compute in float64")
    return mhc_rules.obstacle(streams, _mhc.decode(key).iterations if key else 0)


def widened(*tensors: torch.Tensor) -> list[torch.Tensor]:
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Aligned too, so that the width alone says whether a thread loads several channels at once."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def run(plan: Any, ins: Tensors, outs: Tensors, *settings: Hashable) -> None:
    from torch_rope._runtime import launch

    launch.run(plan, [_dense(tensor) for tensor in ins], outs, (), *settings)


def add_up(partials: Tensors, outs: Tensors) -> None:
    from torch_rope._device import reduce as sums

    run(sums.plan, partials, outs)
