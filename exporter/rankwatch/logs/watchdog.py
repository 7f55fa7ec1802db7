"""Parsing the lines of NCCL's watchdog. They are told by their shape, never by torch's version."""

import re

from rankwatch.logs.events import Counts, Event, Tag, Timeout
from rankwatch.logs.lines import Line

NEEDLES = ("WorkNCCL(", "ast enqueued ")

_TAG = re.compile(
    r"\[PG (?:ID \d+ PG GUID (?P<guid>\w{1,64})|(?P<id>\d{1,9}))"
    r" ?(?:\((?P<desc>[^)]{0,64})\))? Rank (?P<rank>\d{1,6})\]"
)
_GROUP_RANK = re.compile(r"Rank (\d{1,6})\]")
_TIMEOUT = re.compile(
    r"operation timeout: WorkNCCL\((?:SeqNum=(?P<seq>\d{1,18}), )?OpType=(?P<op>\w{1,64})"
    r"(?:, NumelIn=(?P<inputs>\d{1,18}), NumelOut=(?P<outputs>\d{1,18}))?[,)]"
)
_COUNTS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,20}), last completed (?:NCCL )?work: (-?\d{1,20})"
)
_FAILED_IN = re.compile(r"at (?:NCCL )?work(?: sequence id)?: (\d{1,18})")


def parse(line: Line) -> Event | None:
    body = line.body
    if "WorkNCCL(" in body and (found := _TIMEOUT.search(body)):
        member = _GROUP_RANK.search(body)
        if (rank := int(member[1]) if member else line.writer.rank) is None:
            return None
        seq = int(found["seq"]) if found["seq"] else None
        elements = (int(found["inputs"]), int(found["outputs"])) if found["inputs"] else None
        tag = _tag(tagged) if (tagged := _TAG.search(body)) else None
        return Timeout(line.place, line.writer, rank, tag, seq, found["op"], elements)
    if (
        "ast enqueued " in body
        and (found := _COUNTS.search(body))
        and (tagged := _TAG.search(body))
    ):
        failed_in = int(work[1]) if (work := _FAILED_IN.search(body)) else None
        counts = map(_count, found.groups())
        return Counts(
            line.place, line.writer, int(tagged["rank"]), _tag(tagged), failed_in, *counts
        )
    return None


def _tag(found: re.Match[str]) -> Tag:
    name = found["guid"] or found["id"]
    desc = found["desc"] or "default_pg" * (name == "0")
    return Tag(name, desc, is_shared=bool(found["guid"]))


def _count(text: str) -> int:
    """torch writes "none yet" as -1, which some versions print as an unsigned number."""
    return int(text) if 0 <= int(text) < 1 << 63 else 0
