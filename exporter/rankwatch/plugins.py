"""Finding the classes in a package's files, so that adding a source or a sink edits no list."""

import functools
import importlib
import pkgutil
from typing import TypeVar

_T = TypeVar("_T")


@functools.cache
def subclasses(base: type[_T], package: str) -> list[type[_T]]:
    """In the order of the files' names. A sub-package must import its class in ``__init__``."""
    found, folders = [], importlib.import_module(package).__path__
    for _, name, _ in pkgutil.iter_modules(folders, f"{package}."):
        for value in vars(importlib.import_module(name)).values():
            is_own = isinstance(value, type) and value.__module__.startswith(name)
            if is_own and issubclass(value, base) and value is not base:
                found.append(value)
    return found
