"""The conventions of manifold-constrained hyper-connections, as a spec and as text, and what layers pass on."""

import ast
import dataclasses
import functools
from typing import Any, NamedTuple, Self

from shared_specs._values import finite, flag, integer, normal, store

_MAX_ITERATIONS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class MhcSpec:
    """The choices in which implementations of mHC differ. The defaults are Megatron's.

    Attributes:
        iterations: How often Sinkhorn normalises the columns. It starts from a softmax of the rows.
        norm_eps: Added to the streams' root mean square, or with `eps_inside_root` to their mean square.
        pre_eps: Added to `h_pre`.
        sinkhorn_eps: Added to the softmax, and to every sum that divides.
        post_scale: Multiplies the sigmoid of `h_post`.
        transposed: Whether the streams are mixed by the transpose of Sinkhorn's matrix, or by the matrix itself.
        shifted: Whether a layer's input is gathered by the previous layer's `h_pre`, as in DeepSeek-V4.1.
    """

    iterations: int = 20
    norm_eps: float = 1e-6
    eps_inside_root: bool = False
    pre_eps: float = 1e-6
    sinkhorn_eps: float = 1e-6
    post_scale: float = 2.0
    transposed: bool = True
    shifted: bool = False

    def __post_init__(self) -> None:
        fields = {
            "iterations": integer("iterations", self.iterations, least=1, most=_MAX_ITERATIONS),
            "norm_eps": normal("norm_eps", self.norm_eps),
            "eps_inside_root": flag("eps_inside_root", self.eps_inside_root),
            "pre_eps": finite("pre_eps", self.pre_eps),
            "sinkhorn_eps": normal("sinkhorn_eps", self.sinkhorn_eps),
            "post_scale": finite("post_scale", self.post_scale),
            "transposed": flag("transposed", self.transposed),
            "shifted": flag("shifted", self.shifted),
        }
        store(self, **fields, _key=repr(fields))

    def __getstate__(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        MhcSpec.__init__(self, **state)

    @classmethod
    def megatron(cls) -> Self:
        """Megatron-Core's fused kernels."""
        return cls()

    @classmethod
    def deepseek_v4(cls) -> Self:
        """DeepSeek-V4 in transformers, with its config's defaults."""
        return cls(eps_inside_root=True)

    @classmethod
    def liger(cls) -> Self:
        """Liger's defaults. Its `phi` is the transpose of `weight`."""
        return cls(eps_inside_root=True, pre_eps=0.0, transposed=False)


DEFAULT = MhcSpec()


class Carry(NamedTuple):
    """The streams on their way past a layer, and the mappings that they gave. All have ordinary gradients."""

    streams: Any
    h_pre: Any
    h_post: Any
    h_res: Any


class ShiftedCarry(NamedTuple):
    """A `Carry` of a shifted spec, whose `h_pre` gathers the next layer's input."""

    streams: Any
    h_pre: Any
    h_post: Any
    h_res: Any


AnyCarry = Carry | ShiftedCarry


def carry_type(spec: MhcSpec) -> type[Carry] | type[ShiftedCarry]:
    return ShiftedCarry if spec.shifted else Carry


def key(spec: Any) -> str:
    """Text, which compilers and exported programs can hold."""
    if not isinstance(spec, MhcSpec):
        raise TypeError(f"spec must be an MhcSpec, got {type(spec).__name__}")
    return spec._key  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def decode(text: str) -> MhcSpec:
    return MhcSpec(**ast.literal_eval(text))
