"""A run's JSON as Markdown tables."""

from typing import Any

_Row = dict[str, Any]

_INTRODUCTION = """# Benchmark results

`python -m benchmarks.publish` writes this page from `results.json`, which also holds the quartiles. The manual has
[the method](../docs/benchmarks.md#method), and the reason for [each miss](../docs/benchmarks.md#missed-targets).

Each cell is a median time, with its ratio to the first column's time in brackets. Lower is better. After a ratio comes
its target, if it has one: the highest ratio that we accept. A size in MB is the peak memory that the call allocates.

"""


def page(run: dict[str, Any]) -> str:
    return _INTRODUCTION + tables(run)


def by_table(rows: list[_Row]) -> dict[str, list[_Row]]:
    return {title: [row for row in rows if row["table"] == title] for title in [row["table"] for row in rows]}


def tables(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    parts = [f"{run['gpu']}; {versions}."]
    for title, rows in by_table(run["rows"]).items():
        gpu = rows[0].get("gpu", run["gpu"])
        parts += f"## {title}", _table(title if gpu == run["gpu"] else f"{title} ({gpu})", rows)
    return "\n\n".join(parts) + "\n"


def _table(title: str, rows: list[_Row]) -> str:
    columns = list(dict.fromkeys(row["contender"] for row in rows))
    lines = [[title, *columns], ["---", *["--:"] * len(columns)]]
    for name in dict.fromkeys(row["benchmark"] for row in rows):
        cells = {row["contender"]: _cell(row, columns[0]) for row in rows if row["benchmark"] == name}
        lines.append([name, *(cells.get(column, "") for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(row: _Row, first: str) -> str:
    time = f"{row['median']:.1f} µs" if row["median"] < 2000 else f"{row['median'] / 1000:.2f} ms"
    memory = f", {row['megabytes']} MB" if "megabytes" in row else ""
    if row["contender"] == first:
        return time + memory
    return f"{time} ({row['ratio']:.3f}{_verdict(row['ratio'], row['target'])}){memory}"


def _verdict(ratio: float, target: float | None) -> str:
    if target is None:
        return ""
    return f", **misses {target:.2f}**" if ratio > target else f" ≤ {target:.2f}"
