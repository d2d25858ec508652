"""A run's JSON as charts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_COLOURS = {
    "torch_rope": "#0b5cad",
    "jax_rope": "#56b4e9",
    "torch.compile": "#d55e00",
    "XLA": "#e69f00",
    "Liger": "#cc79a7",
    "Megatron": "#777777",
}
_HEADLINES = {
    "llama-3.1, forward": "RoPE",
    "llama-adjacent, backward": "Adjacent pairs,\nbackward",
    "qwen3.5-vl, forward": "Partial mRoPE",
    "QK-norm, forward": "QK-norm + RoPE",
    "QK-norm, backward": "The same,\nbackward",
    "split_kv, forward": "MLA split",
}
_STEPS = {
    "Qwen3 training": "transformers: Qwen3, training",
    "Qwen3-MoE training": "transformers: Qwen3-MoE, training",
    "Qwen3 decoding": "transformers: Qwen3, decoding",
    "DeepSeek-V4 decoding": "transformers: DeepSeek-V4, decoding",
    "Megatron GPT with QK-norm": "Megatron-Core: GPT, training",
    "FLUX.1": "diffusers: FLUX.1",
    "Qwen-Image": "diffusers: Qwen-Image",
    "Wan 2.2 5B": "diffusers: Wan 2.2",
}
_Rows = Sequence[dict[str, Any]]


def save(figure: Figure, path: Path) -> None:
    """The same figure gives the same file."""
    with matplotlib.rc_context({"svg.hashsalt": "rope", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _bars(rows: _Rows, labels: dict[str, str], title: str) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(labels):
        found = {row["contender"]: row["ratio"] for row in rows if row["benchmark"] == name}
        present = [contender for contender in _COLOURS if contender in found]
        for index, contender in enumerate(present):
            at = place + (index - (len(present) - 1) / 2) * 0.15
            bars = axes.bar(at, found[contender], 0.14, color=_COLOURS[contender], label=contender)
            axes.bar_label(bars, fmt="%.1f" if found[contender] > 5 else "%.2f", fontsize=6)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    axes.set_xticks(range(len(labels)), labels.values())
    axes.set(ylabel="Time over a copy's", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _dots(rows: _Rows, title: str) -> Figure:
    figure = Figure((9, 8), layout="constrained")
    axes = figure.subplots()
    for contender, colour in _COLOURS.items():
        if chosen := [row for row in rows if row["contender"] == contender]:
            ratios, names = ([row[key] for row in chosen] for key in ("ratio", "benchmark"))
            axes.scatter(ratios, names, color=colour, label=contender, marker="o" if "rope" in contender else "x")
    axes.axvline(max(row["target"] or 0 for row in rows), color="black", linestyle=":", label="target")
    axes.set(xlabel="Time over a copy's", title=title)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _gains(rows: _Rows, title: str) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    saved = {row["benchmark"]: 100 * (1 - row["ratio"]) for row in rows if row["contender"] == "patched"}
    for label, suffix, shift, colour in (("Eager", "", -0.2, "#0b5cad"), ("Compiled", ", compiled", 0.2, "#56b4e9")):
        places, values = [at + shift for at in range(len(_STEPS))], [saved[name + suffix] for name in _STEPS]
        axes.bar_label(axes.barh(places, values, 0.38, color=colour, label=label), fmt="%.1f%%", fontsize=8, padding=2)
    axes.set_yticks(range(len(_STEPS)), _STEPS.values())
    axes.set(title=title, xticks=[])
    axes.tick_params(left=False)
    axes.margins(x=0.1)
    axes.use_sticky_edges = False
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.spines[:].set_visible(False)
    return figure


def write(run: dict[str, Any], folder: Path) -> None:
    sweep, mhc = ([row for row in run["rows"] if row["table"] == table] for table in ("Sweep", "mHC"))
    blocks = {row["benchmark"]: row["benchmark"] for row in mhc if row["benchmark"].startswith("8192")}
    save(_bars(run["rows"], _HEADLINES, f"bfloat16 on an {run['gpu']}; lower is better"), folder / "headline.svg")
    save(_gains(run["rows"], f"Time that one line saves in each step, on an {run['gpu']}"), folder / "gains.svg")
    save(_dots(sweep, f"apply along each axis, on an {run['gpu']}"), folder / "sweep.svg")
    save(_bars(mhc, blocks, f"An mHC block, forward and backward, on an {run['gpu']}"), folder / "mhc.svg")
