"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bench/**/README.md"))]
# Other pages' examples are tested with their parts.
RUNNABLE = ["README.md", "docs/allocator.md", "docs/streams.md", "docs/full-gpu.md"]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(sim, page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    code = (
        "import cupool.sim\ncupool.sim.enable()\n"
        f"for example in {examples!r}:\n    exec(example, {{}})\n    cupool.uninstall()\n"
        "print('violations:', cupool.sim.violations())"
    )
    assert examples and run_python(code, cwd=tmp_path).stdout.endswith("violations: []\n")


def test_the_readmes_example_runs_out_of_memory_on_cupys_pool():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    without = example.replace('cupool.install(limit="8GiB")', "")
    start = "import cupool.sim\ncupool.sim.enable(capacity='8GiB', data=False)\n"
    assert "OutOfMemoryError" in run_python(start + without, check=False).stderr
    run_python(start + example)
