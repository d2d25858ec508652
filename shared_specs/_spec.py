"""The description of a rotary embedding."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import numpy.typing as npt

from shared_specs import _values
from shared_specs._axes import axial, mrope_axes
from shared_specs._hf import files, reader, section
from shared_specs._rotation import FREQUENCY_LIMIT, PAIRINGS, PLACEMENTS, encode, reciprocal, swapped
from shared_specs._scaling import Scaling, geometric, optional_rule
from shared_specs._values import choice, finite, positive, store, variable_integer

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
    # The spec and the length that `at_length` made this one from. `replace` carries it, and `asdict` does not show it.
    _origin: InitVar[tuple["RopeSpec", int] | None] = None

    if TYPE_CHECKING:
        _axis_count: int = dataclasses.field(init=False)
        _keys: tuple[str, ...] = dataclasses.field(init=False)

    def __post_init__(self, _origin: tuple["RopeSpec", int] | None) -> None:
        store(
            self,
            rotary_dim=_values.rotary_dim(self.rotary_dim),
            theta=positive("theta", self.theta),
            pairing=choice("pairing", self.pairing, PAIRINGS),
            placement=choice("placement", self.placement, PLACEMENTS),
            amplitude=finite("amplitude", self.amplitude),
            scaling=optional_rule(self.scaling),
        )
        if self.rotary_dim % 10_000 == 0 and self.theta <= 1024:
            raise ValueError(f"rotary_dim={self.rotary_dim} with theta={self.theta} look swapped; theta comes second")
        if self.axes is not None:
            store(self, axes=_values.axes(self.axes, self.rotary_dim))
        if self.frequencies is not None:
            if self.scaling is not None:
                raise ValueError(f"frequencies are final, so scaling={self.scaling!r} cannot apply; pass only one")
            given = _values.per_pair("frequencies", self.frequencies, self.rotary_dim)
            store(self, frequencies=tuple(finite("frequencies", value) for value in given))

        frequencies = self._frequencies(length=1)
        if fast := [value for value in frequencies if not abs(value) <= FREQUENCY_LIMIT]:
            raise ValueError(f"frequencies must be at most 2**20 radians per position, got {fast[0]}; check theta")
        if _origin is not None and _origin[0]._frequencies(_origin[1]) != self.frequencies:
            _origin = None  # The caller has replaced them with final ones.
        factor = finite("attention_factor", self.attention_factor)
        pairs = tuple(self.axes or ()), frequencies
        keys = [encode(False, self.pairing, self.placement, factor, *pairs)]
        if (undone := reciprocal(factor)) is not None:
            keys.append(encode(True, swapped(self.pairing), self.placement, undone, *pairs))
        # Calls read only the last two attributes, which torch.compile treats as constants.
        store(
            self,
            _origin=_origin,
            _axis_count=max(self.axes) + 1 if self.axes else 0,
            _keys=() if self._needs_length else tuple(keys),
        )

    @classmethod
    def axial(
        cls,
        dims: Sequence[int],
        theta: float | Sequence[float] = 10_000.0,
        *,
        scaling: Scaling | Sequence[Scaling | None] | None = None,
        **options: Any,
    ) -> "RopeSpec":
        """One block of `dims[a]` channels per position axis, with frequencies that restart in each block.

        `theta` and `scaling` are one for all blocks, or one for each.
        """
        return cls(**axial(dims, theta, scaling), **options)

    @overload
    @classmethod
    def from_hf(cls, config: Any, *, layer_type: str | None = None, pairing: str | None = None) -> "RopeSpec": ...

    @overload
    @classmethod
    def from_hf(cls, config: Any, *, layer: int, pairing: str | None = None) -> "RopeSpec | None": ...

    @classmethod
    def from_hf(
        cls, config: Any, *, layer_type: str | None = None, pairing: str | None = None, layer: int | None = None
    ) -> "RopeSpec | None":
        """The spec of a Hugging Face model. What is ambiguous, malformed or unknown raises, and names the key.

        Args:
            config: A config object, a dict, or the path of a `config.json` or of its folder. Of a multimodal
                config, the language model is read.
            layer_type: Needed if the config has a rule for each type of layer. `"vision"` reads the vision tower.
            pairing: Needed if the model type is unknown. It overrides a known model's own.
            layer: The number of one layer, in place of its type. The result is None if that layer does not rotate.
        """
        if layer_type is not None and not isinstance(layer_type, str):
            raise TypeError(f"layer_type must be a string such as 'full_attention', got {layer_type!r}")
        pairing = None if pairing is None else choice("pairing", pairing, PAIRINGS)
        if layer is None:
            return reader.read(section.Section(files.load(config)), layer_type, pairing, RopeSpec)
        if layer_type is not None:
            raise ValueError(f"layer={layer!r} has a type of its own, so leave out layer_type={layer_type!r}")
        at = _values.integer("layer", layer, least=0)
        return reader.read_layer(section.Section(files.load(config)), at, pairing, RopeSpec)

    @property
    def inv_freq(self) -> npt.NDArray[np.float64]:
        """Radians per position of each pair, after scaling."""
        self._require_fixed()
        return np.array(self._frequencies(length=1), np.float64)

    @property
    def attention_factor(self) -> float:
        """What multiplies cos and sin: `amplitude` times the scaling rule's own factor."""
        return self._amplitude(length=1)

    def at_length(self, n: Any) -> "RopeSpec":
        """Fixes dynamic NTK or LongRoPE for a largest position of `n - 1`, even if this spec was fixed before.

        Any other spec returns itself. `n` is an int, or a 0-d array of any framework, for which the host waits.
        """
        rule: Any
        rule, before = self._origin or (self, None)  # type: ignore[attr-defined]
        n = _length(n, read=rule._needs_length)
        if not rule._needs_length:
            return self
        rule = rule if rule.theta == self.theta else dataclasses.replace(rule, theta=self.theta)
        amplitude = rule._amplitude(n)
        if before is not None and self.amplitude != rule._amplitude(before):  # The caller has replaced it.
            amplitude = self.amplitude * (rule.scaling._amplitude(n) / rule.scaling._amplitude(before))
        frequencies = rule._frequencies(n)
        if (frequencies, amplitude) == (self.frequencies, self.amplitude):
            return self
        return self._fixed(frequencies, amplitude, (rule, n))

    def inverted(self) -> "RopeSpec":
        """The spec that undoes this one at the same positions: its angles, its amplitude and its pairing."""
        if not self.amplitude:
            raise ValueError("amplitude is 0, so nothing can undo this spec")
        pairing = swapped(self.pairing)
        if self.scaling is not None and self._needs_length:
            changes: Any = {"scaling": self.scaling._inverted(), "amplitude": 1 / self.amplitude}
            return dataclasses.replace(self, pairing=pairing, **changes)
        origin = self._origin and (self._origin[0].inverted(), self._origin[1])  # type: ignore[attr-defined]
        negated = [-frequency for frequency in self._frequencies(length=1)]
        return self._fixed(negated, 1 / self.attention_factor, origin, pairing=pairing)

    def _fixed(self, frequencies: Sequence[float], amplitude: float, origin: Any, **changes: Any) -> "RopeSpec":
        return dataclasses.replace(
            self, scaling=None, frequencies=frequencies, amplitude=amplitude, _origin=origin, **changes
        )

    @property
    def _needs_length(self) -> bool:
        return self.scaling is not None and self.scaling._needs_length

    @property
    def _follows_length(self) -> bool:
        """Whether `at_length` made this spec."""
        return self._origin is not None  # type: ignore[attr-defined]

    def _key(self, inverse: bool) -> str:
        self._require_fixed()
        if inverse and len(self._keys) == 1:
            raise ValueError("spec has an amplitude of 0, so inverse=True cannot undo it")
        return self._keys[1 if inverse else 0]

    def _require_fixed(self) -> None:
        if not self._keys:
            raise ValueError(
                "spec has DynamicNTK or LongRope scaling, whose frequencies depend on the sequence length; "
                "use spec.at_length(largest position + 1)"
            )

    def _amplitude(self, length: int) -> float:
        return self.amplitude if self.scaling is None else self.amplitude * self.scaling._amplitude(length)

    def _frequencies(self, length: int) -> tuple[float, ...]:
        if self.frequencies is not None:
            return tuple(self.frequencies)
        if self.scaling is not None:
            return tuple(self.scaling._evaluated(self.rotary_dim, self.theta, length))
        return tuple(geometric(self.rotary_dim, self.theta))

    def __eq__(self, other: Any) -> bool:
        """Specs that different rules fixed are unequal, or a cache would confuse what `at_length` makes of them."""
        if type(other) is not type(self):
            return NotImplemented
        mine, theirs = self.__getstate__(), other.__getstate__()
        rules = [state.pop("_origin")[0].scaling for state in (mine, theirs) if "_origin" in state]
        return mine == theirs and (len(rules) < 2 or rules[0] == rules[1])

    # A pickle holds the arguments alone, so what is derived from them is free to change.
    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"_origin": self._origin} if self._origin else state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        RopeSpec.__init__(self, **state)


def _length(n: Any, read: bool) -> int:
    """Unless the length is `read`, an array stays on its device, and may be traced."""
    if not isinstance(n, int) and getattr(n, "ndim", None) == 0:
        try:
            n = n.item() if read else 0
        except TypeError as error:
            raise TypeError("n is traced, and a spec is static; call at_length outside jit, and pass it in") from error
        n = int(n) if isinstance(n, float) and n.is_integer() else n
    return variable_integer("n", n, least=0)
