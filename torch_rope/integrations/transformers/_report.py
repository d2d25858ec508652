"""Says what each patched layer would do if it ran now."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shared_specs._patch import where_it_runs
from torch_rope._runtime import backends
from torch_rope.integrations import _norms
from torch_rope.integrations.transformers import _flow, _rebinding
from torch_rope.integrations.transformers._guard import HUB_KERNEL, ON_THE_HUB, Guard
from torch_rope.integrations.transformers._hyper import Hyper
from torch_rope.integrations.transformers._norm_fusion import Fusion
from torch_rope.integrations.transformers._norm_probe import Norm
from torch_rope.integrations.transformers._recipe import Recipe

_WHEN_COMPILED = "; a small compiled step without gradients leaves it, and any norm before it, to the compiler"


class Layer(NamedTuple):
    name: str
    module: torch.nn.Module
    rotary: Mapping[str, Recipe]  # the replaced functions that its class calls, by their full names
    left: Mapping[str, str]  # and the others, each with the reason
    fusion: Fusion
    guard: Guard
    hyper: Hyper | None


def describe(layers: Iterable[Layer], backend: str) -> Iterator[tuple[str, str]]:
    for layer in layers:
        name = layer.name or "model"
        if _rebinding.is_bypassed(layer.module):
            yield name, "its forward has since been replaced on the instance, which may bypass the patch"
        if reason := layer.guard.obstacle(layer.module):
            yield name, f"runs as before: {reason}"
            continue
        device = next((each.device for each in layer.module.parameters()), torch.get_default_device())
        obstacle = backends.device_obstacle(device, backend == backends.KERNEL)
        where = where_it_runs(backend, backends.PORTABLE, obstacle)
        but = _WHEN_COMPILED if backend == "auto" and obstacle is None else ""
        for label, recipe in layer.rotary.items():
            options = " or ".join(recipe.signature.options())
            unless = f", unless a call sets {options}" if options else ""
            yield name, f"{label.rpartition('.')[2]} {where}{unless}{but}"
        for label, reason in layer.left.items():
            yield name, f"{label.rpartition('.')[2]} runs as before: {reason}"
        if layer.hyper is not None:
            yield from ((name, line) for line in _fate_of_streams(layer.module, layer.hyper, where))
            continue
        for attribute, _ in layer.module.named_children():
            if _flow.NORM.fullmatch(attribute):
                yield name, f"{attribute} {_fate_of_norm(layer.module, attribute, layer.fusion)}"


def _fate_of_streams(module: torch.nn.Module, hyper: Hyper, where: str) -> Iterator[str]:
    if reason := hyper.refusal or hyper.obstacle(module):
        yield f"its hyper-connections run as before: {reason}"
        return
    yield from (f"{attribute} {where}" for attribute in hyper.names)
    for attribute, child in module.named_children():
        if _flow.NORM.fullmatch(attribute):
            norm = _match(child, hyper.norms)
            yield f"{attribute} is not fused: {norm}" if isinstance(norm, str) else f"{attribute} is fused with mHC"


def _fate_of_norm(module: torch.nn.Module, attribute: str, fusion: Fusion) -> str:
    if attribute not in fusion.partners:
        if fusion.lacks_source:
            return "is not fused: the source of the layer's running code is not available"
        return "is not fused: it does not go straight to a replaced rotary call whose every input is normalised"
    found = {each: _match(getattr(module, each, None), fusion.norms) for each in fusion.partners[attribute]}
    if isinstance(norm := found[attribute], str):
        return f"is not fused: {norm}"
    eps = getattr(getattr(module, attribute), norm.eps)
    for partner, other in found.items():
        if isinstance(other, str):
            return f"is not fused: it shares the rotary call with {partner}, which is not"
        if getattr(getattr(module, partner), other.eps) != eps or other.zero_centered != norm.zero_centered:
            return f"is not fused: it differs from {partner} in eps, or in adding 1 to the weight"
    sharded = ", if FSDP gathers its weight" if hasattr(getattr(module, attribute).weight, "device_mesh") else ""
    return f"is fused with the rotation{sharded}" + (", except under autocast" if norm.follows_autocast else "")


def _match(module: Any, norms: Sequence[Norm]) -> Norm | str:
    if HUB_KERNEL in getattr(module, "__dict__", ()):
        return ON_THE_HUB
    return _norms.match(module, "it", norms, gathered=True)
