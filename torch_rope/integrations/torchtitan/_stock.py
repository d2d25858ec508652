"""When a replaced module has to run torchtitan's code, and how it says so."""

from typing import Any

import torch

from shared_specs._backends import warn_once
from shared_specs._stock import home, is_bound
from torch_rope.integrations import _stock


class Stock(_stock.Stock):
    def __init__(self) -> None:
        super().__init__("torchtitan.distributed.local_compile", "spmd_types.")

    def obstacle(self, module: Any, subject: str) -> str | None:
        if (sharding := module._sharding_config) and (
            sharding.in_dst_shardings not in (None, sharding.in_src_shardings)
            or sharding.out_dst_shardings not in (None, sharding.out_src_shardings)
        ):
            return f"{subject} redistributes its input or result"
        return super().obstacle(module, subject)

    @torch.compiler.assume_constant_result
    def _is_its_own(self, instance: Any, name: str) -> bool:
        """torchtitan wraps the `forward` of each module that it shards, with whatever was on the instance before."""
        method = getattr(instance, name)
        if home(method) == "torchtitan.models.base.module":
            method = method.__closure__[method.__code__.co_freevars.index("fn")].cell_contents
        if home(method).startswith("spmd_types."):
            method = method.__wrapped__
        return is_bound(method, instance, name)


def can_run(module: Any, obstacle: str | None) -> bool:
    """Whether there is no obstacle. If there is, it warns once."""
    if obstacle and not torch.compiler.is_compiling():
        warn_once(f"rope-kernels leaves {type(module).__name__} to torchtitan's code: {obstacle}.")
    return obstacle is None
