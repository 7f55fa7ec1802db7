import contextlib

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.site import Site  # noqa: E402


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
