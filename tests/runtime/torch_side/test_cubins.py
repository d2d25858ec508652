import json
import sys

import pytest

from shared_specs._testing.cases import CASES
from tests import sanitize
from tests.covering import exhaustive
from tests.machine import SHARED_MEMORY, run

pytestmark = pytest.mark.slow
capabilities = pytest.mark.parametrize("capability", [exhaustive(80), 90])


def cubins(function, capability):
    command = (sys.executable, "-m", "tests.runtime.torch_side.cubins", function, str(capability))
    return json.loads(run(*command, without=["TRITON_INTERPRET"]))


@capabilities
def test_every_case_compiles_with_wide_stores(capability):
    widths = cubins("store_widths", capability)
    assert all(widths[name] for name in CASES)
    assert [widths[name] for name in ("llama-3.1", "llama-adjacent", "gpt-oss", "phi-3")] == [[128]] * 4


@capabilities
def test_tables_compile(capability):
    assert [size > 0 for size in cubins("table_kernels", capability)] == [True] * 14


@pytest.mark.exhaustive
def test_the_fused_kernels_compile_once_for_all_lengths():
    counts = cubins("kernels_for_a_second_length", 90)
    assert [name for name, (first, both) in counts.items() if not 0 < first == both] == []


@pytest.mark.exhaustive
def test_the_lanes_of_a_sum_agree_to_the_last_bit():
    found = cubins("fused_lane_sums", 90)
    assert {"rope_rms_norm_backward", "mhc_mappings_backward", "mhc_project", "mhc_sinkhorn", "mhc_streams"} <= set(
        found
    )
    assert not any(found.values()), found


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_on_each_gpu(capability):
    used = cubins("most_shared_memory", capability)
    missing = sanitize.kernels_in_source("torch") - set(used) - {"rope_positions"}  # It has its own test below.
    assert missing == ({"mxfp8_quantize"} if capability < 90 else set()) | (
        {"rope_project"} if capability != 90 else set()
    )
    assert max(used.values()) <= SHARED_MEMORY[capability], used


def test_every_kernel_compiles_while_a_hook_watches():
    assert set(cubins("kernels_seen_by_a_hook", 90)) == sanitize.kernels_in_source("torch")


@pytest.mark.exhaustive
def test_a_product_of_one_step_compiles_with_tables():
    assert cubins("shallow_product", 90) == ["rope_project"]


def test_new_lengths_compile_nothing():
    """Heads that lie outside their tokens have a kernel of their own."""
    assert cubins("kernels_for_many_lengths", 90) == 2


@pytest.mark.parametrize("capability", [each if each == 90 else exhaustive(each) for each in SHARED_MEMORY])
def test_the_positions_kernel_compiles(capability):
    assert [size > 0 for size in cubins("positions_kernels", capability)] == [True] * 9
