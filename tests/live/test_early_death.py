"""A rank dies before its agent has met the job's other agents."""

import signal

import psutil

from rankwatch.demo.processes import free_port
from tests.harness.client import blame
from tests.harness.site import PUPPET, PYTHON, join, rank_variables
from tests.harness.waiting import becomes, until


def test_the_other_host_learns_that_it_is_dead(site, other_site):
    port, late_agent, ranks = free_port(), other_site.agent().process, []
    late_agent.send_signal(signal.SIGSTOP)
    for number, host in enumerate((site, other_site)):
        host.run([PYTHON, PUPPET, "--no-init"], env=rank_variables(number, 2, port))
    for host in (site, other_site):
        ranks += host.ranks(1)
    join(ranks)
    ranks[0].begin("dist.new_group([0, 1])")  # as on NCCL, it waits on
    ranks[1].signal(signal.SIGKILL)
    until(lambda: not psutil.pid_exists(ranks[1].pid))
    late_agent.send_signal(signal.SIGCONT)
    becomes(lambda: blame(site.verdict()), {1: "dead"})
