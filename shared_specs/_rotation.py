"""A spec reduced to what a backend needs, with its frequencies in fixed point."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

PAIRINGS = ("half", "adjacent", "adjacent_to_half", "half_to_adjacent")
PLACEMENTS = ("leading", "trailing")

# Positions lie strictly between -POSITION_LIMIT and POSITION_LIMIT.
POSITION_LIMIT = 2**31
INVALID_POSITION = -POSITION_LIMIT

# Radians per position. The limit lets backends hold a frequency as a 64-bit multiple of 2**-40.
FREQUENCY_LIMIT = 2.0**20

# What becomes of the caller's tables before they rotate, beside being used as they are.
UNDOING = "undo"  # They give the inverse of the matrix that they describe, whatever amplitude they hold.
UNSCALED = "unit"  # Each cos and sin is divided by the length of the two, which leaves the turn alone.

_PER_HEAD = ";per head"
_TAU = Fraction("6.28318530717958647692528676655900576839433879875021164194988918")


def encode(
    inverse: bool,
    pairing: str,
    placement: str,
    amplitude: float,
    axes: tuple[int, ...],
    frequencies: tuple[float, ...],
) -> str:
    """The text form of a `Rotation`. Exported torch programs store it, so `decode` must always read this form."""
    direction = "inverse" if inverse else "forward"
    axes_text, frequencies_text = (",".join([repr(value) for value in values]) for values in (axes, frequencies))
    return f"{direction};{pairing};{placement};{amplitude!r};{axes_text};{frequencies_text}"


def encode_tables(
    inverse: bool,
    pairing: str,
    placement: str,
    amplitude: float,
    axes: tuple[int, ...],
    pairs: int,
    tables: int,
    adjoint: bool = False,
    table_use: str = "",
    per_head: bool = False,
) -> str:
    """The text form of a `Rotation` by the caller's tables, where counts stand in for the frequencies."""
    counts = f";{pairs};{tables};{int(adjoint)};{table_use}" + (_PER_HEAD if per_head else "")
    return encode(inverse, pairing, placement, amplitude, axes, ()) + counts


NO_ROTATION = encode(False, "half", "leading", 1.0, (), ())  # It has no pairs.


def reciprocal(amplitude: float) -> float | None:
    """The amplitude that undoes this one, if float32 can hold it."""
    return 1 / amplitude if abs(amplitude) >= 2.0**-126 else None


def swapped(pairing: str) -> str:
    """The pairing that reads what this one writes, and writes what it reads."""
    return "_to_".join(pairing.split("_to_")[::-1])


def key_has_axes(key: str) -> bool:
    """For code that torch.compile traces, which cannot follow `decode`."""
    return key.split(";")[4] != ""


def key_is_per_head(key: str) -> bool:
    return key.endswith(_PER_HEAD)


@functools.lru_cache(maxsize=1024)
def decode(key: str) -> "Rotation":
    direction, pairing, placement, amplitude, axes, frequencies, *of_tables = key.split(";")
    pairs, tables, adjoint = map(int, of_tables[:3] or (0, 0, 0))
    return Rotation(
        direction == "inverse",
        pairing,
        placement,
        float(amplitude),
        tuple(int(axis) for axis in axes.split(",") if axis),
        (1.0,) * pairs if tables else tuple(float(frequency) for frequency in frequencies.split(",") if frequency),
        tables,
        bool(adjoint),
        "".join(of_tables[3:4]),
        key_is_per_head(key),
    )


def _cached(method: Callable[[Any], Any]) -> Any:
    """In Python 3.11 `cached_property` takes a lock, which a forked child could inherit with nobody to release it."""
    return property(functools.lru_cache(maxsize=1024)(method))


@dataclasses.dataclass(frozen=True, repr=False)
class Rotation:
    inverse: bool  # Whether the sine is negated. Undoing a call also changes the pairing and the amplitude.
    pairing: str
    placement: str
    amplitude: float
    axes: tuple[int, ...]  # Empty unless positions have a leading axis dimension.
    frequencies: tuple[float, ...]  # With tables these are 1: an angle is a position that turns one radian.
    tables: int = 0  # How many the caller brings: none, the angles, or cos and sin.
    adjoint: bool = False  # Whether a table's entries belong to the input's channels, as in the backward pass.
    table_use: str = ""  # `UNDOING`, `UNSCALED`, or neither
    per_head: bool = False  # Whether the tables have a dimension for the heads.

    def __repr__(self) -> str:
        return f"Rotation({2 * self.pairs} {self.placement}, {self.pairing}, inverse={self.inverse})"

    @_cached
    def key(self) -> str:
        common = (self.inverse, self.pairing, self.placement, self.amplitude, self.axes)
        if self.tables:
            return encode_tables(*common, self.pairs, self.tables, self.adjoint, self.table_use, self.per_head)
        return encode(*common, self.frequencies)

    @_cached
    def transposed(self) -> "Rotation":
        """The backward pass: the sine negated, and the input and output pairings swapped."""
        adjoint = self.tables > 0 and not self.adjoint
        return dataclasses.replace(self, inverse=not self.inverse, pairing=swapped(self.pairing), adjoint=adjoint)

    @_cached
    def again(self) -> "Rotation":
        """The further turn of what this one has written: in that pairing, and with no second amplitude."""
        table_use = UNSCALED if self.tables == 2 else ""
        return dataclasses.replace(self, pairing=self.pairing.split("_to_")[-1], amplitude=1.0, table_use=table_use)

    @property
    def pairs(self) -> int:
        return len(self.frequencies)

    @property
    def reads_adjacent(self) -> bool:
        return self.pairing.startswith("adjacent")

    @property
    def writes_adjacent(self) -> bool:
        return self.pairing.endswith("adjacent")

    @property
    def table_adjacent(self) -> bool:
        """How a table with one entry per channel pairs them."""
        is_of_input = self.adjoint != (self.table_use == UNDOING)
        return self.reads_adjacent if is_of_input else self.writes_adjacent

    @property
    def sin_scale(self) -> float:
        return -self.amplitude if self.inverse else self.amplitude

    def factors(
        self, cos: Sequence[Any], sin: Sequence[Any], rsqrt: Callable[[Any], Any], number: Any = float
    ) -> tuple[list[Any], list[Any]]:
        """What a pair's channels are multiplied by, in the arrays of any framework.

        Args:
            cos, sin: For the first and the second channel of each pair, or one entry that they share.
            rsqrt: The framework's reciprocal square root.
            number: The type in which a constant joins those arrays.
        """
        sin = sin[::-1] if self.adjoint else sin
        if self.table_use == UNDOING:
            determinant = cos[0] * cos[-1] + sin[0] * sin[-1]
            cos, sin = [side / determinant for side in cos[::-1]], [side / determinant for side in sin]
        elif self.table_use == UNSCALED:
            shrinks = [rsqrt(a * a + b * b) for a, b in zip(cos, sin, strict=True)]
            cos, sin = ([side * by for side, by in zip(table, shrinks, strict=True)] for table in (cos, sin))
        return [side * number(self.amplitude) for side in cos], [side * number(self.sin_scale) for side in sin]

    def start(self, width: int) -> int:
        """The first rotated channel of a head."""
        return width - 2 * self.pairs if self.placement == "trailing" else 0

    def kept_start(self) -> int:
        """The first channel of a head that passes through."""
        return 0 if self.placement == "trailing" else 2 * self.pairs

    @_cached
    def turns(self) -> tuple[int, ...]:
        """Turns per position, as signed 64-bit fractions of one turn.

        The product with an integer position overflows by whole turns only, so wrapping is the range reduction.
        """
        return tuple(turns(frequency) for frequency in self.frequencies)


def turns(radians: float) -> int:
    return wrap(round(Fraction(radians) / _TAU * 2**64), 64)


def wrap(value: int, bits: int) -> int:
    """`value` as a two's complement integer of `bits` bits."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half
