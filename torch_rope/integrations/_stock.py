"""`Stock`, for hosts that are written in PyTorch."""

from typing import Any

import torch

from shared_specs import _stock
from torch_rope._runtime import compat


class Stock(_stock.Stock):
    def obstacle(self, module: Any, subject: str) -> str | None:
        """Why this module of the watched class has to be called as its host calls it."""
        if self._is_hooked(module):
            return f"{subject} has a hook, which must see its input and result"
        return self.replaced(module, subject)

    def _is_hooked(self, module: Any) -> bool:
        return compat.is_hooked(module)

    def _replaced_place(self) -> str | None:
        if not torch.compiler.is_dynamo_compiling():
            return super()._replaced_place()
        # The compiler cannot compare every kind of value. It guards its code on each that it has looked at.
        for place in self._places:
            _ = getattr(place.owner, place.name) is None
        return self.replaced_unguarded()

    @torch.compiler.assume_constant_result
    def replaced_unguarded(self) -> str | None:
        """Compiled code keeps the answer that it was traced with."""
        return super()._replaced_place()
