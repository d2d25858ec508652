"""RoPE as it is usually written: cos and sin from a table that is made once, outside the timed call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.workload import Workload
from shared_specs import RopeSpec


def cos_sin(work: Workload) -> tuple[torch.Tensor, torch.Tensor]:
    """Tables with an entry per pair, in the members' dtype, which broadcast against them."""
    angles, scale = work.angles(), work.spec.attention_factor
    angles = angles.reshape(*(len(angles) if letter in "st" else 1 for letter in work.layout[:-1]), -1)
    return (angles.cos() * scale).to(work.xs[0].dtype), (angles.sin() * scale).to(work.xs[0].dtype)


def textbook(xs: Sequence[Any], cos: Any, sin: Any, spec: RopeSpec, xp: Any) -> tuple[Any, ...]:
    """The rotation for a compiler to fuse, with `xp` as `torch` or `jax.numpy`.

    Tables with an entry per channel select transformers' way to write it, which suits torch.compile better.
    """

    def join(u: Any, v: Any) -> list[Any]:
        return [xp.stack([u, v], -1).reshape(*u.shape[:-1], -1)] if spec.pairing.endswith("adjacent") else [u, v]

    outs = []
    for x in xs:
        start = 0 if spec.placement == "leading" else x.shape[-1] - spec.rotary_dim
        inner, pairs = x[..., start : start + spec.rotary_dim], spec.rotary_dim // 2
        if spec.pairing.startswith("adjacent"):
            u, v = inner[..., 0::2], inner[..., 1::2]
        else:
            u, v = inner[..., :pairs], inner[..., pairs:]
        if cos.shape[-1] == pairs:
            rotated = join(u * cos - v * sin, v * cos + u * sin)
        else:
            straight = xp.concatenate(join(u, v), -1) if "_to_" in spec.pairing else inner
            rotated = [straight * cos + xp.concatenate(join(-v, u), -1) * sin]
        pieces = [x[..., :start], *rotated, x[..., start + spec.rotary_dim :]]
        outs.append(xp.concatenate([piece for piece in pieces if piece.shape[-1]], -1))
    return tuple(outs)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _cast(x: Any, dtype: Any) -> Any:
    return x.to(dtype) if isinstance(x, torch.Tensor) else x.astype(dtype)


def rms_norm(x: Any, weight: Any, xp: Any) -> Any:
    wide = _cast(x, xp.float32)
    return _cast(wide * (xp.mean(wide * wide, -1)[..., None] + 1e-6) ** -0.5, x.dtype) * weight


def mxfp8(x: Any, axis: int, xp: Any) -> tuple[Any, Any]:
    """The codes and scales of finite values, in whole blocks along `axis`."""
    blocks = _cast(x, xp.float32).reshape(*x.shape[:axis], -1, 32, *x.shape[axis + 1 :])
    bits = (xp.amax(abs(blocks), axis + 1) * (1 / 448)).view(xp.int32)
    scales = (bits + 0x7FFFFF) >> 23
    inverse = ((254 - scales) << 23).view(xp.float32).reshape(*x.shape[:axis], -1, 1, *x.shape[axis + 1 :])
    return _cast(blocks * inverse, xp.float8_e4m3fn).reshape(x.shape), _cast(scales, xp.uint8)


def hyper_connect(xp: Any, x: Any, weight: Any, alpha: Any, bias: Any) -> list[Any]:
    """mHC in Megatron's convention, on `[tokens, n, width]` and around a layer that does nothing."""
    n, wide = x.shape[1], _cast(x, xp.float32)
    flat = wide.reshape(len(x), -1)
    unit = flat @ weight.T / (xp.mean(flat * flat, -1)[:, None] ** 0.5 + 1e-6)
    pre, post = (1 / (1 + xp.exp(-(alpha[k] * unit + bias)[:, k * n : k * n + n, None])) for k in (0, 1))
    matrix = xp.exp((alpha[2] * unit + bias)[:, 2 * n :]).reshape(-1, n, n)
    matrix = matrix / matrix.sum(2)[..., None] + 1e-6
    for step in range(39):
        matrix = matrix / ((matrix.sum(2)[..., None] if step % 2 else matrix.sum(1)[:, None]) + 1e-6)
    gathered = _cast(((pre + 1e-6) * wide).sum(1), x.dtype)
    return [
        _cast(sum(matrix[:, j, :, None] * wide[:, j, None] for j in range(n)) + 2 * post * gathered[:, None], x.dtype)
    ]


class Liger:
    """Liger's kernel, which overwrites its input and takes only q and k with full-width half pairs on one axis."""

    @staticmethod
    def supports(work: Workload) -> bool:
        whole = all(x.shape[-1] == work.spec.rotary_dim for x in work.xs)
        return (
            whole and work.spec.pairing == "half" and not work.spec.axes and (len(work.xs), work.layout) == (2, "bshd")
        )

    def __init__(self, work: Workload) -> None:
        from liger_kernel.ops.rope import rope_backward
        from liger_kernel.transformers.rope import liger_rotary_pos_emb

        self._forward, self._backward = liger_rotary_pos_emb, rope_backward
        self._tables = [work.per_channel(table[:, :, 0]) for table in cos_sin(work)]
        self._members = [x.clone().transpose(1, 2) for x in work.xs]

    def forward(self) -> Any:
        return self._forward(*self._members, *self._tables)

    def backward(self) -> Any:
        return self._backward(*self._members, *self._tables)
