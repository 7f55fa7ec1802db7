"""What an agent lists, and how it copes with the file system."""

import asyncio
import ipaddress
import json
import socket
import threading
from pathlib import Path

import psutil
import pytest

from rankwatch import runtime
from rankwatch.agent.metrics import targets
from rankwatch.agent.metrics.scrapers import Scraper, Scrapers
from rankwatch.agent.transport import addresses
from rankwatch.catalogue import EVENT_LABEL, Event
from rankwatch.options import Address, Options
from rankwatch.probe import directories
from rankwatch.records.journal import Settings
from tests.harness.waiting import until

LOOPBACK = Address("127.0.0.1", 9)


@pytest.mark.parametrize("everywhere", ["", "0.0.0.0", "::"])
@pytest.mark.parametrize("name", ["127.0.1.1", "not..a..name"])
def test_all_interfaces_become_one_that_others_can_reach(monkeypatch, everywhere, name):
    monkeypatch.setattr(socket, "gethostname", lambda: name)
    own = {
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_loopback
    }
    if not own:
        pytest.skip("this host has only loopback")
    assert addresses.reachable(Address(everywhere, 9)) in {Address(host, 9) for host in own}


def test_names_differ_by_host_address_and_port():
    agents = [
        ("node/1", Address("10.0.0.1", 1)),
        ("node_1", Address("10.0.0.1", 1)),
        ("node_1", Address("10.0.0.2", 1)),
        ("node_1", Address("10.0.0.2", 2)),
    ]
    names = {targets.file_name(*agent, Path("/targets")) for agent in agents}
    assert len(names) == len(agents)
    assert all(Path(name).name == name for name in names)


def test_a_file_is_renewed_and_comes_back_unless_its_job_is_over(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "_RENEW_EVERY", 0.01)
    listing = targets.Listing(tmp_path, LOOPBACK, 0.0)
    (path,) = until(lambda: list(tmp_path.glob("*.json")))
    written = path.stat().st_mtime_ns
    until(lambda: path.stat().st_mtime_ns > written)
    path.unlink()
    until(path.exists)
    listing.is_named = False
    path.unlink()
    until(lambda: listing.is_over)
    assert list(tmp_path.iterdir()) == []


def test_a_note_outlasts_its_agent_until_the_same_run_comes_back(tmp_path):
    def notes():
        labels = (json.loads(path.read_text())[0]["labels"] for path in tmp_path.glob("*.json"))
        return {one["run"]: one[EVENT_LABEL] for one in labels if "run" in one}

    def notes_after(*turns):
        listing = targets.Listing(tmp_path, LOOPBACK, 0.0)
        until(lambda: listing.address)
        for turn in turns:
            listing.set_notes(turn)
        listing.withdraw()
        until(lambda: listing.is_over)
        return notes()

    odd = '../"a b"'
    both = {"5": Event.CANCELLED, odd: Event.SUSPENDED}
    assert notes_after({"over": Event.CANCELLED}, both) == both
    assert notes_after({"6": None}) == both
    assert notes_after({"5": None}) == {odd: "suspended"}


def test_a_hung_file_system_holds_up_neither_the_job_nor_the_agent(tmp_path, monkeypatch):
    """Each call would block forever if it touched the directory on the calling thread."""
    answers, warnings, held = threading.Event(), [], []

    def hang(_):
        held.append(threading.current_thread().name)
        answers.wait()

    monkeypatch.setattr(runtime, "make_public_directory", hang)
    monkeypatch.setattr(targets, "_REMOVAL_TAKES", 0.05)
    directories.check_targets(Options(targets_dir=tmp_path), lambda *said: warnings.append(said))
    kept = targets.Targets(LOOPBACK, Settings(targets_dir=str(tmp_path)), Scrapers(), lambda: 0.0)
    kept.update([], [], {})
    # If the target were withdrawn any earlier, the thread would never reach the hanging call.
    until(lambda: "targets" in held)
    asyncio.run(kept.close())
    (listing,) = kept.listings.values()
    assert (listing.is_over, listing.address) == (False, None)
    answers.set()
    until(lambda: listing.is_over)
    assert (list(tmp_path.glob("*.json")), warnings) == ([], [])


def test_a_prometheus_is_awaited_until_it_comes_or_five_minutes_have_passed():
    scrapers = Scrapers()
    assert not scrapers.is_awaited(0)
    scrapers.invited_at = 0
    scrapers.record(Scraper("a", "curl", False), 1)
    assert (scrapers.is_awaited(299), scrapers.is_awaited(301)) == (True, False)
    scrapers.record(Scraper("b", "Prometheus", True), 2)
    assert not scrapers.is_awaited(3)
