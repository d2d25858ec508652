"""A function that Dynamo records without looking inside. Imported only while it traces, since this loads Dynamo."""

import torch

from torch_rope._runtime import dispatch


@torch.compiler.allow_in_graph
def run_text(tensors: list[torch.Tensor], text: str, backend: str) -> list[torch.Tensor]:
    """The first tensor and then the results, because Dynamo wants a tensor back from an op that has none."""
    return [tensors[0], *dispatch.run_text(tensors, text, backend)]
