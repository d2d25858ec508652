"""When a call takes the fused product, and what stands in for it on other GPUs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shared_specs._backends import warn_once
from shared_specs._members import Members
from shared_specs._ops import gemm as gemm_rules
from shared_specs._rotation import Rotation
from torch_rope._runtime import backends, compat
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors
from torch_rope._runtime.sources import Sources


class Factors(NamedTuple):
    x: torch.Tensor
    weight: Tensors  # one that has the members' windows, or one for each member
    bias: Tensors  # as many, or none
    gain: Sequence[torch.Tensor | None]  # for each member
    sources: Sources


def fuses(given: Factors, members: Members, rotation: Rotation, backend: str, is_quantised: bool = False) -> bool:
    """A named backend does wherever the heads fit, and `"auto"` only where that is faster. Members have windows."""
    x = given.x
    if x.shape[-1] % 8 or not gemm_rules.fits(x, members, rotation, is_quantised):
        return False
    if backend != "auto":
        return True
    sizes = math.prod(x.shape[:-1]), x.shape[-1], sum([len(each) for each in given.weight])
    # An export serves every length, and so cannot choose by it.
    tokens, depth, columns = compat.examples(sizes) if torch.compiler.is_exporting() else sizes
    passed = sum([each.channels(columns) for each in members if each.has_steps]) * (1 + is_quantised)
    return backends.is_hopper(x.device) and gemm_rules.repays(
        tokens, depth, columns, passed, backends.processors(x.device)
    )


def plan_fused(plan: Plan, members: Members, given: Factors, *rest: Any) -> bool:
    """Adds the launch to `plan`, if it can. It takes the arguments of `kernel.launch`."""
    if not backends.is_hopper(plan.device) or not given.x.numel():
        return False
    try:
        with plan.compiled_now():
            from torch_rope._ops.product import kernel

            kernel.launch(plan, members, given, *rest)
    except Exception as error:  # Gluon is experimental, and most releases of Triton change it.
        import triton

        warn_once(
            f"rope-kernels cannot compile its fused product with Triton {triton.__version__} ({type(error).__name__}), "
            "so it takes torch's product and then a kernel of its own, which is a little slower."
        )
        return False
    return True


def plan_vendors(plan: Plan, given: Factors) -> torch.Tensor:
    """Adds torch's own products to `plan`, and returns them side by side."""
    rows = [len(weight) for weight in given.weight]
    packed = plan.scratch(*given.x.shape[:-1], sum(rows), dtype=given.x.dtype)
    for at, part in enumerate(packed.flatten(0, -2).split(rows, 1)):
        plan.call(_linear, part, given.x, given.weight[at], *given.bias[at : at + 1])
    return packed


def _linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    if bias is None:
        torch.mm(x.flatten(0, -2), weight.T, out=out)
    else:
        torch.addmm(bias, x.flatten(0, -2), weight.T, out=out)
