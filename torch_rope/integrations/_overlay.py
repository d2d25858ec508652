"""Lets a host's own method run with some of its layer's parts exchanged."""

from typing import Any


class Overlaid:
    """An object, seen with some other attributes. The object itself is shared, and so must not change."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
