"""An attention layer of vLLM on `cache.write`. All that the plugin takes from vLLM's private names is here."""

import importlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs, ir
from vllm.ir.op import IrOp
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from shared_specs._stock import call_method
from torch_rope.integrations import _serving
from torch_rope.integrations._stock import Stock

# Outside context parallelism, these read keys and values from the cache alone.
_BACKENDS = "FlashAttentionImpl", "FlashInferImpl", "TritonAttentionImpl"
_FP8 = "fp8", "fp8_e4m3"
_NORM = _serving.norm_kind(RMSNorm)
_HELPERS = (
    Stock()
    .watch(ApplyRotaryEmb, "forward_native", "forward_static")
    .watch(importlib.import_module("vllm.ir.ops.rotary_embedding"), "_rotate", "_apply_rope", "_lookup_cos_sin")
    .pin(ir.ops, "rms_norm", IrOp.registry["rms_norm"])
    .pin(ir.ops, "rotary_embedding", IrOp.registry["rotary_embedding"])
)
# These would get None for k and v.
_ATTENDING = "__call__", "forward", "unified_kv_cache_update"
_STORING = "do_kv_cache_update", "reshape_and_cache_flash", "triton_reshape_and_cache_flash"
_LIBRARY = torch.library.Library("rope_kernels", "FRAGMENT")


def obstacles(layer: Any, config: Any) -> Iterator[str]:
    """Why this layer must stay with vLLM."""
    attn, parallel = layer.attn, config.parallel_config
    if not _serving.takes(layer.forward, "positions", "hidden_states"):
        yield f"{type(layer).__name__}.forward has another signature"
    if "forward" in vars(layer):
        yield "other code has replaced its forward"
    if attn.attn_type != "decoder":
        yield "it is no decoder, and keeps no cache"
    if attn.kv_sharing_target_layer_name is not None:
        yield "it shares another layer's cache"
    if attn.sliding_window is not None:
        yield "it has a sliding window"
    if not _serving.is_own(attn.impl, "vllm", _BACKENDS):
        yield f"its backend, {type(attn.impl).__name__}, may need k and v or another form of cache"
    if attn.kv_cache_dtype not in (*_FP8, "auto", str(attn.dtype).removeprefix("torch.")):
        yield f"its cache is {attn.kv_cache_dtype}"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism is on"
    if getattr(layer, "do_llama_4_scaling", False):
        yield "it scales q by its position"
    if envs.VLLM_BATCH_INVARIANT:
        yield "batch invariance is on"
    if not isinstance(config.additional_config, dict):
        yield "additional_config is no dict, so the plugin cannot mark its compiled code"
    yield from _serving.obstacles(layer, "vllm", config.device_config.device, attn.kv_cache_torch_dtype)


def forward(layer: Any, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
    if reason := _changed(layer):
        _serving.log(
            "vllm.rope_kernels", logging.WARNING, f"rope-kernels leaves {type(layer).__name__} to vLLM: {reason}"
        )
        return call_method(type(layer), "forward", layer, positions, hidden_states)
    packed, name = layer.qkv_proj(hidden_states)[0], _encode_layer_name(layer.attn.layer_name)
    q = torch.ops.rope_kernels.vllm_write(packed, layer.q_size, name, positions, *_serving.rotation(layer))
    # Given no k and v, it writes nothing. It still casts q to fp8 if the backend wants that.
    return layer.o_proj(layer.attn(q, None, None))[0]


def _changed(layer: Any) -> str | None:
    return (
        _serving.stock_of(layer, ("forward",)).replaced()
        or _serving.changed(layer, "vllm", _NORM)
        or _HELPERS.replaced()
        or _serving.stock_of(layer.attn, _ATTENDING).obstacle(layer.attn, "attn")
        or _serving.stock_of(layer.attn.impl, ("forward",)).replaced(layer.attn.impl, "its backend")
    )


def _write(
    packed: torch.Tensor,
    q_size: int,
    name: LayerNameType,
    positions: torch.Tensor,
    table: torch.Tensor,
    gains: list[torch.Tensor],
    eps: float,
    pairing: str,
    sections: list[int],
    interleaved: bool,
) -> torch.Tensor:
    """Opaque to the compiler, which traces before there are slots or a cache. Attention waits for it by way of q."""
    _, attn, pages, slots = get_attention_context(_resolve_layer_name(name))
    q, k, v = _serving.split(packed, attn.num_heads, attn.num_kv_heads, attn.head_size)
    rotation = table, gains, eps, pairing, sections, interleaved
    options: dict[str, Any] = {"cache_layout": "hnd"}
    cache = pages
    if not pages.numel():  # vLLM is measuring how much memory the cache may have.
        cache = packed.new_empty((1, attn.num_kv_heads, 1, 2 * attn.head_size), dtype=attn.kv_cache_torch_dtype)
        slots = None
    if attn.kv_cache_dtype in _FP8:
        cache = cache.view(torch.float8_e4m3fn)
        options |= {"k_scale": attn._k_scale, "v_scale": attn._v_scale}
    # vLLM looks its store up at every step, even in compiled code, so this is the place to honour another.
    is_theirs = slots is not None and _serving.stock_of(attn.impl, _STORING).replaced(attn.impl) is not None
    ours = positions.new_empty(0) if slots is None or is_theirs else slots
    written = _serving.write((q, k, v), (cache, None), ours, positions, *rotation, return_key=is_theirs, **options)
    if is_theirs:
        attn.impl.do_kv_cache_update(attn, written.k, v, pages, slots)
    return written.q.flatten(1)


def _unwritten(packed: torch.Tensor, q_size: int, *_: Any) -> torch.Tensor:
    return packed.new_empty(packed.shape[0], q_size)


direct_register_custom_op("vllm_write", _write, fake_impl=_unwritten, target_lib=_LIBRARY)
