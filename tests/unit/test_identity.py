import socket

import pytest

from rankwatch.probe import identity
from rankwatch.probe.identity import Position
from rankwatch.ranks import to_spans

HOST = socket.gethostname()
MASTER = {"MASTER_ADDR": "node-1", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environ", "url", "name"),
    [
        ({**MASTER, "SLURM_JOB_ID": "7", "TORCHELASTIC_RUN_ID": "x"}, None, "7"),
        ({**MASTER, "TORCHELASTIC_RUN_ID": "x"}, None, "x"),
        ({**MASTER, "TORCHELASTIC_RUN_ID": "none"}, None, "node-1:29500"),
        ({**MASTER, "MASTER_ADDR": "localhost"}, None, f"{HOST}:29500"),
        ({}, "tcp://[::1]:5", f"{HOST}:5"),
        ({}, "file:///nfs/meet", "/nfs/meet"),
        ({}, "env://", None),
    ],
)
def test_the_default_run_name(environ, url, name):
    assert identity.run_name(environ, url) == name


def test_torchrun_wins_over_the_srun_that_started_it():
    environ = {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "RANK": "11", "LOCAL_RANK": "3"}
    assert identity.launched_as(environ) == Position(11, 3)


def test_the_local_rank_of_a_spawning_parent_is_not_its_childs():
    environ = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "1"}
    assert identity.position(environ, 0, 8) == Position(0, None, 8)


@pytest.mark.parametrize(
    ("ranks", "count"),
    [([], 0), ([3], 1), (list(range(100_000)), 1), ([0, 1, 4, 5, 8, 9], 3), ([5, 2, 9], 2)],
)
def test_a_groups_ranks_survive_being_written_as_spans(ranks, count):
    spans = to_spans(ranks)
    assert [rank for span in spans for rank in range(*span)] == ranks
    assert len(spans) == count
