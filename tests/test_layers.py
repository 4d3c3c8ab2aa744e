"""C files depend on each other in one direction only."""

import pytest
from layers import CSRC, dependencies, find_cycle

# Each entry names the folders of csrc that are checked together.
LAYERED = [("sim",), ("platform", "core", "relocate", "validate")]


@pytest.mark.parametrize("folders", LAYERED, ids="+".join)
def test_no_file_depends_on_itself_by_way_of_others(folders, tmp_path):
    uses = dependencies([source for folder in folders for source in sorted((CSRC / folder).glob("*.c"))], tmp_path)
    assert any(uses.values())
    assert find_cycle(uses) == []


def test_a_cycle_of_three_files_is_found_even_through_a_variable(tmp_path):
    folder = tmp_path / "part"
    folder.mkdir()
    (folder / "a.c").write_text("int b(void); int count; int a(void) { return b(); }")
    (folder / "b.c").write_text("int c(void); int b(void) { return c(); }")
    (folder / "c.c").write_text("extern int count; int c(void) { return count; }")
    assert sorted(find_cycle(dependencies(list(folder.iterdir()), tmp_path))) == [
        "part/a.c uses part/b.c: b",
        "part/b.c uses part/c.c: c",
        "part/c.c uses part/a.c: count",
    ]
