"""Draws the definition's pictures from the reference: `python -m docs.images.draw`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.plots import save
from shared_specs import ContextParallel, RopeSpec, reference

_COLOURS = np.array(["#9ecae1", "#fdd0a2", "#a1d99b", "#dadaeb", "#f0f0f0"])


def _row(axes: Any, y: float, name: str, labels: Any, colours: Any, x: float = 0) -> None:
    axes.text(x - 0.8, y, name, ha="right", va="center")
    for at, (label, colour) in enumerate(zip(labels, _COLOURS[colours], strict=True)):
        axes.bar(x + at, 0.8, 0.92, y - 0.4, color=colour)
        axes.text(x + at, y, label, ha="center", va="center", fontsize=9)


def _canvas(height: float) -> tuple[Figure, Any]:
    figure = Figure((9, height))
    axes = figure.add_axes((0.13, 0, 0.87, 1))
    axes.axis("off")
    return figure, axes


def pairings() -> Figure:
    """At position 0 a rotation only moves channels, so it shows where each one goes."""
    figure, axes = _canvas(2.2)
    labels = np.array([f"{side}{pair}" for pair in range(4) for side in "uv"] + ["", ""])

    def moved(channels: Any, pairing: str) -> Any:
        return reference.apply(channels[None, None] * 1.0, RopeSpec(8, pairing=pairing), [0], layout="thd")[
            0, 0
        ].astype(int)

    for row, pairing in enumerate(("half", "adjacent", "adjacent_to_half", "half_to_adjacent")):
        read = moved(np.arange(10), "adjacent_to_half" if pairing.startswith("half") else "adjacent")
        _row(axes, -row, pairing, labels[read], read // 2)
        _row(axes, -row, "→", labels[moved(read, pairing)], moved(read, pairing) // 2, x=11.2)
    return figure


def splits() -> Figure:
    figure, axes = _canvas(1.8)
    for row, split in enumerate(("zigzag", "striped", "contiguous")):
        held = [reference.make_positions(4, cp=ContextParallel(4, rank, split)) for rank in range(4)]
        ranks = np.argsort(np.concatenate(held)) // 4
        _row(axes, -row - 1, split, ranks, ranks)
    _row(axes, 0, "position", range(16), np.full(16, 4))
    return figure


if __name__ == "__main__":
    for draw in (pairings, splits):
        save(draw(), Path(__file__).with_name(f"{draw.__name__}.svg"))
