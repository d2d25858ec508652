"""Writes fused.npz: `python -m tests.vectors.fused`. As in `generate`, nothing here shares code with the reference."""

from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np

from shared_specs import RopeSpec
from tests.backends import noise
from tests.vectors.generate import rotate_head

PATH = Path(__file__).with_name("fused.npz")
SPEC = RopeSpec(64, pairing="adjacent_to_half", placement="trailing", amplitude=1.25)
POSITIONS = np.array([0, 7, 2**31 - 1], np.int32)


def _rotated(heads):
    return np.array([[rotate_head(head, SPEC, [at]) for head in row] for row, at in zip(heads, POSITIONS, strict=True)])


def _exact(values):
    return np.vectorize(mpmath.mpf, otypes=[object])(values.astype(float))


def _norm():
    x, weight = noise(3, 2, 96), noise(96, seed=1)
    roots = np.vectorize(mpmath.sqrt)((_exact(x) ** 2).sum(-1, keepdims=True) / 96 + 1e-6)
    return {"x": x, "weight": weight, "out": _rotated(_exact(x) / roots * _exact(weight))}


def _qkv():
    """Grouped, with two queries for each of two keys, and a norm across heads that has no gain for k."""
    packed, weight = noise(3, 8 * 64), noise(4 * 64, seed=1)
    heads = _exact(packed).reshape(3, 8, 64)

    def unit(x):
        return x / np.vectorize(mpmath.sqrt)((x**2).sum((1, 2), keepdims=True) / x[0].size + 1e-6)

    q, k = unit(heads[:, [0, 1, 4, 5]]) * _exact(weight).reshape(4, 64), unit(heads[:, [2, 6]])
    return {"packed": packed, "weight": weight, "q": _rotated(q), "k": _rotated(k), "v": heads[:, [3, 7]].astype(float)}


def _gated():
    """Two queries with their gates, and one key that is the value too. All three are normalised, and q is scaled."""
    packed, factor = noise(3, 5 * 64), noise(3, seed=1)
    heads = _exact(packed).reshape(3, 5, 64)
    units = heads / np.vectorize(mpmath.sqrt)((heads**2).sum(-1, keepdims=True) / 64 + 1e-6)
    found = {"q": _rotated(units[:, [0, 2]] * _exact(factor)[:, None, None]), "k": _rotated(units[:, [4]])}
    found |= {"v": units[:, [4]].astype(float), "gate": heads[:, [1, 3]].astype(float)}
    return {"packed": packed, "factor": factor, **found}


def _split():
    kv, k_rope = noise(3, 2, 24), noise(3, 1, 64, seed=1)
    key = _rotated(np.concatenate([kv[..., :8], k_rope.repeat(2, 1)], -1))
    return {"kv": kv, "k_rope": k_rope, "key": key, "value": kv[..., 8:]}


def _project():
    x, weight = noise(3, 8), noise(128, 8, seed=1)
    return {"x": x, "weight": weight, "out": _rotated((_exact(x) @ _exact(weight).T).reshape(3, 2, 64))}


def _mxfp8():
    """Each code is found by trying all of them."""
    x = (noise(6, 32) * 2.0 ** np.random.default_rng(0).integers(-12, 4, (6, 32))).astype(np.float32)
    x *= np.float32(2.0) ** np.arange(-50, 70, 20, dtype=np.float32)[:, None]
    sizes = [Fraction(code % 8 + 8 * (code > 7), 512) * 2 ** max(code // 8 - 1, 0) for code in range(127)]
    codes, scales = np.empty(x.shape, np.uint8), np.empty((6, 1), np.uint8)
    for row, block in enumerate(x):
        values = [abs(Fraction(float(value))) * 2**127 for value in block]
        scales[row] = scale = next(byte for byte in range(255) if max(values) <= 448 * 2**byte)
        nearest = [
            min((abs(size - value / 2**scale), code % 2, code) for code, size in enumerate(sizes)) for value in values
        ]
        codes[row] = np.array([code for *_, code in nearest]) + 128 * np.signbit(block)
    return {"x": x, "codes": codes, "scales": scales}


def _mhc():
    """One token of three streams in Megatron's convention, around a layer that does nothing."""
    given = {"x": noise(3, 8), "weight": noise(15, 24, seed=1) / 8, "alpha": noise(3, seed=2) / 4, "bias": noise(15)}
    x, *parameters = map(_exact, given.values())
    h_pre, h_post, matrix = _mappings(x, *parameters)
    return {**given, "out": (matrix.T @ x + np.outer(h_post, h_pre @ x)).astype(float)}


def _mappings(x, weight, alpha, bias):
    logits = alpha.repeat([3, 3, 9]) * (weight @ x.ravel()) / (mpmath.sqrt((x**2).sum() / 24) + 1e-6) + bias
    powers = np.vectorize(mpmath.exp)(logits)
    gates, matrix = powers[:6] / (1 + powers[:6]), powers[6:].reshape(3, 3)
    matrix = matrix / matrix.sum(1)[:, None] + 1e-6
    for iteration in range(20):
        matrix = matrix / (matrix.sum(1)[:, None] + 1e-6) if iteration else matrix
        matrix = matrix / (matrix.sum(0) + 1e-6)
    return gates[:3] + 1e-6, 2 * gates[3:], matrix


def _mhc_chain():
    """Two such layers, each behind a norm, without a shift and with one."""
    found = {name: value for name, value in _mhc().items() if name != "out"} | {"gain": noise(8, seed=3)}
    first, *parameters, gain = map(_exact, found.values())
    for name in ("plain", "shifted"):
        x, before = first, np.array([1, 0, 0])
        for _ in range(2):
            h_pre, h_post, matrix = _mappings(x, *parameters)
            line = (before if name == "shifted" else h_pre) @ x
            x, before = matrix.T @ x + np.outer(h_post, gain * line / mpmath.sqrt(line @ line / 8 + 1e-6)), h_pre
        found[name] = x.astype(float)
    return found


BUILDERS = {
    "norm": _norm,
    "split": _split,
    "project": _project,
    "mxfp8": _mxfp8,
    "mhc": _mhc,
    "mhc chain": _mhc_chain,
    "qkv": _qkv,
    "gated": _gated,
}


def vectors(name):
    with mpmath.workdps(40):
        return BUILDERS[name]()


def load(name):
    with np.load(PATH) as stored:
        return {key.split("/")[1]: stored[key] for key in stored if key.startswith(f"{name}/")}


if __name__ == "__main__":
    np.savez_compressed(PATH, **{f"{name}/{key}": value for name in BUILDERS for key, value in vectors(name).items()})
