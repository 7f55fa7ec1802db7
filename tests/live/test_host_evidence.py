"""Real agents and ranks, with a real cgroup, disk and mount, and stand-ins for the drivers."""

import json
import sys

import psutil

from rankwatch.demo.processes import free_port
from tests.harness import hosts, standin
from tests.harness.incidents import read
from tests.harness.site import RANKWATCH, rank_variables
from tests.harness.waiting import until

TRAINING = """
    import os, time
    import torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    while True:
        dist.all_reduce(loss := torch.ones(4, device=torch.device("cuda", rank)))
        loss.item()
        time.sleep(0.2)
        if rank == 1 and os.path.exists("go"):
            {fault}
"""


def train(site, fault, *, around=(), around_rank_1=()):
    script, port = site.script(TRAINING.format(fault=fault)), free_port()
    for rank in range(2):
        worker = [*around_rank_1 * rank, sys.executable, standin.RUN, script]
        command = [*around, *RANKWATCH, "run", "--stuck-after", "4s", "--", *worker]
        site.start(command, rank_variables(rank, 2, port) | standin.variables(site, "nccl2"))
    until(lambda: site.states() == {0: "running", 1: "running"})
    until(lambda: len(site.metrics().label_by_rank("gpu_uuid", "torch_worker_info")) == 2)


def fail(site):
    """Lets the fault happen. Gives the incident's first verdict, and what the host reported."""
    (site.directory / "go").touch()
    folder = until(lambda: next(site.incidents.glob("*/hosts.json"), None)).parent
    until((folder / "verdict.json").exists)
    (host,) = read(folder, "hosts.json")
    return read(folder, "verdict.json"), host


def checks(site):
    return {check["name"]: check for check in site.get("/doctor").json()}


def test_a_kill_by_the_cgroups_limit_is_the_codes_fault(site):
    with hosts.memory_cgroup(150) as in_cgroup:
        train(site, "memory = [b'x' * (8 << 20) for _ in range(50)]", around_rank_1=in_cgroup)
        verdict, host = fail(site)
    assert (verdict["origin"], verdict.get("hosts", [])) == ("code", [])
    assert "killed by SIGKILL as the out-of-memory killer struck" in verdict["summary"]
    victim, other = host["ranks"]["1"], host["ranks"]["0"]
    assert victim["cgroup"]["memory_limit"] == 150 << 20
    assert victim["cgroup"]["oom_kills"] == 1
    assert victim["signs"] == [
        "the out-of-memory killer struck in its cgroup, which is limited to 150 MB"
    ]
    assert other["signs"] == []


def test_another_cgroups_kill_is_not_taken_for_ours(site):
    with hosts.memory_cgroup(300) as ours, hosts.memory_cgroup(20) as theirs:
        hog = [*theirs, sys.executable, "-c", "b'x' * (100 << 20)"]
        fault = f"os.spawnvp(os.P_WAIT, 'sh', {hog}) == -9 and os.kill(os.getpid(), 9)"
        train(site, fault, around_rank_1=ours)
        verdict, host = fail(site)
    assert "killed by SIGKILL" in verdict["summary"]
    assert "out-of-memory" not in verdict["summary"]
    assert (verdict["origin"], host["ranks"]["1"]["signs"]) == ("unknown", [])


def test_a_full_local_disk_is_against_its_host(site):
    disk = site.directory / "local scratch"
    with hosts.small_disk(disk) as with_disk:
        train(site, "open('local scratch/model', 'wb').write(bytes(2 << 20))", around=with_disk)
        verdict, host = fail(site)
    assert (verdict["origin"], verdict["hosts"]) == ("storage", [host["name"]])
    assert host["ranks"]["1"]["signs"] == [f"the local disk {disk} (tmpfs from small) is full"]
    (full,) = [found for found in host["ranks"]["1"]["disks"] if found.get("is_full")]
    assert (full["total_bytes"], full["free_bytes"]) == (1 << 20, 0)
    assert host["ranks"]["0"]["signs"] == []


def test_a_rank_that_is_blocked_on_a_hung_mount_names_its_file(site):
    mount = site.directory / "remote"
    (site.directory / "data").symlink_to(mount)
    with hosts.hung_mount(mount) as with_mount:
        train(site, "open('data/shard-7')", around=with_mount)
        verdict, host = fail(site)
    assert (verdict["origin"], verdict.get("hosts", [])) == ("storage", [])
    sign = (
        f"blocked on the file {mount}/shard-7, in openat, on the mount {mount} (fuse from server)"
    )
    assert verdict["evidence"][0].endswith(sign)
    assert host["ranks"]["0"]["blocked"] == []


def test_an_xid_from_nvml_is_in_the_first_verdict_of_a_death(site):
    drivers = hosts.Drivers.of(site)
    (drivers.root / "dev/kmsg").unlink()
    train(site, "os.abort()")
    until(lambda: checks(site)["nvml"]["result"] == "ok" and "4 GPUs" in str(checks(site)["nvml"]))
    assert "dmesg_restrict" in checks(site)["kernel-log"]["fix"]
    successes = site.metrics().select("rankwatch_collector_success")
    assert not {"host", "oom_kills"} & {sample.labels["collector"] for sample in successes}
    drivers.nvml("xid", 3, 74)
    drivers.nvml("xid", 1, 79)
    verdict, host = fail(site)
    assert (verdict["origin"], verdict["hosts"]) == ("machine", [host["name"]])
    assert host["ranks"]["1"]["signs"] == ["NVML reports Xid 79 on GPU-00000001"]
    assert host["ranks"]["0"]["signs"] == []
    assert [event["xid"] for event in host["host"]["events"]] == [74, 79]
    assert host["host"]["unreadable"] == {"kernel-log": "No such file or directory"}


def test_nvml_that_hangs_holds_up_neither_the_verdict_nor_the_agents_exit(site):
    drivers = hosts.Drivers.of(site)
    drivers.hang_nvml()
    train(site, "os.abort()")
    agent = psutil.Process(site.agent_pid())
    (child,) = until(lambda: [c for c in agent.children() if "nvml_child" in str(c.cmdline())])
    drivers.log_xid(48, gpu=1)
    verdict, host = fail(site)
    assert (verdict["origin"], verdict["hosts"]) == ("machine", [host["name"]])
    assert host["host"]["unreadable"] == {"nvml": "it has not answered yet"}
    agent.terminate()
    until(lambda: all(map(is_gone, (agent, child))))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_doctor_says_what_cannot_be_read_before_any_job_runs(site):
    drivers = hosts.Drivers.of(site)
    (drivers.root / "gpus.json").write_text("[]")
    (drivers.root / "dev/kmsg").unlink()
    drivers.set_port("1: DOWN")
    started = site.start([*RANKWATCH, "doctor", "--json"])
    assert started.wait() == 0
    found = {check["name"]: check for check in json.loads(started.output)}
    assert found["nvml"]["detail"] == (
        "no Xid or ECC error is seen, since NVML cannot be read: Driver Not Loaded"
    )
    assert "nvidia-smi" in found["nvml"]["fix"]
    assert "SYSLOG" in found["kernel-log"]["fix"]
    assert found["infiniband"]["detail"] == "1 of 2 ports are up"
