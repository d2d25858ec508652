"""LTX-2's processors. Its norm runs across the heads, and each head has angles of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rope import Tables, rms_norm_apply
from torch_rope.integrations.diffusers._processors import Processor, project_output


def _tables(attn: Any, cos_sin: Sequence[Tensor]) -> Tables:
    """Split tables are `[batch, heads, tokens, pairs]`, and interleaved ones `[batch, tokens, channels]`."""
    if attn.rope_type == "split":
        cos, sin = [table.transpose(1, 2) for table in cos_sin]
        return Tables(cos, sin, rotary_dim=2 * cos.shape[-1], per_head=True)
    cos, sin = [table.unflatten(-1, (attn.heads, -1)) for table in cos_sin]
    return Tables(cos, sin, rotary_dim=cos.shape[-1], pairing="adjacent", per_head=True)


def _is_understood(attn: Any, cos_sin: Sequence[Tensor] | None) -> bool:
    return cos_sin is not None and cos_sin[0].ndim == {"split": 4, "interleaved": 3}.get(attn.rope_type)


class Ltx2(Processor):
    """Between audio and video, q and k come from different streams, each with its tables."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Any = None,
        key_rotary_emb: Any = None,
    ) -> Tensor:
        given = attn, hidden_states, encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb
        return self._layer(*given) if _is_understood(attn, query_rotary_emb) else self.stock.__call__(self, *given)

    def _layer(
        self, attn: Any, x: Tensor, other: Tensor | None, mask: Any, q_tables: Any, k_tables: Any, share: Any = None
    ) -> Tensor:
        """`share` is how much of the result comes from attention. The rest is v."""
        source = x if other is None else other
        if mask is not None:
            mask = attn.prepare_attention_mask(mask, source.shape[1], len(source))
            mask = mask.reshape(len(source), attn.heads, -1, mask.shape[-1])
        q, k, v = [
            each.unflatten(-1, (attn.heads, -1)) for each in (attn.to_q(x), attn.to_k(source), attn.to_v(source))
        ]
        options: dict[str, Any] = {"eps": attn.norm_q.eps, "across_heads": True, "backend": self.backend}
        weights = attn.norm_q.weight, attn.norm_k.weight
        if other is None and k_tables is None:
            q, k = rms_norm_apply((q, k), weights, _tables(attn, q_tables), **options)
        else:
            q = rms_norm_apply(q, weights[0], _tables(attn, q_tables), **options)
            k = rms_norm_apply(k, weights[1], _tables(attn, k_tables or q_tables), **options)
        out = self._attend((q, k, v), mask)
        if share is not None:
            out = v.flatten(2).lerp(out, share)
        if attn.to_gate_logits is not None:
            gates = 2 * torch.sigmoid(attn.to_gate_logits(x))
            out = (out.unflatten(-1, (attn.heads, -1)) * gates[..., None]).flatten(2)
        return project_output(attn, out)


class Ltx2Perturbed(Ltx2):
    """Guidance may skip attention for some samples, or for all."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Any = None,
        key_rotary_emb: Any = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> Tensor:
        given = attn, hidden_states, encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb
        if all_perturbed is None:
            all_perturbed = perturbation_mask is not None and not perturbation_mask.any()
        if all_perturbed or not _is_understood(attn, query_rotary_emb):
            return self.stock.__call__(self, *given, perturbation_mask, all_perturbed)
        return self._layer(*given, perturbation_mask)
