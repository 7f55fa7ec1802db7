"""Whether an awaited rank works or is blocked. One job serves all cases."""

import signal

import pytest

from tests.harness import needs
from tests.harness.site import together
from tests.harness.waiting import becomes, until

ACTIVITIES = """
import contextlib, json, os, signal, subprocess, sys, threading, time

over = False

def release(*_):
    global over
    over = True

def compute():
    while not over:
        json.loads(json.dumps(list(range(100))))
        json.dumps({"a": 1}, indent=1)

def spin():
    while not over:
        pass

def poll_and_log():
    while not over:
        print("still waiting")
        time.sleep(0.01)

def poll_with_some_effort():
    while not over:
        time.sleep(0.05)
        enough = time.thread_time() + 0.0015
        while time.thread_time() < enough:
            json.dumps({"a": 1}, indent=1)

def write():
    with open(os.devnull, "wb", buffering=0) as file:
        while not over:
            file.write(bytes(1 << 20))
            time.sleep(0.1)

def rest():
    while not over:
        time.sleep(0.1)

def compute_in_the_background():
    threading.Thread(target=compute).start()
    rest()

def await_a_thread():
    (thread := threading.Thread(target=compute)).start()
    thread.join()

def child(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as started:
        rest()
        started.kill()

def child_computes():
    child(sys.executable, "-c", "import activities; activities.compute()")

def child_spins():
    child(sys.executable, "-c", "import activities; activities.spin()")

def child_is_no_python():
    child("sh", "-c", "while :; do :; done")

def write_to_a_full_pipe():
    reader, writer = os.pipe()
    threading.Thread(target=lambda: (rest(), os.close(reader))).start()
    with contextlib.suppress(BrokenPipeError):
        while True:
            os.write(writer, bytes(1 << 20))

def evaluate_all():
    rest()
"""


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def ranks(site):
    needs.torch_at_least(2, 8)
    site.script(ACTIVITIES, "activities.py")
    found = site.joined_puppets(2, "--stuck-after=4s", "--pause-limit=1h", "--pause-in=evaluate_*")
    together(found, "sys.path.insert(0, os.getcwd()); import activities")
    together(found, "signal.signal(signal.SIGUSR2, activities.release)")
    return found


@pytest.fixture
def begin(site, ranks):
    def begin(activity):
        ranks[0].begin("dist.barrier()")
        ranks[1].begin(f"activities.over = False; activities.{activity}(); dist.barrier()")

    yield begin
    ranks[1].signal(signal.SIGUSR2)
    for rank in ranks:
        rank.finish()
    until(lambda: together(ranks, "dist.barrier()") and not finding(site))


def finding(site):
    """The excuse and the last words of the exported verdict, once it has a culprit."""
    metrics = site.metrics()
    for verdict in metrics.select("torch_job_verdict_info", status="stuck", cause="absent"):
        excuse = metrics.label_by_rank("phase", "torch_job_excused_info").get(1)
        summary = verdict.labels["summary"]
        return excuse, next((w for w in ("been working", "not moved") if w in summary), None)
    return None


@pytest.mark.parametrize(
    "activity", ["compute", "write", "await_a_thread", "child_computes", "child_is_no_python"]
)
def test_work_is_excused(site, begin, activity):
    begin(activity)
    becomes(lambda: finding(site), ("working", "been working"), timeout=40)


@pytest.mark.parametrize(
    "activity",
    ["spin", "poll_and_log", "poll_with_some_effort", "compute_in_the_background", "child_spins"],
)
def test_this_is_not_work(site, begin, activity):
    begin(activity)
    becomes(lambda: finding(site), (None, "not moved"), timeout=40)


def test_pausing_a_blocked_write_for_its_native_stack_does_not_make_it_work(site, begin):
    def waited():
        return site.metrics().value("torch_collective_oldest_in_flight_seconds", rank=0, group=0)

    begin("write_to_a_full_pipe")
    becomes(lambda: finding(site), (None, "not moved"), timeout=40)
    site.get("/stacks?rank=1&native=1")
    seen, enough = set(), waited() + 7
    until(lambda: seen.add(finding(site)) or waited() > enough)
    assert seen - {None} == {(None, "not moved")}


def test_a_named_pause_warns_with_its_stacks_saved_and_then_pages(site, begin):
    earlier = set(site.saved(complete=False))
    begin("evaluate_all")
    becomes(lambda: finding(site), ("evaluate_all", "not moved"))
    becomes(lambda: finding(site), (None, "not moved"))
    assert site.metrics().select("torch_worker_paused") == []
    becomes(
        lambda: [f.name.split("-")[-2] for f in site.saved() if f not in earlier],
        ["pause", "stuck"],
    )
    assert "evaluate_all" in (site.saved()[-2] / "stacks.txt").read_text()
