"""Writes what users can store, with its results: `python -m tests.stored.write NEW_FOLDER`, on a CPU.

Each folder is the work of one release, and is never written again.
"""

import gzip
import io
import os
import pickle
import sys
import zipfile
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import jax
import numpy as np
import torch
from flax import nnx
from torch.fx.experimental.proxy_tensor import make_fx

import jax_rope
import torch_rope
from tests.stored import contents


class Forward(torch.nn.Module):
    def forward(self, given):
        positions = given["positions"]
        overwritten = torch_rope.apply(given["q"] * 2, contents.MLA, positions, backend="triton", inplace=True)
        return [*contents.every_operation(torch_rope, "triton", given), overwritten]


def gradients(given):
    """Their graph holds the backward steps."""
    variables = [each for each in given.values() if each.requires_grad]
    outs = contents.every_operation(torch_rope, "triton", given)
    return list(torch.autograd.grad(outs, variables, [out.detach() for out in outs]))


def tensors():
    given = {name: torch.tensor(value) for name, value in contents.inputs().items()}
    return {name: each.requires_grad_(each.is_floating_point() and name != "table") for name, each in given.items()}


def save_program(module, path):
    """Compressed, and without the stack traces, which name the writer's own folders."""
    program = torch.export.export(module, (tensors(),))
    for node in program.graph.nodes:
        node.meta = {"val": node.meta.get("val")}
    torch.export.save(program, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return [out.detach().numpy() for out in module(tensors())]


def write_torch(folder):
    given = tensors()
    modules = {
        "rotary": torch_rope.nn.RotaryEmbedding(contents.MLA, layout="bshd", backend="torch"),
        "mhc": torch_rope.nn.HyperConnection(torch.nn.Linear(8, 8), 2, 8, contents.MHC),
    }
    torch.save(modules | {"mxfp8": torch_rope.mxfp8.quantize(given["k"].detach(), "both")}, folder / "modules.pt")
    torch.save(torch.nn.ModuleDict(modules).state_dict(), folder / "state_dict.pt")
    outs = modules["rotary"](given["q"], given["positions"]), modules["mhc"](given["streams"])
    return {
        "torch modules": [out.detach().numpy() for out in outs],
        "torch forward": save_program(Forward(), folder / "forward.pt2"),
        "torch backward": save_program(make_fx(gradients)(given), folder / "backward.pt2"),
    }


def write_jax(folder):
    given, rngs = contents.inputs(), nnx.Rngs(0)
    modules = {
        "rotary": jax_rope.nnx.RotaryEmbedding(contents.MLA, backend="xla"),
        "mhc": jax_rope.nnx.HyperConnection(abs, 2, 8, contents.MHC, rngs=rngs),
    }
    state = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(modules["mhc"])))
    stored = modules | {"state": state, "mxfp8": jax_rope.mxfp8.quantize(given["k"], "both")}
    (folder / "nnx.pickle").write_bytes(pickle.dumps(stored))

    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    function = jax.jit(lambda given: contents.every_operation(jax_rope, "auto", given))
    exported = jax.export.export(function, platforms=("cpu", "cuda"))(given)
    (folder / "export.jax.gz").write_bytes(gzip.compress(exported.serialize(), mtime=0))
    outs = modules["rotary"](given["q"], given["positions"]), modules["mhc"](given["streams"])
    return {"jax modules": outs, "jax export": function(given)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    (folder / "specs.pickle").write_bytes(pickle.dumps(contents.VALUES))
    for package in (torch_rope, jax_rope):
        (folder / f"{package.__name__}.pickle").write_bytes(pickle.dumps(contents.functions(package)))
    results = write_torch(folder) | write_jax(folder)
    arrays = {f"{name} {index}": out for name, outs in results.items() for index, out in enumerate(outs)}
    np.savez_compressed(folder / "results.npz", **arrays)
