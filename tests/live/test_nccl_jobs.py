"""What the probe reads from a job that runs on the model of NCCL, and which GPU it reports."""

import sys

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import standin
from tests.harness.site import rank_variables
from tests.harness.waiting import becomes, until

TRAINING = """
    import time
    import torch, torch.distributed as dist
    rank = dist.get_rank()
    {before}
    dist.init_process_group("nccl")
    {after}
    while True:
        dist.all_reduce(loss := torch.ones(4, device=torch.device("cuda", rank + 1)))
        loss.item()
        time.sleep(0.02)
"""


def train(site, before="", after=""):
    script, port = site.script(TRAINING.format(before=before, after=after)), free_port()
    for rank in range(2):
        variables = rank_variables(rank, 2, port) | standin.variables(site, "nccl")
        variables["LOCAL_RANK"] = str(rank + 1)
        site.run([sys.executable, standin.RUN, script], env=variables)


def completed(site):
    return site.metrics().value("torch_collectives_completed_total", rank=0) or 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "torch.cuda.set_device(rank + 1)"),
        ("torch.ones(1, device=torch.device('cuda', 0))", "torch.cuda.set_device(rank + 1)"),
        ("torch.ones(1, device=torch.device('cuda', 0))", ""),
    ],
    ids=["chosen late", "after GPU 0 was touched", "never chosen"],
)
def test_each_rank_has_its_own_gpu(site, before, after):
    train(site, before, after)
    becomes(
        lambda: site.metrics().label_by_rank("gpu_uuid", "torch_worker_info"),
        {0: "GPU-00000001", 1: "GPU-00000002"},
    )


def test_the_status_is_rarely_read_while_collectives_run(site):
    train(site)
    until(lambda: completed(site))
    before, count = len(standin.reads(site, "status")), completed(site)
    until(lambda: completed(site) > count + 300)
    # Reads at the probe's usual rate would come to about one for every two collectives.
    assert len(standin.reads(site, "status")) - before < (completed(site) - count) / 8
