"""The state and error counters of InfiniBand and RoCE ports, from sysfs."""

from collections.abc import Iterable, Iterator, Mapping

from rankwatch.agent.sources.host import reading
from rankwatch.records.incident import HostEvent, Port

_UP = "ACTIVE"
# How far each must rise between two reads to count. A sound link has a few of the last two.
_LEAST_RISE = {
    "link_error_recovery": 1,
    "local_link_integrity_errors": 1,
    "excessive_buffer_overrun_errors": 1,
    "symbol_error": 100,
    "port_rcv_errors": 100,
}
_DOWNED = "link_downed"


def read_ports() -> dict[str, Port]:
    """This can block, since the adapter's firmware is asked for each counter."""
    ports = {}
    for path in sorted((reading.ROOT / "sys/class/infiniband").glob("*/ports/*")):
        texts = {n: reading.text_of(path / "counters" / n) for n in (_DOWNED, *_LEAST_RISE)}
        counters = {name: int(text) for name, text in texts.items() if text.isdecimal()}
        if state := reading.text_of(path / "state").rpartition(" ")[2]:
            ports[f"{path.parents[1].name}:{path.name}"] = Port(state, counters)
    return ports


def devices_behind(files: Iterable[str]) -> set[str]:
    """The adapters that a process uses, going by the files that it has open."""
    names = (path.rpartition("/")[2] for path in files if path.startswith("/dev/infiniband/uverbs"))
    verbs = reading.ROOT / "sys/class/infiniband_verbs"
    return {reading.text_of(verbs / name / "ibdev") for name in names} - {""}


def is_up(port: Port | None) -> bool:
    return port is not None and port.state.startswith(_UP)


def changes(before: Mapping[str, Port], now: Mapping[str, Port]) -> Iterator[HostEvent]:
    """A port that was not up carried nobody's traffic, so nothing about it is news."""
    for name, old in before.items():
        if not is_up(old):
            continue
        new, what = now.get(name), f"InfiniBand port {name}"
        counts = new.counters if new else {}
        rises = {key: counts.get(key, count) - count for key, count in old.counters.items()}
        if not is_up(new):
            state = new.state if new else "gone"
            yield HostEvent("infiniband", f"{what} went down and is {state}", port=name)
        elif rises.get(_DOWNED, 0) > 0:
            yield HostEvent("infiniband", f"{what} went down and came back", port=name)
        for counter, least in _LEAST_RISE.items():
            if rises.get(counter, 0) >= least:
                text = f"{what} counts errors: {counter} rose by {rises[counter]}"
                yield HostEvent("infiniband", text, port=name, counter=counter)
