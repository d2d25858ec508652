"""The steps of mHC, one by one."""

from typing import Any

import torch

from shared_specs import MhcSpec, _mhc
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import Logits, Projected
from shared_specs._values import flag
from torch_rope._ops.mhc.op.coefficients import Mappings, Project, Sinkhorn, Statistics, root_mean_square
from torch_rope._ops.mhc.op.mixing import Aggregate, Combine, Gathered, Mixed
from torch_rope._runtime import arguments, compat, entry
from torch_rope._runtime.repeats import repeatable


def checked_streams(x: torch.Tensor, **named: Any) -> int:
    """Checks a call's tensors, and returns the number of streams."""
    mhc_rules.check_streams(arguments.check_tensors, x, **named)
    return int(compat.constant(x.shape[-2]))


@repeatable
def sinkhorn(logits: torch.Tensor, spec: MhcSpec = _mhc.DEFAULT, *, backend: str = "auto") -> torch.Tensor:
    """Makes each matrix of `logits`, `[..., n, n]`, nearly doubly stochastic. The result has the same dtype."""
    arguments.check_tensors(logits=logits)
    mhc_rules.check_logits(logits)
    return entry.run(Sinkhorn(_mhc.key(spec)), Logits(logits), backend)[0]


def coefficients(
    x: torch.Tensor,
    weight: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    raw: bool = False,
    backend: str = "auto",
) -> tuple[torch.Tensor, ...]:
    """`h_pre`, `h_post` and `h_res` in float32, as `aggregate` and `combine` take them.

    Args:
        x: The streams, `[..., n, width]`.
        weight: `[n * n + 2 * n, n * width]`. Its rows are those of `h_pre`, of `h_post`, and of the matrix by rows.
        alpha: `[3]`, the scale of each mapping's logits.
        bias: `[n * n + 2 * n]`.
        raw: Leaves `h_res` as its logits, before `sinkhorn`, and adds each token's root mean square, as `[..., 1]`.
    """
    streams = checked_streams(x, weight=weight, alpha=alpha, bias=bias)
    op = Mappings(_mhc.key(spec), streams, normalises=not flag("raw", raw))
    (statistics,) = entry.run(Project(), Projected(x, weight), backend)
    mappings = tuple(entry.run(op, Statistics(statistics, alpha, bias), backend))
    return (*mappings, root_mean_square(statistics)) if raw else mappings


@repeatable
def aggregate(x: torch.Tensor, h_pre: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """A layer's input: `sum_j h_pre[j] x[j]`, in the dtype of `x`."""
    checked_streams(x, h_pre=h_pre)
    return entry.run(Aggregate(), Gathered(x, h_pre), backend)[0]


@repeatable
def combine(
    x: torch.Tensor,
    branch: torch.Tensor,
    h_post: torch.Tensor,
    h_res: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """The next streams: `out[i] = sum_j h_res[j, i] x[j] + h_post[i] (branch + bias)`, in the dtype of `x`."""
    checked_streams(x, branch=branch, h_post=h_post, h_res=h_res, branch_bias=bias)
    return entry.run(Combine(), Mixed(x, h_res, h_post, branch, bias), backend)[0]
