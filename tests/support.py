"""Helpers for tests in any folder."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ON_GPU = os.environ.get("CUPOOL_TEST_GPU") == "1"


def run_python(code, env=None, *, args=(), cwd=None, check=True, timeout=400):
    """Run dedented `code` in a new interpreter, and return the CompletedProcess with its output as text.

    The child starts with no simulator, and can import from tests/. `env` adds to this process's environment, and a
    value of None removes a variable. With `check`, an exit status other than 0 fails the test and shows the output.
    """
    import_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": import_path, **(env or {})}
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if check and result.returncode:
        raise AssertionError(f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}")
    return result


def unwind_contexts():
    """Leave this thread with its current context and none beneath it. Return the number that were beneath it."""
    driver, context, stack = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), []
    while driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context.value:
        assert driver.cuCtxPopCurrent_v2(None) == 0
        stack.append(context.value)
    if stack:
        assert driver.cuCtxPushCurrent_v2(ctypes.c_void_p(stack[0])) == 0
    return len(stack[1:])
