"""Lets a host's own method run with some of its layer's parts exchanged."""

from typing import Any

from shared_specs._values import store


class Overlaid:
    """An object, seen with some other attributes. The object itself is shared, and so must not change."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        store(self, **attributes, _original=original)  # Dynamo cannot follow an update of `vars(self)`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
