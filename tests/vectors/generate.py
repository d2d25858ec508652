"""Writes cases.npz: `python -m tests.vectors.generate`.

The rotation here is done one pair at a time with 40 digits, and shares no code with the reference.
"""

import dataclasses
from pathlib import Path

import mpmath
import numpy as np

from shared_specs._testing.cases import CASES

PATH = Path(__file__).with_name("cases.npz")


def stored_case(name):
    """The case with few heads and tokens, to keep the file small."""
    case = CASES[name]
    members = tuple((min(heads, 2 if width < 256 else 1), width) for heads, width in case.members[:1])
    return dataclasses.replace(case, members=members, length=min(case.length, 2))


def rotate_head(head, spec, position_by_axis):
    out, pairs = head.astype(np.float64), spec.rotary_dim // 2
    first = 0 if spec.placement == "leading" else len(head) - spec.rotary_dim
    for pair, frequency in enumerate(spec.inv_freq):
        half, adjacent = (first + pair, first + pairs + pair), (first + 2 * pair, first + 2 * pair + 1)
        read = adjacent if spec.pairing in ("adjacent", "adjacent_to_half") else half
        write = adjacent if spec.pairing in ("adjacent", "half_to_adjacent") else half
        angle = mpmath.mpf(float(position_by_axis[spec.axes[pair] if spec.axes else 0])) * mpmath.mpf(float(frequency))
        u, v = (mpmath.mpf(float(head[channel])) * spec.attention_factor for channel in read)
        out[write[0]] = u * mpmath.cos(angle) - v * mpmath.sin(angle)
        out[write[1]] = v * mpmath.cos(angle) + u * mpmath.sin(angle)
    return out


def vectors(name):
    case = stored_case(name)
    (x,), positions = case.inputs()
    by_axis = positions if case.spec.axes else positions[None]
    out = np.empty(x.shape)
    with mpmath.workdps(40):
        for index in np.ndindex(x.shape[:-1]):
            at = dict(zip(case.layout, index, strict=False))
            row = by_axis if by_axis.ndim == 2 else by_axis[:, at["b"] % by_axis.shape[1]]
            out[index] = rotate_head(x[index], case.spec, row[:, at.get("s", at.get("t"))])
    return {"x": x, "positions": positions, "out": out, "inv_freq": case.spec.inv_freq}


def load(name):
    with np.load(PATH) as stored:
        return {key: stored[f"{name}/{key}"] for key in ("x", "positions", "out", "inv_freq")}


if __name__ == "__main__":
    np.savez_compressed(PATH, **{f"{name}/{key}": value for name in CASES for key, value in vectors(name).items()})
