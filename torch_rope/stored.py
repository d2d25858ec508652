"""The operators in programs that were exported in format versions 1 and 2. Nothing records them now.

`rope_kernels::fused` has one list of tensors, and a text with an op's name and then its settings in order. Each
function here takes those tensors and settings, and returns today's op and operands.
"""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from shared_specs import _members
from shared_specs._members import Member, Members
from shared_specs._ops import packing as packing_rules
from shared_specs._qk_norm import Options
from shared_specs._rotation import decode
from shared_specs._tables import NAMES
from torch_rope._ops.heads.op import Finish, FinishBackward, Unfinished, WithGradients
from torch_rope._ops.join.op import FinishStreams, Streams
from torch_rope._ops.qkv.op.project import Factors, Project
from torch_rope._ops.qkv.op.split import Split
from torch_rope._ops.rotate.op import Rotate, Rotated
from torch_rope._runtime import operators
from torch_rope._runtime.op import OPS, Op, Tensors
from torch_rope._runtime.sources import Sources

_Call = tuple[Op[Any], Any]
_Tensors = Iterator[torch.Tensor]

# For ops whose settings are still in their order, the operands that the tensors were. The last may be left out.
_OPERANDS = {
    "anchor": "x",
    "mhc_aggregate": "x h_pre",
    "mhc_close": "anchor x h_res h_post branch",
    "mhc_combine": "x h_res h_post branch bias",
    "mhc_mappings": "statistics alpha bias",
    "mhc_mappings_backward": "statistics alpha bias grads",
    "mhc_open": "x weight alpha bias",
    "mhc_project": "x weight",
    "mhc_project_backward": "x weight grad mixed line h_pre h_res",
    "mhc_sinkhorn": "logits grad",
    "mhc_token_sum": "x",
    "mla_project_q": "x weight sources",
    "mla_project_q_anchor": "x weight sources",
    "mla_split_kv": "kv k_rope sources",
    "mla_split_kv_backward": "keys values sources",
    "mxfp8_quantize": "x",
}


def _next(tensors: _Tensors, count: int) -> tuple[torch.Tensor, ...]:
    return tuple(itertools.islice(tensors, count))


def _sources(tensors: Iterable[torch.Tensor], key: str) -> Sources:
    return Sources(**dict(zip(NAMES[decode(key).tables], tensors, strict=False)))


def _weights(tensors: _Tensors, count: int, gainless: Sequence[int]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if member in gainless else next(tensors) for member in range(count))


def _rotated(norm: Sequence[Any] | None) -> Member:
    return Member(norm=None if norm is None else Options(*norm), rotates=True)


def _in_order(name: str, names: str, tensors: _Tensors, *settings: Any) -> _Call:
    op: Any = OPS[name](*settings)
    named: dict[str, Any] = {}
    for each in names.split():
        if each == "sources":
            named[each] = _sources(tensors, op.key)
        else:
            named[each] = tuple(tensors) if each == "grads" else next(tensors, None)
    return op, op.takes(**named)


def _mhc_pass(tensors: _Tensors, names: str, *settings: Any) -> _Call:
    return _in_order("mhc_pass", names, tensors, *settings)


def _rms_norm(
    tensors: _Tensors,
    key: str,
    layout: str,
    count: int,
    eps: float,
    zero_centered: bool,
    across_heads: bool = False,
    gainless: Sequence[int] = (),
) -> tuple[Finish, Unfinished]:
    op = Finish(key, layout, (_rotated([eps, zero_centered, across_heads]),) * count)
    return op, Unfinished(_next(tensors, count), _weights(tensors, count, gainless), _sources(tensors, key))


def _rms_norm_backward(tensors: _Tensors, key: str, layout: str, count: int, *settings: Any) -> _Call:
    grads = _next(tensors, count)
    op, given = _rms_norm(tensors, key, layout, count, *settings)
    return FinishBackward(key, layout, op.members), WithGradients(grads, *given)


class _Qkv:
    """The settings with which those of every op on a packed QKV began, and the rest."""

    def __init__(self, key: str, layout: str, queries: int, keys: int, width: int, *others: Any) -> None:
        self.key, self.layout = key, layout
        grouped, norm, self._gainless, *self.rest = others
        self.members: Members = packing_rules.packed_members(
            (_rotated(norm), _rotated(norm), Member()), (queries, keys, keys), width
        )
        self.splits_heads = grouped and not _members.across_heads(self.members)

    def weights_and_sources(self, tensors: _Tensors) -> tuple[Any, Sources]:
        return (*_weights(tensors, 2, self._gainless), None), _sources(tensors, self.key)


def _qkv_split(tensors: _Tensors, *settings: Any) -> _Call:
    qkv = _Qkv(*settings)
    op = Split(qkv.key, qkv.layout, qkv.members, qkv.splits_heads)
    return op, Unfinished(next(tensors), *qkv.weights_and_sources(tensors))


def _qkv_split_backward(tensors: _Tensors, *settings: Any) -> _Call:
    """It had saved nothing, the packed tensor, or q and k."""
    qkv = _Qkv(*settings)
    grads, saved = _next(tensors, 3), _next(tensors, *qkv.rest)
    x = (*saved, None) if len(saved) == 2 else next(iter(saved), None)
    return FinishBackward(qkv.key, qkv.layout, qkv.members), WithGradients(grads, x, *qkv.weights_and_sources(tensors))


def _qkv_project(tensors: _Tensors, *settings: Any) -> _Call:
    qkv = _Qkv(*settings)
    weights, is_biased, keeps = qkv.rest
    members = qkv.members if weights == 1 else packing_rules.unpacked_members(qkv.members)
    factors = next(tensors), _next(tensors, weights), _next(tensors, weights if is_biased else 0)
    op = Project(qkv.key, qkv.layout, members, qkv.splits_heads, keeps)
    return op, Factors(*factors, *qkv.weights_and_sources(tensors))


def _qkv_join(tensors: _Tensors, layout: str, keys: Any, norms: Any, gainless: Any, source_counts: Any) -> _Call:
    op = FinishStreams(layout, keys, tuple((_rotated(norm),) * 2 for norm in norms))
    xs = [_next(tensors, 2) for _ in keys]
    weights = [_weights(tensors, 2, each) for each in gainless]
    sources = [_sources(_next(tensors, count), key) for count, key in zip(source_counts, keys, strict=True)]
    return op, Streams(xs, weights, sources)


_READERS: dict[str, Callable[..., _Call]] = {
    **{name: functools.partial(_in_order, name, names) for name, names in _OPERANDS.items()},
    "mhc_pass": _mhc_pass,
    "qkv_join": _qkv_join,
    "qkv_project": _qkv_project,
    "qkv_split": _qkv_split,
    "qkv_split_backward": _qkv_split_backward,
    "rms_norm": _rms_norm,
    "rms_norm_backward": _rms_norm_backward,
}


def _fused(tensors: Tensors, text: str) -> _Call:
    name, *settings = ast.literal_eval(f"({text},)")
    return _READERS[name](iter(tensors), *settings)


def _rotate(xs: Tensors, sources: Tensors, key: str, layout: str) -> _Call:
    return Rotate(key, layout), Rotated(xs, _sources(sources, key))


operators.define("fused(Tensor[] tensors, str step) -> Tensor[]", _fused)
operators.define("rotate(Tensor[] xs, Tensor[] sources, str key, str layout) -> Tensor[]", _rotate)
