import argparse
import contextlib
import importlib
import json
import os
import re
import sys
from unittest import mock

import numpy as np
import pytest

from shared_specs import reference
from shared_specs._backends import Obstacle
from shared_specs._testing import check, report, trial
from shared_specs._testing.operations import OPERATIONS
from tests.commands import planted
from tests.machine import GPU, ROOT, run

frameworks = pytest.mark.parametrize(
    "name", [pytest.param("torch", marks=pytest.mark.torch), pytest.param("jax", marks=pytest.mark.jax)]
)


@pytest.fixture
def framework(name):
    """It changes its compiler's settings, which other tests must not inherit."""
    with mock.patch.dict(os.environ), mock.patch("jax.config.update") if name == "jax" else contextlib.nullcontext():
        return importlib.import_module(f"{name}_rope._commands.checking").framework()


def _check(make_framework, *arguments):
    parser = argparse.ArgumentParser()
    check.add_command(parser.add_subparsers(), ("auto", "triton"))
    return check.run(make_framework, parser.parse_args(["check", "--jobs=1", *arguments]))


def _found(capsys):
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_every_public_operation_is_called():
    def functions(module):
        return [name for name in module.__all__ if name.islower() and callable(getattr(module, name))]

    modules = reference, reference.cache, reference.mhc, reference.mla, reference.mxfp8, reference.qkv
    wanted = {f"{module.__name__}.{name}".split("reference.")[1] for module in modules for name in functions(module)}
    package = mock.MagicMock()
    package.mhc.enter.return_value = package.mhc.advance.return_value = None, None
    for operation in OPERATIONS.values():
        operation.run(package, *[None] * (len(operation.variables) + len(operation.constants)))
    assert {name for name, *_ in package.method_calls} == wanted


@pytest.mark.exhaustive
@frameworks
def test_the_whole_command(name):
    found = json.loads(run(sys.executable, "-m", f"{name}_rope", "check", "--json", "--full", "--jobs=2"))
    assert found["ok"]
    assert [row["operation"] for row in found["operations"]] == list(OPERATIONS)
    for row in found["operations"]:
        operation = OPERATIONS[row["operation"]]
        assert {"eager", "compiled"} <= row["results"].keys()
        assert ({"eager", "compiled"} <= row["gradients"].keys()) == bool(operation.variables)
        assert (row["time_over_copy"] is not None) == (GPU and operation.has_backend)


@frameworks
def test_the_table(framework, name, capsys):
    assert _check(lambda: framework, "--only=apply_angles") == 0
    table, progress = capsys.readouterr()
    assert "[1/1] apply_angles: ok" in progress
    assert f"{name} {importlib.import_module(name).__version__}" in table
    backend = {"torch": "triton", "jax": "pallas"}[name] if GPU else framework.portable
    assert re.search(rf"^apply_angles +{backend} .* 3.0e-06 .* 1.0e-02 .* ok$", table, re.M)
    assert ("the kernel needs an NVIDIA GPU" in table) != GPU


@frameworks
@pytest.mark.parametrize(
    ("defect", "verdict", "problem"),
    [
        pytest.param("wrong", "WRONG", "the results are off by", marks=pytest.mark.slow),
        pytest.param("broken", "FAILED", "this kernel does not compile", marks=pytest.mark.exhaustive),
    ],
)
def test_a_planted_kernel_fails_its_row(name, defect, verdict, problem):
    table = run(sys.executable, "-m", "tests.commands.planted", name, defect, "--only=apply_angles")
    assert re.search(rf"^apply_angles .* {verdict}$", table, re.M)
    assert re.search(rf"^apply_angles, \w+: .*{problem}", table, re.M)
    assert table.endswith("Wrong or failed: 1 of 1.\nexit status 1\n")


@pytest.mark.torch
@pytest.mark.parametrize("name", ["torch"])
class TestOnTheTritonKernel:
    @pytest.mark.exhaustive
    def test_a_wrong_backward_pass_alone(self, framework, capsys, monkeypatch):
        from torch_rope._ops.mla_kv.op import SplitKv

        def backward(op, back, right=SplitKv.backward):
            found = right(op, back)
            return found | {"k_rope": found["k_rope"] * 1.05}

        monkeypatch.setattr(SplitKv, "backward", backward)
        with mock.patch("torch_rope._runtime.compat.is_watched", return_value=True):  # It keeps no planted route.
            assert _check(lambda: framework, "--only=split_kv", "--backend=triton", "--json") == 1
        (row,) = _found(capsys)["operations"]
        assert row["results"]["eager"] <= row["results"]["bound"]
        assert (row["verdict"], row["gradients"]["eager"] > row["gradients"]["bound"]) == ("WRONG", True)

    def test_one_failure_spares_the_other_rows(self, framework, capsys):
        from torch_rope._runtime.launch import Launch

        with mock.patch.object(Launch, "__call__", side_effect=RuntimeError("no\nPTX")):
            assert _check(lambda: framework, "--only=on", "--backend=triton", "--json") == 1
        rows = {row["operation"]: (row["verdict"], row["problems"]) for row in _found(capsys)["operations"]}
        assert rows["mhc.hyper_connect"] == ("FAILED", ["eager: RuntimeError: no PTX"])
        assert rows["make_positions"] == ("ok", [])

    def test_an_obstacle_is_the_reason_for_the_portable_backend(self, framework, capsys):
        from torch_rope._runtime import backends

        old = Obstacle("the kernel needs compute capability 9.0 or later")
        with mock.patch.object(backends, "capability_obstacle", return_value=old):
            assert _check(lambda: framework, "--only=mxfp8.quantize", "--backend=triton", "--json") == 0
        (row,) = _found(capsys)["operations"]
        assert (row["backend"], row["reason"]) == ("torch", old.reason)

    def test_nan_is_wrong_and_leaves_the_json_valid(self, framework, capsys):
        spoilt = framework._replace(numpy=lambda tensor: framework.numpy(tensor) * np.nan)
        assert _check(lambda: spoilt, "--only=apply_angles", "--json") == 1
        found = _found(capsys)
        assert (found["ok"], found["operations"][0]["verdict"]) == (False, "WRONG")

    @pytest.mark.parametrize("option", ["--only=nothing", "--jobs=0"])
    def test_a_bad_option_gets_one_line(self, framework, capsys, option):
        assert _check(lambda: framework, option) == 2
        out, error = capsys.readouterr()
        assert (out, error.count("\n"), error.startswith(f"error: {option.split('=')[0]}")) == ("", 1, True)


@pytest.mark.jax
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["jax"])
def test_a_process_that_dies_costs_one_row(framework, capsys):
    assert _check(planted.crashing_framework, "--only=apply", "--jobs=2", "--json") == 1
    verdicts = {row["operation"]: row["verdict"] for row in _found(capsys)["operations"]}
    assert verdicts.pop("apply in float32") == "FAILED"
    assert list(verdicts.values()) == ["ok"] * 4


@pytest.mark.exhaustive
@frameworks
@pytest.mark.parametrize("operation", ["cache.shift", "qkv.join", "mxfp8.quantize"])
def test_repeated_tokens_give_the_reference_and_a_time(framework, operation, monkeypatch):
    monkeypatch.setattr(trial, "TIMED_BYTES", 2**21 if GPU else 2**19)
    error, time = trial.Trial(framework, OPERATIONS[operation]).at_scale(mock.MagicMock())
    assert error <= OPERATIONS[operation].bound
    assert 0 < time < np.inf


def test_what_has_run_on_a_gpu():
    pins = dict(re.findall(r"^(torch|triton|jax)==([\d.]+)", (ROOT / ".ci/tested.txt").read_text(), re.M))
    assert pins.keys() == report.VERSIONS.keys()
    assert report.untested("NVIDIA H100 80GB HBM3", pins) == []
    assert report.untested("NVIDIA H200", {"torch": "2.11.0+cu130", "triton": "3.9.0"}) == []
    others = {"triton": "3.60.0", "jax": "0.11.20"}
    assert report.untested("NVIDIA GH200 480GB", others) == ["NVIDIA GH200 480GB", "triton 3.60.0", "jax 0.11.20"]
