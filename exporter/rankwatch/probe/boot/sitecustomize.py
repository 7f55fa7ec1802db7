"""How ``rankwatch run`` and ``rankwatch env`` get into a job: this directory leads PYTHONPATH.

Every Python that starts under them runs this, whatever its version or environment. So the syntax
stays old, nothing is imported before torch or rankwatch is, and rankwatch is loaded from beside
this file instead of from ``sys.path``.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_BOOT = os.path.join("rankwatch", "probe", "boot")


class _RankwatchFinder:
    def __init__(self):
        # type: () -> None
        self._is_watching = self._is_searching = False

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        try:
            if name == "torch.distributed" and not self._is_watching:
                self._is_watching = True
                _watch_for_torch()
            elif name == "rankwatch" and not self._is_searching:
                self._is_searching = True
                try:
                    return _newer_package()  # type: ignore[no-untyped-call]
                finally:
                    self._is_searching = False
        except Exception:  # rankwatch was removed or half upgraded while the job started
            pass
        return None


def _newer_package():  # type: ignore[no-untyped-def]
    """Ours, unless the job's environment has a later release.

    An earlier one may refuse the site's variables, and a script may need what a later one adds.
    """
    import importlib.util

    ours = os.path.join(_PACKAGE, "__init__.py")
    theirs = importlib.util.find_spec("rankwatch")
    if theirs and theirs.origin and _release(theirs.origin) > _release(ours):
        if "RANKWATCH_SITE_PYTHON" in os.environ:  # the agent should be as new as the probe
            os.environ["RANKWATCH_SITE_PYTHON"] = sys.executable
        return theirs
    return importlib.util.spec_from_file_location("rankwatch", ours) if _release(ours) else None


def _release(path):
    # type: (str) -> list[int]
    import re

    try:
        with open(path, "rb") as file:
            found = re.search(b'(?m)^__version__ = "([0-9]+(?:[.][0-9]+)*)', file.read())
    except OSError:
        return []
    return [int(part) for part in found.group(1).split(b".")] if found else []


def _watch_for_torch():
    # type: () -> None
    """A finder holds the global import lock, so importing our package here could deadlock."""
    import importlib.util

    path = os.path.join(_PACKAGE, "probe", "imports.py")
    spec = importlib.util.spec_from_file_location("rankwatch_imports", path)
    if spec and spec.loader:
        imports = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(imports)
        imports.after_torch(_load_probe)


def _load_probe():
    # type: () -> None
    try:
        from rankwatch.probe import session
    except Exception:  # as above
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


# Another release's directory goes too, as when a job's own `rankwatch run` runs under the site's.
sys.path[:] = [entry for entry in sys.path if not os.path.abspath(entry).endswith(_BOOT)]
if sys.version_info >= (3, 10):  # noqa: UP036
    sys.meta_path.insert(0, _RankwatchFinder())
_run_the_users_own()
