"""`rms_norm_apply`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from shared_specs import RopeSpec, Tables, _checks
from shared_specs._members import Member
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import Options
from torch_rope._ops.heads.op import Finish, Unfinished
from torch_rope._runtime import arguments, entry, sharding
from torch_rope._runtime.op import flatten
from torch_rope._runtime.repeats import repeatable

_Tensors = TypeVar("_Tensors", bound=torch.Tensor | Sequence[torch.Tensor])


@repeatable
def rms_norm_apply(
    x: _Tensors,
    weight: torch.Tensor | Sequence[torch.Tensor | None] | None,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    across_heads: bool = False,
    layout: str = "bshd",
    backend: str = "auto",
) -> _Tensors:
    """Normalises each head by its root mean square, multiplies it by `weight`, and rotates it as `apply` does.

    Args:
        weight: One `[width]` tensor of any float dtype for each member of `x`. None stands for no gain.
        spec, positions: As in `apply`, or None for no rotation.
        eps: Added to the mean square.
        zero_centered: Multiplies by `1 + weight`, as Gemma does.
        across_heads: Takes the mean over all of a token's heads, as OLMo 2 does. A weight is then `[heads * width]`.
    """
    key = rotate_rules.rotation_key(spec, False, optional=True, per_head=True)
    named = arguments.members(x)
    xs = [*named.values()]
    sources = arguments.sources(named, spec, positions, layout)
    weights = qk_norm_rules.weights_by_name(weight, len(xs))
    arguments.check_tensors(x=xs[0], **qk_norm_rules.present(weights))
    member = Member(norm=Options.checked(eps, zero_centered, across_heads), rotates=spec is not None)
    qk_norm_rules.check_weights(weights, xs, layout, across_heads)
    calls = [Unfinished(xs, [*weights.values()], sources)]
    if sharding.among(flatten(calls)):  # Each member may be split in its own way.
        calls = [Unfinished([each], [gain], sources) for each, gain in zip(xs, weights.values(), strict=True)]
    outs = [entry.run(Finish(key, layout, (member,) * len(given.x)), given, backend) for given in calls]
    return cast(_Tensors, _checks.repack(x, flatten(outs)))
