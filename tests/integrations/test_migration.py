"""Each function of docs/migration.md against the one that it replaces."""

import contextlib
import importlib
import importlib.metadata
import re
import runpy
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.machine import DEVICE, ROOT
from tests.runtime.torch_side.helpers import tensor

CU = torch.tensor([0, 8, 20], dtype=torch.int32, device=DEVICE)
STARTS = torch.tensor([3, 7], dtype=torch.int32, device=DEVICE)


def snippet(heading):
    page, namespace = (ROOT / "docs/migration.md").read_text(encoding="utf-8"), {}
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.S)[1], namespace)
    return SimpleNamespace(**namespace)


def assert_same(ours, theirs, x, *arguments, theirs_also=(), **options):
    results = []
    for function, more in ((ours, {}), (theirs, dict(theirs_also))):
        out = function(x.requires_grad_().clone(), *arguments, **options, **more)
        results.append((out, torch.autograd.grad(out, x, tensor(*out.shape, seed=3))))
    torch.testing.assert_close(*results)


@pytest.mark.peers
def test_liger():
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    def both(function):
        return lambda x, *tables: torch.cat(function(x[:, :4].clone(), x[:, 4:].clone(), *tables), 1)

    cos, sin = (tensor(2, 5, 8, seed=seed).tile(2) for seed in (1, 2))
    assert_same(both(snippet("Liger").liger_rotary_pos_emb), both(liger_rotary_pos_emb), tensor(2, 6, 5, 16), cos, sin)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 2, 3, 24), {}),
        ((2, 5, 3, 24), {"tensor_format": "bshd", "interleaved": True, "start_positions": STARTS}),
        ((6, 2, 3, 24), {"cp_size": 2, "cp_rank": 1}),
        ((20, 3, 24), {"tensor_format": "thd", "cu_seqlens": CU, "start_positions": STARTS}),
        ((10, 3, 24), {"tensor_format": "thd", "cu_seqlens": CU, "cp_size": 2, "cp_rank": 1}),
    ],
)
def test_transformer_engine(shape, options):
    """Its unfused path is one file, which imports the compiled parts and does not use them."""
    path = importlib.metadata.distribution("transformer_engine").locate_file(
        "transformer_engine/pytorch/attention/rope.py"
    )
    compiled = ("transformer_engine_torch", "transformer_engine.pytorch.cpp_extensions.fused_attn")
    with mock.patch.dict(sys.modules, dict.fromkeys(compiled, mock.Mock())):
        theirs = runpy.run_path(str(path))["apply_rotary_pos_emb"]
    assert_same(
        snippet("Transformer Engine").apply_rotary_pos_emb, theirs, tensor(*shape), tensor(32, 1, 1, 16), **options
    )


@pytest.mark.peers
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 5, 3, 24), {"seqlen_offsets": 4}),
        ((2, 5, 3, 24), {"interleaved": True, "inplace": True, "seqlen_offsets": STARTS}),
        ((20, 3, 24), {"cu_seqlens": CU, "seqlen_offsets": STARTS}),
    ],
)
def test_flash_attention(shape, options, monkeypatch):
    """Its package loads the compiled attention, which its rotary code does not need."""
    package = ModuleType("flash_attn")
    package.__path__ = [str(importlib.metadata.distribution("flash_attn").locate_file("flash_attn"))]
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    if DEVICE == "cpu":  # Its kernel then runs in Triton's interpreter.
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.library, "wrap_triton", lambda kernel: kernel)
    theirs = importlib.import_module("flash_attn.layers.rotary").apply_rotary_emb
    ours, tables = snippet("FlashAttention").apply_rotary_emb, [tensor(32, 8, seed=seed) for seed in (1, 2)]
    assert_same(ours, theirs, tensor(*shape), *tables, theirs_also={"max_seqlen": 12}, **options)


@pytest.mark.megatron
def test_megatrons_mrope(monkeypatch):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
    from megatron.core.models.common.embeddings.rotary_pos_embedding import MultimodalRotaryEmbedding
    from megatron.core.transformer import TransformerConfig

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0 if DEVICE == "cuda" else "cpu")
    ours, sections = snippet("Megatron's fused mRoPE"), [4, 2, 2]
    embedding, positions = MultimodalRotaryEmbedding(16, 1.0), torch.randint(30, (3, 2, 20), device=DEVICE)
    raw, merged = positions[..., None] * embedding.inv_freq, embedding(positions, sections)
    config = TransformerConfig(num_layers=1, hidden_size=48, num_attention_heads=2)
    group = SimpleNamespace(size=lambda: 2, rank=lambda: 1)
    assert_same(
        lambda t: ours.fused_apply_mrope(t, raw, sections),
        lambda t: apply_rotary_pos_emb(t, merged, config, cp_group=group),
        tensor(20, 2, 3, 24),
    )
    assert_same(
        lambda t: ours.fused_apply_mrope_thd(t, CU, raw[:, :1], sections, cp_size=2, cp_rank=1),
        lambda t: apply_rotary_pos_emb(t, merged[:, :1], config, CU, cp_group=group),
        tensor(10, 3, 24),
    )
