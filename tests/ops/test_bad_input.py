"""Both frameworks refuse the same calls with the same words."""

import numpy as np
import pytest

from shared_specs import DynamicNTK, LongRope, RopeSpec
from tests.backends import frameworks, noise

AXES = RopeSpec(8, axes=(0, 1, 2, 0))
X = noise(3, 5, 2, 8)

CALLS = {
    "layout": ({"layout": "bsdh"}, ValueError, r"layout must be one of .* got 'bsdh'"),
    "backend": ({"backend": "cuda"}, ValueError, r"backend must be one of .* got 'cuda'"),
    "inverse": ({"inverse": "no"}, TypeError, "inverse must be True or False, got 'no'"),
    "spec": ({"spec": 8}, TypeError, "spec must be a RopeSpec, got int"),
    "dynamic": ({"spec": RopeSpec(8, scaling=DynamicNTK(2.0, 16))}, ValueError, "at_length"),
    "longrope": ({"spec": RopeSpec(8, scaling=LongRope([1] * 4, [2] * 4, 16, factor=2))}, ValueError, "at_length"),
    "no members": ({"x": []}, ValueError, "x is empty"),
    "not an array": ({"x": [X, None]}, TypeError, "x must be .* got NoneType"),
    "integer x": ({"x": [X.astype(np.int32)]}, TypeError, "x has dtype int32"),
    "rank": ({"x": [X[0]]}, ValueError, r"x has shape \(5, 2, 8\), but layout='bshd' needs 4"),
    "narrow": ({"x": [X, X[..., :6]]}, ValueError, r"x\[1\] .* narrower than rotary_dim=8"),
    "other tokens": ({"x": [X, X[:, :4]]}, ValueError, "different tokens"),
    "other batch": ({"x": [X, X[:1]]}, ValueError, "different tokens"),
    "no positions": ({"positions": None}, TypeError, "positions must be .* got None"),
    "scalar": ({"positions": 3}, TypeError, "positions must be .* got 3"),
    "short": ({"positions": np.zeros(4, np.int32)}, ValueError, r"positions has shape \(4,\).* needs \(5,\)"),
    "one for all": ({"positions": np.zeros((3, 1), np.int32)}, ValueError, r"positions has shape \(3, 1\)"),
    "transposed": ({"positions": np.zeros((5, 3), np.int32)}, ValueError, r"positions has shape \(5, 3\)"),
    "unexpected axes": ({"positions": np.zeros((3, 3, 5), np.int32)}, ValueError, "positions has shape"),
    "batch or axes": ({"spec": AXES, "positions": np.zeros((3, 5), np.int32)}, ValueError, "3 axes first"),
    "extra axis": ({"spec": AXES, "positions": np.zeros((4, 3, 5), np.int32)}, ValueError, "3 axes first"),
    "16-bit": ({"positions": np.zeros(5, np.float16)}, TypeError, "positions has dtype float16"),
    "mask": ({"positions": np.zeros(5, bool)}, TypeError, "positions has dtype bool"),
    "too large": ({"positions": [0, 1, 2**31, 3, 4]}, ValueError, r"positions\[2\] is 2147483648"),
    "too small": ({"positions": [0, 1, 2, 3, -(2**31)]}, ValueError, r"positions\[4\] is -2147483648"),
    "wraps to zero": ({"positions": [2**32] * 5}, ValueError, r"positions\[0\] is 4294967296"),
    "nan": ({"positions": [0, np.nan, 2, 3, 4]}, ValueError, r"positions\[1\] is nan"),
    "ragged": ({"positions": [[0, 1], [2]]}, ValueError, "positions must be rectangular"),
}


@frameworks
@pytest.mark.parametrize("name", CALLS)
def test_refused(backend, name):
    changes, error, message = CALLS[name]
    call = {"x": [X], "spec": RopeSpec(8), "positions": np.arange(5, dtype=np.int32), **changes}
    call["x"] = [None if x is None else backend.array(x) for x in call["x"]]
    if isinstance(call["positions"], np.ndarray):
        call["positions"] = backend.array(call["positions"])
    with pytest.raises(error, match=message):
        backend.package.apply(**call)
    if "inverse" not in call:
        with pytest.raises(error, match=message):
            backend.package.explain(**call)


@frameworks
def test_bfloat16_positions_are_refused(backend):
    with pytest.raises(TypeError, match="positions has dtype bfloat16"):
        backend.package.apply(backend.array(X), RopeSpec(8), backend.array(np.arange(5.0), "bfloat16"))
