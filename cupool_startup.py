"""Python calls `start` as it starts, through cupool.pth or cupool.start. It lies outside the package so that it loads
in no time.
"""

import os
import sys

_started = False


def start() -> None:
    global _started
    if _started:  # in a virtual environment, Python reads each .pth file twice
        return
    _started = True
    if os.environ.get("CUPOOL_RUN"):
        _join_the_run()
    elif _is_asked_for():
        _wait_for_cupy()


def _is_asked_for() -> bool:
    return os.environ.get("CUPOOL_INSTALL", "").strip().lower() not in ("", "0", "false", "no", "off")


def _join_the_run() -> None:
    """`cupool run` reaches Python through PYTHONPATH, which a shell script may replace and `python -E` ignores."""
    if not any(folder.endswith("/cupool/cli/_run/boot") for folder in sys.path):
        from cupool.cli._run import _process

        _process.start()


def _wait_for_cupy() -> None:
    import importlib.util
    from importlib.machinery import PathFinder

    # Importing cupool._util.imports by its name would load the whole package first.
    package = importlib.util.find_spec("cupool")
    folders = package.submodule_search_locations if package else None
    spec = PathFinder.find_spec("imports", [f"{folder}/_util" for folder in folders or ()])
    if spec and spec.loader:
        imports = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(imports)
        for name in ("cupy", "cupool"):
            imports.when_imported(name, _turn_on)


def _turn_on() -> None:
    if _is_asked_for():  # cupool's own commands take the variable away
        from cupool.integrations import _automatic

        _automatic.start_for_cupy()
