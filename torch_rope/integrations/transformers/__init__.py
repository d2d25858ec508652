"""Runs a transformers model's rotary functions and hyper-connections on the kernels."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from shared_specs._changes import Changes
from shared_specs._patch import Patch
from shared_specs._values import choice
from torch_rope._runtime import backends
from torch_rope.integrations.transformers import _guard, _probe, _rebinding
from torch_rope.integrations.transformers._hyper import Hyper, connections_of
from torch_rope.integrations.transformers._norm_fusion import Fusion
from torch_rope.integrations.transformers._recipe import Recipe
from torch_rope.integrations.transformers._report import Layer, describe

__all__ = ["patch"]

# A name only nominates a function. Probing decides.
_ROTARY = re.compile(r"apply\w*_(rot|rope)|rotate_queries")


def patch(model: torch.nn.Module, *, backend: str = "auto") -> Patch:
    """Replaces each rotary function that `model` calls, if probing shows that the kernel computes the same.

    An RMS norm, of each head or across them, that only feeds such a function runs in the same kernel.
    Hyper-connections (mHC) are replaced likewise, with the norms that follow them.
    The model keeps its own cos and sin. Other models, of the same class too, are not touched.
    The handle's `report()` says what happened to each layer.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    choice("backend", backend, backends.BACKENDS)
    # Nothing is remembered between calls, because others may have changed the model's code since.
    recipes: dict[Callable[..., Any], Recipe] = {}

    @functools.cache
    def replace(function: Callable[..., Any]) -> Callable[..., Any] | str:
        found = _probe.identify(function)
        if isinstance(found, str):
            return found
        recipes[function] = found
        return found.replacing(function, backend)

    connected: dict[type, list[torch.nn.Module]] = {}  # the layers that have hyper-connections
    for module in filter(connections_of, model.modules()):
        connected.setdefault(_rebinding.original_class(module), []).append(module)

    with Changes() as changes:

        @functools.cache
        def rewritten(cls: type) -> tuple[_rebinding.Rewrite, Fusion, Hyper | None]:
            fusion = Fusion(model, recipes, backend, changes)
            hyper = Hyper(cls, connected[cls], backend) if cls in connected else None
            forward = hyper.forward() if hyper and not hyper.refusal else None
            return _rebinding.Rewrite(cls, _ROTARY, replace, fusion.edit, changes, forward), fusion, hyper

        layers: list[Layer] = []
        skipped: dict[str, str] = {}
        swaps = []  # They wait for the end, since layers under FSDP share a class that a swap alters.
        for name, module in model.named_modules():
            original, current = _rebinding.original_class(module), _rebinding.current_class(module)
            rewrite, fusion, hyper = rewritten(original)
            skipped |= rewrite.skipped
            if hyper and hyper.refusal:
                skipped[hyper.label] = hyper.refusal
            if rewrite.subclass is not None and _rebinding.is_bypassed(module):
                skipped[name or "model"] = "its forward has been replaced on the instance"
                continue
            if (new := rewrite.subclass or original) is not current:
                swaps.append((module, current, new))
            rotary = {label: recipes[function] for label, function in rewrite.replaced.items() if rewrite.subclass}
            if rotary or rewrite.skipped or hyper:
                layers.append(Layer(name, module, rotary, rewrite.skipped, fusion, rewrite.guard, hyper))
            for attribute in fusion.partners:
                _guard.warn_of_hub_kernel(getattr(module, attribute, None))
        for module, current, new in swaps:
            changes.swap(module, "__class__", current, new, functools.partial(_rebinding.swap, module))
        patched = {label for layer in layers for label in layer.rotary}
        patched |= {layer.hyper.label for layer in layers if layer.hyper and not layer.hyper.refusal}
        return changes.commit(sorted(patched), skipped, functools.partial(describe, layers, backend))
