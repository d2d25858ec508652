"""The description of a rotary embedding."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shared_specs import _values
from shared_specs._axes import axial, mrope_axes
from shared_specs._hf import files, reader, section
from shared_specs._rotation import FREQUENCY_LIMIT, PAIRINGS, PLACEMENTS, encode
from shared_specs._scaling import Scaling, geometric
from shared_specs._values import choice, finite, integer, positive, store

__all__ = ["RopeSpec", "mrope_axes"]  # Pickles name both here.


@dataclass(frozen=True)
class RopeSpec:
    """Which channels of a head rotate, with which partner, and how fast.

    Args:
        rotary_dim: The number of rotated channels. Even.
        theta: Pair k turns `theta ** (-2k / rotary_dim)` radians per position before scaling.
        scaling: A rule that stretches those frequencies.
        pairing: `"half"` couples channels k and k + rotary_dim / 2, and `"adjacent"` 2k and 2k + 1.
            `"adjacent_to_half"` and `"half_to_adjacent"` read one way and write the other.
        placement: Whether the `"leading"` or `"trailing"` channels rotate. The rest pass through.
        axes: The position axis that each pair follows.
        frequencies: The final frequency of each pair, in place of `theta` and `scaling`.
        amplitude: Multiplies cos and sin.
    """

    rotary_dim: int
    theta: float = 10_000.0
    _: KW_ONLY
    scaling: Scaling | None = None
    pairing: str = "half"
    placement: str = "leading"
    axes: Sequence[int] | None = None
    frequencies: Sequence[float] | None = None
    amplitude: float = 1.0

    if TYPE_CHECKING:
        _axis_count: int = dataclasses.field(init=False)
        _keys: tuple[str, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        store(
            self,
            rotary_dim=_values.rotary_dim(self.rotary_dim),
            theta=positive("theta", self.theta),
            pairing=choice("pairing", self.pairing, PAIRINGS),
            placement=choice("placement", self.placement, PLACEMENTS),
            amplitude=finite("amplitude", self.amplitude),
        )
        if self.scaling is not None and not isinstance(self.scaling, Scaling):
            raise TypeError(f"scaling must be None or a rule such as Linear(...) or Yarn(...), got {self.scaling!r}")
        if self.axes is not None:
            store(self, axes=_values.axes(self.axes, self.rotary_dim))
        if self.frequencies is not None:
            if self.scaling is not None:
                raise ValueError(f"frequencies are final, so scaling={self.scaling!r} cannot apply; pass only one")
            given = _values.per_pair("frequencies", self.frequencies, self.rotary_dim)
            store(self, frequencies=tuple(finite("frequencies", value) for value in given))

        frequencies = self._frequencies(length=1)
        if (fastest := max([abs(value) for value in frequencies])) > FREQUENCY_LIMIT:
            raise ValueError(f"frequencies must be at most 2**20 radians per position, got {fastest}; check theta")
        # Calls read only these two attributes, which torch.compile treats as constants.
        rotation = (self.pairing, self.placement, self.attention_factor, tuple(self.axes or ()), frequencies)
        store(
            self,
            _axis_count=max(self.axes) + 1 if self.axes else 0,
            _keys=() if self._needs_length else (encode(False, *rotation), encode(True, *rotation)),
        )

    @classmethod
    def axial(cls, dims: Sequence[int], theta: float = 10_000.0, **options: Any) -> "RopeSpec":
        """One block of `dims[a]` channels per position axis, with frequencies that restart in each block."""
        return cls(**axial(dims, theta), **options)

    @classmethod
    def from_hf(cls, config: Any, *, layer_type: str | None = None, pairing: str | None = None) -> "RopeSpec":
        """The spec of a Hugging Face model. What is ambiguous, malformed or unknown raises, and names the key.

        Args:
            config: A config object, a dict, or the path of a `config.json` or of its folder. Of a multimodal
                config, the language model is read.
            layer_type: Needed if the config has a rule for each type of layer. `"vision"` reads the vision tower.
            pairing: Needed if the model type is unknown. It overrides a known model's own.
        """
        if layer_type is not None and not isinstance(layer_type, str):
            raise TypeError(f"layer_type must be a string such as 'full_attention', got {layer_type!r}")
        pairing = None if pairing is None else choice("pairing", pairing, PAIRINGS)
        return reader.read(section.Section(files.load(config)), layer_type, pairing, RopeSpec)

    @property
    def inv_freq(self) -> npt.NDArray[np.float64]:
        """Radians per position of each pair, after scaling."""
        self._require_fixed()
        return np.array(self._frequencies(length=1), np.float64)

    @property
    def attention_factor(self) -> float:
        """What multiplies cos and sin: `amplitude` times the scaling rule's own factor."""
        return self._amplitude(length=1)

    def at_length(self, n: int) -> "RopeSpec":
        """Fixes dynamic NTK or LongRoPE for a largest position of `n - 1`. Any other spec returns itself."""
        n = integer("n", n, least=0)
        if not self._needs_length:
            return self
        return dataclasses.replace(self, scaling=None, frequencies=self._frequencies(n), amplitude=self._amplitude(n))

    @property
    def _needs_length(self) -> bool:
        return self.scaling is not None and self.scaling._needs_length

    def _require_fixed(self) -> None:
        if not self._keys:
            raise ValueError(
                f"spec has {type(self.scaling).__name__} scaling, whose frequencies depend on the sequence length; "
                "use spec.at_length(largest position + 1)"
            )

    def _amplitude(self, length: int) -> float:
        return self.amplitude if self.scaling is None else self.amplitude * self.scaling._amplitude(length)

    def _frequencies(self, length: int) -> tuple[float, ...]:
        if self.frequencies is not None:
            return tuple(self.frequencies)
        if self.scaling is not None:
            return tuple(self.scaling._frequencies(self.rotary_dim, self.theta, length))
        return tuple(geometric(self.rotary_dim, self.theta))

    # A pickle holds the arguments alone, so what is derived from them is free to change.
    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RopeSpec.__init__(self, **state)
