"""What a worker's journal says so far."""

from rankwatch.diagnosis import stuck
from rankwatch.options import DEFAULT_LINGER
from rankwatch.records import frames, journal
from rankwatch.records.tracks import Script

# A trace needs the members of destroyed groups for as long as their entries are in the ring.
_MAX_DESTROYED = 2000


class WorkerInfo:
    def __init__(self, hello: journal.Hello, defaults: journal.Settings) -> None:
        self.hello = hello
        self.settings = self._defaults = defaults
        self.identity: journal.Identity | None = None
        self.torch: journal.Torch | None = None
        self.gpu_uuid: str | None = None
        self.dump_file: str | None = None
        self.shutdown: journal.Shutdown | None = None
        self.switched_on: dict[str, journal.RecorderInfo] = {}
        self.switched_off: list[str] = []
        self.unrecorded: list[str] = []
        """The backends for which this torch has no recorder."""
        self.groups: dict[str, journal.Group] = {}
        self.destroyed: dict[str, journal.Group] = {}
        self._names: dict[int, str] = {}
        self._stuck_after: float | None = None
        self._learned: float | None = None

    def apply(self, event: journal.Event) -> None:
        self._stuck_after = None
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
                self.shutdown = event
            case journal.RecorderInfo(kind="none"):
                self.unrecorded = sorted({*self.unrecorded, event.backend})
            case journal.RecorderInfo(on=False):
                self.switched_off = sorted({*self.switched_off, event.backend})
            case journal.RecorderInfo():
                self.switched_on[event.backend] = event
            case journal.Group():
                self.groups[event.name] = event
                self._names[event.serial] = event.name
            case journal.Continued():  # the next file lists the live groups again
                self.groups, self._names = {}, {}
            case journal.Destroyed():
                name = self._names.pop(event.serial, "")
                if name in self.groups and self.groups[name].serial == event.serial:
                    self.destroyed.pop(name, None)
                    self.destroyed[name] = self.groups.pop(name)
                    if len(self.destroyed) > _MAX_DESTROYED:
                        del self.destroyed[next(iter(self.destroyed))]

    def set_learned_threshold(self, seconds: float | None) -> None:
        """What takes the default's place under ``--stuck-after auto``."""
        if seconds != self._learned:
            self._learned, self._stuck_after = seconds, None

    @property
    def run(self) -> str:
        return self.settings.run or (self.identity.run if self.identity else "")

    @property
    def rank(self) -> int:
        return self.identity.rank if self.identity else -1

    @property
    def pause_limit(self) -> float:
        return stuck.pause_limit(self.settings.pause_limit, self.stuck_after())

    @property
    def script(self) -> Script:
        """An installed package that made the default group is the user's, like those named."""
        made = (group.made_in for group in self.groups.values() if group.is_default)
        packages = filter(None, (frames.package_of(where[1]) for where in made if where))
        own = (*(self.settings.user_code or ()), *packages)
        return Script(own, self.identity.thread if self.identity else None)

    @property
    def has_only_gloo(self) -> bool:
        used = {
            b.name for group in (self.groups or self.destroyed).values() for b in group.backends
        }
        return used == {"gloo"}

    @property
    def listener(self) -> tuple[int, int] | None:
        return self.torch.listener if self.torch else None

    @property
    def linger(self) -> float:
        return DEFAULT_LINGER if self.settings.linger is None else self.settings.linger

    def renewed_since(self) -> dict[str, int]:
        """For each live group whose name was used before, the time of its oldest possible entry."""
        return {name: self.groups[name].since_ns for name in self.groups.keys() & self.destroyed}

    def stuck_after(self, group: journal.Group | None = None) -> float:
        """A group's threshold. Without a group it is the job's, which is the default group's."""
        if group:
            return stuck.threshold(self.settings.stuck_after, group.timeout, self._learned)
        if self._stuck_after is None:  # it is asked for many times in each poll
            timeout = next((g.timeout for g in self.groups.values() if g.is_default), None)
            self._stuck_after = stuck.threshold(self.settings.stuck_after, timeout, self._learned)
        return self._stuck_after
