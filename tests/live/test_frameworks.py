"""A hang in a job that a framework launches, with no change to its script."""

import json
import re
import socket
import sys

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.client import blame
from tests.harness.site import CLEAN_END, RANKWATCH
from tests.harness.waiting import becomes, until

BATCHES = """
import os, time, torch

def load_batch(rank, step):
    while rank == 1 and step == 3 and not os.path.exists("mended"):
        time.sleep(0.1)
    return torch.ones(2, 4)
"""
ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 1))
for step in range(5):
    accelerator.backward(model(load_batch(accelerator.process_index, step)).sum())
accelerator.end_training()
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, _, step):
        return self.layer(load_batch(self.global_rank, step)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(range(10)))
"""


def accelerate(port):
    # Without --multi_gpu it starts one process, or needs MPI. The script keeps to the CPU.
    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    return [sys.executable, "-m", "accelerate.commands.launch", *flags]


@pytest.mark.parametrize(
    ("launcher", "source"),
    [(accelerate, ACCELERATE), (lambda _: [sys.executable], LIGHTNING)],
    ids=["accelerate", "lightning"],
)
@pytest.mark.slow
def test_a_hang_is_diagnosed(site, launcher, source):
    needs.torch_at_least(2, 8)
    port = free_port()
    command = [*launcher(port), site.script(BATCHES + source, "train.py")]
    env = {"MASTER_PORT": str(port), "HF_HOME": str(site.directory), "HF_HUB_OFFLINE": "1"}
    job = site.run(command, "--stuck-after=2s", env=env)
    until(lambda: site.states().get(0) == "stuck" or job.process.poll() is not None)
    # Rank 0 may have been stuck only on a slow start, and the summary also names mere suspects. So
    # wait for a culprit that is in load_batch.
    until(lambda: (seen := site.verdict())["culprits"] and "load_batch" in seen["summary"])
    asked = site.start([*RANKWATCH, "diagnose", "--json", site.address])
    assert asked.wait() == 1
    verdict = json.loads(asked.output)
    assert (blame(verdict), verdict["victims"]) == ({1: "absent"}, [0])
    assert verdict["culprits"][0]["site"].startswith("train.py:")
    workers = site.get("/health").json()["workers"]
    run = f"{socket.gethostname()}:{port}"
    assert [(worker["run"], worker["rank"]) for worker in workers] == [(run, 0), (run, 1)]
    (site.directory / "mended").touch()
    assert job.wait() == 0
    assert job.our_lines("warning") == []
    until(lambda: not site.is_up())
    assert len(re.findall(CLEAN_END, site.agent_log())) == 2
    becomes(lambda: list(site.runtime.glob("*/*-*")), [])
