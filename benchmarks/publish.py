"""Rewrites results.md and the manual's charts: `python -m benchmarks.publish [RESULTS.json ...]`.

The tables of any runs that are named first replace those of the same titles in results.json.
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import plots, report

_STORED = Path(__file__).with_name("results.json")


def _replace_tables(run: dict[str, Any], newer: dict[str, Any]) -> None:
    if not newer["versions"].items() <= run["versions"].items():
        sys.exit(f"the stored tables are from {run['versions']}; replace all of {_STORED} to change a version")
    tables = report.by_table(run["rows"]) | report.by_table([row | {"gpu": newer["gpu"]} for row in newer["rows"]])
    run["rows"] = [row for rows in tables.values() for row in rows]


def main(paths: list[str]) -> None:
    run, *newer = (json.loads(path.read_text(encoding="utf-8")) for path in (_STORED, *map(Path, paths)))
    for each in newer:
        _replace_tables(run, each)
    _STORED.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    _STORED.with_suffix(".md").write_text(report.page(run), encoding="utf-8")
    plots.write(run, _STORED.parent.parent / "docs/images")


if __name__ == "__main__":
    main(sys.argv[1:])
