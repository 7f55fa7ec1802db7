"""One line of a log: its text without colours, and what its prefixes say about who wrote it."""

import functools
import re
from collections.abc import Iterator
from pathlib import PurePath

import msgspec

from rankwatch.logs.search import Found

_MAX_QUOTE, _MAX_PREFIX_QUOTED = 400, 100
_MAX_RANKS_IN_A_LINE = 8
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\ufeff")
_RANK = re.compile(r"\[rank(\d{1,6})\]:")
_PREFIX = re.compile(
    r"""
      \ {0,6}(?P<task>\d{1,6}):(?:\ |$)                                   # srun --label
    | \[(?:[\w@.-]+,)(?P<mpi>\d{1,6})\]<std(?:out|err)>:                  # mpirun --tag-output
    | \[(?!rank)[A-Za-z_]+(?P<local>\d{1,3})\]:                           # torchrun --tee
    | \((?:[\w.]+\ )?pid=(?P<pid>\d+)(?:,\ ip=(?P<ip>[\w.:]+))?\)\ ?      # Ray
    | \[(?P<pod>pod/[^\]\s]+)\]\ ?                                        # kubectl --prefix
    | (?:[A-Z][a-z]{2}\ [\ \d]\d\ [\d:]{8}|\d{4}-\d\d-\d\dT\S+)\ (?P<syslog>[\w.-]+)\ kernel:\ ?
    | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?\]?
      (?:\ std(?:out|err)\ [FP])?(?:\ |$)                                 # kubectl and CRI
    | (?!rank|step|epoch|iter|python)                                     # pdsh and DeepSpeed
      (?P<node>[a-z][a-z.-]*(?:\d[a-z0-9.-]*|(?=:\ \[rank))|\d+(?:\.\d+){3}):(?:\ |$)
    """,
    re.VERBOSE,
)
_LOCAL_RANK_IN_PATH = re.compile(r"(?:^|/)attempt_\d+/(\d{1,3})/[^/]+$")
_RANK_IN_PATH = re.compile(r"(?<![a-z])(?<!local[_-])(?<!node[_-])rank[_=.-]?(\d{1,6})(?!\d)", re.I)


class Writer(msgspec.Struct, frozen=True, gc=False):
    """Who wrote a line, as far as its prefixes and its file's name tell."""

    file: str
    task: int | None = None
    """srun's or mpirun's number, which is a rank unless each task is a launcher."""
    node: str | None = None
    """A host or a pod."""
    host: str | None = None
    local_rank: int | None = None
    pid: int | None = None
    rank: int | None = None

    @property
    def launcher(self) -> tuple[str, int | None, str | None]:
        """The same for a launcher and its workers."""
        return self.file, self.task, self.node

    @property
    def without_rank(self) -> "Writer":
        return msgspec.structs.replace(self, rank=None)


class Place(msgspec.Struct, frozen=True, gc=False):
    file: str
    number: int
    offset: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.text}"

    def is_before(self, other: "Place") -> bool:
        """Lines of different files have no order, since hosts' clocks are never compared."""
        return self.file == other.file and self.offset < other.offset


class Line(msgspec.Struct, frozen=True, gc=False):
    writer: Writer
    found: Found
    prefix: str
    body: str
    is_from_hook: bool
    """Whether it has the prefix that torch gives to an exception which nothing caught."""

    @property
    def place(self) -> Place:
        prefix = self.prefix if len(self.prefix) <= _MAX_PREFIX_QUOTED else "... "
        text = shorten((prefix + self.body).strip(), _MAX_QUOTE)
        return Place(self.writer.file, self.found.number, self.found.offset, text)


def writer_of(file: str) -> Writer:
    local = _LOCAL_RANK_IN_PATH.search(file)
    return Writer(file, local_rank=int(local[1]) if local else None)


@functools.lru_cache(maxsize=1024)
def rank_in_name(file: str) -> int | None:
    found = _RANK_IN_PATH.findall("/".join(PurePath(file).parts[-2:]))
    return int(found[-1]) if found else None


def parse(found: Found, file: Writer) -> Iterator[Line]:
    """There are several where one rank has written into another's line."""
    text = _COLOUR.sub("", found.data.decode(errors="replace")).replace("\t", " ").rstrip()
    writer, start = _launcher_prefixes(text, file)
    first, *rest = _RANK.split(text[start:], _MAX_RANKS_IN_A_LINE)
    if first.strip():
        yield Line(writer, found, text[:start], first, False)
    prefix = text[:start]
    # With a role named "rank", torchrun puts the local rank in front of the global one.
    for rank, body in zip(rest[::2], rest[1::2], strict=True):
        if body:
            own = msgspec.structs.replace(writer, rank=int(rank))
            is_from_hook = body.startswith(" ")
            label = f"{prefix}[rank{rank}]:{' ' * is_from_hook}"
            yield Line(own, found, label, body[is_from_hook:], is_from_hook)


def _launcher_prefixes(text: str, writer: Writer) -> tuple[Writer, int]:
    start, known = 0, dict[str, str]()
    while (found := _PREFIX.match(text, start)) and start < 2 * _MAX_PREFIX_QUOTED:
        start = found.end()
        known = {name: value for name, value in found.groupdict().items() if value} | known
    if not known:
        return writer, start
    task, local, pid = known.get("task") or known.get("mpi"), known.get("local"), known.get("pid")
    host = known.get("ip") or known.get("syslog")
    # Any word with a colon looks like pdsh's prefix, so it is a host only in front of a rank.
    host = host or (known.get("node") if _RANK.match(text, start) else None)
    return Writer(
        writer.file,
        int(task) if task else None,
        known.get("node") or known.get("pod") or host,
        host,
        int(local) if local else writer.local_rank,
        int(pid[:9]) if pid else None,
    ), start


def shorten(text: str, limit: int) -> str:
    """It cuts between words, since half of a secret would not be recognised."""
    return text if len(text) <= limit else text[:limit].rpartition(" ")[0] + " ..."
