"""Building from source."""

from pathlib import Path

from support import run_python


def test_free_threaded_python_is_refused_in_one_line_before_cffi_is_asked_for():
    code = """
        import sys, sysconfig
        sys.path.insert(0, "csrc/backend")
        import cupool_backend
        sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
        cupool_backend.get_requires_for_build_wheel()
    """
    result = run_python(code, cwd=Path(__file__).parents[1], check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("cupool does not support free-threaded Python")
