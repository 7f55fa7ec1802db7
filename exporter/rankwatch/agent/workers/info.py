"""What a worker's journal has told so far."""

from __future__ import annotations

from rankwatch.options import DEFAULT_LINGER, DEFAULT_STUCK_AFTER
from rankwatch.records import journal

# A trace needs the members of destroyed groups for as long as their entries are in the ring.
_REMEMBERED_GROUPS = 2000


class WorkerInfo:
    def __init__(self, hello: journal.Hello, defaults: journal.Settings) -> None:
        self.hello = hello
        self.settings = self._defaults = defaults
        self.identity: journal.Identity | None = None
        self.torch: journal.Torch | None = None
        self.gpu_uuid: str | None = None
        self.dump_file: str | None = None
        self.farewell: journal.Shutdown | None = None
        self.recorders: dict[str, journal.RecorderInfo] = {}
        self.groups: dict[str, journal.Group] = {}
        self.destroyed: dict[str, journal.Group] = {}
        self._names: dict[int, str] = {}

    def apply(self, event: journal.Event) -> None:
        match event:
            case journal.Settings():
                self.settings = event.over(self._defaults)
            case journal.Identity():
                self.identity = event
            case journal.Torch():
                self.torch = event
            case journal.Gpu():
                self.gpu_uuid = event.uuid
            case journal.DumpFile():
                self.dump_file = event.path
            case journal.Shutdown():
                self.farewell = event
            case journal.RecorderInfo():
                self.recorders[event.backend] = event
            case journal.Group():
                self.groups[event.name] = event
                self._names[event.serial] = event.name
            case journal.Continued():  # the live groups follow, but not those that we found
                self.groups = {name: g for name, g in self.groups.items() if g.serial < 0}
                self._names.clear()
            case journal.Destroyed():
                name = self._names.pop(event.serial, "")
                if name in self.groups and self.groups[name].serial == event.serial:
                    self.destroyed.pop(name, None)
                    self.destroyed[name] = self.groups.pop(name)
                    if len(self.destroyed) > _REMEMBERED_GROUPS:
                        del self.destroyed[next(iter(self.destroyed))]

    @property
    def run(self) -> str:
        return self.settings.run or (self.identity.run if self.identity else "")

    @property
    def rank(self) -> int:
        return self.identity.rank if self.identity else -1

    @property
    def has_joined(self) -> bool:
        """A job that uses TorchComms alone has groups, but never calls ``init_process_group``."""
        is_ours = any(group.serial < 0 for group in self.groups.values())
        return is_ours or (self.identity is not None and self.identity.joined)

    @property
    def linger(self) -> float:
        return DEFAULT_LINGER if self.settings.linger is None else self.settings.linger

    def renewed_since(self) -> dict[str, int]:
        """For each live group whose name was used before, the time of its oldest possible entry."""
        return {name: self.groups[name].since_ns for name in self.groups.keys() & self.destroyed}

    def stuck_after(self, group: journal.Group | None = None) -> float:
        """The threshold for a group. Without one, the job's: that of its default group."""
        if self.settings.stuck_after:
            return self.settings.stuck_after
        group = group or next((g for g in self.groups.values() if g.is_default), None)
        if group and group.timeout:
            return min(DEFAULT_STUCK_AFTER, group.timeout / 2)
        return DEFAULT_STUCK_AFTER
