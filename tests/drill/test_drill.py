"""Each job of the fire drill, through a real Prometheus and Alertmanager."""

import pytest

from tests.drill import runner
from tests.drill.cases import CASES
from tests.harness import needs

# The whole drill does not fit into CI.
SAMPLE = {
    "own_subgroup_only",
    "side_thread",
    "rank0_first",
    "checkpoint_hangs_on_one",
    "raise_then_hang_at_exit",
    "loader_worker hang",
    "oom_skip_batch",
    "one_batch_more",
    "closes_descriptors",
    "pipeline_stage hang",
}


def marked(case):
    return pytest.param(case, id=str(case), marks=[pytest.mark.sample] * (str(case) in SAMPLE))


@pytest.mark.parametrize("case", list(map(marked, CASES)))
def test_a_job_gets_its_right_answer(site, case):
    needs.torch_at_least(2, 10)
    found = runner.run(site, case, interval="1s")
    assert found.faults == [], found.text
