"""The agent's TLS files, which are read again when they change."""

import asyncio
import asyncio.sslproto
import contextlib
import ssl
import threading
import time
from pathlib import Path

from rankwatch import tls
from rankwatch.agent import logs

_CHECK_EVERY = 2.0
# asyncio gives each connection a buffer of 256 KB, and a large job's diagnosis opens thousands.
# It has no argument for the size. Only the agent's own process imports this module.
setattr(asyncio.sslproto.SSLProtocol, "max_size", 1 << 15)  # noqa: B010


class Certificates:
    """Peers are known by who signed for them, and not by name.

    They are called by address, and both address and name come from the job's store, which proves
    nothing. So the system's authorities are never trusted: anyone can get their signature.
    """

    server: ssl.SSLContext
    client: ssl.SSLContext

    def __init__(self, cert_file: Path, key_file: Path | None, ca_file: Path | None) -> None:
        self._cert_file, self._key_file, self._ca_file = cert_file, key_file, ca_file
        self._own: list[str] = []
        self._loaded: list[bytes] = []
        self._load()
        # A thread, since the files may be on a file system that hangs.
        threading.Thread(target=self._follow, name="certificates", daemon=True).start()

    def _load(self) -> None:
        contents = []
        for path in filter(None, (self._cert_file, self._key_file, self._ca_file)):
            with contextlib.suppress(OSError):  # what follows says why
                contents.append(path.read_bytes())
        if contents and contents == self._loaded:
            return
        server = tls.serving(self._cert_file, self._key_file)
        authorities = tls.certificates(self._ca_file) if self._ca_file else []
        # Hosts that share a certificate do not all get the next one at the same moment.
        self._own = list(dict.fromkeys([tls.certificates(self._cert_file)[0], *self._own]))[:2]
        self.client = tls.trusting([*self._own, *authorities], check_name=False)
        self.server, self._loaded = server, contents

    def _follow(self) -> None:
        while True:
            time.sleep(_CHECK_EVERY)
            try:
                self._load()
            except ValueError as error:
                logs.warn_once(f"keeping the old certificate: the TLS files have changed: {error}")
