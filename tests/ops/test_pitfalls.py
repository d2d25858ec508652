"""Inputs on which other rotary kernels have failed, where no other test has the same one."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from shared_specs import RopeSpec, reference
from tests import cutting
from tests.backends import Jax, Torch, assert_promise, backends, check_forward, frameworks, kernels, noise
from tests.machine import GPU

TRITON = Torch("triton")


def many_short_sequences():
    """65,536 tokens in 2,401 sequences."""
    return [0, *np.sort(np.random.default_rng(0).choice(np.arange(1, 65_536), 2400, replace=False)).tolist(), 65_536]


@pytest.mark.gpu
@kernels
def test_twelve_heads_of_192_fill_their_last_block(backend):
    check_forward(backend, [noise(4, 1, 12, 192)], RopeSpec(192), np.int32([[1], [20], [300], [4000]]), "bfloat16")


@backends
def test_a_table_of_48_pairs_is_not_read_past_its_rows(backend):
    """`tests.sanitize` has this call too. Here a lane that strays meets the NaN of the next row."""
    x, cos, sin = noise(5, 3, 96), noise(5, 48, seed=1) / 4, noise(5, 48, seed=2) / 4
    cos[1::2] = sin[1::2] = np.nan
    arrays = map(backend.array, (x, cos, sin))
    out = backend.package.apply_cos_sin(*arrays, rotary_dim=96, layout="thd", backend=backend.name)
    assert_promise(
        [backend.numpy(out)], [reference.apply_cos_sin(x, cos, sin, rotary_dim=96, layout="thd")], RopeSpec(96)
    )


@pytest.mark.jax
@pytest.mark.parametrize("name", ["xla", "pallas" if GPU else "interpret"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-9), ("float32", 1e-5)])
def test_angles_are_neither_16_bit_nor_tf32_in_jax(name, dtype, tolerance):
    import jax

    x, positions = np.float32([[[1, 0]]] * 3), np.int32([256, 257, 2049])
    with jax.default_matmul_precision("high"):
        (out,) = Jax(name).apply([x], RopeSpec(2), positions, dtype, layout="thd")
    assert out[:, 0, 0].tolist() == pytest.approx([-0.03979, 0.81931, 0.77657], abs=tolerance)


@pytest.fixture
def launches():
    from tests.runtime.torch_side import spy

    with spy.launches() as found:
        yield found


@pytest.mark.torch
def test_mla_slices_are_read_where_they_lie(launches):
    values, spec, positions = [noise(8, 16, 192), noise(8, 576)], RopeSpec(64), np.arange(8)
    q_buffer, k_buffer = buffers = [TRITON.array(each) for each in values]
    members = q_buffer[..., 128:], k_buffer[:, None, 512:]
    outs = TRITON.package.apply(members, spec, positions, layout="thd", backend="triton")
    exact = reference.apply([TRITON.numpy(x) for x in members], spec, positions, layout="thd")
    assert_promise(map(TRITON.numpy, outs), exact, spec)
    assert [[x.data.data_ptr() for x in each.arguments["xs"]] for each in launches] == [[x.data_ptr() for x in members]]
    np.testing.assert_equal([TRITON.numpy(each) for each in buffers], values)


@pytest.mark.torch
def test_a_first_call_in_place_rotates_once(launches):
    values, spec, positions = noise(1, 3, 11, 44), RopeSpec(44, 4444.0), [1, 20, 300]
    TRITON.package.apply(x := TRITON.array(values), spec, positions, backend="triton", inplace=True)
    assert_promise([TRITON.numpy(x)], [reference.apply(values, spec, positions)], spec)
    assert len(launches) == 1


@pytest.mark.torch
def test_a_kernel_is_launched_on_the_gpu_of_its_tensors():
    """With stand-ins, so that it needs no second GPU."""
    import torch

    from torch_rope._runtime import compat
    from torch_rope._runtime.launch import Launch, Plan

    current, seen, x = (
        [0],
        [],
        mock.Mock(
            device=torch.device("cuda", 1), shape=[1], dtype=torch.float32, stride=lambda: [1], data_ptr=lambda: 16
        ),
    )

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    plan = Plan([x])
    plan.launch(mock.Mock(arg_names=[]), 1)
    with (
        mock.patch("torch.cuda.device", device),
        mock.patch.multiple(compat, current_device=lambda: current[-1], current_stream="stream of GPU {}".format),
        mock.patch.object(Launch, "__call__", lambda *call: seen.append((call[-1], current[-1]))),
    ):
        plan.run([torch.zeros(1)])
    assert (seen, current) == ([("stream of GPU 1", 1)], [0])


@frameworks
def test_many_short_sequences_are_counted(backend):
    cu = many_short_sequences()
    positions = backend.package.make_positions(65_536, cu_seqlens=backend.array(cu, "int32"))
    assert backend.numpy(positions).tolist() == cutting.whole_positions(cu, 65_536, [0] * 2401)
