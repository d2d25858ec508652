"""Rewrites the benchmark page's results and charts: `python -m benchmarks.publish [RESULTS.json ...]`.

The tables of any runs that are named first replace those of the same titles in results.json.
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import plots, report

_STORED = Path(__file__).with_name("results.json")
_START, _END = "<!-- generated -->\n", "<!-- end -->\n"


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
    page = _STORED.parent.parent / "docs/benchmarks.md"
    before, rest = page.read_text(encoding="utf-8").split(_START)
    page.write_text(before + _START + report.tables(run) + _END + rest.split(_END)[1], encoding="utf-8")
    plots.write(run, page.with_name("images"))


if __name__ == "__main__":
    main(sys.argv[1:])
