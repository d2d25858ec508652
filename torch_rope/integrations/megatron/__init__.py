"""Runs Megatron-Core's `apply_rotary_pos_emb`, and its fused QKV, MLA and mHC functions, on the kernels."""

import functools
from collections.abc import Iterator

import torch

from shared_specs._changes import Changes, lock
from shared_specs._patch import Patch, where_it_runs
from shared_specs._values import choice
from torch_rope._runtime import backends
from torch_rope.integrations._stock import Stock
from torch_rope.integrations.megatron import _q_projection, _qkv
from torch_rope.integrations.megatron._config import without_engine_checks
from torch_rope.integrations.megatron._rerouting import Rerouting

__all__ = ["patch"]

_latest: Rerouting | None = None


def patch(*, backend: str = "auto") -> Patch:
    """Reroutes `apply_rotary_pos_emb` and the fused MLA and mHC functions in every module, and `fused_single_qkv_rope`.

    That option and `apply_rope_fusion` then do without Transformer Engine. Call it before building the config.
    With the engine, the kernel of `use_fused_mla_q_uproj` is rerouted too, if `backend` names one of ours.
    Of several patches, the newest that has not been undone sets the backend.
    """
    global _latest
    choice("backend", backend, backends.BACKENDS)
    from megatron.core.transformer.transformer_config import TransformerConfig

    with lock, Changes() as changes:
        if _latest is None or _latest.backend is None:
            _latest = Rerouting(backend)
        rerouting = _latest
        if rerouting.routes:
            changes.swap(rerouting, "backend", rerouting.backend, backend, rerouting.switch)
            changes.set(
                TransformerConfig, "__post_init__", without_engine_checks(TransformerConfig.__post_init__, rerouting)
            )
        packed = _qkv.reroute(rerouting.qkv, changes, backend) if rerouting.qkv else {}
        names = [*rerouting.names(), *packed]
        if rerouting.q_projection:
            _q_projection.reroute(rerouting.q_projection, changes, backend)
            names.append(rerouting.q_projection.name)
        return changes.commit(sorted(names), rerouting.skipped, functools.partial(_describe, rerouting, packed))


def _describe(rerouting: Rerouting, packed: dict[str, Stock]) -> Iterator[tuple[str, str]]:
    """The patch sees no model, so it reports on functions, as they would run on this machine."""
    if (backend := rerouting.backend) is not None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        where = where_it_runs(backend, backends.PORTABLE, backends.device_obstacle(device, backend == backends.KERNEL))
        routes = {f"{each.__module__}.{each.__name__}": route.skipped for each, route in rerouting.routes.items()}
        reasons = {name: stock.replaced() for name, stock in (routes | packed).items()}
        if rerouting.q_projection:
            reasons[rerouting.q_projection.name] = rerouting.q_projection.obstacle(backend, device)
        yield from ((name, f"runs as before: {reason}" if reason else where) for name, reason in reasons.items())


def __getattr__(name: str) -> type:
    if name == "HyperConnectionModule":  # Loaded on first use, because its base class is Megatron's.
        from torch_rope.integrations.megatron._hyper_connection import HyperConnectionModule

        return HyperConnectionModule
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
