"""Running the demo, and telling the person at the terminal what happens."""

import contextlib
import importlib.metadata
import json
import math
import os
import signal
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from rankwatch import runtime
from rankwatch.demo import stack
from rankwatch.demo.processes import DemoError, Program, fetch, free_port, running
from rankwatch.options import DEFAULT_PORT, Address, is_loopback

_CULPRIT = 2
_THRESHOLD = 10
_START_TIMEOUT = 300.0
_PAGE_TIMEOUT = 120.0

FAULTS = {
    "sleep": "rank 2 hangs while it loads a batch",
    "gil": "rank 2 hangs in C code with the GIL held",
    "sigstop": "rank 2 is stopped",
    "crash": "rank 2 is killed, as when memory runs out",
    "early-exit": "rank 2 runs out of input and exits with status 0",
    "op-mismatch": "rank 2 broadcasts while the others all-reduce",
    "size-mismatch": "rank 2 all-reduces a longer tensor than the others",
    "subgroup-cascade": "rank 2 holds up one peer, who holds up the rest",
    "order-deadlock": "ranks 2 and 3 enter two groups in opposite order",
    "p2p-recv": "rank 2 waits for a message that rank 3 never sends",
    "store-wait": "rank 2 waits for a store key that nobody sets",
    "init-hang": "rank 2 never reaches init_process_group",
    "all-stall": "every rank hangs outside any collective",
    "dtype-mismatch": "rank 2 all-reduces integers against floats, which hangs nothing",
    "straggler": "rank 2 is late at every step",
    "checkpoint-pause": "rank 2 keeps the others waiting for less than the threshold",
    "none": "nothing goes wrong",
}
_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_HARMLESS = {"none", "checkpoint-pause"}

_HOW_TO_GET = """\
Prometheus or Alertmanager is not on PATH, so this run stops short of the page. To get them:
  Debian, Ubuntu   sudo apt-get install prometheus prometheus-alertmanager
  anywhere else    https://prometheus.io/download/
"""


def run(fault: str, hold: float | None, listen: Address | None = None) -> None:
    """``hold`` is how long everything stays up afterwards; None asks, if there is a terminal."""
    _require_torch()
    listen = _checked(listen) if listen else Address("127.0.0.1", free_port(DEFAULT_PORT))
    local = Address(_LOOPBACK_FOR.get(listen.host, listen.host), listen.port)
    if fault == "dtype-mismatch" and not is_loopback(local.host):
        raise DemoError(f"only a client on loopback sees this fault; use --listen :{listen.port}")
    address, goes_on = str(local), fault not in _HARMLESS or bool(hold)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rankwatch-")))
        agent = cleanup.enter_context(_rankwatch(directory, listen, "agent"))
        agent.wait_for("the agent", lambda: fetch(f"http://{address}/-/healthy"), _START_TIMEOUT)
        monitoring = None
        if programs := stack.programs():
            target = stack.static([address])
            monitoring = cleanup.enter_context(stack.monitoring(programs, directory, target))
            _say("Prometheus and Alertmanager are up, with the shipped rules.")
        else:
            _say(_HOW_TO_GET)

        _say(f"Starting a four-rank Gloo job in which {FAULTS[fault]}.")
        arguments = _job_arguments(fault, steps=10**9 if goes_on else 60)
        job = cleanup.enter_context(_rankwatch(directory, listen, *arguments))
        if fault in _HARMLESS and goes_on:
            job.wait_for("the first step", lambda: "step=" in job.log.read_text(), _START_TIMEOUT)
            _say("The job is training, and goes on until the demo ends.")
        elif fault in _HARMLESS:
            _report_quiet_end(job, monitoring)
        elif fault == "dtype-mismatch":
            _report_silent_fault(job, f"http://{address}")
        else:
            _report_fault(job, agent, f"http://{address}", monitoring)
        _suggest(f"http://{address}", monitoring)
        if not is_loopback(listen.host):
            _say(
                f"Other machines can open port {listen.port} too. Stacks, traces and incidents "
                "are only for clients on loopback.\n"
            )
        _hold(hold)


def _checked(listen: Address) -> Address:
    """Otherwise the demo would take another agent on that port for its own."""
    listen = Address(listen.host, listen.port or free_port())
    try:
        runtime.bind(listen).close()
    except runtime.SetupError as error:
        raise DemoError(str(error)) from None
    return listen


def _require_torch() -> None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise DemoError("the demo's job needs torch; run: pip install torch") from None
    if tuple(map(int, version.split(".")[:2])) < (2, 8):
        raise DemoError(
            f"torch {version} does not record Gloo, which the demo's job uses. In another "
            "environment, run: pip install 'torch>=2.8'"
        )


def _rankwatch(
    directory: Path, listen: Address, *arguments: str
) -> contextlib.AbstractContextManager[Program]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(("RANKWATCH_", "SLURM_"))}
    env |= {
        "RANKWATCH_LISTEN": str(listen),
        "RANKWATCH_RUNTIME_DIR": str(directory / "runtime"),
        "RANKWATCH_INCIDENT_DIR": str(directory / "incidents"),
        "RANKWATCH_LOST_TIME_DIR": str(directory / "lost-time"),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "rankwatch", *arguments]
    return running(command, directory / f"{arguments[0]}.log", env)


def _job_arguments(fault: str, steps: int) -> list[str]:
    ours = ["run", "--run=demo", f"--stuck-after={_THRESHOLD}s", "--no-spawn-agent", "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [str(Path(__file__).with_name("job.py")), f"--fault={fault}", f"--rank={_CULPRIT}"]
    script += ["--count-steps", "--at-step=20", f"--steps={steps}", "--timeout=1800"]
    return [*ours, *torchrun, *script]


def _report_quiet_end(job: Program, monitoring: stack.Stack | None) -> None:
    job.wait_for("the job's end", lambda: job.process.poll() == 0, _START_TIMEOUT)
    _say("The job ended cleanly.")
    if monitoring:
        _say(f"Alertmanager delivered {len(monitoring.notifications)} notifications.")
        for notification in monitoring.notifications:
            _print_alerts(notification)


def _report_silent_fault(job: Program, url: str) -> None:
    job.wait_for("the fault", lambda: "sum=" in job.log.read_text(), _START_TIMEOUT)
    summary = job.wait_for("the verdict", lambda: _verdict(url), _PAGE_TIMEOUT)
    _say(f"Nothing pages, but {url}/diagnosis says:\n\n{textwrap.indent(summary, '  ')}\n")


def _report_fault(job: Program, agent: Program, url: str, monitoring: stack.Stack | None) -> None:
    job.wait_for("the fault", lambda: "FAULT" in job.log.read_text(), _START_TIMEOUT)
    began = time.monotonic()
    _say(f"It has gone wrong. Here a rank is stuck after {_THRESHOLD} s; the default is 5 minutes.")
    if monitoring:

        def about_the_fault() -> list[stack.Notification]:
            """On a slow machine the ranks start far apart, which gives a warning of its own."""
            firing = (sent for sent in monitoring.notifications if sent["status"] == "firing")
            return [s for s in firing if s["commonLabels"].get("alertname") != "TorchJobPaused"]

        first = agent.wait_for("the page", about_the_fault, _PAGE_TIMEOUT)[0]
        _say(f"\nAlertmanager delivered this after {time.monotonic() - began:.0f} s:\n")
        _print_alerts(first)
    else:
        view = agent.wait_for("the agent's verdict", lambda: _verdict(url), _PAGE_TIMEOUT)
        _say(f"\nThe agent's own view:\n\n{textwrap.indent(view, '  ')}\n")


def _verdict(url: str) -> str | None:
    """The verdict, once it is not healthy. The scrape makes the agent linger after a job dies."""
    fetch(f"{url}/metrics")
    found = json.loads(fetch(f"{url}/diagnosis") or "{}")
    is_bad = found.get("status") in ("stuck", "failed") or found.get("stragglers")
    return f"{found['status']}: {found['summary']}" if is_bad else None


def _print_alerts(notification: stack.Notification) -> None:
    for alert in notification["alerts"]:
        labels, notes = dict(alert["labels"]), dict(alert["annotations"])
        name = labels.pop("alertname")
        _say(f"  [{alert['status'].upper()}] {name} {json.dumps(labels)}")
        summary, description = notes.pop("summary", ""), notes.pop("description", "")
        for text in filter(None, [summary, description.removeprefix(summary).lstrip()]):
            _say(textwrap.indent(textwrap.fill(text, 94), "    "))
        for key in filter(notes.get, notes):
            _say(f"    {key}: {notes[key]}")
        _say("")


def _suggest(url: str, monitoring: stack.Stack | None) -> None:
    _say(f"Open:\n  agent         {url}/")
    if monitoring:
        _say(f"  Prometheus    {monitoring.prometheus}/alerts")
        _say(f"  Alertmanager  {monitoring.alertmanager}/api/v2/alerts")
    _say(
        f"\nTry:\n  curl {url}/diagnosis\n"
        f"  curl '{url}/stacks?rank={_CULPRIT}'\n  curl '{url}/trace?rank=0'\n"
        f"  curl {url}/health\n  curl -s {url}/metrics | grep in_flight\n"
    )


def _hold(seconds: float | None) -> None:
    with contextlib.suppress(KeyboardInterrupt, EOFError):
        if seconds == math.inf:
            _say("Everything stays up until you press Ctrl-C.")
            while True:
                signal.pause()
        elif seconds is not None:
            _say(f"Everything stays up for {seconds:g} s.")
            time.sleep(seconds)
        elif sys.stdin and sys.stdin.isatty():
            input("Everything stays up until you press Enter. ")
        else:
            _say("Stopping. To keep everything up, run this at a terminal or add --hold.")


def _say(text: str) -> None:
    print(text, flush=True)
