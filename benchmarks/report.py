"""A run's JSON as Markdown tables."""

from typing import Any

_Row = dict[str, Any]


def by_table(rows: list[_Row]) -> dict[str, list[_Row]]:
    return {title: [row for row in rows if row["table"] == title] for title in [row["table"] for row in rows]}


def tables(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    parts = [f"{run['gpu']}; {versions}."]
    for title, rows in by_table(run["rows"]).items():
        gpu = rows[0].get("gpu", run["gpu"])
        parts += f"### {title}", _table(title if gpu == run["gpu"] else f"{title} ({gpu})", rows)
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
    missed = row["target"] is not None and row["ratio"] > row["target"]
    note = f", **misses {row['target']:.2f}**" if missed else ""
    return f"{time} ({row['ratio']:.3f}{note}){memory}"
