"""Rewrites the benchmark page's results and charts from results.json: `python -m benchmarks.publish`."""

import json
from pathlib import Path

from benchmarks import plots, report

_HERE = Path(__file__).parent
_START, _END = "<!-- generated -->\n", "<!-- end -->\n"


def main() -> None:
    run, page = json.loads((_HERE / "results.json").read_text(encoding="utf-8")), _HERE.parent / "docs/benchmarks.md"
    before, rest = page.read_text(encoding="utf-8").split(_START)
    page.write_text(before + _START + report.tables(run) + _END + rest.split(_END)[1], encoding="utf-8")
    plots.write(run, page.with_name("images"))


if __name__ == "__main__":
    main()
