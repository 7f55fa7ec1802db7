"""Each job of the fire drill, through a real Prometheus and Alertmanager."""

import pytest

from tests.drill import runner
from tests.drill.cases import CASES
from tests.drill.nccl_cases import ON_THE_MODEL
from tests.harness import needs

# The whole drill does not fit into CI.
SAMPLE = {
    "own_subgroup_only",
    "checkpoint_hangs_on_one",
    "raise_then_hang_at_exit",
    "one_batch_more",
    "closes_descriptors",
}


def is_in_sample(case):
    """On the model that is every job, but most of them on only one backend."""
    if not case.standin:
        return str(case) in SAMPLE
    return case.times_out or case.command.startswith("demo") == (case.standin == "2.16")


def marked(case):
    return pytest.param(case, id=str(case), marks=[pytest.mark.sample] * is_in_sample(case))


@pytest.mark.parametrize("case", list(map(marked, CASES)))
def test_a_job_gets_its_right_answer(site, case):
    needs.torch_at_least(2, 10)
    found = runner.run(site, case, interval="1s")
    assert found.faults == [], found.text


@pytest.mark.parametrize("case", list(map(marked, ON_THE_MODEL)))
def test_a_job_on_the_model_of_nccl_gets_its_right_answer(site, case):
    found = runner.run(site, case, interval="1s")
    assert found.faults == [], found.text
