"""What the host reports, and when that is a sign. The drivers are stand-ins."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rankwatch import proc
from rankwatch.agent.evidence import questions
from rankwatch.agent.sources.host import (
    HostEvidence,
    blocked,
    cgroup,
    checks,
    disks,
    infiniband,
    mounts,
    nvml,
    reading,
    signs,
)
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.diagnosis import known_failures
from tests.harness.hosts import Drivers
from tests.harness.incidents import read
from tests.harness.waiting import until

BEGAN, HALTED, PID = 100, 1000, 9003
HANG = signs.Failure(BEGAN, HALTED, HALTED)


def rows(found):
    return [known_failures.match(sign).name for sign in found]


@pytest.fixture
def drivers(tmp_path, monkeypatch):
    made = Drivers(tmp_path / "root")
    monkeypatch.setattr(reading, "ROOT", made.root)
    monkeypatch.setattr(reading, "_TIMEOUT", 60)
    for name, value in made.variables().items():
        monkeypatch.setenv(name, value)
    return made


@pytest.fixture
def no_nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)


class Watched:
    """A host whose evidence is read when the test says, from just after the job began."""

    def __init__(self):
        self.now = BEGAN
        self.host = HostEvidence(lambda: self.now)
        self.host.set_needs(has_workers=True, has_gpus=True)

    def read(self, at):
        self.now = at
        asyncio.run(self.host.read())
        return self.host.events()

    def happen(self, at, fault):
        self.read(at - 1)
        fault()
        self.read(at)

    def of_gpu(self, gpu="GPU-00000001", pid=PID, failure=HANG):
        return rows(signs.of_gpu(self.host.events(), failure, gpu, pid))

    def of_ports(self, adapters=(), failure=HANG):
        return signs.of_ports(self.host.events(), failure, self.host.ports, adapters)


@pytest.fixture
def watched(drivers):
    made = Watched()
    yield made
    made.host.close()


@pytest.mark.parametrize(
    ("code", "gpu", "pid", "expected"),
    [
        (79, 1, "'<unknown>'", ["xid-off-the-bus"]),
        (48, 1, 77, ["xid-memory"]),
        (31, 1, PID, ["xid-program"]),
        (31, 0, PID, ["xid-program"]),
        (31, 1, 77, []),
        (94, 1, 77, []),
        (79, 2, "'<unknown>'", []),
        (48, 2, 77, []),
    ],
)
def test_an_xid_is_only_for_its_gpu_or_process(no_nvml, drivers, watched, code, gpu, pid, expected):
    watched.happen(HALTED, lambda: drivers.log_xid(code, gpu, pid))
    assert watched.of_gpu() == expected


def test_an_xid_is_for_nobody_where_neither_gpu_nor_pid_is_known(no_nvml, drivers, watched):
    watched.happen(HALTED, lambda: drivers.log_xid(79, 1, PID))
    assert watched.of_gpu(gpu=None) == ["xid-off-the-bus"]
    assert watched.of_gpu(gpu=None, pid=None) == []


@pytest.mark.parametrize(
    ("at", "failure", "counts"),
    [
        (HALTED - 5, HANG, True),
        (HALTED + 45, HANG, True),
        (HALTED - 60, HANG, False),
        (HALTED + 300, HANG, False),
        (HALTED - 5, signs.Failure(HALTED - 2, HALTED, HALTED), False),
        (HALTED - 200, signs.Failure(BEGAN, HALTED - 300, HALTED), True),
        (HALTED + 299, signs.Failure(BEGAN, HALTED, HALTED, HALTED + 300), True),
        (HALTED + 20, signs.Failure(BEGAN, HALTED, HALTED, HALTED), False),
    ],
    ids=[
        "just before",
        "after the driver's timeout",
        "survived",
        "late in a hang",
        "before the job",
        "during work since the last collective",
        "just before a late death",
        "after its death",
    ],
)
def test_an_xid_counts_only_near_the_failure(no_nvml, drivers, watched, at, failure, counts):
    watched.happen(at, lambda: drivers.log_xid(119, 1))
    assert watched.of_gpu(failure=failure) == ["xid-firmware"] * counts


def test_what_was_logged_before_the_agent_is_saved_and_is_no_sign(no_nvml, drivers, watched):
    drivers.log_xid(79, 1)
    assert [event.xid for event in watched.read(HALTED)] == [79]
    assert watched.of_gpu() == []


def test_the_log_itself_can_tell_which_gpu_is_at_an_address(no_nvml, drivers, watched):
    lines = "NVRM: GPU at PCI:0001:c4:00: GPU-ab-12", "NVRM: Xid (0001:c4:00): 74, NVLink error"
    watched.happen(HALTED, lambda: [drivers.log(line) for line in lines])
    assert watched.of_gpu("GPU-ab-12") == ["xid-nvlink"]


def test_only_the_kernels_own_lines_about_faults_are_kept(no_nvml, drivers, watched):
    drivers.log("NVRM: Xid (PCI:0000:3c:00): 79, written by a program", priority=12)
    drivers.log("usb 1-1: new device")
    drivers.log("nfs: server nas not responding, still trying")
    (event,) = watched.read(HALTED)
    assert event.text.endswith("nfs: server nas not responding, still trying")


def test_a_flood_of_messages_does_not_push_an_xid_out(no_nvml, drivers, watched):
    def flood():
        drivers.log_xid(74, 1)
        for number in range(120):
            drivers.log_xid(45, 1, PID, f"channel {number}")
            drivers.log(f"I/O error, dev sda, sector {number}")

    watched.happen(HALTED, flood)
    assert watched.of_gpu() == ["xid-nvlink", "xid-aftermath"]


def test_a_switchs_failure_is_for_the_gpus_that_it_hit(no_nvml, drivers, watched):
    text = "nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"
    watched.happen(HALTED, lambda: (drivers.log(text), drivers.log_xid(45, 1, PID)))
    assert watched.of_gpu() == ["xid-aftermath", "nvswitch"]
    assert watched.of_gpu("GPU-00000002", pid=77) == []


def test_nvml_reports_new_faults_and_is_closed_with_the_last_gpu_job(drivers, watched):
    until(lambda: watched.read(HALTED - 1) == [] and watched.host.state().gpus)
    drivers.log_xid(31, 0, pid=77)
    for order in [("xid", 0, 31), ("ecc", 1), ("lose", 2), ("xid", 3, 74)]:
        drivers.nvml(*order)
    until(lambda: any(event.xid == 74 for event in watched.read(HALTED)))
    found = [watched.of_gpu(gpu["uuid"]) for gpu in drivers.gpus]
    assert found == [[], ["ecc"], ["off-the-bus"], ["xid-nvlink"]]
    assert [gpu.uncorrected_ecc_errors for gpu in watched.host.state().gpus] == [3, 4, 3, 3]
    (child,) = (n for n in proc.descendants(os.getpid()) if "nvml_child" in str(proc.arguments(n)))
    watched.host.set_needs(has_workers=True, has_gpus=False)
    until(lambda: not proc.arguments(child))


def test_the_doctor_says_how_to_install_nvml(no_nvml, watched):
    watched.read(BEGAN)
    found = {check.name: check for check in checks.of_host(watched.host.state(), has_gpus=True)}
    assert found["nvml"].detail.endswith(nvml.NOT_INSTALLED)
    assert (found["nvml"].result, found["nvml"].fix) == ("note", "pip install 'rankwatch[nvml]'")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (("set_port", "1: DOWN"), "went down and is DOWN"),
        (("count", "link_downed", 1), "went down and came back"),
        (("count", "link_error_recovery", 2), "counts errors: link_error_recovery rose by 2"),
        (("count", "symbol_error", 500), "counts errors: symbol_error rose by 500"),
        (("count", "symbol_error", 3), None),
        (("count", "link_downed", -7), None),
    ],
)
def test_a_ports_fault_is_a_sign_for_those_who_may_use_it(
    no_nvml, drivers, watched, fault, expected
):
    watched.happen(HALTED, lambda: getattr(drivers, fault[0])(*fault[1:]))
    wanted = [f"InfiniBand port mlx5_0:1 {expected}"] if expected else []
    assert watched.of_ports() == watched.of_ports({"mlx5_0"}) == wanted
    assert rows(wanted) == ["ib-port"] * len(wanted)
    assert watched.of_ports({"mlx5_1"}) == []


def test_a_port_that_was_down_or_noisy_all_along_is_no_sign(no_nvml, drivers, watched):
    drivers.set_port("1: DOWN")
    watched.happen(HALTED - 500, lambda: drivers.count("symbol_error", 500, "mlx5_1"))
    for adapter in ("mlx5_0", "mlx5_1"):
        watched.happen(HALTED, lambda a=adapter: drivers.count("symbol_error", 500, a))
    assert watched.of_ports() == []
    assert len(watched.host.events()) == 2


def test_a_port_that_failed_during_long_work_counts_only_while_down(no_nvml, drivers, watched):
    failure = signs.Failure(BEGAN, HALTED - 300, HALTED)
    watched.happen(HALTED - 200, lambda: drivers.set_port("1: DOWN"))
    assert rows(watched.of_ports(failure=failure)) == ["ib-port"]
    watched.happen(HALTED - 100, lambda: drivers.set_port("4: ACTIVE"))
    assert watched.of_ports(failure=failure) == []


def test_a_ranks_adapters_are_told_by_its_open_files(drivers):
    path = drivers.root / "sys/class/infiniband_verbs/uverbs4"
    path.mkdir(parents=True)
    (path / "ibdev").write_text("mlx5_1\n")
    assert infiniband.devices_behind(["/dev/infiniband/uverbs4", "/tmp/uverbs4"]) == {"mlx5_1"}


def test_a_read_that_hangs_is_not_waited_for_or_repeated(monkeypatch):
    monkeypatch.setattr(reading, "_TIMEOUT", 0.01)
    now, answers, began = [0], threading.Event(), []

    def hang():
        began.append(threading.current_thread().daemon)
        return answers.wait()

    async def scenario():
        one = reading.Reading(lambda: now[0])
        await one.take(hang)
        now[0] = 5
        await one.take(hang)
        assert (one.value, one.problem) == (None, "it does not answer")
        answers.set()
        now[0] = 0
        while one.is_running:
            await one.take(hang)
        assert (one.value, one.problem, began) == (True, None, [True])

    asyncio.run(scenario())


def mount(point, kind="xfs", source="/dev/sdb", root="/"):
    return proc.Mount(point, root, point, True, kind, source, "rw")


TABLE = [mount("/"), mount("/scratch"), mount("/dev/shm", "tmpfs"), mount("/data", "nfs4", "nas:/")]
NO_SPACE = "OSError: [Errno 28] No space left on device"


def disk_signs(monkeypatch, error, full, *, before=(), silent=(), table=TABLE, **use):
    now, state = [0], {"full": before}

    def measure(chosen, viewers):
        if chosen.point in silent:
            raise Unavailable("it does not answer")
        free = 0 if chosen.point in state["full"] else 10**6
        return os.statvfs_result((4096, 4096, 10**7, free, free, 0, 0, 0, 0, 255))

    async def scenario():
        files = disks.FileUse(table, "/", **{name: frozenset(on) for name, on in use.items()})
        spaces = {one: reading.Reading(lambda: now[0]) for one in table}
        own = disks.RankDisks(spaces.get, [os.getpid()], lambda: now[0])
        await own.note_start(files)
        now[0], state["full"] = 100, full
        await own.read(files, error)
        return rows(own.signs(error))

    monkeypatch.setattr(mounts, "measure", measure)
    monkeypatch.setattr(reading, "_TIMEOUT", 60)
    return asyncio.run(scenario())


SCRATCH, LOCAL = ["/scratch"], ["local-disk-full"]
DISKS = {
    "it filled during the job": (NO_SPACE, SCRATCH, {}, LOCAL),
    "torch.save failed": ("RuntimeError: unexpected pos 64 vs 0", SCRATCH, {}, LOCAL),
    "it was full and unused": (NO_SPACE, SCRATCH, {"before": SCRATCH}, []),
    "it was full and is an argument": (
        NO_SPACE,
        SCRATCH,
        {"before": SCRATCH, "named": SCRATCH},
        LOCAL,
    ),
    "there is no remote one": (NO_SPACE, SCRATCH, {"before": SCRATCH, "table": TABLE[:3]}, LOCAL),
    "a remote one": (NO_SPACE, ["/data"], {}, ["disk-full"]),
    "a remote one too": (NO_SPACE, ["/data", "/scratch"], {}, []),
    "a remote one is silent": (NO_SPACE, SCRATCH, {"silent": ["/data"]}, []),
    "the error names it": (f"{NO_SPACE}: 'scratch/a'", ["/data", "/scratch"], {}, LOCAL),
    "the error names another": (f"{NO_SPACE}: '/data/a'", SCRATCH, {}, []),
    "a network device": (
        NO_SPACE,
        ["/"],
        {"table": [mount("/", source="/dev/rbd0")]},
        ["disk-full"],
    ),
    "another error": ("KeyError: 3", SCRATCH, {"written": SCRATCH}, []),
    "a hang while it writes there": (None, SCRATCH, {"written": SCRATCH}, LOCAL),
    "a hang while it writes elsewhere": (None, SCRATCH, {"written": ["/"], "named": SCRATCH}, []),
    "shared memory": (disks.BUS_ERROR, ["/dev/shm", "/scratch"], {}, ["shm-full"]),
}


@pytest.mark.parametrize("case", DISKS)
def test_a_full_disk_is_a_sign_only_if_it_is_the_ranks(monkeypatch, case):
    error, full, more, expected = DISKS[case]
    assert disk_signs(monkeypatch, error, full, **more) == expected


def test_a_remote_mount_is_measured_by_another_process(monkeypatch):
    root = mounts.holding("/", proc.mounts(os.getpid()))
    expected = os.statvfs("/").f_blocks
    monkeypatch.delattr(os, "statvfs")
    assert mounts.measure(root._replace(kind="nfs4"), [os.getpid()]).f_blocks == expected


def test_only_files_that_a_rank_writes_itself_count(tmp_path):
    (own := tmp_path / "worker-1-0").mkdir()
    with open(tmp_path / "log", "w"), open(__file__), open(own / "journal", "w"):
        written = proc.files_open_for_writing(os.getpid())
    assert {str(tmp_path / "log"), __file__} & written == {str(tmp_path / "log")}
    with open(own / "journal", "w") as journal:
        quiet = {"stdin": subprocess.PIPE, "stdout": journal, "stderr": journal}
        with subprocess.Popen(["cat"], **quiet) as rank:
            assert disks.read_use(rank.pid, own).written == set()
            assert disks.read_use(rank.pid, tmp_path / "worker-2-0").written


@pytest.mark.parametrize(
    "command", [["sleep", "600"], ["cat"], ["cat", "fifo"], ["sha1sum", "/dev/zero"]], ids=str
)
def test_sleeping_waiting_for_a_pipe_and_reading_are_not_being_blocked(tmp_path, command):
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=tmp_path) as process:
        try:
            until(lambda: command[0] == "sha1sum" or proc.sleep_of(process.pid, process.pid))
            threads = blocked.BlockedThreads(process.pid)
            waits = [wait for at in (0, 5, 10) for wait in threads.read(at, with_helpers=True)]
        finally:
            process.kill()
    assert signs.of_waits(waits, process.pid) == []


def test_a_child_is_blocked_only_while_it_does_not_wake(monkeypatch):
    number = next(number for number, name in blocked._CALLS.items() if name == "pread")
    sleeps = {2: proc.Sleep("D", "rpc_wait_bit_killable", (number, 5), b"1")}
    monkeypatch.setattr(proc, "sleep_of", lambda pid, thread: sleeps.get(thread))
    monkeypatch.setattr(proc, "descendants", lambda pid: [2])
    monkeypatch.setattr(proc, "threads", lambda pid: [pid])
    monkeypatch.setattr(proc, "mounts", lambda pid: TABLE)
    monkeypatch.setattr(proc, "path_of", lambda pid, descriptor: "/data/caf\udce9")
    threads = blocked.BlockedThreads(1)
    assert threads.read(0, with_helpers=True) == []
    assert signs.of_waits(threads.read(2, with_helpers=True), 1) == [
        r"a child of it is blocked on the file /data/caf\udce9, in pread, "
        "on the mount /data (nfs4 from nas:/)"
    ]
    sleeps[2] = sleeps[2]._replace(switches=b"2")
    assert threads.read(4, with_helpers=True) == []
    assert threads.read(6, with_helpers=False) == []


@pytest.mark.parametrize(
    ("path", "root", "below"),
    [("/slurm/job_5/task_0", "/", "slurm/job_5"), ("/../other", "/../other", ""), ("/", "/", "")],
    ids=["without its own controller", "seen from a sidecar", "in a container"],
)
def test_the_kills_in_a_cgroup_of_version_2(tmp_path, monkeypatch, path, root, below):
    directory = Path(tmp_path, below)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "memory.events").write_text("low 0\noom 9\noom_kill 2\noom_group_kill 0\n")
    (directory / "memory.max").write_text("max\n")
    monkeypatch.setattr(proc, "cgroups", lambda *_: [(2, path)])
    monkeypatch.setattr(proc, "mounts", lambda pid: [mount(str(tmp_path), "cgroup2", root=root)])
    found = cgroup.find(os.getpid())
    assert (found.kills(), found.limit, found.is_whole_host) == (2, None, False)
    found.close()
    monkeypatch.setattr(proc, "cgroups", lambda *_: [(2, "/../elsewhere")])
    assert cgroup.find(os.getpid()) is None


def test_a_hang_names_the_host_of_the_failed_gpu_until_the_rank_goes_on(
    no_nvml, drivers, start_job
):
    job = start_job(hosts=2, stuck_after=6)
    for rank in job.ranks:
        rank.write("gpu", uuid=drivers.gpus[rank.rank]["uuid"])
    drivers.log_xid(119, 2)
    job.ranks[2].trains = False
    job.seconds_until(lambda: list(job.incident_dir.glob("*/hosts.json")))
    job.run_for(1)
    (folder,) = job.incidents()
    verdict, hosts = read(folder, "verdict.json"), read(folder, "hosts.json")
    assert (verdict["origin"], verdict["hosts"]) == ("machine", ["host1"])
    saved = {h["name"]: {n: rows(r["signs"]) for n, r in h["ranks"].items()} for h in hosts}
    assert saved == {"host0": {"0": [], "1": []}, "host1": {"2": ["xid-firmware"], "3": []}}
    job.ranks[2].trains = True
    job.run_for(3)
    assert [view.signs for view in job.hosts[1].agent.views()] == [(), ()]


def test_an_agent_that_is_too_old_to_report_costs_only_its_part(start_job, monkeypatch):
    monkeypatch.delitem(questions._BY_NAME, questions.HOST.name)
    job = start_job(hosts=2)
    job.hosts[0].get("/incidents", "POST")
    (folder,) = job.incidents()
    manifest = json.loads((folder / "incident.json").read_text())
    assert manifest["complete"]
    assert list(manifest["missing"]["hosts"]) == ["2-3"]
    assert [host["name"] for host in read(folder, "hosts.json")] == ["host0"]
