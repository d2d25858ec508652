"""One step of a diffusers transformer, stock and patched. The models have real widths, few blocks and random weights.

python -m benchmarks.diffusion [--models flux qwen wan] [--modes eager compiled]
"""

import argparse
from typing import Any

import torch

from benchmarks import steps, timer
from benchmarks.workload import Contender
from torch_rope.integrations.diffusers import patch

_TEXT = 512  # tokens
_Case = tuple[Any, dict[str, Any]]


def _inputs(latents: tuple[int, ...], text: tuple[int, ...]) -> dict[str, Any]:
    states = {"hidden_states": torch.randn(1, *latents), "encoder_hidden_states": torch.randn(1, *text)}
    return states | {"timestep": torch.ones(1)}


def _flux(heads: int, shrink: int) -> _Case:
    """FLUX.1 at 1024 px. As in the whole model, there are two single blocks to each double one."""
    from diffusers import FluxTransformer2DModel

    side, double = 64 // shrink, max(1, 6 // shrink)
    model = FluxTransformer2DModel(num_layers=double, num_single_layers=2 * double, num_attention_heads=heads)
    ids = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)).float()
    others = {"img_ids": ids, "txt_ids": torch.zeros(_TEXT // shrink, 3), "pooled_projections": torch.randn(1, 768)}
    return model, _inputs((side * side, 64), (_TEXT // shrink, 4096)) | others


def _qwen(heads: int, shrink: int) -> _Case:
    """Qwen-Image at 1024 px."""
    from diffusers import QwenImageTransformer2DModel

    side, layers = 64 // shrink, max(2, 12 // shrink)
    model = QwenImageTransformer2DModel(num_layers=layers, num_attention_heads=heads)
    return model, _inputs((side * side, 64), (_TEXT // shrink, 3584)) | {"img_shapes": [[(1, side, side)]]}


def _wan(heads: int, shrink: int) -> _Case:
    """Wan 2.2 5B at 12,000 tokens: 10 latent frames of 30 by 40 patches."""
    from diffusers import WanTransformer3DModel

    sizes = {"in_channels": 48, "out_channels": 48, "ffn_dim": 14336 // shrink}
    model = WanTransformer3DModel(num_layers=4, num_attention_heads=heads, **sizes)
    return model, _inputs((48, 10, 30 // shrink * 2, 40 // shrink * 2), (_TEXT // shrink, 4096))


# What builds each, and the most that its patched eager step should take, over stock.
MODELS = {"flux": (_flux, 0.80), "qwen": (_qwen, 0.87), "wan": (_wan, 0.90)}
_COMPILED_TARGET = 0.99


def step(name: str, compiled: bool = False, heads: int = 24, shrink: int = 1, device: str = "cuda") -> list[Contender]:
    """Stock and then patched, in bfloat16. `heads` and `shrink` make it small enough to test."""
    build, target = MODELS[name]
    torch.manual_seed(0)
    with torch.device(device):
        stock, inputs = build(heads, shrink)
    for weight in stock.parameters():  # The tables are buffers, and stay as they are.
        weight.data = weight.data.bfloat16()
    for key in inputs.keys() & {"hidden_states", "encoder_hidden_states", "pooled_projections"}:
        inputs[key] = inputs[key].bfloat16()
    patched = steps.twin(stock.eval())
    patch(patched, backend="triton")

    def call(model: Any) -> steps.Step:
        if compiled:
            model.compile_repeated_blocks(fullgraph=True)
        return torch.no_grad()(lambda: model(**inputs, return_dict=False)[0])

    if compiled:
        torch.compiler.reset()
    both = {"unpatched": call(stock), "patched": call(patched)}
    return steps.compared(both, _COMPILED_TARGET if compiled else target)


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
