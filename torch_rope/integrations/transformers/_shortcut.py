"""Takes a repeated call of a replaced function straight to its launch.

In eager decoding, matching a call with its recipe would take as long as the operations that the kernel saves.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from shared_specs._ops import tables as table_rules
from torch_rope._runtime import repeats as _repeats


def signature(name: str, args: Sequence[Any], kwargs: dict[str, Any], backend: str) -> Hashable:
    """All that a call's launch depends on, or None. `name` stands for the function."""
    tensors, others = [], [*kwargs]
    for at, value in enumerate((*args, *kwargs.values())):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif value is None or type(value) in (int, bool):
            others.append(f"{at}={value}")
        else:
            return None
    found = _repeats.signature(tensors, (), name, "", backend)
    return found and (found, *others)


def remember(
    call: Hashable,
    places: dict[int, torch.Tensor],
    operands: tuple[Any, ...],
    options: dict[str, Any],
    backend: str,
    finish: Callable[[Sequence[torch.Tensor]], Any],
) -> None:
    """`places` holds the members, cos and sin by their place in the call, and `operands` what they became.

    A launcher takes only addresses, so it can have the former wherever the latter are views that start with them.
    """
    xs, cos, sin = operands
    if [each.data_ptr() for each in (*xs, cos, sin)] != [each.data_ptr() for each in places.values()]:
        return
    form = (options["pairing"], options["placement"], 1.0, None, options["inverse"])
    key, _ = table_rules.rotation_key(2, options["rotary_dim"], *form)
    launcher = _repeats.recall(_repeats.signature(xs, (cos, sin), key, options["layout"], backend))
    if launcher is None:
        return
    *members, at_cos, at_sin = places

    def repeat(*values: Any) -> Any:
        return finish(
            _repeats.launch(launcher, tuple([values[at] for at in members]), (values[at_cos], values[at_sin]))
        )

    _repeats.remember(call, repeat)
