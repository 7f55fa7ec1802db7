"""Each job of the fire drill, through a real Prometheus and Alertmanager."""

import pytest

from tests.drill import runner
from tests.drill.cases import CASES
from tests.harness import needs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_job_gets_its_right_answer(site, case):
    needs.torch_at_least(2, 10)
    found = runner.run(site, case, interval="1s")
    assert found.faults == [], found.text
