"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bench/**/README.md"))]
# Other pages' examples are tested with their parts.
RUNNABLE = ["adopt", "full-gpu", "reference", "design", "try-it", "traces"]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_of_the_manual():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(sim, page, tmp_path):
    examples = EXAMPLE.findall((ROOT / f"docs/{page}.md").read_text())
    code = (
        "import cupool.sim\ncupool.sim.enable(data=False)\n"
        f"for example, _ in {examples!r}:\n    exec(example, {{}})\n    cupool.uninstall()\n    print('---')\n"
        "print('violations:', cupool.sim.violations())"
    )
    *outputs, end = run_python(code, cwd=tmp_path).stdout.split("---\n")
    assert examples and end == "violations: []\n"
    for (_, shown), output in zip(examples, outputs, strict=True):
        assert not shown or output == shown


def test_the_readmes_example_runs_out_of_memory_on_cupys_pool():
    example = EXAMPLE.search((ROOT / "README.md").read_text())[1]
    without = example.replace("cupool.install()", "")
    start = "import cupool.sim\ncupool.sim.enable(capacity='8GiB', data=False)\n"
    assert "OutOfMemoryError" in run_python(start + without, check=False).stderr
    run_python(start + example)
