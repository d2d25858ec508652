"""The models and the batches on which both plugins are tested."""

from typing import NamedTuple
from unittest import mock

import torch

from tests.integrations.replacing import replaced

HIDDEN, HEADS, KV_HEADS, WIDTH = 64, 4, 2, 32
PAGE, PAGES = 16, 6
_LONGER = {"factor": 4.0, "original_max_position_embeddings": 32}
RULES = {
    "mrope": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", **_LONGER},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_LONGER},
    "longrope": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16, **_LONGER},
}
CONFIG = {
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": WIDTH,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "max_position_embeddings": 128,
}


class Step(NamedTuple):
    """For each of two requests, the tokens in the cache and the new ones."""

    cached: tuple[int, int]
    new: tuple[int, int]

    @property
    def lengths(self):
        return [cached + new for cached, new in zip(self.cached, self.new, strict=True)]

    @property
    def pages(self):
        return torch.tensor([[4, 1], [2, 5]], dtype=torch.int32)

    @property
    def every_slot(self):
        return (self.pages[..., None] * PAGE + torch.arange(PAGE)).flatten(1)

    def slots(self):
        return torch.cat([row[a:b] for row, a, b in zip(self.every_slot, self.cached, self.lengths, strict=True)])

    def positions(self, axes=False, padding=0):
        """With axes, a slice of a wider buffer, as both engines have it."""
        parts = [torch.arange(a, b) for a, b in zip(self.cached, self.lengths, strict=True)]
        plain = torch.cat([*parts, torch.zeros(padding, dtype=torch.int64)])
        if not axes:
            return plain
        return torch.zeros(3, 65, dtype=torch.int64)[:, : len(plain)].copy_(torch.stack([plain, plain // 3, plain % 5]))

    def hidden(self, dtype=torch.float32, padding=0):
        seeded = torch.Generator().manual_seed(sum(self.lengths))
        return torch.randn(sum(self.new) + padding, HIDDEN, generator=seeded).to(dtype)


# Two prompts, of which one crosses a page; more of each; and a decoding step.
STEPS = Step((0, 0), (17, 3)), Step((17, 3), (2, 3)), Step((19, 6), (1, 1))


def randomise(model):
    seeded = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        values = torch.randn(weight.shape, generator=seeded) / 8
        weight.data.copy_(values + (weight.ndim == 1))
    return model


def assert_alike(ours, theirs):
    """The engines round after the norm and after each product, and the kernel once."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert theirs.float().abs().max() > 0.1
    if ours.itemsize == 1:  # A value on the edge between two codes may take either.
        apart = (ours.view(torch.uint8).int() - theirs.view(torch.uint8).int()).abs()
        assert apart.max() <= 1
        assert apart.count_nonzero() <= theirs.view(torch.uint8).count_nonzero() / 100
    else:
        bound = max(2 * torch.finfo(ours.dtype).eps, 4e-6) * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)


class _Tanh(torch.nn.Tanh):
    variance_epsilon = 1e-6  # SGLang reads it.


# Each is a context manager. Both engines share one rotary module among all layers.
CHANGES = {
    "a hook on a norm": lambda layer: layer.k_norm.register_forward_hook(lambda _, __, out: out / 2),
    "a hook on the rotation": lambda layer: layer.rotary_emb.register_forward_hook(lambda _, args, __: args[1:]),
    "a hook on attention": lambda layer: layer.attn.register_forward_pre_hook(lambda _, xs: (xs[0], -xs[1], *xs[2:])),
    "a norm's own forward": lambda layer: replaced(layer.q_norm, "forward"),
    "a norm's chosen method": lambda layer: mock.patch.object(layer.q_norm, "_forward_method", torch.tanh),
    "another norm": lambda layer: mock.patch.dict(layer._modules, q_norm=_Tanh()),
}
