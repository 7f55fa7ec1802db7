"""The address at which other hosts can reach this agent. Finding it sends nothing to them."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Callable, Iterable, Iterator

from rankwatch import proc, runtime
from rankwatch.options import Address

_SIOCGIFADDR = 0x8915
_INTERFACE_REQUEST = struct.Struct("20s4s16x")


def reachable(listen: Address) -> Address:
    """An IP address for "all interfaces", since Prometheus may not know the cluster's names.

    It may wait for a name server.
    """
    return _first(listen, _named, _routed, proc.ipv6_addresses)


def routed(listen: Address) -> Address:
    """The same without the host's name, so it never waits."""
    return _first(listen, _routed, proc.ipv6_addresses)


def pod_ip(listen: Address) -> str:
    """Empty outside Kubernetes. It tells a pod from its replacement, which has its host name."""
    return routed(listen).host if os.environ.get("KUBERNETES_SERVICE_HOST") else ""


def _first(listen: Address, *sources: Callable[[], Iterable[str]]) -> Address:
    if listen.host not in ("", "0.0.0.0", "::"):
        return listen
    for source in sources:
        with contextlib.suppress(OSError, UnicodeError):
            for host in source():
                is_served = listen.host != "0.0.0.0" or ":" not in host
                if is_served and _is_own_and_reachable(host):
                    return Address(host, listen.port)
    return Address("127.0.0.1", listen.port)


def _named() -> list[str]:
    """The addresses of the host's name. On Debian that is often only 127.0.1.1."""
    found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    return sorted({str(entry[4][0]) for entry in found}, key=lambda host: (":" in host, host))


def _routed() -> Iterator[str]:
    """Compute nodes often have no default route, so every routed interface is tried."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for interface in proc.routed_interfaces():
            with contextlib.suppress(OSError):
                request = _INTERFACE_REQUEST.pack(interface.encode(), b"")
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, request)
                yield socket.inet_ntoa(_INTERFACE_REQUEST.unpack(reply)[1])


def _is_own_and_reachable(host: str) -> bool:
    address = ipaddress.ip_address(host)
    if address.is_loopback or address.is_link_local or address.is_unspecified:
        return False
    try:
        runtime.bind(Address(host, 0)).close()  # a name may stand for another machine
    except runtime.SetupError:
        return False
    return True
