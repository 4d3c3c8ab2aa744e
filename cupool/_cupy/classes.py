"""Lets cupool's objects pass `isinstance` for CuPy's classes.

They cannot derive from those classes, since importing cupool must not import CuPy. But `isinstance` also consults an
object's `__class__`, which can be worked out when it is asked for.
"""

import functools
import sys


def passing_for(ours: type, module: str, name: str) -> type:
    """The `__class__` for an instance of `ours` that is to count as CuPy's `module.name`."""
    theirs = getattr(sys.modules.get(module), name, None)
    return _subclass(ours, theirs) if isinstance(theirs, type) else ours


@functools.cache
def _subclass(ours: type, theirs: type) -> type:
    """A subclass of `theirs` with the name of `ours`. Calling it makes one of `ours`."""

    def make(_: type, *arguments: object, **options: object) -> object:
        return ours(*arguments, **options)

    return type(ours.__name__, (theirs,), {"__module__": ours.__module__, "__doc__": ours.__doc__, "__new__": make})
