"""TLS contexts, from the files that the options name. Every refusal is a ValueError."""

import re
import ssl
from collections.abc import Iterable
from pathlib import Path

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")


def certificates(path: Path) -> list[str]:
    """The file's certificates. A server lists its own first, and then those that signed it."""
    try:
        found = [block.decode() for block in _CERTIFICATE.findall(path.read_bytes())]
        trusting(found or ["none"])
    except ssl.SSLError:
        raise ValueError("expected a file of certificates in PEM form") from None
    except OSError as error:
        raise ValueError(f"expected a readable file of certificates ({error.strerror})") from None
    return found


def serving(cert_file: Path, key_file: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one at the job's terminal.
        context.load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError:
        raise ValueError("expected the certificate's own private key, in unencrypted PEM") from None
    except OSError as error:
        raise ValueError(f"expected a readable file with the key ({error.strerror})") from None
    return context


def trusting(anchors: Iterable[str], *, check_name: bool = True) -> ssl.SSLContext:
    """For a client that accepts these certificates and what they have signed, and no others."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = check_name
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata="\n".join(anchors))
    return context
