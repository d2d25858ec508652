"""A real Megatron-Core GPT on one device, without Transformer Engine or Apex."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    from megatron.core import parallel_state, tensor_parallel

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel_state.initialize_model_parallel(1, 1)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def build(length: int, vocabulary: int, position_embedding_type: str = "rope", **settings: Any) -> torch.nn.Module:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(0)
    config = TransformerConfig(hidden_dropout=0.0, attention_dropout=0.0, **settings)
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization=config.normalization)
    return GPTModel(config, layer, vocabulary, length, position_embedding_type=position_embedding_type)


def loss(model: torch.nn.Module, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    length = tokens.shape[1]
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)
    logits = model(tokens, positions, hidden)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten())
