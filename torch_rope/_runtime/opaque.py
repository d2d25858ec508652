"""Functions that Dynamo records without looking inside. Imported only while it traces, since this loads Dynamo."""

from typing import Any

import torch

from torch_rope._ops.rotate import op as _ops
from torch_rope._runtime import mutation as _inplace
from torch_rope._runtime import op as _fusion


@torch.compiler.allow_in_graph
def functional(*arguments: Any) -> list[torch.Tensor]:
    return list(_ops.rotate(*arguments))


@torch.compiler.allow_in_graph
def overwrite(xs: list[torch.Tensor], *arguments: Any) -> list[torch.Tensor]:
    _inplace.rotate(xs, *arguments)
    return xs  # Dynamo wants tensors back.


@torch.compiler.allow_in_graph
def run(*arguments: Any) -> list[torch.Tensor]:
    return _fusion.run(*arguments)
