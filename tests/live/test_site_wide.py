"""Jobs that nobody has changed, on a host where ``rankwatch env`` is in force."""

import pytest

from tests.harness import site_wide
from tests.harness.site import PUPPET, torchrun
from tests.harness.waiting import becomes, until


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The site's rankwatch, and a user's Python that lacks it."""
    directory = tmp_path_factory.mktemp("installed")
    return site_wide.site_installation(directory / "site"), site_wide.users_python(directory)


@pytest.fixture
def python(site, installed):
    rankwatch, users_python = installed
    site.targets = site.directory / "targets"
    site.script("import sys; sys.mine = True", "mine/sitecustomize.py")
    site.script("raise SystemExit('this is not for the agent')", "mine/aiohttp.py")
    site.env["PYTHONPATH"] = str(site.directory / "mine")
    flags = "--listen=127.0.0.1:0", f"--targets-dir={site.targets}"
    site_wide.switch_on(site, *flags, rankwatch=rankwatch)
    return users_python


def test_a_job_is_exported_from_a_venv_without_rankwatch(site, python):
    job = site.start([python, *torchrun(2)[1:], PUPPET])
    ranks = site.ranks(2)
    (agent,) = site_wide.listed_agents(site.targets, 1)
    becomes(agent.states, {0: "running", 1: "running"})
    assert ranks[0].do("import sys; result = sys.mine")
    for rank in ranks:
        rank.close()
    assert job.wait() == 0
    until(lambda: not site_wide.listed(site.targets))
    assert "rankwatch:" not in job.output
