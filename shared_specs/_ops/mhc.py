"""The rules of manifold-constrained hyper-connections."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shared_specs import _checks, _mhc
from shared_specs._backends import Obstacle
from shared_specs._mhc import MhcSpec

MAX_STREAMS, MAX_ITERATIONS = 8, 64  # in the kernels
_GROUPS = 8
_OPTIONAL = ("gain", "branch_bias")
_NAMES = {"branch_bias": "bias", "layer": "the result of layer"}


class Tree(NamedTuple):
    """The order in which the kernels add up a token's statistics. It depends on the width alone, and so do the bits.

    The channels are cut into chunks. Each group's chunks are added in turn, and then the groups are. With many tokens a
    program takes a whole group, and with few only a chunk, which leaves the rest of the sum to the next kernel.
    """

    chunks: int
    per_group: int
    per_program: int

    @classmethod
    def of(cls, chunks: int, token_blocks: int, enough: int) -> "Tree":
        """A GPU is busy with `enough` programs."""
        per_group = -(-chunks // _GROUPS)
        has_few = token_blocks * _GROUPS < enough and chunks <= 256  # The rest of the sum is unrolled.
        return cls(chunks, per_group, 1 if has_few else per_group)

    @property
    def partials(self) -> int:
        """How many sums the programs leave for each token."""
        return -(-self.chunks // self.per_program)

    @property
    def partials_per_group(self) -> int:
        return self.per_group // self.per_program


def logit_count(streams: int) -> int:
    return streams * (streams + 2)


def obstacle(streams: int, iterations: int = 0) -> Obstacle | None:
    if streams > MAX_STREAMS:
        return Obstacle(f"the kernels take at most {MAX_STREAMS} streams")
    if iterations > MAX_ITERATIONS:
        return Obstacle(f"the kernels take at most {MAX_ITERATIONS} Sinkhorn iterations")
    return None


def check_logits(logits: Any) -> None:
    _checks.check_float("logits", logits)
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2] or logits.shape[-1] < 1:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but Sinkhorn needs square matrices: [..., n, n]")


def check_streams(check_arrays: Callable[..., None], x: Any, subject: str = "x", **named: Any) -> None:
    """`named` holds the other arrays of a call. `bias` is that of the logits, and `branch_bias` that of `combine`.

    Args:
        check_arrays: Refuses, by name, what is not an array of the framework.
    """
    named = {role: array for role, array in named.items() if array is not None or role not in _OPTIONAL}
    check_arrays(**{subject: x}, **{_NAMES.get(role, role): array for role, array in named.items()})
    _checks.check_float(subject, x)
    if x.ndim < 2 or x.shape[-1] < 1 or x.shape[-2] < 1:
        raise ValueError(
            f"{subject} has shape {tuple(x.shape)}, but it must be [..., streams, width], with some of each"
        )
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
        "gain": (width,),
    }
    for role, array in named.items():
        name = _NAMES.get(role, role)
        _checks.check_float(name, array)
        if tuple(array.shape) != (wanted := shapes[role.removeprefix("carry.")]):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but {subject} {tuple(x.shape)}, "
                f"with {streams} streams of {width}, needs {wanted}"
            )


def check_carry(check_arrays: Callable[..., None], carry: Any, spec: MhcSpec | None, **named: Any) -> None:
    """With the other arrays of its call. It must be of the kind that `spec` makes."""
    if not isinstance(carry, (_mhc.Carry, _mhc.ShiftedCarry)):
        raise TypeError(
            f"carry must come from mhc.enter or mhc.advance, got {type(carry).__name__}. "
            "To make one of its four arrays again, call mhc.Carry or mhc.ShiftedCarry"
        )
    if spec is not None and not isinstance(carry, _mhc.carry_type(spec)):
        raise ValueError(
            f"the carry was made with shifted={not spec.shifted}, but spec has shifted={spec.shifted}; "
            "give all layers of a chain the same"
        )
    mappings = {"carry.h_pre": carry.h_pre, "carry.h_post": carry.h_post, "carry.h_res": carry.h_res}
    check_streams(check_arrays, carry.streams, "carry.streams", **mappings, **named)
    wanted = ["float64"] if _checks.dtype_name(carry.streams) == "float64" else ["float32", "float64"]
    for name, mapping in mappings.items():
        if _checks.dtype_name(mapping) not in wanted:
            raise TypeError(
                f"{name} is {_checks.dtype_name(mapping)}, but these streams have mappings of {wanted[0]}; "
                "pass a carry on without casting it"
            )


def check_block(layer: Any, spec: MhcSpec) -> None:
    check_layer(layer)
    if spec.shifted:
        raise ValueError(
            "with shifted=True, a layer's input depends on the layer before, which one block does not know; "
            "use mhc.enter, mhc.advance and mhc.leave, or a HyperStack"
        )


def check_layer(layer: Any) -> None:
    if not callable(layer):
        raise TypeError(f"layer must be callable, got {type(layer).__name__}")
