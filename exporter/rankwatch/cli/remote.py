"""Asking an agent from the command line."""

from __future__ import annotations

import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from rankwatch.dumps import Unusable
from rankwatch.options import DEFAULT_PORT, is_loopback, read_token

_PATIENCE = 60.0
_ROUTE = re.compile(r"/(diagnosis|stacks|trace|health|metrics|wait-counters|incidents|store)?/*$")


def is_url(text: str) -> bool:
    looks_like_one = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d+(/.*)?", text)
    return "://" in text or (bool(looks_like_one) and not Path(text).exists())


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the token to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def get(url: str, route: str, query: Mapping[str, str | None], token_file: Path | None) -> bytes:
    """``url`` may be any link to the agent, such as the one in an alert."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        has_port = parts.port is not None or "://" in url
    except ValueError as error:
        raise Unusable(f"{url} is no URL ({error}); expected http://HOST:{DEFAULT_PORT}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Unusable(f"{url} is no agent's URL; expected http://HOST:{DEFAULT_PORT}")
    base = f"{parts.scheme}://{parts.netloc}{'' if has_port else f':{DEFAULT_PORT}'}"
    given = {k: v for k, v in parse_qsl(parts.query) if k == "run" or k in query}
    given |= {name: value for name, value in query.items() if value is not None}
    request = urllib.request.Request(
        f"{base}{_ROUTE.sub('', parts.path)}{route}?{urlencode(given)}"
    )
    if token_file:
        request.add_header("Authorization", f"Bearer {read_token(token_file)}")
    proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname) else None)
    try:
        with urllib.request.build_opener(proxies, _NoRedirects).open(
            request, None, _PATIENCE
        ) as got:
            return bytes(got.read())
    except urllib.error.HTTPError as error:
        text = error.read(1000).decode(errors="replace").strip()
        raise Unusable(f"{base} answered {error.code}: {text}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = getattr(error, "reason", error)
        raise Unusable(f"no agent answers at {base} ({why}); check that the job runs") from None
