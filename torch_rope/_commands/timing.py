"""The `time` command: what the patch saves on a few layers of the user's model."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shared_specs._testing.report import one_line
from shared_specs._testing.timing import Timing, wall_times
from torch_rope._commands import configs, diffusion, language, steps
from torch_rope.integrations import diffusers, transformers

_ROUNDS = 15
_TRAINING, _DECODING = (4, 2048), (16, 512)  # sequences, and the tokens in each


class Subject(NamedTuple):
    model: Any
    patch: Callable[[Any], Any]
    step: Callable[..., steps.Step]  # of the model or its twin, and `compiled`
    task: str
    burst: int  # steps to a round


def add_command(commands: Any) -> None:
    about = "Times a few layers of a transformers or diffusers model, with random weights, stock and patched."
    parser = commands.add_parser("time", help=about, description=about)
    parser.add_argument("model", help="a name on the Hugging Face Hub, a folder, or a config.json")
    parser.add_argument("--train", action="store_true", help="time a training step, and not one of inference")


def _device() -> str:
    if not torch.cuda.is_available():
        raise ValueError("time needs an NVIDIA GPU, and torch finds none")
    return "cuda"


def _subject(values: dict[str, Any], train: bool) -> Subject:
    if "_class_name" in values:
        model, inputs = diffusion.build(diffusion.shortened(values), _device())
        task = f"{'training' if train else 'denoising'} one sample"
        return Subject(model, diffusers.patch, functools.partial(diffusion.step, inputs=inputs, train=train), task, 2)
    config = language.shortened(values)
    model, (batch, length) = language.build(config, _device()), _TRAINING if train else _DECODING
    tokens = language.random_tokens(batch, length, _device())
    task = (
        f"{config.num_hidden_layers} layers, {'training on' if train else 'decoding after'} {batch} x {length} tokens"
    )
    if train:
        return Subject(model, transformers.patch, functools.partial(language.training, tokens=tokens), task, 2)
    return Subject(model, transformers.patch, functools.partial(language.decoding, prompt=tokens), task, 20)


def outcome(stock: Timing, patched: Timing) -> str:
    """The spread pairs each one's first quartile with the other's third. If it includes no change, that is a tie."""
    saving = 1 - patched.median / stock.median
    least, most = 1 - patched.high / stock.low, 1 - patched.low / stock.high
    verdict = "faster" if least > 0 else "slower" if most < 0 else "a tie"
    times = f"stock {stock.median / 1e3:.2f} ms, patched {patched.median / 1e3:.2f} ms"
    return f"{times}, saving {saving:.1%} ({least:.1%} to {most:.1%}): {verdict}"


def _time(subject: Subject, train: bool) -> None:
    stock = subject.model.train(train)
    handle = subject.patch(patched := steps.twin(stock))
    print(handle.report(), end="\n\n")
    if not handle.patched:
        print("The patch changes nothing in this model, so there is nothing to time.")
        return
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{type(stock).__name__} in bfloat16, {subject.task}, on {where}", flush=True)
    for mode in ("eager", "compiled"):
        both = [subject.step(each, compiled=mode == "compiled") for each in (stock, patched)]
        print(f"{mode}: {outcome(*wall_times(both, _ROUNDS, subject.burst, finish=steps.finish))}", flush=True)


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    torch.manual_seed(0)
    try:
        _time(_subject(configs.read(options.model), options.train), options.train)
    except ModuleNotFoundError as error:
        problem = f"time needs {error.name} for this model: pip install {error.name}"
    except torch.OutOfMemoryError:
        problem = "a few layers of this model do not fit in the GPU's free memory"
    except (ValueError, OSError) as error:
        problem = " ".join(str(error).split())
    except Exception as error:  # The model's own code runs here, on a config that it may not take.
        problem = f"this model cannot be timed: {one_line(error)}"
    else:
        return 0
    print(f"error: {problem}", file=sys.stderr)
    return 2
