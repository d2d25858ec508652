"""The zigzag split against Megatron-Core's own functions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torch_rope
from shared_specs import ContextParallel, RopeSpec
from tests.runtime.torch_side.helpers import both_backends, count, tensor

pytestmark = [pytest.mark.megatron, pytest.mark.parametrize(("size", "rank"), [(1, 0), (2, 0), (2, 1), (4, 2)])]


def group(size, rank):
    return SimpleNamespace(size=lambda: size, rank=lambda: rank)


def test_rows_of_a_packed_table(size, rank):
    from megatron.core.models.common.embeddings.rope_utils import _get_thd_freqs_on_this_cp_rank

    cu, rows = [0, 8, 32, 48], count(48, start=0)
    theirs = [
        _get_thd_freqs_on_this_cp_rank(rank, size, torch.empty(length // size), rows, start)
        for start, length in zip(cu, np.diff(cu), strict=False)
    ]
    ours = torch_rope.shard(rows, ContextParallel.from_group(group(size, rank)), axis=0, cu_seqlens=cu)
    assert torch.equal(ours, torch.cat(theirs))


@both_backends
def test_packed_rotation(backend, size, rank):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
    from megatron.core.transformer import TransformerConfig

    spec, x = RopeSpec(16), tensor(48 // size, 2, 24)
    cu = torch.tensor([0, 8, 8, 32, 48], dtype=torch.int32, device=x.device)
    angles = (count(24, start=0)[:, None] * torch.tensor(spec.inv_freq, device=x.device)).float()
    config = TransformerConfig(num_layers=1, hidden_size=48, num_attention_heads=2)
    table = angles.repeat(1, 2)[:, None, None]
    theirs = apply_rotary_pos_emb(x, table, config, cu, cp_group=group(size, rank), max_seqlen=24)
    positions = torch_rope.make_positions(len(x), cu_seqlens=cu, cp=ContextParallel.from_group(group(size, rank)))
    ours = torch_rope.apply(x, spec, positions, layout="thd", backend=backend)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
