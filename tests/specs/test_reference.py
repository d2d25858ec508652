import numpy as np
import pytest

from shared_specs import RopeSpec, reference
from shared_specs._testing.accuracy import share_of_bound
from shared_specs._testing.cases import CASES
from tests.vectors import generate


@pytest.mark.parametrize("name", CASES)
def test_the_reference_matches_40_digit_arithmetic(name):
    case, stored = CASES[name], generate.load(name)
    np.testing.assert_allclose(case.spec.inv_freq, stored["inv_freq"], rtol=1e-15)
    spec = RopeSpec(
        case.spec.rotary_dim,
        pairing=case.spec.pairing,
        placement=case.spec.placement,
        axes=case.spec.axes,
        frequencies=stored["inv_freq"],
        amplitude=case.spec.attention_factor,
    )
    out = reference.apply(stored["x"], spec, stored["positions"], layout=case.layout)
    np.testing.assert_allclose(out, stored["out"], rtol=0, atol=1e-11)


def test_the_generator_reproduces_its_file():
    for key, value in generate.vectors("odd-everything").items():
        np.testing.assert_allclose(value, generate.load("odd-everything")[key], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("pairing", "expected"),
    [
        ("half", [-3, 2, 1, 4]),
        ("adjacent", [-2, 1, 3, 4]),
        ("adjacent_to_half", [-2, 3, 1, 4]),
        ("half_to_adjacent", [-3, 1, 2, 4]),
    ],
)
def test_a_quarter_turn_of_the_first_pair(pairing, expected):
    spec = RopeSpec(4, pairing=pairing, placement="trailing", frequencies=[np.pi / 2, 0])
    out = reference.apply(np.array([[[9.0, 1, 2, 3, 4]]]), spec, [1], layout="thd")
    np.testing.assert_allclose(out.ravel(), [9, *expected], atol=1e-15)


def test_the_accuracy_measure_catches_each_kind_of_error():
    spec, exact = RopeSpec(2), np.array([1.0, 1.0, 5.0])
    assert share_of_bound(np.array([1 + 2**-8, 1, 5]), exact, spec, "bfloat16") <= 1
    assert share_of_bound(np.array([1 + 2**-7, 1, 5]), exact, spec, "bfloat16") > 1
    assert share_of_bound(np.array([1 + 4e-6, 1, 5]), exact, spec, "float32") > 1
    assert share_of_bound(np.array([1, 1, 5 + 1e-12]), exact, spec, "bfloat16") > 1
    assert share_of_bound(np.array([np.nan, 1, 5]), exact, spec, "bfloat16") > 1
