"""`Finish` once for each stream, with each writing its own tokens of every member."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts, _members
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from torch_rope._ops.heads.op import Finish, Unfinished, Weights
from torch_rope._runtime import dispatch
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Op, Tensors
from torch_rope._runtime.sources import Sources


class Streams(NamedTuple):
    """An `Unfinished` for each stream, field by field."""

    x: Sequence[Tensors]
    weight: Sequence[Weights]
    sources: Sequence[Sources]


@dataclass(frozen=True)
class _OnStreams(Op[Streams]):
    takes = Streams
    layout: str
    keys: tuple[str, ...]  # This and the next have an entry for each stream.
    members: tuple[Members, ...]

    @property
    def _axis(self) -> int:
        return _layouts.token_axis(self.layout)


class Join(_OnStreams):
    """It has no kernel: members that take no step are left to `torch.cat`, which a compiler can often do for free."""

    name = "qkv_join"

    def uses_kernel(self, given: Streams, backend: str) -> bool:
        return False

    def fallback(self, given: Streams, backend: str) -> Tensors:
        members = self.members[0]

        def with_steps(streams: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
            return tuple(_members.with_steps(members, each) for each in streams)

        op = FinishStreams(self.layout, self.keys, with_steps(self.members))
        finished = dispatch.run(op, Streams(with_steps(given.x), with_steps(given.weight), given.sources), backend)
        others = _members.without_steps(members, zip(*given.x, strict=True))
        return _members.in_order(members, [*finished, *[torch.cat(parts, self._axis) for parts in others]])


class FinishStreams(_OnStreams):
    """Every member takes a step."""

    name = "finish_streams"

    def _streams(self, given: Streams) -> Iterator[tuple[Finish, Unfinished]]:
        for key, members, x, weight, sources in zip(self.keys, self.members, *given, strict=True):
            yield Finish(key, self.layout, members), Unfinished(x, weight, sources)

    def _lengths(self, given: Streams) -> list[int]:
        return [xs[0].shape[self._axis] for xs in given.x]

    def _shares(self, joined: Tensors, given: Streams) -> Iterator[Tensors]:
        """Each stream's view of every member."""
        return zip(*[each.split(self._lengths(given), self._axis) for each in joined], strict=True)

    def portable(self, given: Streams) -> Tensors:
        finished = [op.portable(stream) for op, stream in self._streams(given)]
        return [torch.cat(parts, self._axis) for parts in zip(*finished, strict=True)]

    def obstacle(self, given: Streams) -> Obstacle | None:
        return next(filter(None, (op.obstacle(stream) for op, stream in self._streams(given))), None)

    def outputs(self, given: Streams) -> list[torch.Tensor]:
        length = sum(self._lengths(given))
        return [x.new_empty(*x.shape[: self._axis], length, *x.shape[self._axis + 1 :]) for x in given.x[0]]

    def kernel(self, plan: Plan, given: Streams, outs: Tensors) -> None:
        for (op, stream), share in zip(self._streams(given), self._shares(outs, given), strict=True):
            op.kernel(plan, stream, share)

    def backward(self, back: Backward[Streams]) -> Gradients:
        pairs = zip(self._streams(back.saved), self._shares(back.grads, back.saved), strict=True)
        found: list[Any] = [op.backward(Backward(stream, (), grads, back.needed)) for (op, stream), grads in pairs]
        return {name: [each[name] for each in found] for name in ("x", "weight")}
