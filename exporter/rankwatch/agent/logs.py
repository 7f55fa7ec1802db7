"""The agent's log. Lines from libraries get the same shape as ours."""

import functools
import logging

from rankwatch import log

_logger = logging.getLogger("rankwatch")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        run, rank = getattr(record, "run", None), getattr(record, "rank", None)
        line = log.line(record.levelname.lower(), super().format(record), run, rank)
        return f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {line}"


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)


def info(message: str, run: str | None = None, rank: int | None = None) -> None:
    _logger.info("%s", message, extra={"run": run, "rank": rank})


@functools.lru_cache(maxsize=1024)
def warn_once(message: str, run: str | None = None, rank: int | None = None) -> None:
    _logger.warning("%s", message, extra={"run": run, "rank": rank})
