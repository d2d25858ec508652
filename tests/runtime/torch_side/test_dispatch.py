"""Devices, dtypes and global settings."""

import sys
import warnings

import pytest
import torch
from torch.autograd import forward_ad

import torch_rope
from shared_specs import RopeSpec, UnsupportedError, _backends, reference
from tests.machine import DEVICE, run
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import assert_rotated, both_backends, count, numpy, tensor

SPEC = RopeSpec(8)


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_autocast_and_tf32_change_nothing(backend, dtype):
    x, spec = torch.tensor([[[1.0, 0.0, 5.0]]] * 3, device=DEVICE, dtype=dtype), RopeSpec(2)
    positions = torch.tensor([256, 257, 2049], device=DEVICE)
    plain = torch_rope.apply(x, spec, positions, layout="thd", backend=backend)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(DEVICE, torch.bfloat16):
            out = torch_rope.apply(x, spec, positions, layout="thd", backend=backend)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert out.dtype == dtype
    assert torch.equal(out, plain)
    assert out[:, 0, 0].tolist() == pytest.approx([-0.03979, 0.81931, 0.77657], abs=1e-5 + torch.finfo(dtype).eps / 2)


@both_backends
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2**31, 2**32, 2**32 + 5, -(2**31), -(2**63)], torch.int64),
        ([2**31, 2**63, 2**64 - 1], torch.uint64),
        ([2.0**31, -(2.0**31), 1e300, float("nan")], torch.float64),
    ],
)
def test_64_bit_positions_do_not_wrap(backend, values, dtype):
    positions = torch.tensor(values, dtype=dtype, device=DEVICE)
    assert torch_rope.apply(tensor(len(values), 1, 8), SPEC, positions, layout="thd", backend=backend).isnan().all()


def test_float64_runs_on_the_portable_backend_in_float64():
    x, positions = tensor(1, 3, 2, 8, dtype=torch.float64), count(3, 2**31 - 4).double() + 0.3
    out = torch_rope.apply(x, SPEC, positions, backend="torch")
    assert abs(numpy(out) - reference.apply(numpy(x), SPEC, numpy(positions))).max() < 5e-9
    with pytest.raises(UnsupportedError, match="float64"):
        torch_rope.apply(x, SPEC, positions, backend="triton")


@pytest.mark.gpu
def test_falling_back_on_a_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(_backends, "_warned", set())
    x = tensor(1, 3, 2, 8, dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch_rope.explain(x, SPEC, count(3)).backend == "torch"
        assert not caught
        outs = [torch_rope.apply(x, SPEC, count(3)) for _ in range(2)]
    assert ["float64" in str(warning.message) for warning in caught] == [True]
    assert_rotated(outs, [x, x], SPEC, count(3))


def test_a_repeated_call_skips_the_checks_only_when_nothing_differs():
    def rotate(x, positions, spec=SPEC, **options):
        out = torch_rope.apply(x, spec, positions, backend="triton", **options)
        assert_rotated([out], [x], spec, positions, **options)
        return out

    x = tensor(3, 3, 3, 8)
    rotate(x, count(3))
    with spy.checks_forbidden():
        rotate(tensor(3, 3, 3, 8, seed=1), count(3, 900))
    rotate(x, count(3), RopeSpec(8, 50.0))
    rotate(x, count(3), inverse=True)
    rotate(x, count(3), layout="sbhd")
    rotate(x, count(6)[::2])
    rotate(x, count(3).float() / 4)
    rotate(x.half(), count(3))
    rotate(x.transpose(0, 1), count(3))
    rotate(tensor(x.numel() + 1)[1:].view(x.shape), count(3))
    with pytest.raises(TypeError, match="inverse must be"):
        rotate(x, count(3), inverse=0)
    with forward_ad.dual_level():
        out = torch_rope.apply(forward_ad.make_dual(x, x), SPEC, count(3), backend="triton")
        assert_rotated([forward_ad.unpack_dual(out).tangent], [x], SPEC, count(3))
    assert rotate(x.requires_grad_(), count(3)).requires_grad


def test_tensors_on_two_devices():
    x = tensor(1, 3, 2, 8)
    with pytest.raises(ValueError, match="positions is on meta and x on"):
        torch_rope.apply(x, SPEC, count(3).to("meta"))
    with pytest.raises(ValueError, match=r"x\[1\] is on meta"):
        torch_rope.apply((x, x.to("meta")), SPEC, count(3))


@pytest.mark.parametrize("prelude", ["", "sys.modules['triton'] = None"], ids=["no interpreter", "no triton"])
def test_on_a_cpu_auto_is_silent_and_triton_raises(prelude):
    script = f"""
import sys
{prelude}
import torch, torch_rope, warnings
warnings.simplefilter("error")
call = torch.ones(1, 1, 1, 2), torch_rope.RopeSpec(2), [0]
print(torch_rope.apply(*call).tolist())
try:
    torch_rope.apply(*call, backend="triton")
except torch_rope.UnsupportedError as error:
    print(error)
"""
    output = run(sys.executable, "-c", script, without=["TRITON_INTERPRET"])
    assert "[[[[1.0, 1.0]]]]" in output
    assert "needs an NVIDIA GPU" in output
