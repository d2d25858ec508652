"""The files that releases store from format version 2 on."""

import importlib
import pickle

import pytest

from tests.machine import DEVICE
from tests.stored import attention
from tests.stored.test_stored import FOLDERS, PACKAGES, assert_as_stored, assert_trains, jax_program, program, tensors

pytestmark = pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)


@pytest.mark.parametrize("package", PACKAGES)
def test_functions(folder, package):
    stored = pickle.loads((folder / f"attention_{package}.pickle").read_bytes())
    assert stored == attention.functions(importlib.import_module(package))


def assert_values(package, stored, rebuilt, given, folder):
    """`rebuilt` is a new module with the stored one's state."""
    framework = package.__name__.removesuffix("_rope")
    assert_as_stored(attention.with_values(package, stored, given), folder, f"{framework} attention_values")
    for module in (stored["projection"], rebuilt):
        outs = module(given["packed"][..., :16], given["positions"])
        assert_as_stored(outs, folder, f"{framework} attention_projection")
    fresh = attention.values(package, given)
    for name in ("mxfp8", "blocked"):
        assert stored[name].rowwise_scales.dtype == fresh[name].rowwise_scales.dtype
        assert stored[name].columnwise_scales.dtype == fresh[name].columnwise_scales.dtype


@pytest.mark.torch
def test_torch_values_and_modules(folder):
    import torch

    import torch_rope

    stored = torch.load(folder / "attention_values.pt", map_location=DEVICE, weights_only=False)
    rebuilt = attention.projection(torch_rope.nn, device=DEVICE)
    rebuilt.load_state_dict(torch.load(folder / "attention_state_dict.pt"))
    assert_values(torch_rope, stored, rebuilt, tensors(attention), folder)


@pytest.mark.torch
@pytest.mark.parametrize("name", ["attention_forward", "attention_backward", "attention_writes"])
def test_torch_programs(folder, name):
    assert_as_stored(program(folder / f"{name}.pt2")(tensors(attention)), folder, f"torch {name}")


@pytest.mark.torch
def test_a_torch_program_still_trains(folder):
    assert_trains(program(folder / "attention_forward.pt2"), attention, folder, "torch attention_backward")


@pytest.mark.jax
@pytest.mark.flax
def test_jax_values_and_modules(folder):
    import jax
    from flax import nnx

    import jax_rope

    stored = pickle.loads((folder / "attention_values.pickle").read_bytes())
    rebuilt = attention.projection(jax_rope.nnx, rngs=nnx.Rngs(1))
    nnx.update(rebuilt, stored["state"])
    with jax.default_matmul_precision("highest"):
        assert_values(jax_rope, stored, rebuilt, jax.device_put(attention.inputs()), folder)


@pytest.mark.jax
@pytest.mark.mosaic
def test_jax_export(folder):
    outs = jax_program(folder / "attention_export.jax.gz")(attention.inputs())
    assert_as_stored(outs, folder, "jax attention_export")
