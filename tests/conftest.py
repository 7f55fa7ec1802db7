import contextlib
import gc
import os
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.site import Site  # noqa: E402
from tests.harness.virtual import VirtualJob  # noqa: E402

# Each takes minutes, and would end long after the rest if it began late.
LONGEST_FILES = [
    "live/test_slurm.py",
    "live/test_site_wide_slurm.py",
    "live/test_steady_pages.py",
    "live/test_status_page.py",
    "programs/test_rules.py",
]


def pytest_configure():
    # A shell's `&` would have every process of the tests ignore it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Both spare the processes that the tests start some work.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("harness") / "quick_import")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_modifyitems(items):
    """Order the files so that `make test` keeps its cores busy to the end.

    The live tests often wait and the others never do, so the two kinds are mixed evenly. The last
    fifth has no live tests, so that all processes finish together.
    """
    tests = Path(__file__).parent
    files = list(dict.fromkeys(item.path for item in items))
    live = [path for path in files if path.parent == tests / "live"]
    others = [path for path in files if path not in live]
    place = {path: 0.8 * n / len(live) for n, path in enumerate(live)}
    place |= {path: n / len(others) for n, path in enumerate(others)}
    place |= {tests / name: -1 for name in LONGEST_FILES}
    items.sort(key=lambda item: place[item.path])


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
