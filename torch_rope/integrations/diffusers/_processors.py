"""An attention processor for each family. diffusers passes arguments by name, so each has those of the stock one."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor
from torch.nn.functional import pad

from torch_rope import QkNorm, Tables, qkv, rms_norm_apply
from torch_rope.integrations import _norms
from torch_rope.integrations._stock import Stock

_Tensors = Sequence[Tensor]

_MAIN = "norm_q", "norm_k"
_TEXT = "norm_added_q", "norm_added_k"
_NORMS = _norms.kind(torch.nn.RMSNorm, Stock()), _norms.kind(RMSNorm, Stock(), bias=None)


class Processor:
    """It comes before `stock` among a class's bases, and hands it every call that it does not understand."""

    stock: ClassVar[Any]
    host: ClassVar[Any]  # The module of `stock`. Other libraries replace its functions, so each call looks them up.
    skipped: ClassVar[Stock]  # what `stock` runs and this class does not
    backend: ClassVar[str]
    attention_options: ClassVar[dict[str, Any]] = {"dropout_p": 0.0, "is_causal": False}  # as `stock` passes them
    _attention_backend: Any
    _parallel_config: Any

    def obstacle(self, attn: Any) -> str | None:
        """Why a layer has to run the stock processor, whatever the call."""
        reason = self.skipped.replaced() or _norms.obstacle(attn, _MAIN, _NORMS)
        return reason or (_norms.obstacle(attn, _TEXT, _NORMS) if _has_text_weights(attn) else None)

    def _attend(self, heads: _Tensors, mask: Tensor | None) -> Tensor:
        """From q, k and v to `[batch, tokens, channels]`."""
        settings = {"backend": self._attention_backend, "parallel_config": self._parallel_config}
        out = self.host.dispatch_attention_fn(*heads, attn_mask=mask, **self.attention_options, **settings)
        return out.flatten(2).to(heads[0].dtype)

    def _one_stream(self, heads: _Tensors, tables: Tables, norm: QkNorm, mask: Tensor | None) -> Tensor:
        q, k, v = heads
        options: dict[str, Any] = {"eps": norm.eps, "across_heads": norm.across_heads, "backend": self.backend}
        return self._attend([*rms_norm_apply((q, k), (norm.q_weight, norm.k_weight), tables, **options), v], mask)

    def _two_streams(self, streams: Sequence[_Tensors], tables: Any, norms: Any, mask: Tensor | None) -> Tensor:
        """Under autocast the streams may differ in dtype, and the stock processor's `cat` then promotes them."""
        dtypes = [torch.promote_types(first.dtype, second.dtype) for first, second in zip(*streams, strict=True)]
        streams = [[x.to(dtype) for x, dtype in zip(stream, dtypes, strict=True)] for stream in streams]
        return self._attend(qkv.join(streams, tables, norm=norms, backend=self.backend), mask)

    def _text_then_image(
        self, attn: Any, text: _Tensors, image: _Tensors, tables: Sequence[Tables], mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out = self._two_streams((text, image), tables, (_norm(attn, _TEXT), _norm(attn, _MAIN)), mask)
        of_text, of_image = out.split([text[0].shape[1], image[0].shape[1]], 1)
        return project_output(attn, of_image), attn.to_add_out(of_text.contiguous())


def _has_text_weights(attn: Any) -> bool:
    """Whether text has projections and norms of its own."""
    return getattr(attn, "added_kv_proj_dim", None) is not None


def _norm(attn: Any, names: tuple[str, str], across_heads: bool = False) -> QkNorm:
    q_norm, k_norm = [getattr(attn, name) for name in names]
    return QkNorm(q_norm.weight, k_norm.weight, eps=q_norm.eps, across_heads=across_heads)


def _width(attn: Any) -> int:
    """The channels that one mean runs over."""
    return _norms.shape(attn.norm_q)[0]


def _heads(parts: _Tensors, width: int) -> _Tensors:
    """The number of heads is left open, since tensor parallelism gives each rank only some."""
    return [part.unflatten(-1, (-1, width)) for part in parts]


def _project(attn: Any, x: Tensor) -> _Tensors:
    return _heads([attn.to_q(x), attn.to_k(x), attn.to_v(x)], _width(attn))


def _project_text(attn: Any, x: Tensor) -> _Tensors:
    return _heads([attn.add_q_proj(x), attn.add_k_proj(x), attn.add_v_proj(x)], _width(attn))


def project_output(attn: Any, x: Tensor) -> Tensor:
    """The projection and the dropout."""
    x = attn.to_out[0](x.contiguous())
    return attn.to_out[1](x) if len(attn.to_out) > 1 else x


def _tables(cos_sin: _Tensors, x: Tensor, tokens: slice = slice(None)) -> Tables:
    """From tables with an entry for each channel."""
    cos, sin = [table[tokens].to(x.device) for table in cos_sin]
    return Tables(cos, sin, rotary_dim=cos.shape[-1], pairing="adjacent")


class Flux(Processor):
    """One table covers text and image. In a single block they arrive joined, and the block projects the result."""

    attention_options: ClassVar[dict[str, Any]] = {}
    projects_one_stream = False

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: _Tensors | None = None,
    ) -> Any:
        x, text, mask, cos_sin = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        if cos_sin is None or _has_text_weights(attn) == (text is None):
            return self.stock.__call__(self, attn, x, text, mask, cos_sin)
        parts = self.host._get_qkv_projections(attn, x, text)
        heads = _heads(parts[:3], _width(attn))
        if text is None:
            out = self._one_stream(heads, _tables(cos_sin, x), _norm(attn, _MAIN), mask)
            return project_output(attn, out) if self.projects_one_stream else out
        tables = _tables(cos_sin, x, slice(text.shape[1])), _tables(cos_sin, x, slice(text.shape[1], None))
        return self._text_then_image(attn, _heads(parts[3:], _width(attn)), heads, tables, mask)


class Flux2(Flux):
    projects_one_stream = True


class Flux2Single(Processor):
    """One product makes q, k, v and the MLP's input, and one takes the results of both."""

    attention_options: ClassVar[dict[str, Any]] = {}

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: _Tensors | None = None,
    ) -> Tensor:
        x, mask, cos_sin = hidden_states, attention_mask, image_rotary_emb
        if cos_sin is None:
            return self.stock.__call__(self, attn, x, mask, cos_sin)
        product, sizes = attn.to_qkv_mlp_proj(x), [attn.inner_dim] * 3 + [attn.mlp_hidden_dim * attn.mlp_mult_factor]
        ranks = sum(sizes) // product.shape[-1]  # of tensor parallelism
        *parts, mlp = product.split([size // ranks for size in sizes], -1)
        out = self._one_stream(_heads(parts, _width(attn)), _tables(cos_sin, x), _norm(attn, _MAIN), mask)
        return attn.to_out(torch.cat([out, attn.mlp_act_fn(mlp)], -1))


class QwenImage(Processor):
    """Image and text each have a complex table, and the mask covers only the text."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: _Tensors | None = None,
    ) -> tuple[Tensor, Tensor]:
        x, text, mask, turns = hidden_states, encoder_hidden_states, encoder_hidden_states_mask, image_rotary_emb
        if turns is None or text is None or attention_mask is not None:
            return self.stock.__call__(self, attn, x, text, mask, attention_mask, turns)
        if mask is not None:
            mask = pad(mask, (0, x.shape[1]), value=True)[:, None, None]
        tables = [Tables.from_complex(turns[1]), Tables.from_complex(turns[0])]
        image = _project(attn, x)
        return self._text_then_image(attn, _project_text(attn, text), image, tables, mask)


class Wan(Processor):
    """Self-attention, whose norm runs across the heads."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: _Tensors | None = None,
    ) -> Tensor:
        x, text, mask = hidden_states, encoder_hidden_states, attention_mask
        if rotary_emb is None or text is not None:
            return self.stock.__call__(self, attn, x, text, mask, rotary_emb)
        cos, sin = rotary_emb
        width = _width(attn) // attn.heads
        # The tables hold each value twice, and these are the copies that Wan reads.
        tables = Tables(cos[..., 0::2], sin[..., 1::2], rotary_dim=width, pairing="adjacent")
        heads = _heads(self.host._get_qkv_projections(attn, x, None), width)
        return project_output(attn, self._one_stream(heads, tables, _norm(attn, _MAIN, across_heads=True), mask))


class Hunyuan(Processor):
    """The image comes first, and text does not rotate. In a single block both take the same weights."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: _Tensors | None = None,
    ) -> tuple[Tensor, Tensor]:
        x, text, mask, cos_sin = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        if cos_sin is None or text is None:
            return self.stock.__call__(self, attn, x, text, mask, cos_sin)
        lengths = [x.shape[1], text.shape[1]]
        mask = self._mask(mask, sum(lengths))
        if _has_text_weights(attn):
            streams = _project(attn, x), _project_text(attn, text)
            norms = _norm(attn, _MAIN), _norm(attn, _TEXT)
            out = self._two_streams(streams, (_tables(cos_sin, x), None), norms, mask)
        else:
            rows = 0, 0, 0, text.shape[1]
            tables = _tables([pad(cos_sin[0], rows, value=1), pad(cos_sin[1], rows)], x)
            out = self._one_stream(_project(attn, torch.cat([x, text], 1)), tables, _norm(attn, _MAIN), mask)
        x, text = out.split(lengths, 1)
        return (
            x if attn.to_out is None else project_output(attn, x),
            text if attn.to_add_out is None else attn.to_add_out(text.contiguous()),
        )

    def _mask(self, mask: Any, tokens: int) -> Tensor | None:
        return mask


class Hunyuan15(Hunyuan):
    def _mask(self, mask: Any, tokens: int) -> Tensor:
        """It is given for the text, whose padding neither sees nor is seen."""
        real = pad(mask.bool(), (tokens - mask.shape[1], 0), value=True)
        return real[:, None, :, None] & real[:, None, None, :]


class ZImage(Processor):
    """One stream, with a complex table for each sample."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Tensor:
        x, mask = hidden_states, attention_mask
        if freqs_cis is None:
            return self.stock.__call__(self, attn, x, encoder_hidden_states, mask, freqs_cis)
        if mask is not None and mask.ndim == 2:
            mask = mask[:, None, None]
        heads = _project(attn, x)
        return project_output(attn, self._one_stream(heads, Tables.from_complex(freqs_cis), _norm(attn, _MAIN), mask))
