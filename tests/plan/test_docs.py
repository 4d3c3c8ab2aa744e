import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["planning.md", "planned-pools.md"])
def test_the_manuals_examples_run(pool, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)
    assert len(blocks) >= 2
    exec("\n".join(blocks), {})
