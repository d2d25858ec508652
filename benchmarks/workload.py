"""A shared case at full size on the GPU, and the check of a contender's output."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from shared_specs import _accuracy, _checks, reference
from shared_specs._cases import CASES, Case

_SAMPLED_TOKENS = 16
# Peers round cos and sin to bfloat16 and form angles in float32, so they only have to be the same function.
_PEER_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Contender:
    framework: str
    name: str
    call: Callable[[], Any]
    check: Callable[[Any], None] | None
    target: float | None = None  # the most that it may take, in multiples of the first contender


class Workload:
    """Random bfloat16 members with one batch row, the same in both frameworks."""

    def __init__(self, name: str, tokens: int, layout: str = "bshd") -> None:
        self.case: Case = dataclasses.replace(CASES[name], layout=layout, batch=1, length=tokens, per_batch=False)
        self.spec, self.layout = self.case.spec, layout
        self.xs = tuple(torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in self.case.shapes())
        self.positions = torch.arange(tokens, dtype=torch.int32, device="cuda")
        if self.spec.axes:
            by_axis = [self.positions // (1 + 7 * axis) for axis in range(self.spec._axis_count)]
            self.positions = torch.stack(by_axis).reshape(self.case.position_shape())
        self.jax_xs = tuple(jax.dlpack.from_dlpack(x.clone()) for x in self.xs)
        self.jax_positions = jax.dlpack.from_dlpack(self.positions.clone())

    def copy(self) -> Contender:
        """One elementwise pass over as many bytes as the members hold."""
        source = torch.cat([x.flatten() for x in self.xs])
        return Contender("", "copy", source.neg, None)

    def checker(self, *, backward: bool = False, exact: bool = True, positions: Any = None) -> Callable[[Any], None]:
        """Compares tokens from all along the output with the reference, ours against the accuracy promise."""
        axis = self.layout.index("t" if self.layout == "thd" else "s")
        tokens = torch.linspace(0, self.case.length - 1, _SAMPLED_TOKENS, device="cuda").long()
        spec = self.spec
        if backward:
            spec = dataclasses.replace(spec, pairing="_to_".join(reversed(spec.pairing.split("_to_"))))

        def sample(arrays: Sequence[Any]) -> list[Any]:
            tensors = (x.detach() if isinstance(x, torch.Tensor) else torch.from_dlpack(x) for x in arrays)
            return [x.index_select(axis, tokens).double().cpu().numpy() for x in tensors]

        def check(outputs: Any) -> None:
            sampled = (self.positions.cpu().numpy() if positions is None else positions)[..., tokens.tolist()]
            wanted = reference.apply(sample(self.xs), spec, sampled, layout=self.layout, inverse=backward)
            for actual, want in zip(sample(outputs), wanted, strict=True):
                if exact:
                    error = _accuracy.share_of_bound(actual, want, spec, _checks.dtype_name(self.xs[0]))
                else:
                    error = float(np.linalg.norm(actual - want) / np.linalg.norm(want)) / _PEER_TOLERANCE
                if not error <= 1:
                    raise AssertionError(f"wrong output: the error is {error:.3g} times its bound")

        return check
