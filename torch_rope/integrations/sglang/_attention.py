"""An attention layer of SGLang on `cache.write`."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers import qk_norm
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.mem_cache.kv.router import KVLayer
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.runtime_context import get_exec, get_parallel

from shared_specs._stock import is_defined_as
from torch_rope.integrations import _serving
from torch_rope.integrations._stock import Stock

_LAYERS = "Qwen3Attention", "Qwen3MoeAttention", "LlamaAttention"
# These store k and v at `out_cache_loc`, divided by the layer's scales, and honour `save_kv_cache=False`.
_BACKENDS = "FlashAttentionBackend", "FlashInferAttnBackend", "TritonAttnBackend"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_NORM = _serving.norm_kind(RMSNorm)
_HELPERS = Stock().watch(qk_norm, "apply_qk_norm").watch(KVLayer, "store")
# What SGLang's own `forward` runs before attention, and then on the way to the cache.
_PREPARING = (
    *("forward_prepare", "forward_prepare_native", "forward_core"),
    *("apply_qk_norm", "apply_qk_norm_rope", "qk_norm_rope", "table_qk_norm_rope_", "fused_qk_norm_rope"),
)
_ATTENDING = "__call__", "forward", "forward_extend", "forward_decode", "_set_kv_buffer"
_STORING = "set_kv_buffer", "_store_kv_layer", "_set_kv_buffer_impl", "launch_reshape_and_cache_flash"
_LIBRARY = torch.library.Library("rope_kernels", "FRAGMENT")


def forward(
    original: Callable[..., Any], layer: Any, positions: torch.Tensor, hidden_states: Any, forward_batch: Any
) -> Any:
    if (
        forward_batch.forward_mode.is_idle()
        or not positions.shape[-1]
        or not _is_fused(original, layer, get_attn_backend())
    ):
        return original(layer, positions, hidden_states, forward_batch)
    attn = layer.attn
    q, k, v = _serving.split(layer.qkv_proj(hidden_states)[0], layer.num_heads, layer.num_kv_heads, layer.head_dim)
    where = attn.layer_id, forward_batch.out_cache_loc, attn.k_scale, attn.v_scale
    q, k = torch.ops.rope_kernels.sglang_write(q, k, v, *where, positions, *_serving.rotation(layer))
    # Some backends attend to a prompt's own k and v, and read only its prefix from the cache.
    return layer.o_proj(attn(q.flatten(1), k, v, forward_batch, save_kv_cache=False))[0]


def _is_fused(original: Callable[..., Any], layer: Any, backend: Any) -> bool:
    """Asked at each call, since a layer is built before its backend and its cache."""
    name = type(layer).__name__
    if reason := _obstacle(original, layer, backend) or _changed(layer, backend):
        _serving.log("sglang.rope_kernels", logging.WARNING, f"rope-kernels leaves {name} to SGLang: {reason}")
    else:
        _serving.log(
            "sglang.rope_kernels", logging.INFO, f"rope-kernels runs the norm, rotation and cache write of {name}"
        )
    return not reason


def _changed(layer: Any, backend: Any) -> str | None:
    pool = backend.token_to_kv_pool
    return (
        _serving.stock_of(layer, _PREPARING).replaced(layer)
        or _serving.changed(layer, "sglang", _NORM)
        or _HELPERS.replaced()
        or _serving.stock_of(layer.attn, _ATTENDING).obstacle(layer.attn, "attn")
        or _serving.stock_of(backend, _ATTENDING).replaced(backend, "its backend")
        or _serving.stock_of(pool, _STORING).replaced(pool, "its pool")
    )


@torch.compiler.assume_constant_result
def _obstacle(original: Callable[..., Any], layer: Any, backend: Any) -> str:
    if not _is_sglangs(original):
        return "other code has replaced or hooked its forward"
    return next(_obstacles(layer, backend), "")


@functools.cache
def _is_sglangs(function: Callable[..., Any]) -> bool:
    return is_defined_as(function, ["sglang.srt.models.*.forward"])


def _obstacles(layer: Any, backend: Any) -> Iterator[str]:
    if not _serving.is_own(layer, "sglang", _LAYERS):
        yield "it is a subclass, which may have changed a step"
    if layer.attn.attn_type.value != "decoder":
        yield "it is no causal decoder"
    if layer.attn.sliding_window_size > 0:
        yield "it has a sliding window"
    if not _serving.is_own(backend, "sglang", _BACKENDS):
        yield f"its backend, {type(backend).__name__}, may store k and v in its own way"
    if not _serving.is_own(pool := backend.token_to_kv_pool, "sglang", ["MHATokenToKVPool"]):
        yield f"its cache is kept by {type(pool).__name__}"
    yield from _serving.obstacles(layer, "sglang", torch.device(pool.device), pool.dtype)
    if pool.is_quantized_kv_cache or pool.dtype not in (layer.rotary_emb.dtype, *_FP8):
        yield "its cache is neither of the model's dtype nor plain fp8"
    if pool.kv_cache_layout not in ("nhd", "hnd"):
        yield f"its cache's layout is {pool.kv_cache_layout}"
    if get_parallel().dcp_enabled or get_parallel().attn_cp_size > 1:
        yield "context parallelism is on"
    if (settings := get_exec().deterministic).enable_deterministic_inference or settings.rl_on_policy_target:
        yield "deterministic inference is on"


def _write(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer_id: int,
    slots: torch.Tensor,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
    positions: torch.Tensor,
    *rotation: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Opaque to the compiler, which thus has no cache to copy. Attention waits for it by way of q."""
    pool = get_token_to_kv_pool()
    keys, values = pool.layer_router.read(layer_id).kv()
    if pool.kv_cache_layout == "nhd":  # A flat pool is one page.
        keys, values = keys[None], values[None]
    options: dict[str, Any] = {"cache_layout": pool.kv_cache_layout, "return_key": True}
    options["padding_slot"] = 0  # SGLang gives it to every padded token, and attention may read it.
    if pool.dtype in _FP8:
        options |= {"k_scale": k_scale, "v_scale": v_scale}
    written = _serving.write((q, k, v), (keys, values), slots, positions, *rotation, **options)
    return written.q, written.k


_LIBRARY.define(
    "sglang_write(Tensor q, Tensor k, Tensor v, int layer_id, Tensor slots, Tensor? k_scale, Tensor? v_scale, "
    "Tensor positions, Tensor table, Tensor[] gains, float eps, str pairing, int[] sections, bool interleaved) "
    "-> (Tensor, Tensor)"
)
_LIBRARY.impl("sglang_write", _write, "CompositeExplicitAutograd")
torch.library.register_fake(
    "rope_kernels::sglang_write", lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)), lib=_LIBRARY
)
