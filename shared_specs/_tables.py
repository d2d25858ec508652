"""A caller's own tables, as a value that stands wherever a spec does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from shared_specs import _checks, _values
from shared_specs._rotation import PAIRINGS, PLACEMENTS, UNDOING, encode_tables, reciprocal, swapped

NAMES = {0: ("positions",), 1: ("angles", "rows"), 2: ("cos", "sin", "rows")}  # of the sources, by count of tables


class Form(NamedTuple):
    """All but the arrays."""

    rotary_dim: int
    pairing: str
    placement: str
    amplitude: float = 1.0
    axes: tuple[int, ...] = ()
    conjugated: bool = False  # whether the sine is negated
    per_head: bool = False


@dataclass(frozen=True, eq=False, init=False)
class Tables:
    """cos and sin that the caller has made. Pass `tables, rows` wherever a call takes `spec, positions`.

    Args:
        cos, sin: One row per token, as `[S, W]`, `[B or 1, S, W]` or `[T, W]`; or `[N, W]` if the call has `rows`.
            `W` is `rotary_dim // 2`, one entry per pair, or `rotary_dim`, one per output channel.
        rotary_dim, pairing, placement: As in `RopeSpec`.
        axes: The axis that each pair follows. `cos` and `sin` then have one table per axis along their first dimension.
        per_head: The tables are laid out like x, with a row for each head of each token. The batch may be 1, or left
            out if it comes first.
    """

    _tables: tuple[Any, ...]
    _form: Form

    def __init__(
        self,
        cos: Any,
        sin: Any,
        *,
        rotary_dim: int,
        pairing: str = "half",
        placement: str = "leading",
        axes: Sequence[int] | None = None,
        per_head: bool = False,
    ) -> None:
        _values.store(self, _tables=(cos, sin), _form=_checked(rotary_dim, pairing, placement, axes, per_head))

    @classmethod
    def from_angles(
        cls,
        angles: Any,
        *,
        rotary_dim: int,
        pairing: str = "half",
        placement: str = "leading",
        amplitude: float = 1.0,
        axes: Sequence[int] | None = None,
        per_head: bool = False,
    ) -> Self:
        """`amplitude` times the cos and sin of `angles`, which are float32 or float64 radians.

        With `axes`, the axis that each pair follows, `angles` has one table per axis along its first dimension.
        """
        form = _checked(rotary_dim, pairing, placement, axes, per_head)
        return cls._of(Form(*form[:3], _values.finite("amplitude", amplitude), *form[4:]), [angles])

    @classmethod
    def from_complex(cls, table: Any, *, pairing: str = "adjacent", placement: str = "leading") -> Self:
        """From `cos + i sin`, with one entry per pair."""
        if not hasattr(table, "dtype") or not _checks.dtype_name(table).startswith("complex") or not table.shape:
            got = _checks.dtype_name(table) if hasattr(table, "dtype") else type(table).__name__
            raise TypeError(f"table must be an array of complex numbers, got {got}; for real ones use Tables(cos, sin)")
        return cls._of(_checked(2 * table.shape[-1], pairing, placement), [table.real, table.imag])

    def conjugate(self) -> Self:
        """The tables of the negated angles, with the same amplitude and pairing. Nothing is computed or copied."""
        form = self._form
        return self._of(Form(*form[:5], not form.conjugated, form.per_head), self._tables)

    @classmethod
    def _of(cls, form: Form, tables: Sequence[Any]) -> Self:
        made = object.__new__(cls)
        _values.store(made, _tables=tuple(tables), _form=form)
        return made

    @property
    def rotary_dim(self) -> int:
        return _values.constant(self._form.rotary_dim)

    @property
    def pairing(self) -> str:
        return self._form.pairing

    @property
    def placement(self) -> str:
        return self._form.placement

    @property
    def _axis_count(self) -> int:
        return max(self._form.axes) + 1 if self._form.axes else 0

    def _key(self, inverse: bool) -> str:
        amplitude = _values.constant(self._form.amplitude)
        axes = tuple(map(_values.constant, self._form.axes))
        counts = self.rotary_dim // 2, len(self._tables)
        negated, per_head = self._form.conjugated != inverse, self._form.per_head
        if not inverse:
            return encode_tables(negated, self.pairing, self.placement, amplitude, axes, *counts, per_head=per_head)
        if (undone := reciprocal(amplitude)) is None:
            raise ValueError("the tables have an amplitude of 0, so inverse=True cannot undo them")
        pairing = swapped(self.pairing)
        return encode_tables(negated, pairing, self.placement, undone, axes, *counts, False, UNDOING, per_head)


def _checked(
    rotary_dim: int, pairing: str, placement: str, axes: Sequence[int] | None = None, per_head: bool = False
) -> Form:
    if _values.flag("per_head", per_head) and axes is not None:
        raise ValueError("tables with per_head=True take no axes; put each pair's own angle in the table")
    pairing = _values.choice("pairing", pairing, PAIRINGS)
    placement = _values.choice("placement", placement, PLACEMENTS)
    rotary_dim = _values.rotary_dim(rotary_dim)
    axes = () if axes is None else _values.axes(axes, rotary_dim)
    return Form(rotary_dim, pairing, placement, 1.0, axes, False, per_head)
