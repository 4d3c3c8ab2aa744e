"""CuPy's hook and the C interface need Python, so tests marked `sanitized` run again on a sanitized build."""

import os
import runpy
import subprocess
import sys
import sysconfig

RUN = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("cupool._core", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
import cupool
assert cupool.library_path() == sys.argv[1]
raise SystemExit(pytest.main(["-q", "-x", "-s", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def test_the_hook_and_the_c_interface_are_clean(asan, csrc, tmp_path, monkeypatch):
    monkeypatch.chdir(csrc.parent)
    recipe, glue, target = runpy.run_path("csrc/build.py"), tmp_path / "_core.c", tmp_path.resolve() / "_core.abi3.so"
    recipe["ffi"].emit_c_code(str(glue))
    sources = [csrc.parent / source for folder in recipe["FOLDERS"] for source in folder.glob("*.c")]
    inputs = [asan.objects.get(source, source) for source in sources]
    flags = "-DPy_LIMITED_API=0x030B0000", f"-I{sysconfig.get_path('include')}", "-shared"
    asan.compile(*flags, "-w", glue, *inputs, "-ldl", "-o", target)

    # The sanitizer must be loaded first, and must find the C++ library to let PyTorch's exception through.
    first = [
        subprocess.check_output([asan.compiler[0], f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    options = "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=2"
    variables = {"LD_PRELOAD": " ".join(first), "ASAN_OPTIONS": options, "PYTHONMALLOC": "malloc"}
    chosen = "core", "integrations/test_c.py", "-m", "sanitized and not own_interpreter"
    if "CUPOOL_TEST_EXAMPLES" not in os.environ:
        # Its hundreds of garbage collections take minutes here. threads.c runs out of memory beside trims too.
        chosen += "-k", "not threads_run_out_of_memory"
    command = [*asan.launcher, sys.executable, "-c", RUN, target, *chosen]
    result = subprocess.run(command, env=os.environ | variables, cwd="tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
