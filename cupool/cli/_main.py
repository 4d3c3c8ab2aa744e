"""The group that holds the commands."""

import importlib
import os
from typing import Any

import click

from cupool._util.errors import CupoolError

_COMMANDS = {
    "bench": "_bench.command",
    "doctor": "_doctor.command",
    "plan": "_plan",
    "report": "_report",
    "run": "_run.command",
}


class _Commands(click.Group):
    """Imports a command only when it is used, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"cupool.cli.{_COMMANDS[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.pop("CUPOOL_INSTALL", None)  # each command chooses its own pools, and may need the simulator first
        try:
            return super().invoke(ctx)
        except CupoolError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cupool")
def main() -> None:
    """A CUDA caching allocator for CuPy, and the tools around it."""
