"""The operands that the Ops of mHC have in both frameworks, and how a mesh may split an array of each name."""

from typing import Any, NamedTuple

from shared_specs import _layouts

_PARAMETERS = {"weight": "..", "alpha": ".", "bias": ".", "gain": "."}
# These have two dimensions after the tokens. All others have one.
_STREAMS = ("x", "streams", "mixed", "earlier", "other", "anchor")
_MATRICES = ("logits", "matrix", "h_res", "earlier_res", "other_dots")


def label(name: str, tokens: int) -> str:
    """A mesh may split only the first `tokens` dimensions, and no parameter."""
    others = ".." if name in _STREAMS or name in _MATRICES else "."
    return _PARAMETERS.get(name) or _layouts.leading_labels(tokens + 1)[:-1] + others


class Logits(NamedTuple):
    logits: Any
    grad: Any = None  # of Sinkhorn's matrix, in the backward pass


class Projected(NamedTuple):
    x: Any
    weight: Any


class Seam(NamedTuple):
    x: Any
    weight: Any
    alpha: Any
    bias: Any
    gain: Any = None
    gather: Any = None  # in place of `h_pre`
    h_res: Any = None  # With the last three, `x` is mixed first.
    h_post: Any = None
    branch: Any = None


class ProjectionGradient(NamedTuple):
    """All that reaches the streams `x`. The groups after the first are optional, and the last two need the second."""

    x: Any
    weight: Any
    grad: Any  # of the statistics

    mixed: Any = None  # the gradient of the streams that `h_res` made, or without that of `x` itself
    line: Any = None  # the gradient of the layer's input
    h_pre: Any = None
    h_res: Any = None

    gain: Any = None  # With it, the gathered streams' gradient is `scale * gain * line - slope * gathered`.
    factors: Any = None  # `scale` and `slope`

    earlier: Any = None  # What `x` was mixed from. The gradient then goes on to these four.
    earlier_res: Any = None
    earlier_post: Any = None
    branch: Any = None

    def across(self, seam: Seam, factors: Any) -> "ProjectionGradient":
        """With the last two groups, as far as the seam has them."""
        normed = self._replace(gain=seam.gain, factors=factors)
        if seam.branch is None:
            return normed
        return normed._replace(earlier=seam.x, earlier_res=seam.h_res, earlier_post=seam.h_post, branch=seam.branch)
