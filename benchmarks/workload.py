"""A shared case at full size on the GPU, and the check of a contender's output."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from shared_specs import RopeSpec, _checks, reference
from shared_specs._testing.accuracy import share_of_bound
from shared_specs._testing.cases import CASES, Case

_SAMPLED_TOKENS = 16
_SAMPLED_SEQUENCES = 8
# Peers round cos and sin to bfloat16 and form angles in float32, so they only have to be the same function.
_PEER_TOLERANCE = 0.02
# What a benchmark changes in the whole process. A patch that stayed would run our kernels in a later peer's place.
until_timed = contextlib.ExitStack()


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Any]
    check: Callable[[Any], None] | None
    target: float | None = None  # the most that it may take, in multiples of the first contender


def to_jax(tensors: Sequence[torch.Tensor]) -> tuple[jax.Array, ...]:
    return tuple(jax.dlpack.from_dlpack(tensor.clone()) for tensor in tensors)


def pack(tokens: int, sequences: int) -> torch.Tensor:
    """`cu_seqlens` for sequences of random lengths."""
    cuts = np.random.default_rng(0).choice(np.arange(1, tokens), sequences - 1, replace=False)
    return torch.tensor([0, *np.sort(cuts), tokens], dtype=torch.int32, device="cuda")


class Workload:
    """Random members, the same in both frameworks.

    `source` is what the angles come from: "positions"; "cos_sin", as transformers has them; "angles", as Megatron
    has them; or "rows" of a float32 cache of cos and sin, as a server has them.
    """

    def __init__(
        self,
        case: str | Case,
        tokens: int,
        layout: str = "bshd",
        source: str = "positions",
        batch: int = 1,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        case, tokens = CASES[case] if isinstance(case, str) else case, tokens // batch
        self.case: Case = dataclasses.replace(case, layout=layout, batch=batch, length=tokens, per_batch=False)
        self.spec, self.layout, self.source = self.case.spec, layout, source
        self.xs = tuple(torch.randn(shape, dtype=dtype, device="cuda") for shape in self.case.shapes())
        self.positions = torch.arange(tokens, dtype=torch.int32, device="cuda")
        if self.spec.axes:
            by_axis = [self.positions // (1 + 7 * axis) for axis in range(self.spec._axis_count)]
            self.positions = torch.stack(by_axis).reshape(self.case.position_shape())
        self.sources = self._sources()
        self.jax_xs, self.jax_sources = to_jax(self.xs), to_jax(self.sources)

    def angles(self) -> torch.Tensor:
        """float32 `[tokens, pairs]`."""
        positions = self.positions.reshape(-1, self.case.length)[list(self.spec.axes or [0])]
        return (positions.T * torch.tensor(self.spec.inv_freq, device="cuda")).float().contiguous()

    def per_channel(self, table: torch.Tensor) -> torch.Tensor:
        return table.repeat_interleave(2, -1) if self.spec.pairing.endswith("adjacent") else table.tile(2)

    def _sources(self) -> tuple[torch.Tensor, ...]:
        angles = self.angles()
        if self.source == "positions":
            return (self.positions,)
        if self.source == "rows":
            return angles.cos(), angles.sin(), torch.arange(len(angles), dtype=torch.int32, device="cuda")
        if self.source == "cos_sin":
            return self.per_channel(angles.cos()).bfloat16(), self.per_channel(angles.sin()).bfloat16()
        if self.spec.axes:
            return (self.positions[..., None] * torch.tensor(self.spec.inv_freq, device="cuda").float(),)
        return (self.per_channel(angles),)

    def rotate(self, package: Any, xs: Any, sources: Any, spec: RopeSpec | None = None, **options: Any) -> Any:
        spec = spec or self.spec
        if self.source == "positions":
            return package.apply(xs, spec, *sources, layout=self.layout, **options)
        options.update(rotary_dim=spec.rotary_dim, pairing=spec.pairing, placement=spec.placement, layout=self.layout)
        if self.source == "angles":
            return package.apply_angles(xs, *sources, axes=spec.axes, **options)
        return package.apply_cos_sin(xs, *sources[:2], rows=sources[2] if self.source == "rows" else None, **options)

    def copy(self) -> Contender:
        """One elementwise pass that moves the bytes that the job must: the members in and out, and any tables in."""
        tables = sum(source.nbytes for source in self.sources if source.is_floating_point())
        members = torch.cat([x.flatten() for x in self.xs])
        source = torch.cat([members, members[: tables // 2 // members.itemsize]])
        return Contender("copy", source.neg, None)

    def checker(self, *, backward: bool = False, exact: bool = True, positions: Any = None) -> Callable[[Any], None]:
        """Compares tokens from all along the output with the reference, ours against the accuracy promise."""
        axis = self.layout.index("t" if self.layout == "thd" else "s")
        tokens = torch.linspace(0, self.case.length - 1, _SAMPLED_TOKENS, device="cuda").long()
        spec = self.spec
        if backward:
            spec = dataclasses.replace(spec.inverted(), amplitude=spec.attention_factor)

        def sample(arrays: Sequence[Any]) -> list[Any]:
            tensors = (x.detach() if isinstance(x, torch.Tensor) else torch.from_dlpack(x) for x in arrays)
            if self.case.batch > _SAMPLED_SEQUENCES:
                sequences = torch.linspace(0, self.case.batch - 1, _SAMPLED_SEQUENCES, device="cuda").long()
                tensors = (x.index_select(self.layout.index("b"), sequences) for x in tensors)
            return [x.index_select(axis, tokens).double().cpu().numpy() for x in tensors]

        def check(outputs: Any) -> None:
            sources = self.sources if positions is None else [torch.tensor(positions, device="cuda")]
            sampled = [
                each[..., tokens, :].double() if each.is_floating_point() else each[..., tokens] for each in sources
            ]
            if self.source == "rows":
                sampled[-1] = torch.arange(_SAMPLED_TOKENS)
            on_host = [each.cpu().numpy() for each in sampled]
            if backward and self.source != "positions":  # The angles, or the sines, change sign.
                on_host[self.source != "angles"] *= -1
            wanted = self.rotate(reference, sample(self.xs), on_host, spec)
            for actual, want in zip(sample(outputs), wanted, strict=True):
                if exact:
                    error = share_of_bound(actual, want, spec, _checks.dtype_name(self.xs[0]))
                else:
                    error = float(np.linalg.norm(actual - want) / np.linalg.norm(want)) / _PEER_TOLERANCE
                if not error <= 1:
                    raise AssertionError(f"wrong output: the error is {error:.3g} times its bound")

        return check
