"""Which user is at the other end of a TCP connection from this host."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_UID_AT = _HEADER.size + 64


def owner(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """The uid of the client's socket, as ``ss -e`` finds it. None where the kernel does not say."""
    try:
        source, target = _address(client[0]), _address(server[0])
        family = socket.AF_INET if source.version == 4 else socket.AF_INET6
        body = (
            struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
            + struct.pack("!HH16s16s", client[1], server[1], source.packed, target.packed)
            + struct.pack("=III", 0, _ANY, _ANY)
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(body), _BY_FAMILY, _REQUEST, 0, 0) + body)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
        is_found = _HEADER.unpack_from(reply)[1] == _BY_FAMILY
        return int(struct.unpack_from("=I", reply, _UID_AT)[0]) if is_found else None
    except (OSError, ValueError, struct.error):
        return None


def _address(text: str) -> IPv4Address | IPv6Address:
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
