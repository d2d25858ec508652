"""torch's side of the `check` command."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

import torch_rope
from shared_specs._testing.trial import Framework
from torch_rope._commands import steps
from torch_rope._runtime import backends


def framework() -> Framework:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The processes that follow need no pools of their own.
    has_gpu = torch.cuda.is_available()
    versions = {"torch": str(torch.__version__)}
    if importlib.util.find_spec("triton"):
        versions["triton"] = importlib.import_module("triton").__version__
    compiler = "inductor" if has_gpu else "aot_eager"  # On a CPU, Inductor would need a C++ compiler, and minutes.

    def array(values: Any, dtype: str) -> torch.Tensor:
        return torch.tensor(values).to(getattr(torch, dtype)).to("cuda" if has_gpu else "cpu")

    def both_ways(call: Callable[..., Any], arrays: list[Any], count: int, grads: list[Any], compiled: bool) -> Any:
        run = steps.compiled_apart(call, backend=compiler, fullgraph=True) if compiled else call
        variables = [each.requires_grad_() for each in arrays[:count]]
        outs = run(*arrays)
        return outs, torch.autograd.grad(outs, variables, grads) if count else ()

    return Framework(
        package=torch_rope,
        xp=torch,
        portable=backends.PORTABLE,
        gpu=torch.cuda.get_device_name() if has_gpu else None,
        versions=versions,
        compiler=f"torch.compile, with its {compiler!r} backend",
        dearer="compiled",
        array=array,
        numpy=lambda tensor: tensor.detach().cpu().double().numpy(),
        both_ways=both_ways,
        for_timing=lambda call, _: call,
        finish=steps.finish,
    )
