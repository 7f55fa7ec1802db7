"""The table of causes. The verdict's wording, the rules, the runbook and the docs follow it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class CauseInfo:
    name: str
    meaning: str
    advice: str = ""
    """What the runbook says to do. A cause of the whole job has no culprit, and so has none."""
    next_step: str = "Compare the ranks' stacks before you restart the job"
    """The verdict's advice, where nothing shows whose fault it is."""
    plural: str = ""
    """Completes "ranks 2 and 3 ..."."""
    state: str = ""
    """Goes between the rank and what it has not done: "rank 2 ... has not entered"."""
    excused_by_pause: bool = False
    """While the rank is in a known pause, this cause warns instead of paging."""
    needs_stacks: bool = False
    """The agent reads stacks as soon as a suspect has this cause, before the threshold."""


class Cause(str, Enum):
    info: CauseInfo

    def __new__(cls, info: CauseInfo) -> Cause:
        cause = str.__new__(cls, info.name)
        cause._value_, cause.info = info.name, info
        return cause

    ABSENT = CauseInfo(
        "absent",
        "the rank runs, but has not entered what the others wait in",
        "Read the source line. It is usually a data loader, a file system, or a branch that only "
        "this rank took. If the wait is expected, name its function in `--pause-in`, or wrap it "
        "in `rankwatch.phase()`",
        next_step="Read the rank's line to see what it waits for, and restart the job if that "
        "will not come",
        plural="have not entered what others wait in",
        excused_by_pause=True,
    )
    GIL = CauseInfo(
        "gil",
        "others wait for it, and a thread holds its GIL and does not let go",
        "The stack shows the extension call that holds it. Restart the job",
        next_step="Restart the job, and tell its author which call holds the GIL",
        plural="hold their GILs",
        state="holds its GIL and ",
        excused_by_pause=True,
    )
    FROZEN = CauseInfo(
        "frozen",
        "others wait for it, and it is stopped, or in uninterruptible sleep in the kernel",
        "Stopped: `kill -CONT` it, or detach the debugger. Asleep: check the host's `dmesg` for "
        "NFS and GPU errors, and drain it",
        next_step="Resume the rank if somebody stopped it, and else read its host's dmesg",
        plural="are frozen",
        state="is frozen and ",
        excused_by_pause=True,
    )
    DEAD = CauseInfo(
        "dead",
        "it ended abnormally, or left while peers needed it",
        "SIGKILL is usually the out-of-memory killer. For uneven input, give all ranks the same "
        "number of batches. For an exception, `rankwatch diagnose` prints the traceback",
        next_step="Read that rank's log and its host's dmesg, and restart the job",
        plural="are dead",
        needs_stacks=True,
    )
    UNREACHABLE = CauseInfo(
        "unreachable",
        "others wait for it, no agent or dump has data from it, and nothing else explains the wait",
        "Check that the host is up and on the network. If it is not, restart the job without it",
        next_step="Check that the rank's host is up, and restart the job without it if it is not",
        plural="are unreachable",
    )
    MISMATCH = CauseInfo(
        "mismatch",
        "its op, number of elements or dtype, or the members of its group, differ from the others'",
        "A bug in the script: ranks took different branches, or have different shapes. A restart "
        "will meet it again. In a tie, either side may be wrong",
        next_step="Tell the job's author that the ranks make different calls, since a restart "
        "will meet that again",
        plural="differ from the majority",
        needs_stacks=True,
    )
    DEADLOCK = CauseInfo(
        "deadlock",
        "these ranks wait for each other, in a cycle",
        "A bug in the script: they use shared groups, or send and receive, in different orders",
        next_step="Tell the job's author that the ranks make their calls in different orders",
        plural="are in a deadlock",
        needs_stacks=True,
    )
    DEVICE = CauseInfo(
        "device",
        "it enqueued work that its peers finished and it did not, or that their GPUs started and "
        "its own did not",
        "Suspect its GPU: look for Xid errors in `dmesg`, drain the host and restart",
        next_step="Look for an Xid in that host's dmesg, and drain the host if there is one or "
        "if this comes back there",
        plural="have GPUs that are behind their peers'",
    )
    INIT = CauseInfo(
        "init",
        "it never reached `init_process_group`",
        "Read the source line: it is held up in imports or in set-up",
        next_step="Read the rank's line to see what holds up its start",
        plural="never reached rendezvous",
        excused_by_pause=True,
    )
    NETWORK = CauseInfo(
        "network",
        "no rank is the culprit: all have enqueued it, and none completes. On NCCL it can also be "
        "a GPU, unless the summary says that all have started",
        next_step="Check the links and the dmesg of the group's hosts, and then restart the job",
    )
    IDLE = CauseInfo("idle", "no rank is the culprit: nobody waits, and nobody communicates")
    PAUSE = CauseInfo("pause", "no rank is the culprit: nobody waits, and the job is in a pause")
