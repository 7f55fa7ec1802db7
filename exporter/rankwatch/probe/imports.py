"""Waiting for the script to import torch.

We never import it first: scripts set variables such as OMP_NUM_THREADS ahead of their import, and
most processes of a job never need it.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

C10D = "torch.distributed.distributed_c10d"


def after_torch(callback: Callable[[], None]) -> None:
    """Call back once torch.distributed is loaded, which may be now."""
    after(C10D, callback)


def after(module: str, callback: Callable[[], None]) -> None:
    if module in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(module, callback))


class _Watcher:
    """A finder that lets the other finders do the work, and adds a step after the import.

    Python has no hook that runs after an import, so the module's loader is patched for one call.
    """

    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module = module
        self._callback = callback
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._module or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_call_back(module: ModuleType) -> None:
            loader.exec_module = execute  # type: ignore[method-assign]
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        loader.exec_module = execute_then_call_back  # type: ignore[method-assign]
        return spec
