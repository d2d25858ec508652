"""The RMS norm of queries and keys, as a value."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from shared_specs._values import flag, normal, store


class Options(NamedTuple):
    """All but the weights."""

    eps: float
    zero_centered: bool
    across_heads: bool

    @classmethod
    def checked(cls, eps: Any, zero_centered: Any, across_heads: Any) -> "Options":
        return cls(normal("eps", eps), flag("zero_centered", zero_centered), flag("across_heads", across_heads))


@dataclass(frozen=True, eq=False)
class QkNorm:
    """Divides q and k by their root mean square, and multiplies them by a weight, before they rotate.

    Attributes:
        q_weight, k_weight: `[width]`, of any float dtype, or None for no gain.
        eps: Added to the mean square.
        zero_centered: Multiplies by `1 + weight`, as Gemma does.
        across_heads: Takes the mean over all of a token's heads, as OLMo 2 does. A weight is then `[heads * width]`.
        values: Normalises each head of v too, with `eps` and no weight, as Gemma 4 does.
    """

    q_weight: Any
    k_weight: Any
    _: KW_ONLY
    eps: float = 1e-6
    zero_centered: bool = False
    across_heads: bool = False
    values: bool = False

    def __post_init__(self) -> None:
        store(self, eps=self._options.eps, values=flag("values", self.values))

    @property
    def _options(self) -> Options:
        return Options.checked(self.eps, self.zero_centered, self.across_heads)
