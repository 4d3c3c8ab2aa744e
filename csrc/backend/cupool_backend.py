"""The build backend: setuptools' own, but it asks for cffi only after setup.py has accepted the interpreter.

On free-threaded Python 3.13, installing cffi first would end in cffi's traceback instead of setup.py's one line.
"""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), "cffi>=1.17"]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
