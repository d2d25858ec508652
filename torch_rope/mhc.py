"""Manifold-constrained hyper-connections: a residual of several streams, mixed by learned maps around each layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shared_specs import _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from torch_rope._ops.mhc.op.block import Close, Open
from torch_rope._ops.mhc.op.coefficients import Mappings, Project, Sinkhorn
from torch_rope._ops.mhc.op.mixing import Aggregate, Combine
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import arguments as _arguments
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import op as _fusion
from torch_rope._runtime import sharding as _dtensor

__all__ = ["aggregate", "coefficients", "combine", "hyper_connect", "sinkhorn"]


def _run(
    step: type[_fusion.Step],
    settings: tuple[Any, ...],
    tensors: Tensors,
    ranks: tuple[Sequence[int], Sequence[int]],
    backend: str,
) -> Tensors:
    """`ranks` counts the dimensions after the tokens of the first tensors, and of each result. The rest are shared."""
    tokens = tensors[0].ndim - ranks[0][0]
    dims = mhc_rules.labels(tokens, *ranks[0]) + ["." * tensor.ndim for tensor in tensors[len(ranks[0]) :]]
    out_dims = mhc_rules.labels(tokens, *ranks[1])
    return _dtensor.on_shards(lambda local, _: _entry.fused(step, settings, local, backend), tensors, dims, out_dims)


def _check(x: torch.Tensor, **named: torch.Tensor) -> int:
    """Returns the number of streams."""
    _arguments.check_tensors(x=x, **mhc_rules.by_name(**named))
    mhc_rules.check(x, **named)
    return int(_compat.constant(x.shape[-2]))


def sinkhorn(logits: torch.Tensor, spec: MhcSpec = _mhc.DEFAULT, *, backend: str = "auto") -> torch.Tensor:
    """Makes each matrix of `logits`, `[..., n, n]`, nearly doubly stochastic. The result has the same dtype."""
    _arguments.check_tensors(logits=logits)
    mhc_rules.check_logits(logits)
    return _run(Sinkhorn, (_mhc.key(spec),), [logits], ([2], [2]), backend)[0]


def coefficients(
    x: torch.Tensor,
    weight: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`h_pre`, `h_post` and `h_res` in float32, as `aggregate` and `combine` take them.

    Args:
        x: The streams, `[..., n, width]`.
        weight: `[n * n + 2 * n, n * width]`. Its rows are those of `h_pre`, of `h_post`, and of the matrix by rows.
        alpha: `[3]`, the scale of each mapping's logits.
        bias: `[n * n + 2 * n]`.
    """
    settings = _mhc.key(spec), _check(x, weight=weight, alpha=alpha, bias=bias)
    (statistics,) = _run(Project, (), [x, weight], ([2], [1]), backend)
    h_pre, h_post, h_res = _run(Mappings, settings, [statistics, alpha, bias], ([1], [1, 1, 2]), backend)
    return h_pre, h_post, h_res


def aggregate(x: torch.Tensor, h_pre: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """A layer's input: `sum_j h_pre[j] x[j]`, in the dtype of `x`."""
    _check(x, h_pre=h_pre)
    return _run(Aggregate, (), [x, h_pre], ([2, 1], [1]), backend)[0]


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
    return _run(Combine, (), [x, h_res, h_post, branch, *optional.values()], ([2, 2, 1, 1], [2]), backend)[0]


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

    if backend == _dispatch.PORTABLE or (backend == "auto" and not x.is_cuda):
        h_pre, h_post, h_res = coefficients(x, weight, alpha, bias, spec, backend=backend)
        return combine(x, branch(aggregate(x, h_pre, backend=backend)), h_post, h_res, backend=backend)
    ranks = [2], [1, 1, 2, 2, 1, 1]
    gathered, h_post, anchor, h_res, _, _ = _run(Open, settings, [x, weight, alpha, bias], ranks, backend)
    tensors = [anchor, x.detach(), h_res, h_post, branch(gathered)]
    return _run(Close, (), tensors, ([2, 2, 2, 1, 1], [2]), backend)[0]
