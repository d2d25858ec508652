import importlib.metadata
import importlib.util
import itertools
import os
import sys
from pathlib import Path

import pytest

from tests import covering, interpreter
from tests.machine import GPU, ROOT

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Inductor's autograd cache knows a call by its operator alone, so it would answer for code that has since changed.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Scalar C++ compiles several times faster.
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.backends")

_EXTRAS = {
    "megatron": "megatron-core",
    "maxtext": "maxtext",
    "diffusers": "diffusers, with peft, accelerate and torchao",
    "torchtitan": "torchtitan",
    "peers": "the libraries of docs/migration.md, and Liger's mHC",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "download": "a model from the Hugging Face Hub",
}
# The folders and files that cannot be imported without a framework.
_BOTH = ("test_bridge.py", "test_docs.py", "test_examples.py", "test_mhc_peers.py", "test_parity.py")
_NEEDS = {
    "torch": (
        "torch_side",
        "diffusers",
        "transformers",
        "megatron",
        "plugins",
        "test_migration.py",
        "test_model_table.py",
        "test_in_torch.py",
        *_BOTH,
    ),
    "jax": ("jax_side", "maxtext", "test_in_jax.py", *_BOTH),
}
_MAPPINGS = Path("/proc/self/maps")
_finished = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--only", choices=["jax", "torch"], help="test with one framework, if the other is not installed")
    parser.addoption("--all", action="store_true", help="run every case of every test, and not a covering choice")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow, which --all does too")
    for name, what in _EXTRAS.items():
        parser.addoption(f"--{name}", action="store_true", help=f"also test against {what}")


def pytest_configure(config):
    if not GPU and not config.getoption("all"):  # JAX's tests spend a quarter of their time in LLVM's optimiser.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    if config.getoption("vllm"):  # It saves compiled code by way of this cache, in a new folder for each test.
        del os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"]
    if not GPU and config.getoption("only") != "jax" and importlib.util.find_spec("triton"):
        interpreter.hasten()


def _absent_framework(config):
    return {"jax": "torch", "torch": "jax"}.get(config.getoption("only"))


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "torchtitan" and not config.getoption("torchtitan"):
        return True
    return collection_path.name in _NEEDS.get(_absent_framework(config), ()) or None


def pytest_collection_modifyitems(config, items):
    """Leaves out what this machine cannot run, so that nothing is ever skipped."""
    unwanted = {_absent_framework(config)}
    if not GPU:
        unwanted.add("gpu")
    unwanted |= {name for name in _EXTRAS if not config.getoption(name)}
    if "jax" in unwanted or [int(part) for part in importlib.metadata.version("jax").split(".")[:3]] < [0, 11, 2]:
        unwanted.add("mosaic")
    if not hasattr(sys.modules.get("torch.jit"), "trace"):
        unwanted.add("jit_trace")
    if not config.getoption("all"):
        unwanted |= {"exhaustive"} if config.getoption("slow") else {"exhaustive", "slow"}
    left_out = {item for item in items if unwanted & {mark.name for mark in item.iter_markers()}}
    if not config.getoption("all"):
        left_out |= set(covering.left_out([item for item in items if item not in left_out]))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_logfinish():
    """JAX keeps each program that it has compiled for the CPU mapped, and Linux allows a process 65,530 mappings."""
    is_due = next(_finished) % 20 == 0 and "jax" in sys.modules and _MAPPINGS.exists()
    if is_due and _MAPPINGS.read_bytes().count(b"\n") > 35_000:
        sys.modules["jax"].clear_caches()
