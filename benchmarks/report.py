"""A run's JSON as a Markdown table."""

from typing import Any


def table(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        f"{run['gpu']}; {versions}.",
        "",
        "| Benchmark | Tokens | Framework | Contender | µs | Quartiles | Ratio | Target |",
        "|---|--:|---|---|--:|--:|--:|---|",
    ]
    previous = None
    for row in run["rows"]:
        heading = (row["benchmark"], row["tokens"]) if row["benchmark"] != previous else ("", "")
        previous = row["benchmark"]
        target = "" if row["target"] is None else f"{row['target']:.2f}, {'met' if met(row) else '**missed**'}"
        times = (f"{row['median']:.1f}", f"{row['low']:.1f} to {row['high']:.1f}", f"{row['ratio']:.3f}")
        lines.append("| " + " | ".join(map(str, (*heading, row["framework"], row["contender"], *times, target))) + " |")
    return "\n".join(lines) + "\n"


def met(row: dict[str, Any]) -> bool:
    return row["target"] is None or row["ratio"] <= row["target"]
