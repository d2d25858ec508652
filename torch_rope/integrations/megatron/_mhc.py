"""Megatron-Core's fused mHC functions, on our kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from shared_specs import _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from torch_rope import mhc
from torch_rope._ops.mhc.op.coefficients import (
    Logits,
    Mappings,
    Project,
    Projected,
    Sinkhorn,
    Statistics,
    root_mean_square,
)
from torch_rope._runtime import arguments, compat, entry
from torch_rope.integrations.megatron._route import Route


@torch.compiler.assume_constant_result
@functools.lru_cache(maxsize=64)
def _key(iterations: int, sinkhorn_eps: float, norm_eps: float, pre_eps: float) -> str:
    return _mhc.key(MhcSpec(iterations=iterations, sinkhorn_eps=sinkhorn_eps, norm_eps=norm_eps, pre_eps=pre_eps))


def _sinkhorn(input_logits: torch.Tensor, num_iterations: int, eps: float, backend: str) -> Any:
    mhc_rules.check_logits(input_logits)
    key = _key(compat.constant(num_iterations), compat.constant(eps), 1.0, 0.0)
    return entry.run(Sinkhorn(key), Logits(input_logits), backend)[0]


def _aggregate(x: torch.Tensor, h_pre: torch.Tensor, backend: str) -> Any:
    return mhc.aggregate(x, h_pre, backend=backend)


def _combine(h_res: Any, original_residual: Any, h_post: Any, x: Any, bias: Any, backend: str) -> Any:
    return mhc.combine(original_residual, x, h_post, h_res, bias, backend=backend)


def _logits(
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
    """`h_pre`, `h_post`, the logits of `h_res`, and the root mean square."""
    streams, alpha = x.unflatten(-1, (n, x.shape[-1] // n)), torch.cat([alpha_pre, alpha_post, alpha_res])
    arguments.check_tensors(x=streams, weight=weight, alpha=alpha, bias=bias)
    mhc_rules.check(streams, weight=weight, alpha=alpha, bias=bias)
    settings = _key(1, 1.0, compat.constant(eps), compat.constant(compute_h_eps)), compat.constant(n), False
    (statistics,) = entry.run(Project(), Projected(streams, weight), backend)
    h_pre, h_post, logits = entry.run(Mappings(*settings), Statistics(statistics, alpha, bias), backend)
    results = h_pre, h_post, logits.flatten(-2), root_mean_square(statistics)
    return tuple([each.to(torch.promote_types(x.dtype, weight.dtype)) for each in results])


_OURS: dict[str, Callable[..., Any]] = {
    "fused_sinkhorn": _sinkhorn,
    "fused_h_aggregate": _aggregate,
    "fused_h_post_bda": _combine,
    "fused_proj_rms_compute_h": _logits,
}
NAMES = tuple(_OURS)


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
