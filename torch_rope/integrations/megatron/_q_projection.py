"""Megatron-Core's `use_fused_mla_q_uproj`, with `mla.project_q` in place of cuDNN's kernel.

Megatron leaves this path to Transformer Engine, which calls that kernel from one method. Only the method is replaced,
so the norm before it, the backward pass, and the decision whether the machine can take the path stay the engine's.
"""

import inspect
from typing import Any, NamedTuple

import torch

from shared_specs._changes import Changes
from shared_specs._stock import is_defined_as
from torch_rope import Tables, mla
from torch_rope._runtime import backends
from torch_rope.integrations._stock import Stock
from torch_rope.integrations.megatron._route import warn

OPTION = "use_fused_mla_q_uproj"
_WRAPPER = "FusedMLAQUpProjRopeQuant"
_SIGNATURES = {
    "run": ["x", "w", "cos", "sin", "s", "b"],
    "wrap_mxfp8": ["fp8_row", "scales_row", "fp8_col", "scales_col", "s", "b", "nh", "d"],
}
_HEAD, _ROTARY = 192, 64  # The method is not told the widths, since cuDNN's kernel has only these.
_UNCHECKED = "has not been run on a Blackwell GPU or with Transformer Engine's compiled extension"


class Option(NamedTuple):
    wrapper: Any  # the engine's class
    run: Any  # its method, before any patch
    skipped: Stock  # what that would run

    @property
    def name(self) -> str:
        return f"{self.wrapper.__module__}.{_WRAPPER}.run"

    def obstacle(self, backend: str, device: torch.device) -> str | None:
        """Why the engine's method runs, whatever the call."""
        if backend == "auto" and not backends.is_hopper(device):
            return "mla.project_q is made for Hopper, so backend='auto' keeps cuDNN's kernel on other GPUs"
        return self.skipped.replaced()


def find() -> tuple[Option | None, str]:
    """The option, if it can be rerouted, and what of it is left as it is."""
    from megatron.core.transformer import multi_latent_attention

    wrapper = getattr(multi_latent_attention, _WRAPPER, None)
    if wrapper is None:
        return None, f"Megatron ignores this option without Transformer Engine's {_WRAPPER}"
    for name, parameters in _SIGNATURES.items():
        method = getattr(wrapper, name, None)
        if not is_defined_as(method, ["transformer_engine.*"]):
            return None, f"{_WRAPPER}.{name} is missing, or other code has replaced it"
        if list(inspect.signature(getattr(wrapper, name)).parameters) != parameters:
            return None, f"this release's {_WRAPPER}.{name} has arguments that the patch does not know"
    return Option(wrapper, wrapper.run, Stock("functools").watch(wrapper, "_kernel")), (
        "its norm, its backward pass and any MXFP8 weights stay with Transformer Engine. "
        f"For the rest, mla.project_q {_UNCHECKED}"
    )


def reroute(option: Option, changes: Changes, backend: str) -> None:
    wrapper = option.wrapper

    def run(x: Any, w: Any, cos: torch.Tensor, sin: torch.Tensor, s: int, b: int) -> tuple[Any, Any]:
        """The query, and what the weight's gradient needs. `x`, `cos` and `sin` have `s * b` rows."""
        if option.obstacle(backend, x.device):
            return option.run(x, w, cos, sin, s, b)
        if reason := _obstacle(x, w, cos, s):
            warn(f"rope-kernels is leaving {OPTION} to Transformer Engine: {reason}")
            return option.run(x, w, cos, sin, s, b)
        warn(f"rope-kernels is running {OPTION} on mla.project_q. That {_UNCHECKED}, so compare with an unpatched run.")
        cos, sin = (table.unflatten(0, (s, b)).transpose(0, 1) for table in (cos, sin))
        tables = Tables(cos, sin, rotary_dim=_ROTARY, pairing="adjacent_to_half", placement="trailing")
        heads = len(w) // _HEAD
        # In "sbhd" a columnwise block stays within one sequence, as it does in the engine's keys and values.
        query = mla.project_q(
            x.unflatten(0, (s, b)), w, tables, heads=heads, quantize="both", layout="sbhd", backend=backend
        )
        parts = query.rowwise, query.rowwise_scales, query.columnwise, query.columnwise_scales
        return wrapper.wrap_mxfp8(*(part.view(torch.uint8) for part in parts), s, b, heads, _HEAD), x

    changes.set(wrapper, "run", staticmethod(run))


def _obstacle(x: Any, w: Any, cos: torch.Tensor, length: int) -> str | None:
    # The engine's quantised tensors are subclasses that claim a 16-bit dtype.
    if any(type(each) not in (torch.Tensor, torch.nn.Parameter) or each.dtype != torch.bfloat16 for each in (x, w)):
        return "its input and weight are not plain bfloat16 tensors"
    if cos.shape[-1] != _ROTARY or len(w) % _HEAD:
        return f"its heads are not of {_HEAD} channels, of which {_ROTARY} rotate"
    if length % 32:
        return "the engine cannot hold the scales of a sequence that is no multiple of 32"
    return None
