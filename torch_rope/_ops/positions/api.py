"""`make_positions`, `shard` and `unshard`."""

from typing import Any

import torch

from shared_specs import ContextParallel, _checks, _token_order
from shared_specs._ops import positions as position_rules
from shared_specs._values import variable_integer
from torch_rope._ops.rotate.portable import widened
from torch_rope._runtime import arguments, backends, compat


def make_positions(
    tokens: int | None = None,
    *,
    offset: Any = 0,
    cu_seqlens: Any = None,
    segments: Any = None,
    cp: ContextParallel | None = None,
    device: torch.device | str | int | None = None,
) -> torch.Tensor:
    """The int32 positions of this rank's tokens. Call it once per step, and share the result among the layers.

    Args:
        tokens: The number of tokens on this rank.
        offset: The first position: a scalar, or one per sequence. Without `cu_seqlens`, one per sequence
            gives `[B, tokens]`.
        cu_seqlens: The global start of each packed sequence and the end of the last, padding included.
            Tokens past that end get position 0. A defect raises in host values, and in a tensor on `device`
            it makes every position `INVALID_POSITION`, which `apply` turns into NaN.
        segments: In place of `cu_seqlens`, the document id of each token of whole rows, as `[B, S]` or `[S]`.
            Positions restart wherever the id changes. `tokens` may be left out, and `offset` may be one per row.
        cp: This rank's share of the pack.
        device: Where the result goes. By default, where the tensors are, or else torch's default.
    """
    if not isinstance(tokens, torch.SymInt) and (tokens is not None or segments is None):
        tokens = variable_integer("tokens", tokens, least=0)
    if device is None:
        devices = [value.device for value in (cu_seqlens, segments, offset) if isinstance(value, torch.Tensor)]
        device = [*[each for each in devices if each.type != "cpu"], *devices, None][0]
    target = torch.empty(0, device=device).device
    if isinstance(offset, torch.SymInt):
        offset = torch.zeros((), dtype=torch.int64, device=target) + offset
    offset, cu = _located("offset", offset, target), _located("cu_seqlens", cu_seqlens, target)
    if segments is not None:
        return _from_segments(_located("segments", segments, target), tokens, offset, cu, cp, target)
    assert tokens is not None
    offset, cu, cp = position_rules.check_positions(tokens, offset, cu, cp, (torch.Tensor,))
    if arguments.is_visible(offset) or arguments.is_visible(cu):
        _checks.warn_if_refused(position_rules.check_positions, tokens, _listed(offset), _listed(cu), cp, ())
    offset, cu = (arguments.to_device(value, target) if isinstance(value, tuple) else value for value in (offset, cu))
    if _kernel_applies(target, [offset, cu], cp):
        from torch_rope._ops.positions import kernel

        return kernel.make(tokens, offset, cu, cp, target)
    local = torch.arange(tokens, device=target)
    return _token_order.positions(torch, local, _int64(offset), _int64(cu), cp).int()


def _from_segments(segments: Any, tokens: Any, offset: Any, cu: Any, cp: Any, device: torch.device) -> torch.Tensor:
    segments, offset, cp = position_rules.check_segments(segments, tokens, offset, cu, cp, (torch.Tensor,))
    if arguments.is_visible(offset):
        _checks.warn_if_refused(position_rules.check_positions, 1, offset.tolist(), None, None, ())
    segments, offset = (
        each if isinstance(each, (int, torch.Tensor)) else arguments.to_device(each, device)
        for each in (segments, offset)
    )
    starts = _token_order.document_starts(torch, segments.long())
    every = torch.arange(segments.shape[-1], device=device)
    return _token_order.document_positions(torch, every, starts, _int64(offset), cp, lambda x: x.cummax(-1)[0]).int()


def shard(x: torch.Tensor, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> torch.Tensor:
    """The tokens along `axis` that this rank holds.

    A defect that only the device can see fills floats with NaN, and int32 or int64 with `INVALID_POSITION`.
    """
    axis, cu, cp = _checked(x, cp, axis, cu_seqlens)
    local = torch.arange(x.shape[axis] // cp.size, device=x.device)
    return _gather(x, axis, *_token_order.shard_rows(torch, local, cu, cp))


def unshard(x: torch.Tensor, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> torch.Tensor:
    """Puts all ranks' shards, concatenated along `axis` in rank order, back in token order."""
    axis, cu, cp = _checked(x, cp, axis, cu_seqlens)
    return _gather(x, axis, *_token_order.unshard_rows(torch, torch.arange(x.shape[axis], device=x.device), cu, cp))


def _located(name: str, value: Any, device: torch.device) -> Any:
    """A tensor on `device` as it is, and a CPU tensor that is bound for another device as host values."""
    if not isinstance(value, torch.Tensor) or value.device == device:
        return value
    if value.device.type != "cpu":
        raise ValueError(f"{name} is on {value.device}, but the result goes on {device}; move it there")
    return value.to(device) if torch.compiler.is_compiling() else value.tolist()


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _int64(value: Any) -> Any:
    return widened(value).contiguous() if isinstance(value, torch.Tensor) else value


def _kernel_applies(device: torch.device, values: list[Any], cp: ContextParallel) -> bool:
    """A compiler fuses the plain arithmetic by itself. In eager mode that would be some thirty launches."""
    if torch.compiler.is_compiling() or device.type != "cuda" or not isinstance(cp.rank, int):
        return False
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return compat.has_memory(tensors) and backends.device_obstacle(device, False) is None


def _checked(x: torch.Tensor, cp: Any, axis: int, cu: Any) -> tuple[int, Any, ContextParallel]:
    _checks.check_arrays((torch.Tensor,), "a torch.Tensor", x=x)
    axis, cu, cp = position_rules.check_shard(x.shape, cp, axis, _located("cu_seqlens", cu, x.device), (torch.Tensor,))
    if arguments.is_visible(cu):
        _checks.warn_if_refused(position_rules.check_shard, x.shape, cp, axis, cu.tolist(), ())
    return axis, arguments.to_device(cu, x.device) if isinstance(cu, tuple) else _int64(cu), cp


def _gather(x: torch.Tensor, axis: int, rows: torch.Tensor, sound: Any) -> torch.Tensor:
    out = x.index_select(axis, rows)
    return out if sound is True else torch.where(sound, out, _token_order.poison(_checks.dtype_name(x)))
