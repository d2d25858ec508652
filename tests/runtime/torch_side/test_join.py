"""What `qkv.join` launches, and where it writes."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_rope
from shared_specs import QkNorm, RopeSpec, Tables
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import count, tensor
from torch_rope._runtime.launch import Launch


def packed():
    return [tensor(2, length, 3, 2, 16).requires_grad_() for length in (3, 5)]


def join(xs, backend="triton"):
    streams = [x.unbind(2) for x in xs]
    norms = [QkNorm(None, None)] * 2
    return torch_rope.qkv.join(streams, [RopeSpec(16)] * 2, (count(3), count(5)), norm=norms, backend=backend)


def test_each_stream_is_written_to_its_place_and_its_gradient_read_from_there():
    xs, grads = packed(), [tensor(2, 8, 2, 16, seed=seed) for seed in (1, 2)]
    with spy.launches() as launches:
        q, k, _ = join(xs)
        x_grads = torch.autograd.grad((q, k), xs, grads)
    torch.testing.assert_close(x_grads, torch.autograd.grad(join(xs, "torch")[:2], xs, grads))
    assert spy.rotations(launches) == ["rope_rms_norm"] * 2 + ["rope_rms_norm_backward"] * 2
    for both, name, joined in ((launches[:2], "outs", (q, k)), (launches[2:], "grads", grads)):
        found = [[each.data.data_ptr() for each in launch.arguments[name]] for launch in both]
        assert found == [[each[:, first:].data_ptr() for each in joined] for first in (0, 3)]


def test_a_repeated_launch_gets_the_addresses_of_the_first():
    """On a GPU only the first launch takes tensors. The interpreter always does, so it would miss a wrong address."""
    compared = []

    def compare(launch, tensors, addresses, _):
        wanted = [each.data_ptr() if torch.is_tensor(each) else each for each in tree_leaves(launch.bind(tensors))]
        compared.append(tree_leaves(launch.assembler(len(tensors))(addresses)) == wanted)

    with mock.patch.object(Launch, "__call__", compare):
        join(packed())
    assert compared == [True, True]


def test_later_calls_like_the_first_follow_their_own_values_and_are_still_checked():
    def call(seed, backend, v_heads=2):
        streams = [[tensor(1, 3, heads, 16, seed=seed + at) for at, heads in enumerate((4, 2, 2))] for _ in range(2)]
        streams[1][2] = streams[1][2][:, :, :v_heads]
        norms = [QkNorm(tensor(16, seed=seed + at), None, eps=0.5 * (1 + at)) for at in range(2)]
        tables = Tables.from_angles(tensor(3, 8, seed=seed), rotary_dim=16)
        return torch_rope.qkv.join(
            streams, [RopeSpec(16), tables], [count(3) + seed, None], norm=norms, backend=backend
        )

    for seed in range(4):
        torch.testing.assert_close(call(seed, "triton"), call(seed, "torch"), atol=1e-5, rtol=1e-5)
    with pytest.raises(ValueError, match="streams may differ only"):
        call(0, "triton", v_heads=1)
