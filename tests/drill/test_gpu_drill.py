"""The code of ``make test-gpu``, on the stand-in and on the CPU."""

import os
import subprocess
import sys

import pytest

from tests.drill.case import Case
from tests.gpu import archives, drill
from tests.harness.site import ROOT

NO_GPU = {"torch": "2.13", "gpus": ["CPU"]}


def make_test_gpu(*args, **env):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"ARGS={' '.join(args)}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.sample
def test_without_a_gpu_it_says_so_and_stops():
    found = make_test_gpu(CUDA_VISIBLE_DEVICES="")
    assert (found.returncode, found.stdout.count("right")) == (2, 0)
    assert "Nothing was tested" in found.stderr
    assert "sees no GPU" in found.stderr


@pytest.mark.parametrize(
    ("version", "job"),
    [
        pytest.param("2.13", "hung_kernel", marks=pytest.mark.sample),
        pytest.param("2.13", "slow_capture", marks=pytest.mark.sample),
        ("2.16", "timeout"),
        ("2.13", "slow_gpu"),
        ("2.16", "slow_gpu"),
        ("2.13", "frequent_captures"),
    ],
)
def test_a_right_answer_passes_and_leaves_an_archive_that_can_be_read(tmp_path, version, job):
    out = tmp_path / "out.tar.gz"
    found = make_test_gpu(job, f"--standin={version}", f"--out={out}")
    assert (found.returncode, "1 of 1 right" in found.stdout) == (0, True), found.stdout
    assert archives.check(out, tmp_path) >= 3


@pytest.mark.sample
def test_a_wrong_answer_fails(tmp_path, capsys):
    case = Case("nccl_job device_assert", 3, {2: "dead"}, threshold=300, standin="2.13")
    assert not drill.run_all([case], NO_GPU, tmp_path / "out.tar.gz")
    assert "it also named [(1, 'dead')]" in capsys.readouterr().out


@pytest.mark.parametrize("job", ["ddp", pytest.param("fsdp2", marks=pytest.mark.sample)])
def test_the_timed_jobs_run_on_the_real_torch(tmp_path, capsys, job):
    case = Case(f"nccl_job {job} --seconds=2", 2, threshold=60, env={"CUDA_VISIBLE_DEVICES": ""})
    assert drill.run_all([case], NO_GPU, tmp_path / "out.tar.gz")
    assert "ms with rankwatch" in capsys.readouterr().out


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/data/gpu/*.tar.gz")), ids=str)
@pytest.mark.sample
def test_what_real_gpus_replied_can_still_be_read(tmp_path, archive):
    assert archives.check(archive, tmp_path)
