"""Runs Megatron-Core's `apply_rotary_pos_emb`, and its fused MLA and mHC functions, on the kernels."""

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from shared_specs._patch import Patch
from shared_specs._values import choice
from torch_rope._runtime import backends
from torch_rope.integrations.megatron import _mhc, _mla
from torch_rope.integrations.megatron._bypasses import bypasses
from torch_rope.integrations.megatron._rotation import Rerouted
from torch_rope.integrations.megatron._route import Route

__all__ = ["patch"]

_Function = Callable[..., Any]

_FUSIONS = (
    ("megatron.core.fusions.fused_mla_yarn_rope_apply", _mla.NAMES, _mla.ReroutedMla),
    ("megatron.core.fusions.fused_mhc_kernels", _mhc.NAMES, _mhc.ReroutedMhc),
)
_PARTS = ("apply_rotary_pos_emb", "_apply_rotary_pos_emb_bshd", "_apply_rotary_pos_emb_thd", "_rotate_half")
_lock = threading.Lock()
_active: tuple[Patch, list[Route]] | None = None


def patch(*, backend: str = "auto") -> Patch:
    """Reroutes `apply_rotary_pos_emb` and the fused MLA and mHC functions in every module.

    `apply_rope_fusion=True` then does without Transformer Engine, so call it before building the `TransformerConfig`.
    Until it is undone, further calls return the same handle.
    """
    global _active
    choice("backend", backend, backends.BACKENDS)
    from megatron import core
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.transformer_config import TransformerConfig

    with _lock:
        if _active is not None:
            for route in _active[1]:
                route.backend = backend
            return _active[0]
        if altered := _altered(rope_utils, _PARTS):
            return Patch([], altered, lambda: None)
        original, check_config = rope_utils.apply_rotary_pos_emb, TransformerConfig.__post_init__
        has_engine = rope_utils.fused_apply_rotary_pos_emb_thd is not None
        routes: dict[_Function, Route] = {original: Rerouted(original, core.__version__, has_engine, backend)}
        skipped: dict[str, str] = {}
        for path, names, kind in _FUSIONS:
            found, left = _routes(path, names, kind, backend)
            routes, skipped = routes | found, skipped | left
        replacements = {function: _replacement(function, route) for function, route in routes.items()}

        def undo() -> None:
            global _active
            with _lock:
                _active = None
                for route in routes.values():
                    route.backend = None
                _rebind({new: old for old, new in replacements.items()})
                TransformerConfig.__post_init__ = check_config

        skipped |= bypasses(Path(core.__file__).parent)
        TransformerConfig.__post_init__ = _without_fusion_checks(check_config)
        _active = Patch(_rebind(replacements), skipped, undo), list(routes.values())
        return _active[0]


def _routes(
    path: str, names: Iterable[str], route: Callable[..., Route], backend: str
) -> tuple[dict[_Function, Route], dict[str, str]]:
    """And what is skipped. They call one another, so a change to one of them leaves them all."""
    if importlib.util.find_spec(path) is None:
        return {}, {}
    try:
        module = importlib.import_module(path)
    except Exception as error:  # Megatron does without this module too, whatever it raises.
        return {}, {path: f"it cannot be imported: {error}"}
    if altered := _altered(module, names):
        return {}, altered
    functions = {name: getattr(module, name, None) for name in names}
    return {each: route(name, each, backend) for name, each in functions.items() if each}, {}


def _replacement(original: _Function, route: Route) -> _Function:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return route(*args, **kwargs)

    return replacement


def _altered(module: ModuleType, names: Iterable[str]) -> dict[str, str]:
    reason = "other code has replaced it, and the kernel would discard that change"
    return {f"{module.__name__}.{name}": reason for name in names if not _is_own(getattr(module, name, None), module)}


def _is_own(function: Any, module: ModuleType) -> bool:
    namespace = getattr(function, "__globals__", {})
    if namespace.get("__name__") == "megatron.core.utils":  # Older releases mark some functions as experimental.
        return _is_own(getattr(function, "__wrapped__", module), module)
    return function is None or namespace is vars(module)


def _rebind(replacements: dict[_Function, _Function]) -> list[str]:
    """Goes by identity, because Transformer Engine has another function of the same name."""
    names, by_id = [], {id(old): new for old, new in replacements.items()}
    for module_name, module in list(sys.modules.items()):
        namespace = getattr(module, "__dict__", {})
        for name, value in list(namespace.items()):
            if id(value) in by_id:
                namespace[name] = by_id[id(value)]
                names.append(f"{module_name}.{name}")
    return sorted(names)


def _without_fusion_checks(check: Callable[..., None]) -> Callable[..., None]:
    """Outside MLA, which has kernels of its own, those checks only ask for Transformer Engine."""

    @functools.wraps(check)
    def lenient(config: Any) -> None:
        if config.multi_latent_attention or not config.apply_rope_fusion:
            return check(config)
        config.apply_rope_fusion = False
        try:
            check(config)
        finally:
            config.apply_rope_fusion = True

    return lenient
