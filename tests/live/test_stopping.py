"""``--on-stuck stop`` on a real job. The fire drill has more."""

from tests.harness import needs
from tests.harness.site import ROOT, torchrun

EXAMPLE = str(ROOT / "examples/hangs_once.py")


def test_a_torchrun_job_hangs_is_restarted_and_finishes_long_before_its_timeout(site):
    needs.torch_at_least(2, 8)
    command = [*torchrun(2, "--max-restarts=1"), EXAMPLE]
    job = site.run(command, "--stuck-after=5s", "--on-stuck=stop")
    assert job.wait() == 0  # within 90 s, where torch would have waited for 30 minutes
    assert "finished steps 10 to 20 in attempt 2" in job.output
    (line,) = job.our_lines("error")
    assert "stopping the job" in line
    assert "rank 1 on " in line
    assert "load_batch (hangs_once.py:" in line
    assert line.split()[-1] in map(str, site.saved())
