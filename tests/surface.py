"""Lists the public surface of the cupool that is imported: names, arguments, flags and C functions.

Run with a release on the import path, it prints the listing that test_released_surface.py holds later versions to.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import typing
from pathlib import Path

import cupool
from cupool.cli import main

MODULES = ["", ".integrations", ".integrations.dask", ".integrations.numba", ".plan", ".sim", ".trace"]
PROTOCOLS = {f"__{name}__" for name in "call contains enter exit getitem iter len".split()}  # noqa: SIM905


def is_ours(value):
    return getattr(value, "__module__", "").startswith("cupool")


def parameters(function):
    """Each as its name, its kind, and its default: the value if that is plain, and else "optional" or "required"."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if value is None or isinstance(value, int | float | str | tuple) else "optional"

    return [[each.name, each.kind.name, default(each.default)] for each in found if each.name != "self"]


def members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    defined = [member for base in kind.__mro__ if is_ours(base) for member in vars(base)]
    for member in sorted({*fields, *defined}):
        if not member.startswith("_") or member in PROTOCOLS:
            value = getattr(kind, member, None)
            yield f"{name}.{member}", parameters(value) if inspect.isroutine(value) else None


def python_names():
    modules = {f"cupool{suffix}": importlib.import_module(f"cupool{suffix}") for suffix in MODULES}
    public = {f"{path}.{name}": getattr(module, name) for path, module in modules.items() for name in module.__all__}
    for name, value in public.items():
        yield name, parameters(value) if callable(value) else None
        if inspect.isclass(value):
            yield from members(name, value)
            bases = [base for base in value.__mro__[1:-1] if base in public.values() or base.__module__ == "builtins"]
            yield from ((f"{name} is a {base.__name__}", None) for base in bases)
        elif inspect.isfunction(value):
            with contextlib.suppress(NameError):  # an annotation that only a type checker can resolve
                result = typing.get_type_hints(value).get("return")
                if inspect.isclass(result) and is_ours(result) and result not in public.values():
                    yield from members(f"{name}()", result)


def flags(path="cupool", command=main):
    for position, each in enumerate(each for each in command.params if each.param_type_name == "argument"):
        yield f"{path} argument {position}{' and more' if each.nargs < 0 else ''}", None
    for each in command.params:
        for flag in [*each.opts, *each.secondary_opts] if each.param_type_name == "option" else ():
            yield f"{path} {flag}{'' if each.is_flag else ' VALUE'}", None
            yield from ((f"{path} {flag} {choice}", None) for choice in getattr(each.type, "choices", ()))
    for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
        yield f"{path} {name}", None
        yield from flags(f"{path} {name}", command.get_command(None, name))


def c_names():
    header = re.sub(r"/\*.*?\*/", "", (Path(cupool.include_path()) / "cupool.h").read_text(), flags=re.DOTALL)
    for text in re.findall(r"^CUPOOL_API ([^;]*);", header, re.MULTILINE) + re.findall(r"CUPOOL_\w+ = \d+", header):
        yield "C: " + " ".join(text.split()), None


def listing():
    return dict([*python_names(), *flags(), *c_names()])


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in listing().items()) + "\n}")
