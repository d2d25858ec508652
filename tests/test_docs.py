import json
import re
import runpy

import pytest

from benchmarks import report
from tests.machine import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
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


def test_the_benchmark_page_shows_the_stored_run():
    run = json.loads((ROOT / "benchmarks/results.json").read_text(encoding="utf-8"))
    assert report.tables(run) in (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_reach_their_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(encoding="utf-8"), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)], path
