"""Runs the QK-norm and the rotation of a diffusers transformer in one kernel."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shared_specs._backends import warn_once
from shared_specs._changes import Changes
from shared_specs._patch import Patch, where_it_runs
from shared_specs._values import choice
from torch_rope._runtime import backends

__all__ = ["patch"]

_TESTED = "0.43"


def patch(model: Any, *, backend: str = "auto") -> Patch:
    """Gives each attention layer of a known family a processor that normalises and rotates q and k in one pass.

    The model keeps its own tables, weights and attention backend. Other models are not touched.
    The handle's `report()` says what happened to each layer.

    Args:
        model: A transformer, any module that holds its blocks, or a pipeline.
    """
    components = _components(model)
    choice("backend", backend, backends.BACKENDS)
    import diffusers

    from torch_rope.integrations.diffusers import _classes

    layers: dict[str, Any] = {}
    skipped: dict[str, str] = {}
    with Changes() as changes:
        for prefix, component in components.items():
            found = {name: each for name, each in component.named_modules(prefix=prefix) if _is_attention(each)}
            if not found:
                skipped[prefix or "model"] = "it has no attention processors"
            for name, attn in found.items():
                if isinstance(new := _classes.replacement(attn, backend), str):
                    skipped[name or "model"] = new
                else:
                    changes.swap(attn, "processor", type(attn.processor), new, _classes.switch(attn))
                    layers[name or "model"] = attn
        if layers and not diffusers.__version__.startswith(f"{_TESTED}."):
            warn_once(
                f"rope-kernels computes what the processors of diffusers {_TESTED} do, and this is "
                f"{diffusers.__version__}. Compare the patched model's outputs with the original's."
            )
        return changes.commit(list(layers), skipped, functools.partial(_describe, layers))


def _components(model: Any) -> dict[str, torch.nn.Module]:
    if isinstance(model, torch.nn.Module):
        return {"": model}
    if not isinstance(components := getattr(model, "components", None), Mapping):
        raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}")
    return {name: each for name, each in components.items() if isinstance(each, torch.nn.Module)}


def _is_attention(module: torch.nn.Module) -> bool:
    """Asks the class, since the wrapper that `torch.compile` makes has every attribute of the module inside it."""
    return hasattr(type(module), "set_processor") and hasattr(module, "processor")


def _describe(layers: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    from torch_rope.integrations.diffusers._processors import Processor

    for name, attn in layers.items():
        if not isinstance(attn.processor, Processor):
            yield name, f"its processor has since been replaced by {type(attn.processor).__name__}"
        elif reason := attn.processor.obstacle(attn):
            yield name, f"runs as before: {reason}"
        else:
            backend, device = attn.processor.backend, next(attn.parameters()).device
            obstacle = backends.device_obstacle(device, backend == backends.KERNEL)
            yield name, f"the norm with the rotation {where_it_runs(backend, backends.PORTABLE, obstacle)}"
