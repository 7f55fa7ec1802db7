"""What one look at a worker's threads shows."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rankwatch import proc
from rankwatch.agent.sources.stacks.source_files import SourceFiles
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.records import frames, pauses, waiting
from rankwatch.records.replies import Introspection, Thread
from rankwatch.records.snapshot import Cue, Raised, Site

_MAX_LOADER_WORKERS = 16


@dataclass(frozen=True)
class Hints:
    """What the rest of the agent knows, and the stacks do not show."""

    user_code: Collection[str] = ()
    pause_in: Collection[str] = ()
    first_thread: int | None = None
    """The thread that made the first group."""
    training_threads: Collection[int] = ()
    """Threads that have taken the training over from it."""
    is_quiet: bool = True
    has_only_gloo: bool = False
    uses_gpu: bool = False
    has_unseen_work: bool = False
    """Whether its GPU runs collectives that no recorder shows as pending."""
    sequence_numbers: Mapping[str, int] = field(default_factory=dict)
    unenqueued: str | None = None
    """The group in which the latest collective was called but has not been enqueued."""
    store_calls: int | None = None
    """While a thread waits for the store, how many such waits have begun."""


@dataclass(frozen=True)
class StackSummary:
    """Of the training thread."""

    at: float
    thread: Thread
    site: Site | None
    blocked: bool | None
    pause: str | None
    held_in: str | None
    cue: Cue | None
    inside: Introspection
    raised: Raised | None
    loader_site: Site | None = None
    sets_up: str | None = None

    def count_of_calls(self, hints: Hints) -> object:
        """A value that changes with each new call like the one that holds it, if there is one."""
        if self.held_in == waiting.STORE:
            return hints.store_calls
        if self.held_in == waiting.STORE_POLL:
            return self.held_in  # nothing counts these, so all count as one
        if self.inside.new_group or (self.held_in == waiting.UNNAMED and not hints.has_unseen_work):
            return self.inside.new_group
        if hints.sequence_numbers:
            return hints.sequence_numbers, self.inside.gloo_counts
        return (hints.has_only_gloo and self.inside.gloo_counts) or None


def training_thread_first(threads: Sequence[Thread], hints: Hints) -> list[Thread]:
    """A heartbeat that began before the first step looks as if it had taken the training over.
    It is told apart by going on communicating, with no main thread that waits for its end."""
    is_awaited = bool(threads) and waiting.awaits_thread(threads[0].frames)
    successors = hints.training_threads if hints.is_quiet or is_awaited else ()

    def claim(thread: Thread) -> int:
        strength = 2 if thread.thread_id in successors else thread.thread_id == hints.first_thread
        return strength if strength and frames.site_of(thread.frames, hints.user_code) else 0

    return sorted(threads, key=claim, reverse=True) or [Thread(0, ())]


def summarise(
    at: float, threads: Sequence[Thread], inside: Introspection, files: SourceFiles, hints: Hints
) -> StackSummary:
    """This reads source files, so call it from a thread."""
    stack = threads[0].frames
    line, cue = files.line(stack[0].location) if stack else "", waiting.cue(stack)
    sites = [frames.user_site(task, hints.user_code) for task in inside.tasks]
    site = next(filter(None, sites if cue is Cue.EVENT_LOOP else ()), None)
    held_in = waiting.held_in(stack, line, store_waits=hints.store_calls is not None)
    held_in = held_in or waiting.polls_store(files.polling_loop([f.location for f in stack]))
    blocked = bool(held_in) or waiting.is_blocked(stack, line)
    if hints.uses_gpu and not (cue or held_in) and waiting.waits_for_gpu(stack, line):
        cue, blocked = Cue.GPU, blocked or None
    # Later on, a send or a failed call can leave the same gap, so then the stack must agree.
    is_first_call = hints.sequence_numbers.get(hints.unenqueued or "") == 1
    if sets_up := hints.unenqueued if is_first_call or (blocked is not False and not cue) else None:
        held_in, blocked = held_in or waiting.SETUP, True
    report, raised = inside.raised, None
    goes_on = files.raises_again(inside.handled_in) if inside.handled_in else True
    if report and not report.lost_peer and goes_on is not False:
        where = frames.user_site(report.frames, hints.user_code)
        raised = Raised(report.first_line or "", where, is_final=bool(goes_on))
    is_excusable = cue not in (Cue.LOCK, Cue.DEBUGGER)
    return StackSummary(
        at=at,
        thread=threads[0],
        site=site or frames.site_of(stack, hints.user_code),
        blocked=blocked,
        pause=pauses.recognise_pause(threads, hints.pause_in) if is_excusable else None,
        held_in=held_in,
        cue=cue,
        inside=inside,
        raised=raised,
        sets_up=sets_up,
    )


async def loader_site(pid: int, hints: Hints) -> Site | None:
    """The line of a DataLoader worker that is busy with a batch. The others wait for an order."""
    for child in (await asyncio.to_thread(proc.descendants, pid))[:_MAX_LOADER_WORKERS]:
        with contextlib.suppress(Unavailable, IndexError):
            stack = (await py_spy.dump(child))[0].frames
            # Below its loop, a forked worker has the frames of its parent.
            ends = [index for index, frame in enumerate(stack) if frame.function == "_worker_loop"]
            if site := frames.site_of(stack[: ends[0]], hints.user_code):
                return site
    return None
