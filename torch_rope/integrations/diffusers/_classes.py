"""Which of our processors stands in for which of diffusers', and how a layer changes from one to the other."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from diffusers.models import embeddings

from shared_specs._stock import call_method
from torch_rope.integrations._stock import Stock
from torch_rope.integrations.diffusers import _ltx2, _processors
from torch_rope.integrations.diffusers._processors import Processor

# By their names inside `diffusers.models`, so that no family is imported for nothing.
_FAMILIES: dict[str, type[Processor]] = {
    "transformers.transformer_flux.FluxAttnProcessor": _processors.Flux,
    "transformers.transformer_bria.BriaAttnProcessor": _processors.Flux,
    "transformers.transformer_bria_fibo.BriaFiboAttnProcessor": _processors.Flux,
    "transformers.transformer_longcat_image.LongCatImageAttnProcessor": _processors.Flux,
    "transformers.transformer_ovis_image.OvisImageAttnProcessor": _processors.Flux,
    "transformers.transformer_flux2.Flux2AttnProcessor": _processors.Flux2,
    "transformers.transformer_flux2.Flux2ParallelSelfAttnProcessor": _processors.Flux2Single,
    "transformers.transformer_qwenimage.QwenDoubleStreamAttnProcessor2_0": _processors.QwenImage,
    "transformers.transformer_wan.WanAttnProcessor": _processors.Wan,
    "transformers.transformer_wan_animate.WanAttnProcessor": _processors.Wan,
    "transformers.transformer_chronoedit.WanAttnProcessor": _processors.Wan,
    "transformers.transformer_skyreels_v2.SkyReelsV2AttnProcessor": _processors.Wan,
    "transformers.transformer_hunyuan_video.HunyuanVideoAttnProcessor2_0": _processors.Hunyuan,
    "transformers.transformer_hunyuanimage.HunyuanImageAttnProcessor": _processors.Hunyuan,
    "transformers.transformer_hunyuan_video15.HunyuanVideo15AttnProcessor2_0": _processors.Hunyuan15,
    "transformers.transformer_z_image.ZSingleStreamAttnProcessor": _processors.ZImage,
    "transformers.transformer_ltx2.LTX2AudioVideoAttnProcessor": _ltx2.Ltx2,
    "transformers.transformer_ltx2.LTX2PerturbedAttnProcessor": _ltx2.Ltx2Perturbed,
    "controlnets.controlnet_z_image.ZSingleStreamAttnProcessor": _processors.ZImage,
}
_ROTATIONS = "apply_rotary_emb", "apply_rotary_emb_qwen", "apply_interleaved_rotary_emb", "apply_split_rotary_emb"


def replacement(attn: Any, backend: str) -> type | str:
    """The class for this layer's processor, or why it stays as it is."""
    current = type(attn.processor)
    stock: type = vars(current).get("stock", current) if issubclass(current, Processor) else current
    family = _family(stock)
    if family is None:
        if stock.__module__.startswith("diffusers."):
            return f"the patch has no counterpart of {stock.__name__}"
        return f"{stock.__name__} is not one of diffusers' own processors"
    if not Stock().watch(stock, "__call__").replaced() and _parameters(stock) != _parameters(family):
        return f"{stock.__name__} takes other arguments in this version of diffusers"
    if family is _processors.Wan and getattr(attn, "is_cross_attention", False):
        return "cross-attention has no rotation"
    return _subclass(stock, backend)


def switch(attn: Any) -> Callable[[type, type], None]:
    """What changes the class of a layer's processor and keeps its settings, unless other code has set another.

    It makes a new processor, since models may share one. The way back ends at the one that the layer has now.
    """
    first = attn.processor

    def put(old: type, new: type) -> None:
        if type(current := attn.processor) is old:
            processor = first if type(first) is new else object.__new__(new)
            vars(processor).update(vars(current))
            attn.set_processor(processor)

    return put


def _family(stock: type) -> type[Processor] | None:
    return _FAMILIES.get(f"{stock.__module__}.{stock.__qualname__}".removeprefix("diffusers.models."))


def _parameters(cls: type) -> list[str]:
    return list(inspect.signature(cls.__call__).parameters)


class _CurrentCall:
    """Leads `inspect.signature` to a class's `__call__` as it is now. diffusers drops the arguments that it lacks."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    @property
    def __wrapped__(self) -> Any:
        return self._cls.__call__


@functools.cache
def _subclass(stock: type, backend: str) -> type:
    """The backend belongs to the class, because diffusers' loaders make a processor anew from its class alone."""
    family: Any = _family(stock)
    skipped = Stock().watch(stock, "__call__", *_ROTATIONS)
    if issubclass(family, _processors.Hunyuan):  # These import the function at each call.
        skipped.watch(embeddings, "apply_rotary_emb")

    def call(self: Processor, attn: Any, *args: Any, **kwargs: Any) -> Any:
        return call_method(stock if self.obstacle(attn) else family, "__call__", self, attn, *args, **kwargs)

    def reduce(self: Any) -> tuple[Any, ...]:
        return _restore, (stock, backend), vars(self)

    call.__wrapped__ = _CurrentCall(stock)  # type: ignore[attr-defined]
    settings = {"stock": stock, "host": sys.modules[stock.__module__], "skipped": skipped, "backend": backend}
    made = type(f"Rope{stock.__name__}", (family, stock), settings | {"__call__": call, "__reduce__": reduce})
    # Skip-layer guidance looks a processor up by its exact class, in a registry that is private.
    with contextlib.suppress(ImportError, ValueError):
        from diffusers.hooks._helpers import AttentionProcessorRegistry

        AttentionProcessorRegistry.register(made, AttentionProcessorRegistry.get(stock))
    return made


def _restore(stock: type, backend: str) -> Any:
    """Pickles of a patched model name this function."""
    return object.__new__(_subclass(stock, backend))
