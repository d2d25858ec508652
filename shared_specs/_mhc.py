"""Manifold-constrained hyper-connections: their conventions, and the argument checks for every framework."""

import ast
import dataclasses
import functools
from typing import Any, Self

from shared_specs import _checks, _fused_checks
from shared_specs._backends import Obstacle
from shared_specs._values import finite, flag, integer, normal, store

MAX_STREAMS, MAX_ITERATIONS = 8, 64  # in the kernels
INITIAL_ALPHA = 0.01
_NAMES = {"branch_bias": "bias", "layer": "the result of layer"}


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
    """

    iterations: int = 20
    norm_eps: float = 1e-6
    eps_inside_root: bool = False
    pre_eps: float = 1e-6
    sinkhorn_eps: float = 1e-6
    post_scale: float = 2.0
    transposed: bool = True

    def __post_init__(self) -> None:
        fields = {
            "iterations": integer("iterations", self.iterations, least=1),
            "norm_eps": normal("norm_eps", self.norm_eps),
            "eps_inside_root": flag("eps_inside_root", self.eps_inside_root),
            "pre_eps": finite("pre_eps", self.pre_eps),
            "sinkhorn_eps": normal("sinkhorn_eps", self.sinkhorn_eps),
            "post_scale": finite("post_scale", self.post_scale),
            "transposed": flag("transposed", self.transposed),
        }
        store(self, **fields, _key=repr(fields))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **dataclasses.asdict(self)), ()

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


def key(spec: Any) -> str:
    """Text, which compilers and exported programs can hold."""
    if not isinstance(spec, MhcSpec):
        raise TypeError(f"spec must be an MhcSpec, got {type(spec).__name__}")
    return spec._key  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def decode(text: str) -> MhcSpec:
    return MhcSpec(**ast.literal_eval(text))


def logit_count(streams: int) -> int:
    return streams * (streams + 2)


def obstacle(streams: int, iterations: int = 0) -> Obstacle | None:
    if streams > MAX_STREAMS:
        return Obstacle(f"the kernels take at most {MAX_STREAMS} streams")
    if iterations > MAX_ITERATIONS:
        return Obstacle(f"the kernels take at most {MAX_ITERATIONS} Sinkhorn iterations")
    return None


def labels(tokens: int, *others: int) -> list[str]:
    """For arrays with `tokens` dimensions that a mesh may split, and then each count of others."""
    return [_fused_checks.leading_labels(tokens + 1)[:-1] + "." * count for count in others]


def check_logits(logits: Any) -> None:
    _checks.check_float("logits", logits)
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2] or logits.shape[-1] < 1:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but Sinkhorn needs square matrices: [..., n, n]")


def by_name(**named: Any) -> dict[str, Any]:
    """`check`'s arrays, under the names that the caller knows."""
    return {_NAMES.get(role, role): array for role, array in named.items()}


def check(x: Any, **named: Any) -> None:
    """`named` holds the other arrays of a call. `bias` is that of the logits, and `branch_bias` that of `combine`."""
    _checks.check_float("x", x)
    if x.ndim < 2 or x.shape[-1] < 1 or x.shape[-2] < 1:
        raise ValueError(f"x has shape {tuple(x.shape)}, but it must be [..., streams, width], with some of each")
    *tokens, streams, width = x.shape
    shapes = {
        "weight": (logit_count(streams), streams * width),
        "alpha": (3,),
        "bias": (logit_count(streams),),
        "h_pre": (*tokens, streams),
        "h_post": (*tokens, streams),
        "h_res": (*tokens, streams, streams),
        "branch": (*tokens, width),
        "layer": (*tokens, width),
        "branch_bias": (width,),
    }
    for role, array in named.items():
        name = _NAMES.get(role, role)
        _checks.check_float(name, array)
        if tuple(array.shape) != shapes[role]:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but x {tuple(x.shape)}, "
                f"with {streams} streams of {width}, needs {shapes[role]}"
            )


def check_layer(layer: Any) -> None:
    if not callable(layer):
        raise TypeError(f"layer must be callable, got {type(layer).__name__}")


def parameter_shapes(streams: Any, width: Any) -> tuple[tuple[int, int], tuple[int]]:
    """Of a module's weight and bias."""
    count = logit_count(integer("streams", streams, least=1))
    return (count, streams * integer("width", width, least=1)), (count,)
