"""The kernel's messages about GPUs, adapters, memory and storage, from /dev/kmsg."""

import os
import re
from collections.abc import Iterator

from rankwatch.agent.sources.host import reading
from rankwatch.records.incident import HostEvent

_MAX_RECORD, _MAX_TEXT = 8192, 300
_MAX_READS = 100_000
# A priority below 8 is the kernel's own. What a program writes to the log has a higher one.
_RECORD = re.compile(r"^[0-7],\d+,(\d+),[^;\n]*;(.*)", re.MULTILINE)
_WORTH_KEEPING = re.compile(
    r"NVRM|SXid|amdgpu.*(fault|reset|hang|timeout)|mlx\d.*([Ll]ink down|error|health)"
    r"|of memory: Kill|not responding|LustreError|I/O error|Hardware Error|blocked for more than"
)
_OF_GPU = re.compile(r"NVRM: (?:Xid \(|GPU at |GPU )(?:PCI:)?([0-9a-fA-F]+:\w\w:\w\w)")
_XID = re.compile(r"NVRM: Xid \([^)]*\): (\d{1,9})(?:, pid=(\d{1,9}))?")
_UUID = re.compile(r"NVRM: GPU at \S+ (GPU-[\w-]+)")


class KernelLog:
    def __init__(self) -> None:
        self.uuids: dict[str, str] = {}
        """By PCI address. The driver logs a GPU's UUID before its first Xid."""
        self._descriptor: int | None = None

    def read(self) -> list[HostEvent]:
        """What is new. The first read gives all that the kernel still has."""
        if self._descriptor is None:
            self._descriptor = open_log()
        records = (found for data in _drain(self._descriptor) for found in _RECORD.findall(data))
        return [self._event(int(at), text) for at, text in records if _WORTH_KEEPING.search(text)]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _event(self, microseconds: int, text: str) -> HostEvent:
        of_gpu, xid = _OF_GPU.match(text), _XID.match(text)
        address = pci_address(of_gpu[1]) if of_gpu else None
        if address and (uuid := _UUID.match(text)):
            self.uuids[address] = uuid[1]
        return HostEvent(
            "kernel",
            f"[{microseconds / 1e6:.3f}] {text[:_MAX_TEXT]}",
            xid=int(xid[1]) if xid else None,
            gpu=address,
            pid=int(xid[2]) if xid and xid[2] else None,
        )


def open_log() -> int:
    return os.open(reading.ROOT / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)


def pci_address(text: str) -> str:
    """NVML writes 00000000:3B:00.0 for the GPU that the kernel's log calls 0000:3b:00."""
    domain, _, rest = text.lower().partition(".")[0].partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def _drain(descriptor: int) -> Iterator[str]:
    for _ in range(_MAX_READS):
        try:
            data = os.read(descriptor, _MAX_RECORD)
        except BrokenPipeError:
            continue  # the kernel has overwritten records, and the next read gives the oldest left
        except BlockingIOError:
            return
        if not data:
            return
        yield data.decode(errors="replace")
