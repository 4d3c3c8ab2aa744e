"""Python imports this at start-up in every process of a `cupool run`. That Python may not have cupool."""

import importlib
import os
import sys


def _boot() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        process = importlib.import_module("cupool.cli._run._process")
    except ImportError:
        pass  # another installation's Python runs as it would have
    else:
        process.start()
    # Give way to the sitecustomize that this one hides.
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _boot()
