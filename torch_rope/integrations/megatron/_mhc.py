"""Megatron-Core's fused mHC functions, on our kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_rope import MhcSpec, mhc
from torch_rope.integrations.megatron._route import Route

_remembered_spec = functools.lru_cache(maxsize=64)(MhcSpec)


def _spec(**fields: Any) -> MhcSpec:
    return (MhcSpec if torch.compiler.is_compiling() else _remembered_spec)(**fields)  # Dynamo warns of a cache.


def _mappings(
    x: torch.Tensor,
    weight: torch.Tensor,
    alpha_pre: torch.Tensor,
    alpha_post: torch.Tensor,
    alpha_res: torch.Tensor,
    bias: torch.Tensor,
    n: int,
    eps: float,
    compute_h_eps: float,
    backend: str,
) -> Any:
    streams = x.unflatten(-1, (n, x.shape[-1] // n))
    alpha = torch.cat([alpha_pre, alpha_post, alpha_res])
    spec = _spec(norm_eps=eps, pre_eps=compute_h_eps)
    h_pre, h_post, logits, rms = mhc.coefficients(streams, weight, alpha, bias, spec, raw=True, backend=backend)
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return h_pre.to(dtype), h_post.to(dtype), logits.flatten(-2).to(dtype), rms.to(dtype)


def _sinkhorn(input_logits: torch.Tensor, num_iterations: int, eps: float, backend: str) -> Any:
    return mhc.sinkhorn(input_logits, _spec(iterations=num_iterations, sinkhorn_eps=eps), backend=backend)


def _aggregate(x: torch.Tensor, h_pre: torch.Tensor, backend: str) -> Any:
    return mhc.aggregate(x, h_pre, backend=backend)


def _combine(h_res: Any, original_residual: Any, h_post: Any, x: Any, bias: Any, backend: str) -> Any:
    return mhc.combine(original_residual, x, h_post, h_res, bias, backend=backend)


_OURS: dict[str, Callable[..., Any]] = {
    "fused_sinkhorn": _sinkhorn,
    "fused_h_aggregate": _aggregate,
    "fused_h_post_bda": _combine,
    "fused_proj_rms_compute_h": _mappings,
}
# Each function, with a pattern for the names of what it calls.
NAMES = {
    "fused_sinkhorn": "(?<!^fused_)sinkhorn",
    "fused_h_aggregate": "(?<!^fused_)h_?aggregate",
    "fused_h_post_bda": "(?<!^fused_)h_?post_?bda",
    "fused_proj_rms_compute_h": "(?<!^fused_)proj_?rms",
}


class ReroutedMhc(Route):
    def __init__(self, name: str, original: Callable[..., Any], backend: str) -> None:
        super().__init__(name, original, backend)
        self._wanted = set(inspect.signature(_OURS[name]).parameters) - {"backend"}

    def _run(self, given: dict[str, Any], backend: str) -> Any:
        call = self._defaults | given
        if call.pop("backend", "auto") not in ("auto", "triton"):
            return self._original(**given)
        if set(call) != self._wanted:
            return self._leave(given, "it has other arguments than we know")
        if call.get("eps") == 0:
            return self._leave(given, "its eps is 0")
        return _OURS[self._name](**call, backend=backend)
