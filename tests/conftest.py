import contextlib
import gc
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.site import Site  # noqa: E402
from tests.harness.virtual import VirtualJob  # noqa: E402


def pytest_configure():
    """Both spare the processes that the tests start some work."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("harness") / "quick_import")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_finish():
    """As the agent does, since collecting garbage would take a tenth of the unit tests' time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def site(tmp_path):
    with contextlib.closing(Site(tmp_path)) as opened:
        yield opened


@pytest.fixture
def other_site(tmp_path):
    with contextlib.closing(Site(tmp_path / "other")) as opened:
        yield opened


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """For a job that serves all the tests of a module, since ranks are slow to start."""
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as opened:
        yield opened


@pytest.fixture
def start_job(tmp_path, monkeypatch, caplog):
    """Starts a ``VirtualJob`` with a threshold of 20 s, and lets it train for a moment."""
    with contextlib.ExitStack() as cleanup:

        def start(**options):
            job = VirtualJob(tmp_path, monkeypatch, **{"stuck_after": 20, **options})
            cleanup.callback(job.close)
            job.run_for(5)
            return job

        yield start
    assert not [line for line in caplog.get_records("call") if " failed: " in line.getMessage()]
