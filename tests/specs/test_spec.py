import copy
import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest

from shared_specs import DynamicNTK, Linear, Llama3, LongRope, MhcSpec, Proportional, RopeSpec, Yarn, mrope_axes
from shared_specs._rotation import decode
from shared_specs._testing.cases import CASES

LONGROPE = LongRope([1, 2], [3, 4], 16, factor=4.0)


@pytest.mark.parametrize("spec", [case.spec for case in CASES.values()] + [RopeSpec(4, scaling=LONGROPE)])
def test_specs_are_values(spec):
    for twin in (pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec), dataclasses.replace(spec)):
        assert twin == spec
        assert hash(twin) == hash(spec)
        assert twin._keys == spec._keys
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.theta = 1.0


def test_a_pickle_from_the_first_release_loads():
    stored = (
        b"\x80\x02cshared_specs\nRopeSpec\n)\x81}(Vrotary_dim\nK\x04Vtheta\nF100.0\nVscaling\n"
        b"cshared_specs\nLinear\n)\x81}Vfactor\nF2.0\nsbVpairing\nVadjacent\nVplacement\nVleading\n"
        b"Vaxes\nNVfrequencies\nNVamplitude\nF1.0\nub."
    )
    spec = RopeSpec(4, 100.0, scaling=Linear(2.0), pairing="adjacent")
    assert pickle.loads(stored) == spec
    assert b"_spec\n" not in pickle.dumps(spec, 2)
    assert b"_scaling" not in pickle.dumps(spec, 2)


def test_the_key_that_exported_programs_store_keeps_its_meaning():
    rotation = decode("inverse;adjacent_to_half;trailing;0.5;1,0;1.0,0.01")
    spec = RopeSpec(4, pairing="adjacent_to_half", placement="trailing", amplitude=0.5, axes=(1, 0))
    assert rotation == dataclasses.replace(decode(spec._keys[0]), inverse=True)
    assert rotation.transposed.transposed == rotation


def test_arrays_and_numpy_scalars_are_stored_as_plain_values():
    spec = RopeSpec(np.int64(4), np.float32(100), axes=np.array([0, 1]), frequencies=np.array([1, 0.5], np.float32))
    assert spec == RopeSpec(4, 100.0, axes=(0, 1), frequencies=[1.0, 0.5])
    assert "np." not in repr(spec) + spec._keys[0]


def test_changing_inv_freq_leaves_the_spec_alone():
    spec = RopeSpec(4)
    spec.inv_freq[:] = 0
    assert spec.inv_freq.tolist() == [1.0, 0.01]


def test_known_values():
    assert RopeSpec(128, 1e6).inv_freq[1] == pytest.approx(0.805842, abs=1e-6)
    yarn = RopeSpec(64, scaling=Yarn(4.0, 4096), amplitude=2.0)
    assert yarn.inv_freq[16] == pytest.approx(0.00653846, abs=1e-8)
    assert yarn.attention_factor == pytest.approx(2 * 1.13862944)
    assert RopeSpec(64, scaling=Yarn(4.0, 4096, truncate=False)).inv_freq[16] == pytest.approx(0.00655697, abs=1e-8)
    assert RopeSpec(64, scaling=Yarn(16.0, 4096, mscale=1, mscale_all_dim=1)).attention_factor == 1.0


def test_at_length():
    plain, spec = RopeSpec(4), RopeSpec(4, scaling=LONGROPE, amplitude=2.0, pairing="adjacent")
    assert plain.at_length(10**9) is plain
    assert len({spec.at_length(n) for n in range(1, 100)}) == 2
    assert spec.at_length(16).inv_freq.tolist() == [1, 0.005]
    assert spec.at_length(17).inv_freq.tolist() == [1 / 3, 0.0025]
    assert spec.at_length(17).attention_factor == spec.attention_factor == pytest.approx(2 * 1.5**0.5)
    assert spec.at_length(17).pairing == "adjacent"
    assert RopeSpec(2, scaling=DynamicNTK(2.0, 16)).at_length(99).inv_freq.tolist() == [1.0]
    with pytest.raises(ValueError, match="at_length"):
        _ = spec.inv_freq


BY_LENGTH = [
    RopeSpec(4, scaling=LONGROPE),
    RopeSpec(4, scaling=LongRope([1, 2], [3, 4], 16, short_mscale=1.1, long_mscale=1.3), amplitude=0.7),
    RopeSpec(8, scaling=DynamicNTK(2.0, 16), pairing="adjacent_to_half"),
    RopeSpec.axial([4, 4], scaling=[None, DynamicNTK(2.0, 16)]),
]


@pytest.mark.parametrize("spec", BY_LENGTH)
def test_a_fixed_spec_resolves_again(spec):
    fixed = spec
    for length in (8, 20, 99, 3, 17):
        fixed = pickle.loads(pickle.dumps(fixed)).at_length(length)
        assert fixed == spec.at_length(length)
        for inverted in (fixed.inverted().at_length(50), spec.inverted().at_length(50)):
            assert inverted.inv_freq.tolist() == (-spec.at_length(50).inv_freq).tolist()
            assert inverted.attention_factor == pytest.approx(1 / spec.at_length(50).attention_factor, rel=1e-15)
    assert fixed != spec.at_length(8)
    assert RopeSpec(**json.loads(json.dumps(dataclasses.asdict(fixed)))) == fixed


def test_a_changed_copy_of_a_fixed_spec_keeps_its_changes():
    spec = BY_LENGTH[1]
    changed = dataclasses.replace(spec.at_length(8), pairing="adjacent", amplitude=2.2).at_length(20)
    assert (changed.pairing, changed.frequencies) == ("adjacent", spec.at_length(20).frequencies)
    assert changed.attention_factor == pytest.approx(2.6)
    assert dataclasses.replace(spec.at_length(8), theta=4.0).at_length(20).frequencies == (1 / 3, 0.5 / 4)
    final = dataclasses.replace(spec.at_length(8), frequencies=[1, 2])
    assert final.at_length(20) is final


def test_a_cache_tells_apart_specs_that_will_resolve_differently():
    gentle, steep = (RopeSpec(8, scaling=DynamicNTK(factor, 16)) for factor in (2.0, 4.0))
    assert gentle.at_length(8).frequencies == steep.at_length(8).frequencies
    assert len({gentle.at_length(8), gentle.at_length(9), steep.at_length(8)}) == 2


def test_axial_takes_a_theta_and_a_rule_for_each_axis():
    assert RopeSpec.axial([4, 4], [100.0, 4.0]).inv_freq.tolist() == [1, 0.1, 1, 0.5]
    assert RopeSpec.axial([4, 4], 100.0, scaling=Linear(2)).inv_freq.tolist() == [0.5, 0.05] * 2
    assert RopeSpec.axial([4, 0, 4], np.float32([100, 9, 4]), scaling=[None, None, Linear(2)]).inv_freq[3] == 0.25
    axial, one = RopeSpec.axial([16, 16], scaling=Yarn(4.0, 64)), RopeSpec(16, scaling=Yarn(4.0, 64))
    assert (axial.inv_freq.tolist(), axial.attention_factor) == (one.inv_freq.tolist() * 2, one.attention_factor)


def test_axes():
    assert mrope_axes([1, 2, 1]) == (0, 1, 1, 2)
    assert mrope_axes([11, 11, 10], "interleaved") == tuple(pair % 3 for pair in range(32))
    assert mrope_axes([24, 20, 20], "interleaved") == (0, 1, 2) * 20 + (0,) * 4
    axial = RopeSpec.axial([2, 4], 100.0, pairing="adjacent")
    assert (axial.rotary_dim, axial.axes, axial.inv_freq.tolist()) == (6, (0, 1, 1), [1.0, 1.0, 0.1])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: RopeSpec(7), ValueError, "rotary_dim must be even"),
        (lambda: RopeSpec(0), ValueError, "rotary_dim must be at least 2, got 0"),
        (lambda: RopeSpec(8.0), TypeError, "rotary_dim must be an integer, got 8.0"),
        (lambda: RopeSpec(8, 0), ValueError, "theta must be positive"),
        (lambda: RopeSpec(8, "1e4"), TypeError, "theta must be a real number"),
        (lambda: RopeSpec(8, float("nan")), ValueError, "theta must be finite"),
        (lambda: RopeSpec(8, 1e-30), ValueError, "frequencies must be at most"),
        (lambda: RopeSpec(8, pairing="interleaved"), ValueError, "pairing must be one of"),
        (lambda: RopeSpec(8, placement="last"), ValueError, "placement must be one of"),
        (lambda: RopeSpec(8, scaling={"factor": 2}), TypeError, "scaling must be None or a rule"),
        (lambda: RopeSpec(8, axes=[0, 1]), ValueError, r"axes needs one entry per pair \(4\), got 2"),
        (lambda: RopeSpec(4, axes=[0, -1]), ValueError, "axes must be at least 0"),
        (lambda: RopeSpec(4, axes=3), TypeError, "axes must be a sequence"),
        (lambda: RopeSpec(4, frequencies=[1, np.inf]), ValueError, "frequencies must be finite"),
        (lambda: RopeSpec(4, frequencies=[1, 1], scaling=Linear(2)), ValueError, "frequencies are final"),
        (lambda: RopeSpec(8, scaling=LONGROPE), ValueError, r"one entry per pair \(4\), got 2 and 2"),
        (lambda: RopeSpec(8, 1.0, scaling=Yarn(2, 16)), ValueError, "theta above 1"),
        (lambda: RopeSpec(8).at_length(2.5), TypeError, "n must be an integer"),
        (lambda: RopeSpec.axial([4, 3]), ValueError, "dims must hold an even number"),
        (lambda: mrope_axes([1, 1], "mixed"), ValueError, "order must be one of"),
        (lambda: mrope_axes([]), ValueError, "at least one pair"),
        (lambda: Linear(0), ValueError, "factor must be positive"),
        (lambda: Yarn(2, 16, beta_fast=1, beta_slow=32), ValueError, "beta_fast"),
        (lambda: Yarn(2, 16, truncate="false"), TypeError, "truncate must be True or False"),
        (lambda: Llama3(8, 4, 1, 8192), ValueError, "high_freq_factor"),
        (lambda: LongRope([1], [1], 16), ValueError, "to set its amplitude"),
        (lambda: Proportional(25), ValueError, "between 0 and 1"),
        (lambda: RopeSpec(10**9), ValueError, "rotary_dim must be at most 65536"),
        (lambda: RopeSpec(500000, 128), ValueError, "comes before theta"),
        (lambda: RopeSpec(10000, 128), ValueError, "look swapped"),
        (lambda: RopeSpec(4, scaling=BY_LENGTH[3].scaling), ValueError, "axial spec of 8 channels"),
        (lambda: RopeSpec(10**5000), ValueError, "rotary_dim must be at most"),
        (lambda: RopeSpec.axial([10**9, 2]), ValueError, "sum of dims must be at most 65536"),
        (lambda: RopeSpec.axial(itertools.repeat(2)), ValueError, "dims must have at most"),
        (lambda: mrope_axes([10**9, 1, 1]), ValueError, "sum of sections must be at most 32768"),
        (lambda: RopeSpec(4, frequencies=range(10**12)), ValueError, "frequencies must have at most"),
        (lambda: RopeSpec(4, axes=np.broadcast_to(0, 10**12)), ValueError, "axes must have at most"),
        (lambda: MhcSpec(iterations=10**9), ValueError, "iterations must be at most 10000"),
        (lambda: Yarn(1e-320, 64), ValueError, "factor must be at least"),
        (lambda: Yarn(2, 64, beta_fast=1e308), ValueError, "beta_fast must be a normal"),
        (lambda: Yarn(2, 10**400), ValueError, "original_max_position_embeddings must be at most"),
        (lambda: RopeSpec(8, scaling=Yarn(1e30, 64, mscale=1e308, mscale_all_dim=1)), ValueError, "must be finite"),
        (lambda: LongRope([1e-320], [1], 16, factor=2), ValueError, "short_factor must be at least"),
        (lambda: RopeSpec(128, 10**400), ValueError, "theta must be finite"),
        (lambda: RopeSpec(128, 1e-320), ValueError, "theta must be at least"),
        (lambda: BY_LENGTH[2].at_length(10**400), ValueError, "n must be at most"),
        (lambda: RopeSpec(4, scaling=DynamicNTK(1e300, 16)).at_length(99), ValueError, "raises theta too far"),
        (lambda: BY_LENGTH[0].at_length(np.arange(2)), TypeError, "n must be an integer"),
        (lambda: RopeSpec(4, amplitude=0).inverted(), ValueError, "nothing can undo"),
        (lambda: RopeSpec.axial([4, 4], [1, 2, 3]), ValueError, "one for each of the 2 axes; got 3"),
        (lambda: RopeSpec.axial([4, 4], scaling=[None, Yarn(4, 64)]), ValueError, "a spec has only one"),
        (lambda: RopeSpec.axial([4, 4], scaling="yarn"), TypeError, "scaling must be None or a rule"),
    ],
)
def test_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
