"""Runs Megatron-Core's `apply_rotary_pos_emb` on the kernel."""

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shared_specs._patch import Patch
from shared_specs._values import choice
from torch_rope import _dispatch
from torch_rope.integrations._megatron_rotation import Rerouted

__all__ = ["patch"]

_PARTS = ("apply_rotary_pos_emb", "_apply_rotary_pos_emb_bshd", "_apply_rotary_pos_emb_thd", "_rotate_half")
_lock = threading.Lock()
_active: tuple[Patch, Rerouted] | None = None


def patch(*, backend: str = "auto") -> Patch:
    """Reroutes `apply_rotary_pos_emb` in every module, and lets `apply_rope_fusion=True` do without Transformer Engine.

    Call it before building the `TransformerConfig`. Until it is undone, further calls return the same handle.
    """
    global _active
    choice("backend", backend, _dispatch.BACKENDS)
    from megatron.core import __version__
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.transformer_config import TransformerConfig

    with _lock:
        if _active is not None:
            _active[1].backend = backend
            return _active[0]
        original, check_config = rope_utils.apply_rotary_pos_emb, TransformerConfig.__post_init__
        if altered := [name for name in _PARTS if not _is_own(getattr(rope_utils, name, None), rope_utils)]:
            reason = "other code has replaced it, and the kernel would discard that change"
            return Patch([], {f"{rope_utils.__name__}.{name}": reason for name in altered}, lambda: None)
        has_engine = rope_utils.fused_apply_rotary_pos_emb_thd is not None
        rerouted = Rerouted(original, __version__, has_engine, backend)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return rerouted(*args, **kwargs)

        def undo() -> None:
            global _active
            with _lock:
                rerouted.backend, _active = None, None
                _rebind(replacement, original)
                TransformerConfig.__post_init__ = check_config

        TransformerConfig.__post_init__ = _without_fusion_checks(check_config)
        _active = Patch(_rebind(original, replacement), {}, undo), rerouted
        return _active[0]


def _is_own(function: Any, module: ModuleType) -> bool:
    return function is None or getattr(function, "__globals__", None) is vars(module)


def _rebind(old: Any, new: Any) -> list[str]:
    """Goes by identity, because Transformer Engine has another function of the same name."""
    names = []
    for module_name, module in list(sys.modules.items()):
        namespace = getattr(module, "__dict__", {})
        for name in [name for name, value in list(namespace.items()) if value is old]:
            namespace[name] = new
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
