"""Sizes that overflow 32-bit offsets or a grid dimension."""

import sys
import traceback

import numpy as np
import pytest

from shared_specs import RopeSpec
from tests import launches
from tests.backends import Jax, Torch, assert_near, check_backward, check_forward, kernels, largest, noise
from tests.machine import run

pytestmark = pytest.mark.gpu

TAIL = 33  # The last tokens, which are checked. MXFP8's columnwise blocks begin where they do.
_SPEC, _MLA = RopeSpec(128), RopeSpec(64, pairing="adjacent_to_half", placement="trailing")
_HEADS = (None, 32, 128)

# Each row holds a call, and the number of tokens that makes its largest arrays just over 2**31 elements.
GROUPS = {
    "rope": {
        "bshd": (launches.rotation(_SPEC, [(1, *_HEADS)], layout="bshd"), 524_289),
        "bhsd": (launches.rotation(_SPEC, [(1, 32, None, 128)], layout="bhsd"), 524_289),
        "bhsd, width 72": (launches.rotation(RopeSpec(72), [(1, 32, None, 72)], layout="bhsd"), 932_068),
        "3 heads of 72": (launches.rotation(RopeSpec(72), [(None, 3, 72)]), 9_942_055),
        "tables": (launches.tables("apply_cos_sin", _HEADS, (None, 64), rotary_dim=128), 524_289),
        "norm": (launches.norm(_SPEC, [_HEADS]), 524_289),
        "split_kv": (launches.split_kv(_MLA, 32, 128, 64), 524_289),
        "project_q": (launches.project_q(_MLA, 32, 128, 4096), 524_289),
        "quantised project_q": (launches.project_q(_MLA, 32, 128, 64, quantised=True), 524_289),
        "quantize": (launches.quantize(_HEADS), 524_289),
    },
    "qkv": {
        "split": (launches.qkv(_SPEC, 16, 8, 128, order="grouped"), 524_289),
        "split with a norm": (launches.qkv(_SPEC, 16, 8, 128, norm="per head"), 524_289),
        "project": (launches.project_qkv(_SPEC, 32, 1, 128, 64, norm=True), 524_289),
        "norm across heads": (launches.norm(_SPEC, [_HEADS], across_heads=True), 524_289),
        "join": (launches.join(_SPEC, 32, 128, 5), 524_289),
    },
    "cache": {
        "write": (launches.write(_SPEC, (2, 16), (128, 128), (None, 1), shared=True), 524_289),
        "write_mla": (launches.write_mla(_MLA, 1, 64, 512, (None, 1)), 3_728_271),
        "shift": (launches.shift(_SPEC, (None, 32, 1, 128), cache_layout="hnd"), 524_289),
    },
    "mhc": {
        **{
            step: (launches.mhc(step, 4, 1024), 524_289)
            for step in ("hyper_connect", "advance", "coefficients", "aggregate", "combine")
        },
        "sinkhorn": (launches.mhc("sinkhorn", 4, 1), 2**27 + 1),
    },
}
_TORCH_ONLY = {
    "rope": {
        "in place": (launches.rotation(_MLA, [_HEADS], inplace=True), 524_289),
        "make_positions": (launches.batch_positions(4096), 524_289),
    },
    # The mappings' kernel sees 25 numbers for each token. This call takes 37 GB, and the others at most 24.
    "mhc": {"mappings": (launches.mhc("coefficients", 4, 2), 2**31 // 25 + 2)},
}


@kernels
@pytest.mark.parametrize("shape", [(1, 589_824, 1, 16), (65_536, 1, 2, 16), (70_000, 2, 1, 16)])
def test_more_tokens_or_rows_than_a_grid_dimension(backend, shape):
    positions = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape[:2])
    check_forward(backend, [noise(*shape)], RopeSpec(16), positions, "bfloat16")
    check_backward(backend, [noise(*shape)], RopeSpec(16), positions, "bfloat16")


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in launches.KERNELS]
)
def test_more_than_2_to_the_31_elements(framework, group):
    """In a process of its own, which gives the memory back. XLA's autotuner would take as much again."""
    environment = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    output = run(sys.executable, "-m", "tests.ops.test_size", framework, group, **environment)
    assert output.splitlines() == [f"right: {name}" for name in _calls(framework, group)]


def _calls(framework, group):
    return GROUPS[group] | (_TORCH_ONLY.get(group, {}) if framework == "torch" else {})


def _last(array, shape):
    return array[tuple(slice(-size, None) for size in shape)]


def _ending_in(backend, tail, shape, filler):
    if isinstance(backend, Torch):
        whole = tail.new_full(shape, filler)
        _last(whole, tail.shape).copy_(tail)
        return whole
    import jax.numpy as jnp

    return jnp.pad(tail, [(a - b, 0) for a, b in zip(shape, tail.shape, strict=True)], constant_values=filler)


def long_call(backend, call, tokens, shapes):
    """A function of the last tokens. No gradient comes to the others, so they add nothing to that of a weight."""

    def gradient_for(out, index):
        tail = backend.array(noise(*shapes[index], seed=99 + index), str(out.dtype).removeprefix("torch."))
        return _ending_in(backend, tail, out.shape, 0)

    def function(tails):
        wholes = ([tokens if size is None else size for size in each.shape] for each in call.operands)
        arrays = [_ending_in(backend, tail, shape, 1) for tail, shape in zip(tails, wholes, strict=True)]
        return list(map(_last, call.both_ways(backend, arrays, gradient_for), shapes))

    return function


def check_the_last_tokens(backend, call, tokens):
    """Against the portable backend in float32, on those tokens alone."""
    values = [each.values(TAIL, seed) for seed, each in enumerate(call.operands)]
    if isinstance(backend, Torch):
        portable, compiled = Torch("torch"), lambda function: function
    else:
        import jax

        portable, compiled = Jax("xla"), jax.jit

    def short_call(arrays):
        return call.both_ways(portable, arrays, lambda out, index: portable.array(noise(*out.shape, seed=99 + index)))

    expected = compiled(short_call)([portable.array(each) for each in values])
    tails = [backend.array(value, each.dtype) for value, each in zip(values, call.operands, strict=True)]
    actual = compiled(long_call(backend, call, tokens, [each.shape for each in expected]))(tails)
    for out, got, want in zip(actual, call.numpy(backend, actual), call.numpy(portable, expected), strict=False):
        dtype = "bfloat16" if str(out.dtype).endswith("bfloat16") else "float64"
        assert_near(got, want, dtype, call.slack * largest(want, None))


if __name__ == "__main__":
    for name, row in _calls(*sys.argv[1:]).items():
        try:
            check_the_last_tokens(launches.KERNELS[sys.argv[1]], *row)
            print("right:", name)
        except Exception:  # The others are still worth knowing.
            print("WRONG:", name, traceback.format_exc(-3)[-600:])
        if sys.argv[1] == "torch":
            sys.modules["torch"].cuda.empty_cache()
