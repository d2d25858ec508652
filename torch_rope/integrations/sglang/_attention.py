"""An attention layer of SGLang on `cache.write`."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.runtime_context import get_exec, get_parallel

from torch_rope.integrations import _serving

_LAYERS = "Qwen3Attention", "Qwen3MoeAttention", "LlamaAttention"
# These store k and v at `out_cache_loc`, divided by the layer's scales, and honour `save_kv_cache=False`.
_BACKENDS = "FlashAttentionBackend", "FlashInferAttnBackend", "TritonAttnBackend"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_LIBRARY = torch.library.Library("rope_kernels", "FRAGMENT")
_log = logging.getLogger("sglang.rope_kernels")


def forward(
    original: Callable[..., Any], layer: Any, positions: torch.Tensor, hidden_states: Any, forward_batch: Any
) -> Any:
    if forward_batch.forward_mode.is_idle() or not positions.shape[-1] or not _is_fused(layer, get_attn_backend()):
        return original(layer, positions, hidden_states, forward_batch)
    attn = layer.attn
    q, k, v = _serving.split(layer.qkv_proj(hidden_states)[0], layer.num_heads, layer.num_kv_heads, layer.head_dim)
    where = attn.layer_id, forward_batch.out_cache_loc, attn.k_scale, attn.v_scale
    q, k = torch.ops.rope_kernels.sglang_write(q, k, v, *where, positions, *_serving.rotation(layer))
    # Some backends attend to a prompt's own k and v, and read only its prefix from the cache.
    return layer.o_proj(attn(q.flatten(1), k, v, forward_batch, save_kv_cache=False))[0]


@torch.compiler.assume_constant_result
def _is_fused(layer: Any, backend: Any) -> bool:
    """Asked at each call, since a layer is built before its backend and its cache."""
    reason = next(_obstacles(layer, backend), None)
    _report(type(layer).__name__, reason)
    return reason is None


@functools.cache
def _report(name: str, reason: str | None) -> None:
    if reason is None:
        _log.info("rope-kernels runs the norm, rotation and cache write of %s", name)
    else:
        _log.warning("rope-kernels leaves %s to SGLang: %s", name, reason)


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
