"""mHC around whole layers."""

from collections.abc import Callable

import torch

from shared_specs import _mhc
from shared_specs._mhc import AnyCarry, MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import Seam
from shared_specs._values import normal
from torch_rope._ops.mhc.api.steps import checked_streams
from torch_rope._ops.mhc.op.block import Close, Closing, Open
from torch_rope._ops.mhc.op.mixing import Combine, Mixed
from torch_rope._ops.mhc.op.seam import Advance, Enter
from torch_rope._runtime import arguments, backends, compat, entry
from torch_rope._runtime.repeats import note_unused, repeatable

for _kind in (_mhc.Carry, _mhc.ShiftedCarry):
    compat.name_for_export(_kind, f"rope_kernels.{_kind.__name__}")


def _across(kind: type[Enter], given: Seam, spec: MhcSpec, eps: float, backend: str) -> tuple[torch.Tensor, AnyCarry]:
    op = kind(_mhc.key(spec), compat.constant(given.x.shape[-2]), normal("eps", eps))
    line, h_pre, h_post, h_res, _, streams = entry.run(op, given, backend)
    return line, _mhc.carry_type(spec)(streams, h_pre, h_post, h_res)


@repeatable
def enter(
    x: torch.Tensor,
    weight: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    gain: torch.Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> tuple[torch.Tensor, AnyCarry]:
    """The first layer's input, `[..., width]`, and the carry that `advance` or `leave` takes after that layer.

    Args:
        x, weight, alpha, bias: As in `coefficients`.
        gain: `[width]`. With it, the layer's input is RMS-normalised with `eps`, and multiplied by it.
    """
    _mhc.key(spec)
    checked_streams(x, weight=weight, alpha=alpha, bias=bias, gain=gain)
    first_stream = None
    if spec.shifted:
        zeros = torch.zeros_like(x[..., 0], dtype=torch.float32)
        first_stream = torch.cat([zeros[..., :1] + 1, zeros[..., 1:]], -1)
    return _across(Enter, Seam(x, weight, alpha, bias, gain, first_stream), spec, eps, backend)


@repeatable
def advance(
    carry: AnyCarry,
    branch: torch.Tensor,
    weight: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    gain: torch.Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> tuple[torch.Tensor, AnyCarry]:
    """`leave` and then `enter`, in fewer passes: the next layer's input and carry.

    Args:
        branch: The last layer's output, `[..., width]`, in any float dtype.
        weight, alpha, bias, gain: Those of the next layer.
    """
    _mhc.key(spec)
    parameters = {"weight": weight, "alpha": alpha, "bias": bias, "gain": gain}
    mhc_rules.check_carry(arguments.check_tensors, carry, spec, branch=branch, **parameters)
    gather = carry.h_pre if spec.shifted else None
    if gather is None:
        note_unused(carry.h_pre)
    given = Seam(carry.streams, weight, alpha, bias, gain, gather, carry.h_res, carry.h_post, branch)
    return _across(Advance, given, spec, eps, backend)


@repeatable
def leave(carry: AnyCarry, branch: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """The streams after the layer whose output is `branch`."""
    mhc_rules.check_carry(arguments.check_tensors, carry, None, branch=branch)
    note_unused(carry.h_pre)
    return entry.run(Combine(), Mixed(carry.streams, carry.h_res, carry.h_post, branch), backend)[0]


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
    """`enter`, `layer` and `leave`, with one write of the streams' gradient.

    Args:
        layer: Called once, with `[..., width]`. It returns that shape, in any float dtype.
    """
    settings = _mhc.key(spec), checked_streams(x, weight=weight, alpha=alpha, bias=bias)
    mhc_rules.check_block(layer, spec)

    def branch(gathered: torch.Tensor) -> torch.Tensor:
        checked_streams(x, layer=(result := layer(gathered)))
        return result

    if backend == backends.PORTABLE or (backend == "auto" and not x.is_cuda):
        gathered, carry = enter(x, weight, alpha, bias, spec, backend=backend)
        return leave(carry, branch(gathered), backend=backend)
    gathered, h_post, anchor, h_res, _, _ = entry.run(Open(*settings), Seam(x, weight, alpha, bias), backend)
    return entry.run(Close(), Closing(anchor, x.detach(), h_res, h_post, branch(gathered)), backend)[0]
