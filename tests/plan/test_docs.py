"""The examples in docs/planning.md run, and print what the page shows."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from cupool.cli._plan import command

PAGE = (Path(__file__).parents[2] / "docs" / "planning.md").read_text()


def test_the_programs_print_what_the_page_shows(pool, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples, names = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL), {}
    assert len(examples) >= 2
    for program, shown in examples:
        exec(program, names)
        assert capsys.readouterr().out.strip() == shown.strip()


def test_the_command_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pattern = r"\$ cat buffers.csv\n(.*?)\$ cupool plan (.*?)\n(.*?)\$ cat planned.csv\n(.*?)```"
    [(rows, arguments, printed, written)] = re.findall(pattern, PAGE, re.DOTALL)
    Path("buffers.csv").write_text(rows)
    assert CliRunner().invoke(command, shlex.split(arguments)).output == printed
    assert Path("planned.csv").read_text() == written
