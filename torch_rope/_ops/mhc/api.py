"""The calls of `mhc`."""

from collections.abc import Callable

import torch

from shared_specs import _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._values import flag
from torch_rope._ops.mhc.op.block import Close, Closing, Open, Opening
from torch_rope._ops.mhc.op.coefficients import (
    Logits,
    Mappings,
    Project,
    Projected,
    Sinkhorn,
    Statistics,
    root_mean_square,
)
from torch_rope._ops.mhc.op.mixing import Aggregate, Combine, Gathered, Mixed
from torch_rope._runtime import arguments, backends, compat, entry
from torch_rope._runtime.repeats import repeatable


def _check(x: torch.Tensor, **named: torch.Tensor) -> int:
    """Returns the number of streams."""
    arguments.check_tensors(x=x, **mhc_rules.by_name(**named))
    mhc_rules.check(x, **named)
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
    op = Mappings(_mhc.key(spec), _check(x, weight=weight, alpha=alpha, bias=bias), normalises=not flag("raw", raw))
    (statistics,) = entry.run(Project(), Projected(x, weight), backend)
    mappings = tuple(entry.run(op, Statistics(statistics, alpha, bias), backend))
    return (*mappings, root_mean_square(statistics)) if raw else mappings


@repeatable
def aggregate(x: torch.Tensor, h_pre: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """A layer's input: `sum_j h_pre[j] x[j]`, in the dtype of `x`."""
    _check(x, h_pre=h_pre)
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
    optional = {} if bias is None else {"branch_bias": bias}
    _check(x, branch=branch, h_post=h_post, h_res=h_res, **optional)
    return entry.run(Combine(), Mixed(x, h_res, h_post, branch, bias), backend)[0]


def hyper_connect(
    x: torch.Tensor,
    layer: Callable[[torch.Tensor], torch.Tensor],
    weight: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """`coefficients`, `aggregate`, `layer` and `combine`, with one write of the streams' gradient.

    Args:
        layer: Called once, with `[..., width]`. It returns that shape, in any float dtype.
    """
    settings = _mhc.key(spec), _check(x, weight=weight, alpha=alpha, bias=bias)
    mhc_rules.check_layer(layer)

    def branch(gathered: torch.Tensor) -> torch.Tensor:
        _check(x, layer=(result := layer(gathered)))
        return result

    if backend == backends.PORTABLE or (backend == "auto" and not x.is_cuda):
        h_pre, h_post, h_res = coefficients(x, weight, alpha, bias, spec, backend=backend)
        return combine(x, branch(aggregate(x, h_pre, backend=backend)), h_post, h_res, backend=backend)
    gathered, h_post, anchor, h_res, _, _ = entry.run(Open(*settings), Opening(x, weight, alpha, bias), backend)
    return entry.run(Close(), Closing(anchor, x.detach(), h_res, h_post, branch(gathered)), backend)[0]
