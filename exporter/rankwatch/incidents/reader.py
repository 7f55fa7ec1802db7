"""Which incidents one request may read, and its page of them. Use threads, since this blocks."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from rankwatch import access
from rankwatch.incidents import guard, index
from rankwatch.records.incident import NAME

_OTHER_USER = (
    "These incidents are served by another user of this host (uid {}). Read those that you may "
    "open with `rankwatch incidents DIR`, or have that user start rankwatch with --token-file.\n"
)


@dataclass(frozen=True)
class Scope:
    """Where a server looks, and the tokens that it knows of."""

    directories: Sequence[Path]
    own_token_file: str | None = None
    """It opens every incident."""
    token_files: Mapping[str | None, Collection[str]] = field(default_factory=dict)
    """By run, for incidents without a guard. None stands for all other runs."""


@dataclass(frozen=True)
class Shown:
    entries: list[index.Entry]
    total: int
    next_offset: int | None
    locked: int
    """How many more match, and need a token."""
    warnings: list[str]


class Reader:
    def __init__(self, request: web.Request, scope: Scope) -> None:
        self.has_token = False
        """Whether its token has opened anything so far."""
        self._request, self._scope = request, scope
        self._offered, self._is_local = access.bearer(request), access.is_local(request)
        self._token_in = functools.cache(guard.token_in)
        self._matches = functools.cache(lambda path: access.matches(path, self._offered))

    def page(
        self, incidents: index.Index, wanted: index.Filter, offset: int, limit: int | None
    ) -> Shown:
        listing = incidents.listing(self._scope.directories)
        entries, locked = [], 0
        for found in listing.found:
            may_read = self._may_read(found.entry.run, found.guard)
            if wanted.matches(found.entry):
                entries += [found.entry] * may_read
                locked += not may_read and self._needs_token(found.entry.run, found.guard)
        end = len(entries) if limit is None else offset + limit
        next_offset = end if end < len(entries) else None
        warnings = listing.warnings(wanted.run)
        return Shown(entries[offset:end], len(entries), next_offset, locked, warnings)

    def check(self, shown: Shown, run: str | None, *, signs_in: bool = False) -> None:
        """A client that may read none of a list is refused, so that it does not look empty."""
        is_admitted = self._may_read(run, None) or self.has_token
        if signs_in and shown.locked and not self.has_token:
            raise self._refusal(needs_token=True)
        if not shown.total and (shown.locked or not is_admitted):
            raise self._refusal(needs_token=bool(shown.locked) or self._needs_token(run, None))

    def find(self, name: str, run: str | None) -> Path | None:
        """The folder of an incident that it may read. Raises a refusal if it may not."""
        problem = None
        for directory in self._scope.directories if NAME.fullmatch(name) else ():
            try:
                found = index.look_up(str(directory / name))
            except OSError as error:
                problem = error if isinstance(error, PermissionError) else problem
                continue
            self._require(found.entry.run, found.guard)
            return directory / name
        self._require(run, None)
        if problem:
            raise web.HTTPForbidden(
                text=f"this server (uid {os.geteuid()}) may not read that incident; have jobs "
                "save theirs with --incident-group, and run the server in that group\n"
            )
        return None

    def _require(self, run: str | None, its_guard: guard.Guard | None) -> None:
        if not self._may_read(run, its_guard):
            raise self._refusal(needs_token=self._needs_token(run, its_guard))

    def _may_read(self, run: str | None, its_guard: guard.Guard | None) -> bool:
        if not self._needs_token(run, its_guard):
            return self._is_local
        own = self._scope.own_token_file
        if own and self._matches(own):
            is_opened = True
        elif its_guard:
            is_opened = its_guard.admits(self._offered, self._token_in)
        else:
            is_opened = any(map(self._matches, self._token_files(run)))
        self.has_token |= is_opened
        return is_opened

    def _needs_token(self, run: str | None, its_guard: guard.Guard | None) -> bool:
        return bool(its_guard or self._scope.own_token_file or self._token_files(run))

    def _token_files(self, run: str | None) -> Collection[str]:
        known = self._scope.token_files
        return known[run] if run in known else known.get(None, ())

    def _refusal(self, *, needs_token: bool) -> web.HTTPException:
        return access.refusal(self._request, needs_token=needs_token, to_other_user=_OTHER_USER)
