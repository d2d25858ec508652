import json
import sys

import pytest

from shared_specs._testing.cases import CASES
from tests import sanitize
from tests.machine import run


def cubins(function, capability):
    command = (sys.executable, "-m", "tests.torch_side.cubins", function, str(capability))
    return json.loads(run(*command, without=["TRITON_INTERPRET"]))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_case_compiles_with_wide_stores(capability):
    report = cubins("report", capability)
    assert all(report[name][0] > 0 for name in CASES)
    for name in ("llama-3.1", "llama-adjacent", "gpt-oss", "phi-3"):
        assert report[name][1] == [128]


@pytest.mark.parametrize("capability", [80, 90])
def test_tables_compile(capability):
    assert [size > 0 for size in cubins("table_kernels", capability)] == [True] * 14


def test_the_fused_kernels_compile_once_for_all_lengths():
    found = cubins("fused_kernels", 90)
    mhc = {"mhc_mappings", "mhc_project", "mhc_project_backward", "mhc_streams", "rope_column_sums"}
    assert (set(found.pop("hyper_connect")), set(found.pop("mhc in steps"))) == (mhc, mhc | {"mhc_sinkhorn"})
    assert found == {
        "norm": ["rope_column_sums", "rope_rms_norm", "rope_rms_norm"],
        "split": ["rope_split_kv"] * 2,
        "project": ["rope_project_q", "rope_rotate"],
        "project quantised": ["rope_project_q", "rope_rotate"],
        "quantize": ["mxfp8_quantize"],
    }


def test_the_lanes_of_a_sum_agree_to_the_last_bit():
    found = cubins("fused_lane_sums", 90)
    assert {"rope_rms_norm", "mhc_mappings", "mhc_project", "mhc_sinkhorn", "mhc_streams"} <= set(found)
    assert not any(found.values()), found


def test_the_largest_blocks_fit_the_gpus_with_least_shared_memory():
    assert 0 < cubins("most_shared_memory", 86) <= 99 * 1024


def test_every_kernel_compiles_while_a_hook_watches():
    assert set(cubins("kernels_seen_by_a_hook", 90)) == sanitize.kernels_in_source("torch")


def test_new_lengths_compile_nothing():
    """Heads that lie outside their tokens have a kernel of their own."""
    assert cubins("kernels_for_many_lengths", 90) == 2


@pytest.mark.parametrize("capability", [80, 90])
def test_the_positions_kernel_compiles(capability):
    assert [size > 0 for size in cubins("positions_kernels", capability)] == [True] * 9
