"""One call of every public operation, which runs alike on the reference and on either framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shared_specs import ContextParallel, QkNorm, RopeSpec
from shared_specs._rotation import POSITION_LIMIT


class Operand(NamedTuple):
    shape: tuple[int, ...]  # of one row, if it has rows
    dtype: str = "bfloat16"
    scale: float = 1.0  # Floats are below four times this in size. Integers lie this far apart, or as far as fits.
    tokens_per_row: int | None = 1  # None for what all tokens share

    def values(self, tokens: int, random: np.random.Generator) -> Any:
        """Floats that bfloat16 holds exactly, or distinct integers."""
        rows = () if self.tokens_per_row is None else (tokens // self.tokens_per_row,)
        if self.dtype == "int32":
            return random.permutation(*rows).astype(np.int32) * int(min(self.scale, POSITION_LIMIT // tokens))
        return (random.integers(-255, 256, (*rows, *self.shape)) * (self.scale / 64)).astype(np.float32)


class Operation(NamedTuple):
    """`run` takes a package, the variables, the constants and any `backend`. It returns arrays, or an `Mxfp8`."""

    run: Callable[..., Any]
    variables: Sequence[Operand]  # These get a gradient.
    constants: Sequence[Operand] = ()
    bound: float = 4e-6
    gradient_bound: float = 1e-2
    caches: int = 0  # how many of the first operands it overwrites, and returns first
    unquantised: Callable[..., Any] | None = None  # what a quantised result takes its gradient from
    has_backend: bool = True


def _weight(*shape: int, dtype: str = "float32", scale: float = 1 / 4) -> Operand:
    return Operand(shape, dtype, scale, tokens_per_row=None)


def _pages(*shape: int, dtype: str = "bfloat16") -> Operand:
    """A slot for each token."""
    return Operand((16, *shape), dtype, tokens_per_row=16)


_SPEC = RopeSpec(128, 500_000.0)
_MLA = RopeSpec(64, pairing="adjacent_to_half", placement="trailing")
_RANK = ContextParallel(2, 1)
_POSITIONS = Operand((), "int32", POSITION_LIMIT)
SLOTS = Operand((), "int32")
_Q, _K = Operand((32, 128)), Operand((8, 128))
_GAINS = [_weight(128)] * 2
_TABLE = Operand((64,), "float32", 1 / 4)
_DEPTH = 256  # of the products
_PRODUCT_BOUND = 1.5 / 128  # 1.5 ulp of bfloat16
_MLA_FACTORS = Operand((_DEPTH,)), _weight(16 * 192, _DEPTH, dtype="bfloat16", scale=1 / 16)
_STREAMS, _LINE, _MATRIX = Operand((4, 1024)), Operand((4,), "float32"), Operand((4, 4), "float32")
_MHC = _STREAMS, _weight(24, 4 * 1024, scale=1 / 256), _weight(3), _weight(24)


def _apply(on: Any, q: Any, k: Any, positions: Any, **how: str) -> Any:
    return on.apply((q, k), _SPEC, positions, layout="thd", **how)


def _apply_cos_sin(on: Any, q: Any, cos: Any, sin: Any, **how: str) -> Any:
    return [on.apply_cos_sin(q, cos, sin, rotary_dim=128, pairing="adjacent", layout="thd", **how)]


def _apply_angles(on: Any, q: Any, angles: Any, **how: str) -> Any:
    return [on.apply_angles(q, angles, rotary_dim=64, layout="thd", **how)]


def _norm(on: Any, q: Any, k: Any, q_gain: Any, k_gain: Any, positions: Any, **how: str) -> Any:
    return on.rms_norm_apply((q, k), (q_gain, k_gain), _SPEC, positions, layout="thd", **how)


def _split(on: Any, packed: Any, q_gain: Any, k_gain: Any, positions: Any, **how: str) -> Any:
    norm = QkNorm(q_gain, k_gain)
    return on.qkv.split(packed, _SPEC, positions, heads=32, kv_heads=8, norm=norm, layout="thd", **how)


def _project(on: Any, x: Any, weight: Any, q_gain: Any, k_gain: Any, positions: Any, **how: str) -> Any:
    norm = QkNorm(q_gain, k_gain)
    return on.qkv.project(x, weight, _SPEC, positions, heads=8, kv_heads=2, norm=norm, layout="thd", **how)


def _join(on: Any, q: Any, k: Any, v: Any, text: Any, gain: Any, positions: Any, **how: str) -> Any:
    streams, norms = [(text, text, text), (q, k, v)], [QkNorm(gain, gain)] * 2
    return on.qkv.join(streams, [None, _SPEC], [None, positions], norm=norms, layout="thd", **how)


def _write(on: Any, k_cache: Any, v_cache: Any, q: Any, k: Any, v: Any, slots: Any, positions: Any, **how: str) -> Any:
    written = on.cache.write(q, k, v, k_cache, v_cache, slots, _SPEC, positions, norm=QkNorm(None, None), **how)
    return written.k_cache, written.v_cache, written.q


def _write_mla(on: Any, cache: Any, q: Any, latent: Any, k_rope: Any, slots: Any, positions: Any, **how: str) -> Any:
    written = on.cache.write_mla(q, latent, k_rope, cache, slots, _MLA, positions, **how)
    return written.cache, written.q


def _shift(on: Any, k_cache: Any, slots: Any, offsets: Any, **how: str) -> Any:
    return [on.cache.shift(k_cache, slots, _SPEC, offsets, **how)]


def _split_kv(on: Any, kv: Any, k_rope: Any, positions: Any, **how: str) -> Any:
    return on.mla.split_kv(kv, k_rope, _MLA, positions, v_dim=128, layout="thd", **how)


def _project_q(on: Any, x: Any, weight: Any, positions: Any, **how: str) -> Any:
    return on.mla.project_q(x, weight, _MLA, positions, heads=16, layout="thd", **how)


def _chain(on: Any, x: Any, weight: Any, alpha: Any, bias: Any, gain: Any, **how: str) -> Any:
    line, carry = on.mhc.enter(x, weight, alpha, bias, gain=gain, **how)
    line, carry = on.mhc.advance(carry, line, weight, alpha, bias, gain=gain, **how)
    return [on.mhc.leave(carry, line, **how)]


def _hyper_connect(on: Any, x: Any, weight: Any, alpha: Any, bias: Any, **how: str) -> Any:
    return [on.mhc.hyper_connect(x, lambda line: line, weight, alpha, bias, **how)]


_WRITTEN = _Q, _K, _K, SLOTS, _POSITIONS
OPERATIONS = {
    "apply": Operation(_apply, [_Q, _K], [_POSITIONS], 3e-6),
    "apply in float32": Operation(_apply, [Operand((8, 128), "float32")] * 2, [_POSITIONS], 3e-6, 1e-5),
    "apply_cos_sin": Operation(_apply_cos_sin, [_K], [_TABLE, _TABLE], 3e-6),
    "apply_angles": Operation(_apply_angles, [_K], [Operand((32,), "float32")], 3e-6),
    "rms_norm_apply": Operation(_norm, [_Q, _K, *_GAINS], [_POSITIONS]),
    "qkv.split": Operation(_split, [Operand((48 * 128,)), *_GAINS], [_POSITIONS]),
    "qkv.project": Operation(
        _project,
        [Operand((_DEPTH,)), _weight(12 * 128, _DEPTH, dtype="bfloat16", scale=1 / 16), *_GAINS],
        [_POSITIONS],
        _PRODUCT_BOUND,
        2e-2,
    ),
    "qkv.join": Operation(_join, [_K, _K, _K, _K._replace(tokens_per_row=8), _weight(128)], [_POSITIONS]),
    "cache.write": Operation(_write, [], [*[_pages(8, 128)] * 2, *_WRITTEN], caches=2),
    "cache.write to fp8": Operation(_write, [], [*[_pages(8, 128, dtype="float8_e4m3fn")] * 2, *_WRITTEN], caches=2),
    "cache.write_mla": Operation(
        _write_mla, [], [_pages(576), Operand((16, 192)), Operand((512,)), Operand((64,)), SLOTS, _POSITIONS], caches=1
    ),
    "cache.shift": Operation(_shift, [], [_pages(8, 128), SLOTS, _POSITIONS], 3e-6, caches=1),
    "mla.split_kv": Operation(_split_kv, [Operand((16, 256)), Operand((1, 64))], [_POSITIONS], 3e-6),
    "mla.project_q": Operation(
        lambda *given, **how: [_project_q(*given, **how)], _MLA_FACTORS, [_POSITIONS], _PRODUCT_BOUND, 2e-2
    ),
    "mla.project_q to MXFP8": Operation(
        lambda *given, **how: _project_q(*given, quantize="both", **how),
        _MLA_FACTORS,
        [_POSITIONS],
        1 / 8,  # A value on the edge between two codes may take either.
        2e-2,
        unquantised=_project_q,
    ),
    "mxfp8.quantize": Operation(
        lambda on, x, **how: on.mxfp8.quantize(x, "both", **how), [_K], bound=0, unquantised=lambda on, x: x
    ),
    "mhc.coefficients": Operation(lambda on, *given, **how: on.mhc.coefficients(*given, **how), _MHC, (), 2e-4, 3e-2),
    "mhc.sinkhorn": Operation(lambda on, x, **how: [on.mhc.sinkhorn(x, **how)], [_MATRIX], (), 2e-5, 1e-4),
    "mhc.aggregate": Operation(lambda on, *given, **how: [on.mhc.aggregate(*given, **how)], [_STREAMS, _LINE]),
    "mhc.combine": Operation(
        lambda on, *given, **how: [on.mhc.combine(*given, **how)], [_STREAMS, Operand((1024,)), _LINE, _MATRIX]
    ),
    "mhc.hyper_connect": Operation(_hyper_connect, _MHC, (), 2e-2, 3e-2),
    "mhc.enter, advance, leave": Operation(_chain, [*_MHC, _weight(1024)], (), 3e-2, 3e-2),
    "make_positions": Operation(
        lambda on, offset: [on.make_positions(8, offset=offset, cp=_RANK)], [], [_POSITIONS], 0, has_backend=False
    ),
    "shard, unshard": Operation(
        lambda on, x: [on.shard(x, _RANK, axis=0), on.unshard(x, _RANK, axis=0)], [_K], bound=0, has_backend=False
    ),
}
