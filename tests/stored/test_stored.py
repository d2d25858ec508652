"""Files that earlier releases wrote still open, and give the results that they gave then."""

import gzip
import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from shared_specs import reference
from tests.machine import DEVICE, run
from tests.stored import contents

FOLDERS = sorted(Path(__file__).parent.glob("v*"))
PACKAGES = [pytest.param(f"{name}_rope", marks=getattr(pytest.mark, name)) for name in ("torch", "jax")]
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def assert_as_stored(outs, folder, name):
    """A GPU rounds differently from the CPU that wrote them, and may take the other of two MXFP8 codes."""
    with np.load(folder / "results.npz") as results:
        wanted = [results[key] for key in results if key.startswith(name)]
    for out, want in zip(outs, wanted, strict=True):
        out = np.asarray(out.detach().cpu() if hasattr(out, "detach") else out)
        assert (out.shape, out.dtype) == (want.shape, want.dtype)
        tolerance = 1e-4 if want.dtype == np.float32 else 1e-2
        assert np.linalg.norm(out.astype(float) - want) <= tolerance * np.linalg.norm(want.astype(float))


def tensors(part=contents):
    import torch

    return {name: torch.tensor(value, device=DEVICE) for name, value in part.inputs().items()}


def test_specs(folder):
    stored = pickle.loads((folder / "specs.pickle").read_bytes())
    assert stored == contents.VALUES
    assert stored["long"].at_length(20).inv_freq.tolist() == pytest.approx([1 / 2, 0.01 / 3])
    given = contents.inputs()
    with np.load(folder / "results.npz") as results:
        rotated = reference.apply(given["q"], stored["yarn"], given["positions"])
        np.testing.assert_allclose(rotated, results["torch forward 0"], atol=1e-5)


@pytest.mark.parametrize("package", PACKAGES)
def test_functions(folder, package):
    path = folder / f"{package}.pickle"
    assert pickle.loads(path.read_bytes()) == contents.functions(importlib.import_module(package))
    before_any_import = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0].__name__)"
    assert run(sys.executable, "-c", before_any_import, str(path)).split() == ["apply"]


@pytest.mark.torch
def test_torch_modules_and_their_state_dict(folder):
    import torch

    import torch_rope

    given, stored = tensors(), torch.load(folder / "modules.pt", map_location=DEVICE, weights_only=False)
    rebuilt = torch.nn.ModuleDict(
        {
            "rotary": torch_rope.nn.RotaryEmbedding(contents.MLA),
            "mhc": torch_rope.nn.HyperConnection(torch.nn.Linear(8, 8), 2, 8, contents.MHC),
        }
    ).to(DEVICE)
    rebuilt.load_state_dict(torch.load(folder / "state_dict.pt"))
    for modules in (stored, rebuilt):
        outs = modules["rotary"](given["q"], given["positions"]), modules["mhc"](given["streams"])
        assert_as_stored(outs, folder, "torch modules")
    wanted = torch_rope.mxfp8.quantize(given["k"], "both")
    assert all(
        torch.equal(stored["mxfp8"].dequantize(way), wanted.dequantize(way)) for way in ("rowwise", "columnwise")
    )


def program(path):
    import torch
    from torch.export.passes import move_to_device_pass

    import torch_rope  # noqa: F401  It registers the operators.

    return move_to_device_pass(torch.export.load(path), DEVICE).module()


@pytest.mark.torch
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_torch_programs(folder, name):
    assert_as_stored(program(folder / f"{name}.pt2")(tensors()), folder, f"torch {name}")


def assert_trains(forward, part, folder, name):
    import torch

    given = tensors(part)
    floats = [each for key, each in given.items() if each.is_floating_point() and key not in part.CONSTANTS]
    variables = [each.requires_grad_() for each in floats]
    outs = forward(given)
    assert_as_stored(torch.autograd.grad(outs, variables, [out.detach() for out in outs]), folder, name)


@pytest.mark.torch
def test_a_torch_program_still_trains(folder):
    forward = program(folder / "forward.pt2")
    assert_trains(lambda given: forward(given)[:-1], contents, folder, "torch backward")


@pytest.mark.jax
@pytest.mark.flax
def test_nnx_modules_and_their_state(folder):
    from flax import nnx

    import jax_rope

    given, stored = contents.inputs(), pickle.loads((folder / "nnx.pickle").read_bytes())
    rebuilt = jax_rope.nnx.HyperConnection(abs, 2, 8, contents.MHC, rngs=nnx.Rngs(1))
    nnx.update(rebuilt, stored["state"])
    for mhc in (stored["mhc"], rebuilt):
        outs = stored["rotary"](given["q"], given["positions"]), mhc(given["streams"])
        assert_as_stored(outs, folder, "jax modules")
    wanted = jax_rope.mxfp8.quantize(given["k"], "both")
    np.testing.assert_array_equal(stored["mxfp8"].dequantize("columnwise"), wanted.dequantize("columnwise"))


def jax_program(path):
    import jax

    return jax.jit(jax.export.deserialize(bytearray(gzip.decompress(path.read_bytes()))).call)


@pytest.mark.jax
@pytest.mark.mosaic
def test_jax_export(folder):
    assert_as_stored(jax_program(folder / "export.jax.gz")(contents.inputs()), folder, "jax export")
