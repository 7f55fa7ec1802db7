"""Collecting the body of a reply as it arrives."""

import zlib


class Body:
    """With ``deflate`` it is never held whole, so that all of a host's ranks can send at once."""

    def __init__(self, *, deflate: bool = False) -> None:
        self.size = 0
        self._pieces: list[bytes] = []
        self._compressor = zlib.compressobj(1) if deflate else None

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        self._pieces.append(self._compressor.compress(piece) if self._compressor else piece)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join([*pieces, self._compressor.flush()] if self._compressor else pieces)
