"""`fused_single_qkv_rope` for gated attention, which Megatron-Core refuses.

Such a layer runs Megatron's unfused code, in which `qkv.split` takes the place of the cut, the norms and the rotation.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shared_specs._changes import Changes
from shared_specs._stock import is_defined_as
from torch_rope import QkNorm
from torch_rope.integrations._overlay import Overlaid
from torch_rope.integrations._stock import Stock

_METHOD, _CUT = "forward_pre_attn_and_core_attn", "get_query_key_value_tensors"
_NOT_FOR_TRAINING = ("inference_context", "inference_params", "packed_seq_params")


def is_possible(attention: ModuleType) -> bool:
    method = getattr(attention.Attention, _METHOD, None)
    return method is not None and is_defined_as(method, [f"{attention.__name__}.*"])


def reroute(attention: ModuleType, changes: Changes, split: Callable[..., Any]) -> None:
    """`split` takes the projection, the two sets of angles, the queries of a group, the norm and the gate."""
    method = getattr(attention.Attention, _METHOD)
    stock = Stock().watch(attention.SelfAttention, _CUT)
    names = list(inspect.signature(method).parameters)[1:]

    def cut(layer: Any, freqs: Any, hidden_states: Any, *_: Any, **__: Any) -> Any:
        config, groups, norm = layer.config, layer.num_query_groups_per_partition, None
        if layer._has_qk_norm():
            weights = layer.q_layernorm.weight, layer.k_layernorm.weight
            attention.ensure_params_ready(weights)
            norm = QkNorm(*weights, eps=config.layernorm_epsilon, zero_centered=config.layernorm_zero_centered_gamma)
        mixed = layer.linear_qkv(hidden_states)[0].unflatten(-1, (groups, -1))
        return split(mixed, *freqs, layer.num_attention_heads_per_partition // groups, norm, "per_group")

    @functools.wraps(method)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        config = layer.config
        if not (config.fused_single_qkv_rope and config.attention_output_gate):
            return method(layer, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        freqs = given.get("rotary_pos_emb")
        freqs = freqs if isinstance(freqs, tuple) else (freqs, freqs)
        overlay: dict[str, Any] = {"config": Overlaid(config, fused_single_qkv_rope=False)}
        if _is_plain_call(layer, given, freqs) and not stock.overridden(layer) and layer._can_fuse_qk_norm_rope():
            overlay[_CUT], given["rotary_pos_emb"] = functools.partial(cut, layer, freqs), (None, None)
        return method(Overlaid(layer, **overlay), **given)

    changes.set(attention.Attention, _METHOD, forward)


def _is_plain_call(layer: Any, given: dict[str, Any], freqs: tuple[Any, ...]) -> bool:
    """Any other runs unfused."""
    config = layer.config
    if config.test_mode or config.flash_decode or (config.no_rope_freq and config.no_rope_freq[layer.layer_number - 1]):
        return False
    if any(given.get(name) is not None for name in _NOT_FOR_TRAINING) or any(each is None for each in freqs):
        return False
    return bool(layer.attention_type == "self")
