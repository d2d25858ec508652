"""What every drop-in returns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Self


class Patch:
    """The outcome of a `patch` call. As a context manager, it undoes the patch on the way out.

    Attributes:
        patched: The names of what was replaced.
        skipped: What was left as it is, each name with the reason.
    """

    def __init__(self, patched: Iterable[str], skipped: Mapping[str, str], undo: Callable[[], None]) -> None:
        self.patched, self.skipped = list(patched), dict(skipped)
        self._undo: Callable[[], None] | None = undo

    def undo(self) -> None:
        """Puts the originals back. A second call does nothing."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(patched={self.patched}, skipped={self.skipped})"
