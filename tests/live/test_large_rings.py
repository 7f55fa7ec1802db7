"""Traces that take many seconds to read."""

import json
import pickle
import subprocess

import pytest

from tests.harness import large_rings, needs
from tests.harness.client import blame
from tests.harness.monitoring import monitoring
from tests.harness.site import RANKWATCH
from tests.harness.waiting import until


@pytest.mark.slow
def test_every_trace_is_saved_and_served_and_the_hang_is_one_page(site):
    needs.torch_at_least(2, 10)
    with monitoring(site, interval="1s") as watched:
        large_rings.hang(site, 3)
        (folder,) = until(site.saved, 200)
        for rank in range(3):
            entries = pickle.loads((folder / f"rank_{rank}").read_bytes())["entries"]
            assert (len(entries), "frames" in entries[0]) == (large_rings.SIZE, True)
        reply = site.get("/trace").body
        watched.wait_until_sent()
        ((alert,),) = [page["alerts"] for page in watched.pages()]
    assert [alert["labels"][name] for name in ("rank", "cause")] == ["1", "absent"]
    found = subprocess.run(
        [*RANKWATCH, "diagnose", "--json", "-"], input=reply, capture_output=True
    )
    verdict = json.loads(found.stdout)
    assert (blame(verdict), verdict["warnings"]) == ({1: "absent"}, [])
