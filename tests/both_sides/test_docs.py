import json
import re

import pytest

from benchmarks import report
from tests.machine import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(
        code,
        id=f"{page.name}-{index}",
        marks=[pytest.mark.megatron] * ("import megatron" in code or "from megatron" in code),
    )
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet_runs(code):
    exec(code, {"__name__": "snippet"})


def test_the_benchmark_page_shows_the_stored_run():
    run = json.loads((ROOT / "benchmarks/results.json").read_text(encoding="utf-8"))
    assert report.tables(run) in (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
