"""`mla.split_kv`."""

from typing import Any

import torch

from shared_specs import RopeSpec, Tables
from shared_specs._ops import mla_kv as mla_kv_rules
from torch_rope._ops.mla_kv.op import SplitKv, Unsplit
from torch_rope._runtime import arguments, entry
from torch_rope._runtime.repeats import repeatable


@repeatable
def split_kv(
    kv: torch.Tensor,
    k_rope: torch.Tensor,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    v_dim: int,
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits `kv` into key and value, and appends the rotated `k_rope` to every head of the key.

    Args:
        kv: In `layout`. The last `v_dim` channels of a head are its value, and the others begin its key.
        k_rope: The same tokens and dtype, with one head of `spec.rotary_dim` channels.
        spec: With `placement="trailing"`.

    Returns:
        The key and the value, both contiguous.
    """
    arguments.check_tensors(kv=kv, k_rope=k_rope)
    key = mla_kv_rules.mla_key(spec)
    v_dim = mla_kv_rules.check_split(kv, k_rope, spec.rotary_dim, v_dim, layout)
    sources = arguments.sources({"k_rope": k_rope}, spec, positions, layout)
    keys, values = entry.run(SplitKv(key, layout, v_dim), Unsplit(kv, k_rope, sources), backend)
    return keys, values
