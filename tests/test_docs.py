import json
import re
import runpy

import pytest

from benchmarks import report
from tests.machine import ROOT

RESULTS = ROOT / "benchmarks/results.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", RESULTS, *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(
        code,
        id=f"{page.name}-{index}",
        marks=[pytest.mark.megatron] * ("import megatron" in code or "from megatron" in code)
        + [pytest.mark.diffusers] * ("from diffusers" in code)
        + [pytest.mark.flax] * ("nnx" in code),
    )
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet_runs(code, tmp_path):
    """From a file, since Triton reads a kernel's source."""
    (path := tmp_path / "snippet.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(path), run_name="snippet")


def test_the_results_page_shows_the_stored_run():
    run = json.loads(RESULTS.with_suffix(".json").read_text(encoding="utf-8"))
    assert RESULTS.read_text(encoding="utf-8") == report.page(run)


@pytest.mark.parametrize(
    ("target", "shown"), [(None, "(1.030)"), (1.06, "(1.030 ≤ 1.06)"), (1.02, "(1.030, **misses 1.02**)")]
)
def test_a_result_is_shown_beside_its_target(target, shown):
    copy = {"table": "T", "benchmark": "b", "contender": "copy", "median": 100.0, "ratio": 1.0, "target": None}
    ours = copy | {"contender": "ours", "median": 103.0, "ratio": 1.03, "target": target}
    assert f"| b | 100.0 µs | 103.0 µs {shown} |" in report.tables({"gpu": "G", "versions": {}, "rows": [copy, ours]})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_reach_their_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(encoding="utf-8"), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)], path
