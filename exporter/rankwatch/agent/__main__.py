"""The agent that a job starts for itself: ``python -m rankwatch.agent DIRECTORY [--may-move]``.

The command returns once the port is taken, and the agent goes on in the background, as no child
of the job: a script that waits for all its children must not wait for this one.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

from rankwatch import log, runtime
from rankwatch.agent.lock import AgentLock, AlreadyRunning
from rankwatch.options import resolve

_LOG_LIMIT = 1 << 20


def main() -> int:
    directory = Path(sys.argv[1])
    ready, tell_ready = os.pipe()
    if os.fork():
        os.close(tell_ready)
        return 0 if os.read(ready, 1) else 1
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Schedulers send these to every process of a job, as a cue to save a checkpoint.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _log_to(directory / runtime.AGENT_LOG)
    options, problems = resolve({}, os.environ)  # the job passes on only its TLS options
    if problems:
        log.write("error", problems[0].message)
        return 1
    try:
        tls, may_move = options.tls_cert_file is not None, "--may-move" in sys.argv[2:]
        agent_dir = runtime.AgentDir.at(directory)
        lock = AgentLock(agent_dir, standalone=False, tls=tls, may_move=may_move)
    except AlreadyRunning:
        lock = None
    except runtime.SetupError as error:
        log.write("error", str(error))
        return 1
    with contextlib.suppress(BrokenPipeError):
        os.write(tell_ready, b".")
    if lock:
        from rankwatch.agent.serve import serve

        serve(lock, options)
    return 0


def _log_to(path: Path) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if os.fstat(fd).st_size > _LOG_LIMIT:
            os.ftruncate(fd, 0)
        os.dup2(fd, 2)


if __name__ == "__main__":
    sys.exit(main())
