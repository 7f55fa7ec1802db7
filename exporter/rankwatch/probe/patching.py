"""Hooking a function of another library. Each caller says why there is no supported way."""

import functools
from collections.abc import Callable


def call_before(module: object, name: str, callback: Callable[..., object]) -> None:
    """Pass the arguments of each call to ``callback`` first."""
    original = getattr(module, name)

    @functools.wraps(original)
    def hooked(*args: object, **kwargs: object) -> object:
        callback(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(module, name, hooked)
