"""Finding the line in a stack that the user would open."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence

from rankwatch.records.replies import Frame, Location
from rankwatch.records.snapshot import Site

_USER, _LIBRARY, _FRAMEWORK = range(3)
STANDARD_LIBRARY = r"/lib(64)?/python3[.\d]*t?/(?!(site|dist)-packages/)"
_FRAMEWORK_FILE = re.compile(
    r"-packages/torch/|(^|/)torch/(_\w+|amp|autograd|cuda|distributed|nn|optim|utils)/"
    rf"|{STANDARD_LIBRARY}|(^|/)rankwatch/probe/|^<frozen "
)
_DECORATORS = {"wrapper", "decorate_context", "inner", "_fn", "hooked", "__call__"}
_WRAPS_COMMUNICATION = re.compile(r"/(distributed_c10d|c10d_logger)\.py$|^[^.]*$|\.(cpp|h|c|so)$")
_ENTRY_POINT = re.compile(r"<module>|main|_?cli")
_STARTS_A_PROGRAM = re.compile(r"(^|[_.])(main|cli|run|launch|app|start|(pre)?train|serve)(_|$)")
# Scripts call into these too, but their lines are never the ones to fix.
_KNOWN_LIBRARIES = re.compile(
    r"absl|accelerate|click|composer|datasets|debugpy|deepspeed|fire|hydra|ignite|ipdb|lightning"
    r"|lightning_fabric|mmengine|pytorch_lightning|rankwatch|ray|submitit|transformers|trl|typer"
    r"|tyro|uvicorn|uvloop|wandb"
)


def user_site(frames: Iterable[Location], user_code: Collection[str] = ()) -> Site | None:
    """The innermost frame of the user's own code. ``frames`` are innermost first.

    An installed package counts as the user's if it is in ``user_code``, if the script only starts
    it, or if nothing else on the stack does.
    """
    installed: list[Site] = []
    inside = None
    for function, file, line in frames:
        kind, bare = _kind(file), function.rpartition(".")[2]
        if kind != _FRAMEWORK:
            site = Site(function, file, line, inside)
            if kind == _USER and not _ENTRY_POINT.fullmatch(function):
                return site
            if kind == _USER:
                return _in_started_package(installed) or site
            if any(_is_in_package(file, name) for name in user_code):
                return site
            installed.append(site)
        if bare not in _DECORATORS:
            inside = function
    return _in_started_package(installed) or next(iter(installed), None)


def site_of(frames: Sequence[Frame], user_code: Collection[str] = ()) -> Site | None:
    return user_site((frame.location for frame in frames), user_code)


def caller_in_torch(frames: Iterable[Location]) -> Site | None:
    """For a thread that torch started, and that runs no line of the user's."""
    found = (frame for frame in frames if not _WRAPS_COMMUNICATION.search(frame[1]))
    return next((Site(*frame) for frame in found if frame[0] not in _DECORATORS), None)


def package_of(file: str) -> str | None:
    """The installed package that a file belongs to, unless it is a well-known library."""
    name = file.partition("-packages/")[2].partition("/")[0].removesuffix(".py")
    return (
        name if name and _kind(file) == _LIBRARY and not _KNOWN_LIBRARIES.fullmatch(name) else None
    )


def _is_in_package(file: str, package: str) -> bool:
    module = file.partition("-packages/")[2].removesuffix(".py").replace("/", ".")
    return f"{module}.".lower().startswith(f"{package}.".lower())


def _in_started_package(installed: Sequence[Site]) -> Site | None:
    own = [site for site in installed if package_of(site.file)]
    if own and _STARTS_A_PROGRAM.search(own[-1].function):
        return next(site for site in own if package_of(site.file) == package_of(own[-1].file))
    return None


@functools.lru_cache(maxsize=4096)
def _kind(file: str) -> int:
    if _FRAMEWORK_FILE.search(file):
        return _FRAMEWORK
    if file.endswith(".py"):
        return _LIBRARY if "-packages/" in file else _USER
    # What is left is a console script, generated code or a C++ frame.
    return _LIBRARY if file in ("<string>", "<stdin>") else _FRAMEWORK
