"""One step of a diffusers transformer, stock and patched. The models have real widths, few blocks and random weights.

python -m benchmarks.diffusion [--models flux qwen wan] [--modes eager compiled]
"""

import argparse
from typing import Any

import torch

from benchmarks import timer
from benchmarks.steps import compared
from benchmarks.workload import Contender
from torch_rope._commands import diffusion, steps
from torch_rope.integrations.diffusers import patch


def _flux(shrink: int) -> dict[str, Any]:
    """FLUX.1. As in the whole model, there are two single blocks to each double one."""
    double = max(1, 6 // shrink)
    return {"_class_name": "FluxTransformer2DModel", "num_layers": double, "num_single_layers": 2 * double}


def _qwen(shrink: int) -> dict[str, Any]:
    """Qwen-Image."""
    return {"_class_name": "QwenImageTransformer2DModel", "num_layers": max(2, 12 // shrink)}


def _wan(shrink: int) -> dict[str, Any]:
    """Wan 2.2 5B."""
    sizes = {"in_channels": 48, "out_channels": 48, "ffn_dim": 14336 // shrink}
    return {"_class_name": "WanTransformer3DModel", "num_layers": 4, **sizes}


# What gives the config of each, and the most that its patched eager step should take, over stock.
MODELS = {"flux": (_flux, 0.80), "qwen": (_qwen, 0.87), "wan": (_wan, 0.90)}
_COMPILED_TARGET = 0.99


def step(name: str, compiled: bool = False, heads: int = 24, shrink: int = 1, device: str = "cuda") -> list[Contender]:
    """Stock and then patched, in bfloat16. `heads` and `shrink` make it small enough to test."""
    config, target = MODELS[name]
    torch.manual_seed(0)
    stock, inputs = diffusion.build(config(shrink) | {"num_attention_heads": heads}, device, shrink)
    patched = steps.twin(stock.eval())
    patch(patched, backend="triton")
    if compiled:
        torch.compiler.reset()
    both = {"unpatched": diffusion.step(stock, inputs, compiled), "patched": diffusion.step(patched, inputs, compiled)}
    return compared(both, _COMPILED_TARGET if compiled else target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}: milliseconds for a step, as the median and the quartiles", flush=True)
    for mode in options.modes:
        for name in options.models:
            stock, patched = step(name, mode == "compiled")
            times = timer.wall_times([stock.call, patched.call], options.repeats, burst=3)
            shown = [f"{each.median / 1e3:.2f} ({each.low / 1e3:.2f} to {each.high / 1e3:.2f})" for each in times]
            ratio = f"ratio {times[1].median / times[0].median:.3f}, target {patched.target}"
            print(f"{name}, {mode}: stock {shown[0]}, patched {shown[1]}, {ratio}", flush=True)
            assert patched.check is not None
            patched.check(patched.call())


if __name__ == "__main__":
    main()
