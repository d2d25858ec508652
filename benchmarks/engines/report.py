"""A run's JSON as Markdown tables, and what it shows to be wrong."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

KERNEL = "rope_cache_write"
CONTROL = "wrong rotation"
_MARGIN = 4  # The control must be this many times further from stock than the plugin is.


def tables(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    parts = [f"{run['gpu']}; {versions}; options {run['options']}."]
    parts += (_table(title, run[key], cell) for key, (title, cell) in _TABLES.items() if run[key])
    return "\n\n".join(parts) + "\n"


def line(key: str, name: str, row: dict[str, Any]) -> str:
    """One row, to show while the rest are measured."""
    return f"{key}, {name}: " + "; ".join(f"{column} {_TABLES[key][1](row, column)}" for column in row)


def faults(key: str, name: str, row: dict[str, Any]) -> Iterator[str]:
    for column, value in row.items():
        if key == "differences" and column != CONTROL and not value * _MARGIN < row[CONTROL]:
            yield f"{name}: the log-probabilities of {column} are too far from stock, beside the control's"
        if key == "kernels" and (ran := KERNEL in value["launches"]) != column.startswith("plugin"):
            yield f"{name}: {column} {'ran' if ran else 'did not run'} {KERNEL}. Its log says what the plugin did"


def _table(title: str, rows: dict[str, dict[str, Any]], cell: Callable[[dict[str, Any], str], str]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[title, *columns], ["---", *["--:"] * len(columns)]]
    lines += (
        [name, *(cell(row, column) if column in row else "" for column in columns)]
        for name, row in sorted(rows.items())
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _difference(row: dict[str, float], column: str) -> str:
    return f"{row[column]:.4f}"


def _wall(row: dict[str, list[float]], column: str) -> str:
    """Each time is divided by stock's of the same round, so drift cancels."""
    if column == "stock":
        return f"{statistics.median(row[column]):.3f} ms, {len(row[column])} rounds"
    ratios = [ours / theirs for ours, theirs in zip(row[column], row["stock"], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.3f} ({low:.3f} to {high:.3f})"


def _gpu(row: dict[str, Any], column: str) -> str:
    kernels = row[column]
    if column == "stock":
        return f"{kernels['busy'] / 1000:.3f} ms"
    launches = kernels["launches"].get(KERNEL)
    ours = f" ({launches:g} x {kernels['microseconds'][KERNEL] / launches:.1f} µs)" if launches else ""
    return f"{kernels['busy'] / row['stock']['busy']:.3f}{ours}"


_TABLES: dict[str, tuple[str, Callable[[dict[str, Any], str], str]]] = {
    "differences": ("Log-probabilities: mean difference from stock", _difference),
    "wall": ("Wall time over stock (quartiles)", _wall),
    "kernels": (f"GPU time over stock (launches of `{KERNEL}`)", _gpu),
}
