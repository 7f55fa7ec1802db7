from types import SimpleNamespace

from rankwatch import runtime
from rankwatch.demo.processes import free_port
from rankwatch.options import Address, Options
from rankwatch.probe import supervisor


def test_a_late_check_leaves_another_users_agent_time_to_take_its_port_back(tmp_path, monkeypatch):
    clock, spawned = SimpleNamespace(monotonic=lambda: 0.0), []
    monkeypatch.setattr(supervisor, "time", clock)
    monkeypatch.setattr(
        supervisor.Supervisor, "_spawn", lambda _: spawned.append(clock.monotonic())
    )
    address = Address("127.0.0.1", free_port())
    ours = supervisor.Supervisor(runtime.AgentDir(tmp_path, address), Options(address), warn=print)
    with runtime.bind(address) as theirs:
        theirs.listen()
        ours.check()
    for now in (20.0, 24.0, 25.0):
        clock.monotonic = lambda now=now: now
        ours.check()
    assert spawned == [25.0]
