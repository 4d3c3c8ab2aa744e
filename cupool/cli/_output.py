"""What every command shares: `--json`, `--force` and progress bars."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.progress import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
force_option = click.option("--force", is_flag=True, help="Overwrite output files that exist.")
output_path = click.Path(dir_okay=False, path_type=Path)


def progress() -> "Progress":
    """A progress bar on stderr, which shows only on a terminal."""
    # Importing rich takes as long as some commands do.
    from rich.console import Console
    from rich.progress import Progress

    screen = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return Progress(console=screen, transient=True, disable=not screen.is_terminal)


def print_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2))


def check_output(path: Path | None, force: bool) -> None:
    """Refuse, before any work is done, a file that could not or should not be written."""
    if path is None:
        return
    if path.is_file() and not force:
        raise click.ClickException(f"{path} exists; pass --force to overwrite it")
    if not path.parent.is_dir():
        raise click.ClickException(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.ClickException(f"cannot write {path}: permission denied")
