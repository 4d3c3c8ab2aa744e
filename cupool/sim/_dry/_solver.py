"""cuSOLVER. CuPy asks it how much scratch a routine needs, and allocates that itself."""

import functools
from collections.abc import Callable

from cupool.sim._dry import _calls

_PANEL = 256
"""Blocked routines work on a panel of about this many rows or columns at a time."""


def panels(rows: int, columns: int) -> int:
    return (rows + columns) * min(_PANEL, rows, columns)


def svd(rows: int, columns: int) -> int:
    return rows * columns + min(rows, columns) ** 2 + panels(rows, columns)


def eigenvalues(size: int) -> int:
    return 3 * size * size + panels(size, size)


# The elements that each routine needs, from the arguments of its query. cuSOLVER's manual gives only getrf's.
_ELEMENTS: dict[str, Callable[..., int]] = {
    "getrf": lambda handle, m, n, *_: m * n,
    "potrf": lambda handle, triangle, n, *_: panels(n, n),
    "sytrf": lambda handle, n, *_: panels(n, n),
    **dict.fromkeys(("geqrf", "orgqr", "ungqr", "gebrd"), lambda handle, m, n, *_: panels(m, n)),
    **dict.fromkeys(("ormqr", "unmqr"), lambda handle, side, transpose, m, n, k, *_: panels(m, max(n, k))),
    **dict.fromkeys(("syevd", "heevd"), lambda handle, job, triangle, n, *_: eigenvalues(n)),
    "gesvd": lambda handle, m, n: svd(m, n),
}


def function(name: str) -> _calls.Function | None:
    if name == "_getVersion":
        return lambda: (12, 0, 0)
    if name in ("xsyevd_bufferSize", "xgeev_bufferSize"):
        return _query_in_bytes
    if name.endswith("_bufferSize"):
        elements = _ELEMENTS.get(name[1:].removesuffix("_bufferSize"))
        return elements and functools.partial(_query_in_elements, elements, _calls.ITEM_BYTES[name[0]])
    if "csrlsv" in name:
        return _solve_sparse
    return _calls.plain(name)


def _query_in_elements(elements: Callable[..., int], item_bytes: int, *arguments: int) -> int:
    return _calls.expect_scratch("cuSOLVER", elements(*arguments) * item_bytes) // item_bytes


def _query_in_bytes(
    handle: int, options: int, job: int, other_job: int, n: int, dtype: int, *_: int
) -> tuple[int, int]:
    """On the device, and on the host."""
    return _calls.expect_scratch("cuSOLVER", eigenvalues(n) * _calls.item_bytes(dtype)), 0


def _solve_sparse(*arguments: int) -> None:
    """It allocates past the pool. The last argument gets the first singular row, or -1."""
    _calls.launch(*arguments)
    _calls.write_to_host(arguments[-1], -1, 4)
