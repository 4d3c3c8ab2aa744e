"""Which installed code is the program itself, judging by how Python was started."""

import re
import sys
from pathlib import Path

from cupool._diagnosis import call_sites

_LONGEST_LAUNCHER = 4096
# What pip, uv, conda and Poetry write for a console script.
_LAUNCHER = re.compile(r"^from (\w+)[\w.]* import (\w+)$.*^ *sys\.exit\(\2[\w.]*\(\)\)$", re.MULTILINE | re.DOTALL)


def find_own_code() -> None:
    """Make call sites lie in the program's package. This must run before the program, which may change `sys.argv`."""
    script = sys.argv[0] if sys.argv else ""
    if script == "-m":
        # Python has left out the module's name, which may be joined to its flags, as in -um or -mjob.
        module = re.sub(r"^-\w*?m", "", sys.orig_argv[-len(sys.argv)])
        _add(module.partition(".")[0])
    elif package := _launched_package(Path(script)):
        _add(package)
        call_sites.launchers.append(script if script.startswith("/") else f"{Path.cwd()}/{script}")
    elif "-packages/" in script:
        _add(script.rpartition("-packages/")[2].partition("/")[0].removesuffix(".py"))


def _add(package: str) -> None:
    if package not in (*sys.stdlib_module_names, *call_sites.own_packages):
        call_sites.own_packages.append(package)


def _launched_package(script: Path) -> str | None:
    try:
        if not script.is_file() or script.stat().st_size > _LONGEST_LAUNCHER:
            return None
        text = script.read_text(errors="replace")
    except OSError:
        return None
    match = _LAUNCHER.search(text)
    return match[1] if match and "\ndef " not in text else None
