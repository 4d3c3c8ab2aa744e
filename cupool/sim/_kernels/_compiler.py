"""Builds a kernel's CUDA source into a shared library for the host, and keeps it on disk."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cupool._util.errors import DriverError
from cupool.sim._errors import NotSimulatedError

_HERE = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O1", "-fPIC", "-pipe", "-w", "-fwhole-program", "-fvisibility=hidden", "-fno-use-linker-plugin"),
    # What CUDA code takes for granted.
    *("-fpermissive", "-fwrapv", "-fsigned-char", "-fno-strict-aliasing", "-ffp-contract=off"),
    # What it does without.
    *("-fno-exceptions", "-fno-rtti", "-fno-math-errno", "-fno-threadsafe-statics"),
)
_CUPY_HEADERS = "".join(
    f"#include <cupy/{name}>\n" for name in ("complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h")
)
_OWN_HEADER = re.compile(r'#\s*include\s*"(?!cupy/)')
_JIT = "-DCUPY_JIT_MODE"
_SMALL_HEADERS = {
    **dict.fromkeys(["assert.h", "cassert", "cuda_runtime.h", "device_launch_parameters.h"], ""),
    **{
        f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda {{ namespace std = ::std; }}\n"
        for name in ("cmath", "cstddef", "cstdint", "limits", "tuple", "type_traits", "utility")
    },
    "cuda_fp16.h": '#include "half.h"\n',
    "with_cupy.h": f'#include "shim.h"\n{_CUPY_HEADERS}',
    "with_jit.h": f'#include "shim.h"\n#include <tuple>\n#define CUPY_JIT_MODE 1\n{_CUPY_HEADERS}',
    # CuPy's special functions ask for std::complex, and are passed Thrust's.
    "complex": "#include <cupy/complex.cuh>\nnamespace std {\n"
    + "".join(
        f"using thrust::{name};\n"
        for name in ["complex", "abs", "conj", "cos", "exp", "imag", "log", "norm", "pow", "real", "sin", "sqrt"]
    )
    + "}\n",
    "plain.h": '#include "shim.h"\n',
    "thrust/detail/config.h": '#include "config/namespace.h"\n',
    "thrust/detail/config/namespace.h": (
        "#define THRUST_NAMESPACE_BEGIN namespace thrust {\n#define THRUST_NAMESPACE_END }\n"
    ),
}
# What no macro can translate.
_REWRITES = (
    (
        r"extern\s+__shared__\s+(?:__align__\(.*?\)\s+)?([^;\[]+?)\s*\b(\w+)\s*\[\s*\]\s*;",
        r"\1 *const \2 = (\1 *)cusim::dynamic_shared;",
    ),
    (r"\bstatic\s+__shared__|__shared__\s+static\b", "__shared__"),
    # NVRTC has no standard headers, so kernels declare these types and constants themselves.
    (r"\btypedef[\w\s]+\b(u?int\d+_t|s?size_t|ptrdiff_t)\s*;", ""),
    (r"\b(__constant__|constexpr|const)\s+double\s+M_(E|PI|PI_2|PI_4|LN2|LN10|SQRT2|SQRT1_2)\s*=[^;]+;", ""),
)


class Compiler:
    """The host's C++ compiler, set up for one installation of CuPy."""

    def __init__(self, cupy_headers: Path, cupy_version: str) -> None:
        self._command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        program = shutil.which(self._command[0])
        if program is None:
            raise DriverError(
                f"kernels that compute need a C++ compiler, and {self._command[0]!r} was not found. "
                "Install g++, or name a compiler in CXX."
            )
        headers = {path.name: path.read_text() for path in sorted(_HERE.glob("*.h"))} | _SMALL_HEADERS
        key = _digest(self._command, program, Path(program).stat().st_mtime, cupy_version, headers, _FLAGS)
        self._folder = _cache_folder() / key
        self._flags = [*_FLAGS, f"-I{self._folder}/include", f"-I{cupy_headers}"]
        try:
            self._write_headers(headers)
        except OSError as error:
            raise DriverError(
                f"cannot keep compiled kernels: {error}. Set CUPOOL_CACHE_DIR to another folder."
            ) from None

    def build(self, source: str, name: str, options: Sequence[str]) -> Path:
        """The library whose `cusim_exported` is the named kernel. `options` are the kernel's own -D, -U and -I."""
        header = "plain.h"
        if source.startswith(_CUPY_HEADERS):
            header = "with_jit.h" if _JIT in options else "with_cupy.h"
            # The header defines it. The compiler would pass over a precompiled header if the option did too.
            options = [option for option in options if option != _JIT]
        text = source.removeprefix(_CUPY_HEADERS)
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text)
        arguments = [*options, "-include", self._prelude(header, name), "-xc++", "-"]
        key = [header, text, name, options]
        if _OWN_HEADER.search(text) or any(option.startswith(("-I", "-include")) for option in options):
            key.append(self._run([*arguments, "-E"], name, text))  # its headers may have been edited
        library = self._folder / f"{_digest(*key)}.so"
        if not library.exists():
            with _whole_or_absent(library) as partial:
                linking = ["-shared", "-nostdlib", "-lgcc", "-o", str(partial)]
                self._run([*arguments, *linking], name, f"{text}\nCUSIM_EXPORT({name})\n")
        return library

    def _write_headers(self, headers: dict[str, str]) -> None:
        for name, text in headers.items():
            path = self._folder / "include" / name
            if not path.exists():
                with _whole_or_absent(path) as partial:
                    partial.write_text(text)

    def _prelude(self, header: str, kernel: str) -> str:
        """Precompiles the header on first use, which makes each kernel several times cheaper."""
        path = self._folder / "include" / header
        precompiled = path.with_suffix(".h.gch")
        if not precompiled.exists():
            with _whole_or_absent(precompiled) as partial:
                self._run(["-xc++-header", str(path), "-o", str(partial)], kernel)
        return str(path)

    def _run(self, arguments: Sequence[str], kernel: str, source: str = "") -> str:
        result = subprocess.run([*self._command, *self._flags, *arguments], input=source.encode(), capture_output=True)
        if result.returncode:
            log = result.stderr.decode(errors="replace").splitlines()
            errors = [line for line in log if "error" in line.lower()] or log
            raise NotSimulatedError(f"kernel {kernel}", reason="\n".join(["The host's compiler said:", *errors[:5]]))
        return result.stdout.decode(errors="replace")


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cupool")
    return Path(os.environ.get("CUPOOL_CACHE_DIR") or usual, "kernels").absolute()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def _whole_or_absent(path: Path) -> Iterator[Path]:
    """A place to write the file, from which it is moved into view. Other processes share the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        partial.replace(path)
