"""How a drop-in changes its host: all or nothing, and so that patches can be undone in any order.

    with Changes() as changes:
        changes.set(layer, "rope", replacement)
        return changes.commit(patched, skipped, describe)

The swaps of one thing form a stack, and the newest is in force. When one leaves from the middle, the next inherits
what it would have put back.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from shared_specs._patch import Describe, Patch


@dataclass(eq=False)
class _Swap:
    old: Any
    new: Any


# By the owner's id, and then by name. So an owner need not be hashable, and is freed even if nobody undoes its patch.
_stacks: dict[int, dict[str, list[_Swap]]] = {}
lock = threading.RLock()
_ABSENT = object()


class Changes(ExitStack):
    """Leaving its block without a `commit` undoes every change. `callback` adds any other step to the undoing."""

    def swap(self, owner: Any, name: str, old: Any, new: Any, put: Callable[[Any, Any], None]) -> None:
        """Calls `put(old, new)` now, and `put(new, what is then beneath it)` to undo even a failed call.

        `name` tells apart the things of one `owner`. Neither value may refer to the owner, which would keep it alive.
        """
        with lock:
            if id(owner) not in _stacks:
                weakref.finalize(owner, _stacks.pop, id(owner), None)
            stack = _stacks.setdefault(id(owner), {}).setdefault(name, [])
            stack.append(swap := _Swap(old, new))
            self.callback(_withdraw, swap, stack, put)
            put(old, new)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Swaps an attribute, which may be new. Undoing keeps a value that other code has set since."""

        def current() -> Any:
            return vars(owner).get(name, getattr(owner, name, _ABSENT))  # A lookup would bind a class method anew.

        def put(old: Any, new: Any) -> None:
            if current() is old and new is _ABSENT:
                delattr(owner, name)
            elif current() is old:
                setattr(owner, name, new)

        self.swap(owner, name, current(), value, put)

    def commit(self, patched: Sequence[str], skipped: Mapping[str, str], describe: Describe | None = None) -> Patch:
        """Hands the changes to a handle. Call it from `patch` itself, so that the warning names the user's line."""
        if not patched:
            first = next(
                (f"{name}: {reason}" for name, reason in skipped.items()), "it found no rotation that it knows"
            )
            warnings.warn(f"rope-kernels patched nothing ({first}). See the handle's report().", RuntimeWarning, 3)
        return Patch(patched, skipped, self.pop_all().close, _describe=describe)


def _withdraw(swap: _Swap, stack: list[_Swap], put: Callable[[Any, Any], None]) -> None:
    with lock:
        at = stack.index(swap)
        if swap is stack[-1]:
            put(swap.new, swap.old)
        elif stack[at + 1].old is swap.new:
            stack[at + 1].old = swap.old
        del stack[at]
