"""The list of a directory's incidents. It blocks and the disk may be remote, so use threads."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rankwatch.diagnosis.verdict import Origin
from rankwatch.incidents import gaps, guard
from rankwatch.incidents.folder import Folder
from rankwatch.records import as_text
from rankwatch.records.incident import FINAL_VERDICT, MANIFEST, NAME, VERDICT, Manifest, slug

ORIGINS = tuple(origin.value for origin in Origin)
_MAX_BYTES = 32 << 20


class Entry(msgspec.Struct, gc=False):
    """Its JSON is a public format: fields are only ever added."""

    id: str
    path: str
    run: str | None = None
    trigger: str | None = None
    created: str | None = None
    summary: str | None = None
    complete: bool | None = None
    status: str | None = None
    cause: str | None = None
    origin: str | None = None
    culprits: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    """Those that the verdict blames, and the culprits'. Without any, the one that saved it."""
    lacks: tuple[str, ...] = ()


class Found(msgspec.Struct, frozen=True, gc=False):
    entry: Entry
    guard: guard.Guard | None


@dataclass(frozen=True)
class Filter:
    run: str | None = None
    host: str | None = None
    origin: str | None = None

    def __post_init__(self) -> None:
        if self.origin not in (None, *ORIGINS):
            raise ValueError(f"the origin must be one of {', '.join(ORIGINS)}, not {self.origin!r}")

    def matches(self, entry: Entry) -> bool:
        return (
            self.run in (None, entry.run)
            and self.origin in (None, entry.origin)
            and (self.host is None or any(_is_same_host(self.host, host) for host in entry.hosts))
        )


@dataclass
class Listing:
    found: list[Found] = field(default_factory=list)
    """Newest first."""
    unreadable: list[str] = field(default_factory=list)
    """The paths of the incidents that this user may not open."""
    problems: list[str] = field(default_factory=list)
    """Why a directory could not be listed. One that does not exist yet merely has no incidents."""

    def warnings(self, run: str | None) -> list[str]:
        part = f"Z-{slug(run)}-" if run else ""
        count = sum(part in path for path in self.unreadable)
        closed = (
            f"{count} more cannot be read by this user (uid {os.geteuid()}); a job that "
            "is given --incident-group lets that group read its incidents"
        )
        return self.problems + [closed] * bool(count)


class Index:
    """For a server. It reads a complete incident again only once its folder has changed."""

    def __init__(self) -> None:
        self._known: dict[Path, dict[str, tuple[int, Found]]] = {}
        self._lock = threading.Lock()

    def listing(self, directories: Iterable[Path]) -> Listing:
        whole = Listing()
        with self._lock:  # requests that overlap would only read the same files twice
            for directory in directories:
                part = self._listing(directory)
                whole.found += part.found
                whole.unreadable += part.unreadable
                whole.problems += part.problems
        whole.found.sort(key=_age, reverse=True)
        return whole

    def _listing(self, directory: Path) -> Listing:
        before, known = self._known.get(directory, {}), {}

        def remembered(path: str) -> Found:
            changed, earlier = os.lstat(path).st_ctime_ns, before.get(path)
            found = earlier[1] if earlier and earlier[0] == changed else look_up(path)
            if found.entry.complete:
                known[path] = changed, found
            return found

        found, self._known[directory] = listing(directory, remembered), known
        return found


def look_up(path: str) -> Found:
    """Raises OSError if the folder cannot be opened."""
    with Folder(path) as folder:
        manifest = folder.read(MANIFEST, Manifest, _MAX_BYTES)
        verdict = folder.read(VERDICT, _Verdict, _MAX_BYTES)
        has_final = verdict is not None and folder.has(FINAL_VERDICT)
        final = folder.read(FINAL_VERDICT, _Verdict, _MAX_BYTES) if has_final else None
        # The guard is written first and read last, so no evidence is ever seen without it.
        its_guard = guard.read(folder)
        culprits = tuple([found.rank for found in verdict.culprits]) if verdict else None
        entry = Entry(path.rpartition("/")[2], as_text(path))
        entry.lacks = gaps.lacks(folder, manifest, culprits)
    if verdict:
        entry.status, entry.cause, entry.culprits = verdict.status, verdict.cause, culprits or ()
        entry.origin, entry.hosts = _blame(verdict, final)
    if manifest:
        entry.run, entry.trigger, entry.created = manifest.run, manifest.trigger, manifest.created
        entry.summary, entry.complete = manifest.summary, manifest.complete
        entry.hosts = entry.hosts or (manifest.host,) * bool(manifest.host)
    return Found(entry, its_guard)


def listing(directory: Path, read: Callable[[str], Found] = look_up) -> Listing:
    """Whatever is not named like an incident is not ours, and is left alone."""
    result, paths = Listing(), []
    try:
        with os.scandir(directory) as items:
            folders = (item for item in items if item.is_dir(follow_symlinks=False))
            paths = [item.path for item in folders if NAME.fullmatch(item.name)]
    except FileNotFoundError:
        pass
    except OSError as error:
        result.problems.append(f"cannot list {as_text(directory)} ({error.strerror})")
    for path in sorted(paths, reverse=True):
        try:
            result.found.append(read(path))
        except FileNotFoundError:  # it has just made way for a newer one
            pass
        except OSError:
            result.unreadable.append(path)
    result.found.sort(key=_age, reverse=True)
    return result


class _Culprit(msgspec.Struct, gc=False):
    rank: int
    host: str | None = None


class _Verdict(msgspec.Struct, gc=False):
    """The part that a list needs, which is quicker to read than the whole."""

    status: str
    cause: str | None = None
    origin: str | None = None
    culprits: tuple[_Culprit, ...] = ()
    hosts: tuple[str, ...] = ()


def _blame(first: _Verdict, final: _Verdict | None) -> tuple[str | None, tuple[str, ...]]:
    """How the job then failed may tell an origin and a host that the hang did not."""
    origin = first.origin or (None if first.status == "healthy" else "unknown")
    if final and origin == "unknown":
        origin = final.origin or origin
    hosts = [*first.hosts, *(final.hosts if final else ()), *[c.host for c in first.culprits]]
    return origin, tuple(dict.fromkeys(filter(None, hosts)))


def _age(found: Found) -> tuple[str, str, str]:
    """A name begins with its second, and the manifest has the milliseconds."""
    return found.entry.id[:16], found.entry.created or "", found.entry.id


def _is_same_host(asked: str, host: str) -> bool:
    return asked.lower() in (host.lower(), host.lower().partition(".")[0])
