"""Saying where a rank is, and whether it moves."""

from rankwatch.records import waiting
from rankwatch.records.snapshot import Cue, Site, Snapshot

# The summary is a metric's label, so a duration in it takes few values.
_STEPS = {
    "hour": [3600 * n for n in (48, 24, 12, 6, 4, 3, 2)],
    "minute": [60 * n for n in (90, 60, 45, 30, 20, 15, 10, 9, 8, 7, 6, 5, 4, 3, 2)],
    "second": [60, 45, 30, 20, 10, 5],
}
_SECONDS = {"hour": 3600, "minute": 60, "second": 1}


def site(snapshot: Snapshot) -> Site | None:
    """The line to open."""
    if stall := snapshot.stall:
        return (stall.raised and stall.raised.site) or stall.loader_site or snapshot.site
    return snapshot.site


def place(snapshot: Snapshot, *, are_several: bool = False) -> str:
    """Follows "it", or "ranks 0-3". Empty if it is not known."""
    stall, found = snapshot.stall, snapshot.site
    verb = "was" if snapshot.end else "are" if are_several else "is"
    wait = "wait" if are_several else "waits"
    inside = f"{found.inside}, called from " if found and found.inside else ""
    plain, at = (f"{verb} in {inside}{found}", f" in {found}") if found else ("", "")
    if stall is None:
        return plain
    if stall.raised:
        where = f", in {stall.raised.site}" if stall.raised.site else ""
        return f"raised {stall.raised.error}{where}" + f", and now {plain}" * bool(plain)
    if stall.waits_for == Cue.LOADER:
        worker = f", whose worker is in {stall.loader_site}" if stall.loader_site else ""
        return f"{wait}{at} for {'a' if are_several else 'its'} DataLoader{worker}"
    if stall.waits_for == Cue.DEBUGGER:
        return f"{verb} at a debugger's prompt{at}"
    if stall.waits_for == Cue.LOCK:
        return f"{wait} for a lock file{at}"
    if stall.held_in == waiting.GPU:
        return f"{wait} for {'their GPUs' if are_several else 'its GPU'}{at}"
    if stall.waits_for == Cue.EVENT_LOOP:
        return f"{'have' if are_several else 'has'} an event loop that waits{at}"
    return plain


def motion(snapshot: Snapshot, waited: float = 0.0, *, are_several: bool = False) -> str:
    """Continues a sentence. ``waited`` is how long others have waited for it."""
    stall, has = snapshot.stall, "have" if are_several else "has"
    if stall is None or stall.is_working is None or stall.held_in:
        return ""
    if not stall.is_working:
        return f", and {has} not moved"
    return f", and {has} been working for {_roughly(max(waited, stall.seconds))}"


def _roughly(seconds: float) -> str:
    for unit, steps in _STEPS.items():
        for step in steps:
            if seconds >= step:
                return f"{step // _SECONDS[unit]} {unit}s"
    return "a few seconds"
