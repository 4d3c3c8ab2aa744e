"""How the job was started, which decides how its user gives the pool an option."""

import contextlib
import enum
import json
import os
import sys
from typing import Any

from cupool._diagnosis.places import ipython_shell

_RUN_VARIABLE = "CUPOOL_RUN"
_VARIABLES = {
    "backend": "CUPOOL_BACKEND",
    "compact": "CUPOOL_COMPACT",
    "limit": "CUPY_GPU_MEMORY_LIMIT",
    "overflow": "CUPOOL_OVERFLOW",
}


class Launch(enum.Enum):
    """Each value tells the user how to set an option."""

    INSTALL = 'use `cupool.install({option}="{value}")`'
    OWN_POOL = 'use `cupool.MemoryPool({option}="{value}")`'
    RUN = "start the job with `cupool run --{option} {value}`"
    ENVIRONMENT = "start the job with `{variable}={value}` in its environment"
    NOTEBOOK = 'run `import cupool; cupool.install({option}="{value}")` in a cell'
    DASK_PLUGIN = 'use `client.register_plugin(CupoolPlugin({option}="{value}"))`'
    DASK_PRELOAD = "start each worker with `--cupool-{option} {value}`"

    def set(self, option: str, value: str) -> str:
        """The instruction for an option that is at its default."""
        return self.value.format(option=option, value=value, variable=_VARIABLES[option])

    def change(self, option: str, value: str) -> str:
        """The instruction for an option that the user has set. It must be changed where it was set."""
        if self == Launch.RUN and _is_flag_of_the_run(option):
            return self.set(option, value)
        if os.environ.get(_VARIABLES[option]) and self != Launch.NOTEBOOK:
            return Launch.ENVIRONMENT.set(option, value)
        # The program's own call of `install` outranks both the flags and the variables.
        return (Launch.INSTALL if self in (Launch.RUN, Launch.ENVIRONMENT) else self).set(option, value)

    def show_sites(self) -> str:
        """The instruction that gives blocks their call sites."""
        if self == Launch.NOTEBOOK:
            return "After `%load_ext cupool`, this error names the lines that allocated them."
        if self == Launch.DASK_PLUGIN:
            return "With `CupoolPlugin(trace=True)`, this error names the lines that allocated them."
        if self == Launch.DASK_PRELOAD:
            return "With `--cupool-trace`, this error names the lines that allocated them."
        return "" if self == Launch.RUN else "`cupool run` names the lines that allocated them."


def current(installed: bool) -> Launch:
    """`installed` says that the pool is the installed one, rather than one that the program made for itself."""
    if not installed:
        return Launch.OWN_POOL
    worker = dask_worker()
    if worker and "cupool" in worker.plugins:
        preloaded = any(preload.name == "cupool.integrations.dask" for preload in worker.preloads)
        return Launch.DASK_PRELOAD if preloaded else Launch.DASK_PLUGIN
    if ipython_shell():
        return Launch.NOTEBOOK
    if os.environ.get(_RUN_VARIABLE):
        return Launch.RUN
    if os.environ.get("CUPOOL_INSTALL", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return Launch.ENVIRONMENT
    return Launch.INSTALL


def dask_worker() -> Any:
    """The worker whose task this thread is running, or None."""
    get_worker = getattr(sys.modules.get("distributed"), "get_worker", None)
    with contextlib.suppress(ValueError):
        return get_worker() if get_worker else None
    return None


def _is_flag_of_the_run(option: str) -> bool:
    return json.loads(os.environ.get(_RUN_VARIABLE) or "{}").get("pool", {}).get(option) not in (None, "auto")
