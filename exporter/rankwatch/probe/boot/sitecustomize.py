"""How ``rankwatch run`` gets into a job: this directory goes first on PYTHONPATH.

Every Python that the job starts runs this, whatever its version or environment. So the syntax
stays old, and rankwatch is loaded from beside this file instead of from ``sys.path``.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _watch_for_torch():
    # type: () -> None
    import importlib.util

    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("rankwatch", os.path.join(package, "__init__.py"))
    if spec and spec.loader and "rankwatch" not in sys.modules:
        sys.modules["rankwatch"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)

    from rankwatch.probe import imports

    imports.after_torch(_load_probe)


def _load_probe():
    # type: () -> None
    try:
        from rankwatch.probe import session
    except Exception:  # rankwatch was removed or half upgraded while the job started
        return
    session.boot()


def _run_the_users_own():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if (getattr(error, "name", None) or str(error).split()[-1]) != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if sys.version_info >= (3, 10):  # noqa: UP036
        _watch_for_torch()
finally:
    _run_the_users_own()
