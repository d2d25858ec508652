"""Patched Megatron-Core computes what it would unpatched, whatever other code replaces."""

import importlib
import warnings

import pytest
import torch

from tests.integrations.megatron import test_mla, test_qkv
from tests.integrations.megatron.test_rotation import CU, ROPE_UTILS, group, settings
from tests.integrations.replacing import dropped, replaced
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import tensor
from torch_rope.integrations import megatron
from torch_rope.integrations.megatron import patch

pytestmark = [pytest.mark.megatron, pytest.mark.filterwarnings("ignore:rope-kernels is leaving")]

fused, one_rank = test_mla.fused, test_mla.one_rank
MHC = "megatron.core.fusions.fused_mhc_kernels"


@pytest.fixture
def utils():
    return importlib.import_module(ROPE_UTILS)


def rotation(utils):
    """A packed call, which takes every helper."""
    t, freqs, cu = tensor(48, 2, 16), tensor(24, 1, 1, 16), torch.tensor(CU, device=DEVICE)
    config, ranks = settings(), group()
    return lambda: utils.apply_rotary_pos_emb(t, freqs, config, cu, cp_group=ranks, max_seqlen=24)


def is_on_the_kernel(call, wanted):
    with spy.launches() as launches:
        torch.testing.assert_close(call(), wanted)
    return bool(launches)


@pytest.mark.covering
@pytest.mark.parametrize("name", ["_rotate_half", "_apply_rotary_pos_emb_bshd", "_apply_rotary_pos_emb_thd"])
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_a_replaced_helper_runs_and_is_reported_until_it_is_undone(utils, name, before):
    call = rotation(utils)
    stock = call()
    with replaced(utils, name):
        changed = call()
        handle = patch(backend="triton") if before else None
    with handle or patch(backend="triton") as handle:
        assert is_on_the_kernel(call, stock)
        with replaced(utils, name):
            assert not is_on_the_kernel(call, changed)
            assert (
                f"apply_rotary_pos_emb: runs as before: other code has replaced {ROPE_UTILS}.{name}" in handle.report()
            )
        assert is_on_the_kernel(call, stock)


def test_compiled_code_follows_a_replacement_and_its_undoing(utils):
    call = rotation(utils)
    stock = call()
    with replaced(utils, "_rotate_half"):
        changed = call()
    torch.compiler.reset()
    with patch(backend="triton"):
        compiled = torch.compile(call, fullgraph=True, backend="eager")
        assert is_on_the_kernel(compiled, stock)
        with replaced(utils, "_rotate_half"):
            assert not is_on_the_kernel(compiled, changed)
        assert is_on_the_kernel(compiled, stock)


def test_a_replaced_part_of_the_packed_qkv_runs(one_rank):
    from megatron.core.fusions import fused_qkv_qknorm_rope as home

    def theirs(_):
        def forward(*_):
            raise LookupError("theirs")

        return forward

    layer = test_qkv.build(**test_qkv.NORMED)
    with patch(backend="torch") as handle, replaced(home._FusedQKVQKNormRoPE, "forward", theirs):
        assert "fused_qkv_qknorm_rope: runs as before" in handle.report()
        with pytest.raises(LookupError, match="theirs"):
            test_qkv.step(layer, test_qkv.angles(), fused=True)


def dropped_by_the_patch(call):
    """The patch is global, so for the stock call its routes are told to pass everything on."""
    with patch(backend="torch"), warnings.catch_warnings(action="ignore"):

        def stock():
            for route in megatron._latest.routes.values():
                route.backend = None
            call()
            for route in megatron._latest.routes.values():
                route.backend = "torch"

        return dropped("megatron", stock, call, only_skipped=True)


def test_no_function_of_the_rotation_is_dropped(utils):
    assert dropped_by_the_patch(rotation(utils)) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", test_mla._mla.NAMES)
def test_no_function_of_fused_mla_is_dropped(fused, name):
    def call():
        inputs, rest = test_mla.operands(name, test_mla.SMALL, None)
        outs = getattr(fused, name)(*[each.requires_grad_().clone() for each in inputs], *rest)
        sum(each.square().sum() for each in (outs if isinstance(outs, tuple) else [outs])).backward()

    assert dropped_by_the_patch(call) == set()


def mhc_calls(dtype=torch.float32, **options):
    """With streams of `dtype`."""
    module = importlib.import_module(MHC)
    streams, h_res, gates = tensor(3, 2, 4, 32, dtype=dtype), tensor(3, 2, 4, 4), tensor(3, 2, 4)
    weights = tensor(24, 128), *tensor(3, 1), tensor(24)
    branch = tensor(3, 2, 32, dtype=torch.bfloat16)
    return [
        lambda: module.fused_sinkhorn(h_res, 3, **options),
        lambda: module.fused_h_aggregate(streams, gates, **options),
        lambda: module.fused_h_post_bda(h_res, streams, gates, branch, None, **options),
        lambda: module.fused_proj_rms_compute_h(streams.view(6, 128), *weights, 4, **options),
    ]


@pytest.mark.parametrize(
    ("index", "name"),
    [(0, "_get_triton_sinkhorn"), (1, "FusedHAggregate"), (2, "FusedHPostBDA"), (3, "_torch_proj_rms_compute_h")],
)
def test_a_replaced_part_of_mhc_runs(monkeypatch, index, name):
    def theirs(*_):
        raise LookupError("theirs")

    theirs.apply = theirs
    with patch(backend="torch"):
        mhc_calls()[index]()
        monkeypatch.setattr(f"{MHC}.{name}", theirs)
        with pytest.raises(LookupError, match="theirs"):
            mhc_calls()[index]()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.compiler.set_stance("force_eager")
def test_mhc_takes_streams_and_a_branch_of_different_dtypes_under_autocast(dtype):
    with torch.autocast(DEVICE, torch.bfloat16):
        wanted = [call() for call in mhc_calls(dtype, backend="native")[1:3]]
        with patch(backend="torch"):
            torch.testing.assert_close([call() for call in mhc_calls(dtype)[1:3]], wanted)
