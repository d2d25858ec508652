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
from tests.stored import attention, contents


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, given):
        return self.function(torch_rope, "triton", given)


def with_overwrite(on, backend, given):
    overwritten = on.apply(given["q"] * 2, contents.MLA, given["positions"], backend=backend, inplace=True)
    return [*contents.every_operation(on, backend, given), overwritten]


def gradients(part):
    """Their graph holds the backward steps."""

    def find(given):
        variables = [each for each in given.values() if each.requires_grad]
        outs = part.every_operation(torch_rope, "triton", given)
        return list(torch.autograd.grad(outs, variables, [out.detach() for out in outs]))

    return make_fx(find)(tensors(part))


def tensors(part, trains=True):
    given = {name: torch.tensor(value) for name, value in part.inputs().items()}
    for name, each in given.items():
        each.requires_grad_(trains and each.is_floating_point() and name not in part.CONSTANTS)
    return given


def save_program(module, given, path):
    """Compressed, and without the stack traces, which name the writer's own folders."""
    program = torch.export.export(module, (given,))
    for node in program.graph.nodes:
        node.meta = {"val": node.meta.get("val")}
    torch.export.save(program, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return module(given)


def write_torch_programs(folder):
    programs = {
        "forward": (Program(with_overwrite), tensors(contents)),
        "backward": (gradients(contents), tensors(contents)),
        "attention_forward": (Program(attention.every_operation), tensors(attention)),
        "attention_backward": (gradients(attention), tensors(attention)),
        "attention_writes": (Program(attention.every_write), tensors(attention, trains=False)),
    }
    return {f"torch {name}": save_program(*each, folder / f"{name}.pt2") for name, each in programs.items()}


def write_torch_modules(folder):
    given = tensors(contents)
    modules = {
        "rotary": torch_rope.nn.RotaryEmbedding(contents.MLA, layout="bshd", backend="torch"),
        "mhc": torch_rope.nn.HyperConnection(torch.nn.Linear(8, 8), 2, 8, contents.MHC),
    }
    torch.save(modules | {"mxfp8": torch_rope.mxfp8.quantize(given["k"].detach(), "both")}, folder / "modules.pt")
    torch.save(torch.nn.ModuleDict(modules).state_dict(), folder / "state_dict.pt")
    return {"torch modules": [modules["rotary"](given["q"], given["positions"]), modules["mhc"](given["streams"])]}


def write_torch_values(folder):
    given, module = tensors(attention, trains=False), attention.projection(torch_rope.nn)
    held = attention.values(torch_rope, given)
    torch.save(held | {"projection": module}, folder / "attention_values.pt")
    torch.save(module.state_dict(), folder / "attention_state_dict.pt")
    return {
        "torch attention_values": attention.with_values(torch_rope, held, given),
        "torch attention_projection": module(given["packed"][..., :16], given["positions"]),
    }


def state_of(module):
    return jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(module)))


def write_jax_modules(folder):
    given = contents.inputs()
    modules = {
        "rotary": jax_rope.nnx.RotaryEmbedding(contents.MLA, backend="xla"),
        "mhc": jax_rope.nnx.HyperConnection(abs, 2, 8, contents.MHC, rngs=nnx.Rngs(0)),
    }
    stored = modules | {"state": state_of(modules["mhc"]), "mxfp8": jax_rope.mxfp8.quantize(given["k"], "both")}
    (folder / "nnx.pickle").write_bytes(pickle.dumps(stored))
    return {"jax modules": [modules["rotary"](given["q"], given["positions"]), modules["mhc"](given["streams"])]}


def write_jax_values(folder):
    given, module = jax.device_put(attention.inputs()), attention.projection(jax_rope.nnx, rngs=nnx.Rngs(0))
    held = attention.values(jax_rope, given)
    stored = held | {"projection": module, "state": state_of(module)}
    (folder / "attention_values.pickle").write_bytes(pickle.dumps(stored))
    return {
        "jax attention_values": attention.with_values(jax_rope, held, given),
        "jax attention_projection": module(given["packed"][..., :16], given["positions"]),
    }


def write_jax_programs(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")

    def save(name, part, *steps):
        function = jax.jit(lambda given: [out for step in steps for out in step(jax_rope, "auto", given)])
        exported = jax.export.export(function, platforms=("cpu", "cuda"))(part.inputs())
        (folder / f"{name}.jax.gz").write_bytes(gzip.compress(exported.serialize(), mtime=0))
        return {f"jax {name}": function(part.inputs())}

    first = save("export", contents, contents.every_operation)
    return first | save("attention_export", attention, attention.every_operation, attention.every_write)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    (folder / "specs.pickle").write_bytes(pickle.dumps(contents.VALUES))
    for package in (torch_rope, jax_rope):
        (folder / f"{package.__name__}.pickle").write_bytes(pickle.dumps(contents.functions(package)))
        (folder / f"attention_{package.__name__}.pickle").write_bytes(pickle.dumps(attention.functions(package)))
    arrays = {}
    torch_writers = write_torch_modules, write_torch_values, write_torch_programs
    for write in (*torch_writers, write_jax_modules, write_jax_values, write_jax_programs):
        for name, outs in write(folder).items():
            arrays |= {f"{name} {at}": out.detach() if "torch" in name else out for at, out in enumerate(outs)}
    np.savez_compressed(folder / "results.npz", **arrays)
