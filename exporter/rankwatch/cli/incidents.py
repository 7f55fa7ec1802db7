"""``rankwatch incidents``: listing a directory's incidents, serving them, or one's report.

What cannot be done raises a ValueError that says what to do.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from rankwatch import log, runtime
from rankwatch.incidents import index
from rankwatch.options import Address, Options, parse_address
from rankwatch.records import as_text
from rankwatch.records.incident import MANIFEST, VERDICT


def is_incident(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (MANIFEST, VERDICT))


def print_list(directory: Path, wanted: index.Filter, *, as_json: bool) -> None:
    if is_incident(directory):
        listing = index.Listing([index.look_up(str(directory.resolve()))])
    else:
        listing = index.listing(directory)
    if listing.problems:
        raise ValueError(f"{listing.problems[0]}; name a directory of incidents that you may read")
    entries = [found.entry for found in listing.found if wanted.matches(found.entry)]
    warnings = listing.warnings(wanted.run)
    if as_json:
        document = {"incidents": entries, "total": len(entries), "warnings": warnings}
        sys.stdout.buffer.write(msgspec.json.encode(document) + b"\n")
    else:
        count = f"{len(entries)} of " * (len(entries) < len(listing.found)) + str(
            len(listing.found)
        )
        lines = [*_lines(entries), f"Incidents in {as_text(directory)}: {count}"]
        print("\n".join(map(log.printable, lines)))
    for warning in warnings:
        log.write("warning", warning)


def _lines(entries: Sequence[index.Entry]) -> Iterator[str]:
    """Oldest first, so that the newest is what stays on the screen."""
    for entry in reversed(entries):
        facts = {"run": entry.run, "host": ",".join(entry.hosts[:4]), "origin": entry.origin}
        more = f" and {len(entry.hosts) - 4} more hosts" if entry.hosts[4:] else ""
        known = "  ".join(f"{name}={value}" for name, value in facts.items() if value)
        yield f"{entry.id}  {known}{more}"
        yield f"  {entry.status or 'no verdict'}: {entry.summary or 'none was saved'}"
        if entry.lacks:
            yield f"  partial: {'; '.join(entry.lacks)}"


def print_report(folder: Path) -> None:
    from rankwatch.incidents import report

    if not is_incident(folder):
        raise ValueError(
            f"--report: {folder} is not an incident; name the folder of one, as listed by "
            "`rankwatch incidents`, and unpack a tar file first"
        )
    path = folder.resolve()
    sys.stdout.buffer.write(report.render(path, files_at=path.as_uri()))


def serve(directory: Path, where: str, chosen: Options) -> None:
    from rankwatch import tls
    from rankwatch.incidents import server

    if is_incident(directory):
        raise ValueError(f"--serve: {directory} is one incident; name the directory that holds it")
    try:
        address = parse_address(where)
    except ValueError as error:
        raise ValueError(f"--serve: cannot use {where!r}: {error}") from None
    cert_file = chosen.tls_cert_file
    context = tls.serving(cert_file, chosen.tls_key_file) if cert_file else None
    try:
        listener = runtime.bind(address)
    except runtime.SetupError as error:
        raise ValueError(f"{str(error).partition('; ')[0]}; give --serve another address") from None
    listener.listen()
    shown = Address(address.host or "localhost", listener.getsockname()[1])
    who = (
        "holders of a token"
        if chosen.token_file
        else "this user here, and to holders of a job's token"
    )
    url = f"http{'s' * bool(context)}://{shown}/"
    log.write("info", f"serving {directory} at {url}, to {who}")
    if not directory.exists():
        log.write("warning", f"{directory} does not exist yet; the first incident will create it")
    server.serve(server.make_app(directory, chosen.token_file), listener, context)
