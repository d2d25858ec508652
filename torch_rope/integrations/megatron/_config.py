"""Lets a `TransformerConfig` have the options that Megatron-Core would refuse without the patch."""

import functools
from collections.abc import Callable
from typing import Any

from torch_rope.integrations.megatron._rerouting import Rerouting


def without_engine_checks(check: Callable[..., None], rerouting: Rerouting) -> Callable[..., None]:
    """Hides those options from `check`."""

    @functools.wraps(check)
    def lenient(config: Any) -> None:
        # Another library's wrapper may keep this one after the patch has gone.
        hidden = [] if rerouting.backend is None else _served(config, rerouting)
        vars(config).update(dict.fromkeys(hidden, False))
        try:
            check(config)
        finally:
            vars(config).update(dict.fromkeys(hidden, True))
        # The one hidden check that is not about the engine, with Megatron's own error.
        if "apply_rope_fusion" in hidden and getattr(config, "experimental_attention_variant", None) == "dsa":
            raise AssertionError("RoPE fusion is not supported for DSAttention")

    return lenient


def _served(config: Any, rerouting: Rerouting) -> list[str]:
    if config.multi_latent_attention:  # It has kernels of its own, and asks for no engine.
        return []
    takes_gates = rerouting.qkv is not None and rerouting.qkv.takes_output_gates
    names = ["apply_rope_fusion", "fused_single_qkv_rope"] if takes_gates else ["apply_rope_fusion"]
    return [name for name in names if getattr(config, name)]
