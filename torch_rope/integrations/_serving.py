"""What the plugins for vLLM and SGLang share. The two engines give a layer's parts the same names."""

import functools
import inspect
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

import torch

from shared_specs._stock import is_bound
from torch_rope import QkNorm, Tables, cache, mrope_axes
from torch_rope._runtime import backends
from torch_rope.integrations import _norms
from torch_rope.integrations._stock import Stock

# These only look up rows of `cos_sin_cache`, whatever rule has filled it.
_ROTARY = (
    "RotaryEmbedding",
    "Llama3RotaryEmbedding",
    "LinearScalingRotaryEmbedding",
    "DynamicNTKScalingRotaryEmbedding",
    "YaRNScalingRotaryEmbedding",
    "MRotaryEmbedding",
    "YaRNScalingMRotaryEmbedding",
)
# What a call of a norm or a rotary module may run, in either engine.
_STEPS = (
    *("__call__", "forward", "forward_native", "forward_cuda", "forward_oot", "forward_triton", "forward_static"),
    *("_forward_text_rope", "_match_cos_sin_cache_dtype", "apply_rotary_emb", "apply_interleaved_rope"),
    *("triton_mrope", "triton_mrope_fused", "apply_rope_with_cos_sin_cache_inplace"),
)
_DECORATORS = ("sglang.kernels.", "torch._dynamo.")
_stocks = SimpleNamespace()  # by a class, which each keeps alive, and the first name that it watches


def is_release(version: str, series: str) -> bool:
    """A plugin stands in for whole methods, and another release may have changed them and kept their signatures."""
    return re.fullmatch(rf"{re.escape(series)}\.\d+(\.post\d+)?(\+.*)?", version) is not None


def is_own(value: Any, engine: str, names: Collection[str]) -> bool:
    """Whether this is one of the engine's classes of these names, and no subclass or replacement."""
    return type(value).__name__ in names and type(value).__module__.startswith(f"{engine}.")


def takes(function: Any, *names: str) -> bool:
    return tuple(inspect.signature(function).parameters) == names


def stock_of(value: Any, names: tuple[str, ...]) -> Stock:
    """Watches these names of an object's class. An engine imports most of its classes only if it needs them."""
    return getattr(_stocks, _remember(type(value), names))


@torch.compiler.assume_constant_result
def _remember(cls: type, names: tuple[str, ...]) -> str:
    """Returns only a key, since the compiler would put no guards on what it found in a constant."""
    key = f"watched_{id(cls)}_{names[0]}"
    if not hasattr(_stocks, key):
        setattr(_stocks, key, Stock(*_DECORATORS).watch(cls, *names))
    return key


def norm_kind(cls: type) -> _norms.Kind:
    settings = ("has_weight", True), ("variance_size_override", None)
    return _norms.Kind(cls, Stock(*_DECORATORS).watch(cls, *_STEPS), "variance_epsilon", settings)


@torch.compiler.assume_constant_result
def log(logger: str, level: int, message: str) -> bool:
    """Once for each message, also while the compiler traces."""
    _log_once(logger, level, message)
    return True


@functools.cache
def _log_once(logger: str, level: int, message: str) -> None:
    logging.getLogger(logger).log(level, message)


def changed(layer: Any, engine: str, kind: _norms.Kind) -> str | None:
    """Why `write` cannot stand in for this layer's norms and rotation just now."""
    rotary, norms = layer.rotary_emb, _norms_of(layer)
    if not is_own(rotary, engine, _ROTARY):
        return f"it rotates with {type(rotary).__name__}"
    if reason := stock_of(rotary, _STEPS).obstacle(rotary, "rotary_emb"):
        return reason
    if norms and (reason := _norms.obstacle(layer, ("q_norm", "k_norm"), [kind])):
        return reason
    for module in (rotary, *norms):  # Each keeps the method that the engine has chosen for the device.
        method = module._forward_method
        # The compiler of torch 2.11 finds a method's name only through its function.
        name = getattr(method.__func__, "__name__", "") if isinstance(method, MethodType) else ""
        if method is not None and not is_bound(method, module, name):
            return f"other code has replaced the method that its {type(module).__name__} runs"
    return None


def obstacles(layer: Any, engine: str, device: torch.device, cache_dtype: torch.dtype) -> Iterator[str]:
    """Why `write` can never stand in for this layer's rotation."""
    if not is_own(layer.rotary_emb, engine, _ROTARY):
        yield f"it rotates with {type(layer.rotary_emb).__name__}"
    if getattr(layer.rotary_emb, "mrope_interleaved_glm", False):
        yield "its position axes are in GLM's order"
    if found := backends.device_obstacle(device, True):
        yield found.reason
    if cache_dtype.itemsize == 1 and (found := backends.capability_obstacle(device, 9)):
        yield f"for an 8-bit cache, {found.reason}"


def _norms_of(layer: Any) -> list[Any]:
    return [layer.q_norm, layer.k_norm] if hasattr(layer, "q_norm") else []


def rotation(layer: Any) -> tuple[Any, ...]:
    """The arguments of `write` from `table` to `interleaved`, in types that an operator can take."""
    rotary, norms = layer.rotary_emb, _norms_of(layer)
    return (
        rotary.cos_sin_cache,
        [norm.weight for norm in norms],
        norms[0].variance_epsilon if norms else 0.0,
        "half" if rotary.is_neox_style else "adjacent",
        list(getattr(rotary, "mrope_section", None) or ()),
        getattr(rotary, "mrope_interleaved", False),
    )


def write(
    qkv: Sequence[torch.Tensor],
    caches: tuple[torch.Tensor, torch.Tensor | None],
    slots: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    gains: Sequence[torch.Tensor],
    eps: float,
    pairing: str,
    sections: Sequence[int],
    interleaved: bool,
    **options: Any,
) -> Any:
    """`cache.write` with an engine's table, whose rows are cosines and then sines. Tokens past `slots` are padding."""
    q, k, v = qkv
    if slots.shape[0] != q.shape[0]:
        slots = torch.nn.functional.pad(slots, (0, q.shape[0] - slots.shape[0]), value=-1)
    axes = None
    if positions.ndim == 2:
        table, axes = table.expand(len(sections), -1, -1), _axes(tuple(sections), interleaved)
    cos, sin = table.chunk(2, -1)
    tables = Tables(cos, sin, rotary_dim=table.shape[-1], pairing=pairing, axes=axes)
    norm = QkNorm(gains[0], gains[1], eps=eps) if gains else None
    return cache.write(q, k, v, *caches, slots, tables, positions, norm=norm, backend="triton", **options)


@functools.lru_cache(maxsize=16)
def _axes(sections: tuple[int, ...], interleaved: bool) -> tuple[int, ...]:
    return mrope_axes(sections, "interleaved" if interleaved else "chunked")


def split(packed: torch.Tensor, heads: int, kv_heads: int, width: int) -> Sequence[torch.Tensor]:
    """Views of q, k and v, as `[tokens, heads, width]`."""
    return packed.unflatten(-1, (-1, width)).split([heads, kv_heads, kv_heads], -2)
