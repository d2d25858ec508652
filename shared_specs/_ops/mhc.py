"""The rules of manifold-constrained hyper-connections."""

from typing import Any

from shared_specs import _checks, _layouts
from shared_specs._backends import Obstacle
from shared_specs._values import integer

MAX_STREAMS, MAX_ITERATIONS = 8, 64  # in the kernels
INITIAL_ALPHA = 0.01
_NAMES = {"branch_bias": "bias", "layer": "the result of layer"}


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
    return [_layouts.leading_labels(tokens + 1)[:-1] + "." * count for count in others]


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
