"""The verdicts of `benchmarks.engines`. The engines themselves need a GPU."""

import pytest

from benchmarks.engines import report
from benchmarks.engines.probe import summarise

pytestmark = pytest.mark.torch


def _kernel(name, start, duration):
    return {"name": name, "ts": start, "dur": duration}


@pytest.mark.parametrize(
    ("plugin", "control", "is_wrong"),
    [(0.01, 0.5, False), (0.3, 0.5, True), (0, 0, True), (float("nan"), 0.5, True)],
    ids=["close", "far", "a control that changes nothing", "no number"],
)
def test_log_probabilities_are_judged_by_the_control(plugin, control, is_wrong):
    assert len([*report.faults("differences", "tiny", {"plugin": plugin, report.CONTROL: control})]) == is_wrong


def test_the_kernel_must_run_with_the_plugin_and_only_there():
    ours, theirs = (summarise([_kernel(name, 0, 2)]) for name in (report.KERNEL, "store"))
    assert not [*report.faults("kernels", "tiny", {"stock": theirs, "plugin": ours})]
    stock, plugin = report.faults("kernels", "tiny", {"stock": ours, "plugin": theirs})
    assert "stock ran" in stock
    assert "plugin did not run" in plugin


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    found = summarise([_kernel("b", 20, 1), _kernel("a", 0, 10), _kernel("b", 2, 3), _kernel("a", 8, 4)])
    assert found == {"busy": 13, "launches": {"a": 2, "b": 2}, "microseconds": {"a": 14, "b": 4}}


def test_drift_cancels_within_a_round():
    row = {"stock": [1, 2, 4], "plugin": [0.9, 1.8, 3.6]}
    assert report.line("wall", "tiny", row).endswith("plugin 0.900 (0.900 to 0.900)")
