"""The fused product beside the two steps that it stands for: torch's product, and then our kernel."""

import dataclasses
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import torch_rope
from shared_specs import QkNorm, RopeSpec, Tables, _backends
from shared_specs._rotation import PAIRINGS
from tests import draws
from tests.backends import Torch
from tests.draws import pick
from tests.machine import DEVICE, GPU
from tests.programs.calls import assert_same
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import tensor
from torch_rope._runtime import backends

LAYOUTS = ["bshd", "sbhd", "bhsd", "thd"]
SEEDS = range(40 if GPU else 4)


@pytest.fixture(autouse=True)
def exact_sums():
    """The operands are such that float32 holds every sum, so both products round the same number."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
    yield
    matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction = before


def _input(random, layout, dtype):
    """x, and the shape of its positions.

    Some lie in a wider tensor, or have many tiles for each processor or a large K.
    """
    batch, length = draws.size(random, 3), pick(random, [1, 37, 200, 4200]) if GPU else 3
    depth = 8 * draws.size(random, 40) + pick(random, [0, 0, 2040 * GPU])
    tokens = {"b": batch, "s": length, "t": batch * length}
    x = tensor(*[tokens[letter] for letter in layout if letter in tokens], depth + 8, dtype=dtype).mul(8).round() / 8
    return x[..., pick(random, [slice(8, None), slice(3, -5)])], (batch * length,) if layout == "thd" else (
        batch,
        length,
    )


def _weight(rows, x, seed):
    return tensor(rows, x.shape[-1], seed=seed, dtype=x.dtype).mul(8).round() / 128


def _rotation(random, pairs, tokens, **changes):
    spec = dataclasses.replace(draws.spec(random, pairs), **changes)
    positions = random.integers(0, 2**31, (*[spec._axis_count] * bool(spec.axes), *tokens))
    if pick(random, [True, True, False]):
        return spec, torch.tensor(positions, device=DEVICE)
    cos, sin = (tensor(9, pick(random, [1, 2]) * pairs * 2, seed=5) / 4).chunk(2, -1)
    tables = Tables(cos, sin, rotary_dim=2 * pairs, pairing=pick(random, PAIRINGS), placement=spec.placement)
    return tables, torch.tensor(random.integers(0, 9, tokens), device=DEVICE)


def _assert_fused(launches):
    assert ({each.name for each in launches} == {"rope_project"}) == backends.is_hopper(torch.device(DEVICE))


def _assert_equal_but_for_rounding(found, wanted):
    """A norm may add up its squares in another order."""
    assert_same(Torch("triton"), found, wanted, slack=1e-5)
    for got, want in zip(found, wanted, strict=True):
        assert (got != want).sum() <= 2 + got.numel() / 200


@pytest.mark.parametrize("seed", SEEDS)
def test_qkv_is_a_product_and_a_split(seed):
    random = np.random.default_rng(seed)
    layout, has_norm, separate = pick(random, LAYOUTS), pick(random, [True, False]), pick(random, [True, False])
    x, tokens = _input(random, layout, pick(random, [torch.bfloat16, torch.float16]))
    width = pick(random, [32, 64, 128, 128, 256] + [192] * (not has_norm))
    most_pairs = np.gcd(width, 256).item() // 2
    by = _rotation(random, pick(random, [most_pairs, most_pairs // 2, draws.size(random, most_pairs)]), tokens)
    kv_heads, k_is_v = draws.size(random, 3), pick(random, [False, False, True])
    heads, gate = kv_heads * draws.size(random, 3), pick(random, [None, None, "per_head", "per_group"])
    values = has_norm and pick(random, [False, True])
    v_dim = width if k_is_v or values else pick(random, [width, 2 * np.gcd(width, 256).item()])
    options = {"heads": heads, "kv_heads": kv_heads, "head_dim": width, "v_dim": v_dim, "gate": gate, "k_is_v": k_is_v}
    options |= {"order": "blocked" if separate else pick(random, ["blocked", "grouped"]), "layout": layout}
    options |= {"q_factor": pick(random, [None, 0.75, tensor(*tokens)]), "backend": "triton"}
    gains = [tensor(width, seed=2 + at).requires_grad_() for at in range(2 * has_norm)]
    options["norm"] = QkNorm(*gains, values=values) if has_norm else None
    rows = [heads * width * (2 if gate else 1), kv_heads * width, kv_heads * v_dim][: 3 - k_is_v]
    weight = _weight(sum(rows), x, 1).requires_grad_()
    bias = pick(random, [None, _weight(sum(rows), x, 4)[:, 0].contiguous()])

    def cut(each):
        return each.split(rows) if separate and each is not None else each

    with spy.launches() as launches:
        found = torch_rope.qkv.project(x, cut(weight), *by, bias=cut(bias), **options)
    wanted = torch_rope.qkv.split(torch.nn.functional.linear(x.contiguous(), weight, bias), *by, **options)
    _assert_fused(launches)
    _assert_equal_but_for_rounding(found, wanted)
    grads = [tensor(*out.shape, seed=9, dtype=out.dtype) / 64 for out in wanted]
    for got, want in zip(
        *(torch.autograd.grad(outs, [weight, *gains], grads) for outs in (found, wanted)), strict=True
    ):
        assert (got - want).float().norm() <= 1e-3 * want.float().norm()


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_mlas_query_is_a_product_a_rotation_and_a_quantisation(seed):
    random = np.random.default_rng(seed)
    layout, which = pick(random, LAYOUTS), [None, "both", "rowwise", "columnwise"][seed % 4]
    x, tokens = _input(random, layout, pick(random, [torch.bfloat16, torch.float16]))
    pairs, heads = pick(random, [16, 32, 32, 64]), draws.size(random, 7)
    by, width = _rotation(random, pairs, tokens, placement="trailing"), 2 * pairs * draws.size(random, 3)
    weight, options = _weight(heads * width, x, 1), {"layout": layout, "backend": "triton"}
    scales = "blocked" if layout == "thd" and which else "plain"
    with spy.launches() as launches:
        found = torch_rope.mla.project_q(x, weight, *by, heads=heads, quantize=which, scale_layout=scales, **options)
    _assert_fused(launches)
    product = (x.contiguous() @ weight.T).unflatten(-1, (heads, width)).movedim(-2, layout.index("h"))
    wanted = torch_rope.apply(product, *by, **options)
    if which is None:
        _assert_equal_but_for_rounding([found], [wanted])
    for direction in ["rowwise", "columnwise"] if which == "both" else [which] * bool(which):
        axis = layout.index("t" if layout == "thd" else "s")
        values = torch_rope.mxfp8.quantize(wanted, direction, axis=axis, backend="triton").dequantize(direction)
        assert (found.dequantize(direction) != values).float().mean() < 1e-3


def test_a_product_that_does_not_compile_warns_once_and_takes_two_steps(monkeypatch):
    """Without a GPU, the interpreter is a Triton that cannot compile it."""
    monkeypatch.setattr(_backends, "_warned", set())
    monkeypatch.setattr(backends, "is_hopper", lambda _: True)
    if GPU:
        from triton.experimental.gluon._runtime import GluonJITFunction

        monkeypatch.setattr(GluonJITFunction, "warmup", mock.Mock(side_effect=AttributeError("renamed")))
    options = {"heads": 3, "kv_heads": 1, "norm": QkNorm(None, None), "layout": "thd", "backend": "triton"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (11, 13):
            x = tensor(tokens, 24, dtype=torch.bfloat16)
            weight, by = _weight(320, x, 1), (RopeSpec(64), torch.arange(tokens, device=DEVICE))
            found = torch_rope.qkv.project(x, weight, *by, **options)
            _assert_equal_but_for_rounding(found, torch_rope.qkv.split(x @ weight.T, *by, **options))
    assert sum("cannot compile its fused product" in str(each.message) for each in caught) == 1
