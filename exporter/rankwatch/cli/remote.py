"""Asking an agent from the command line."""

from __future__ import annotations

import http.client
import os
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from rankwatch import runtime, tls
from rankwatch.dumps import Unusable
from rankwatch.options import DEFAULT_PORT, Address, Options, is_loopback, read_token

_REQUEST_TIMEOUT = 180.0  # large traces take minutes
_ROUTE = re.compile(r"/(diagnosis|stacks|trace|health|metrics|wait-counters|incidents|store)?/*$")


@dataclass(frozen=True)
class Trust:
    """How client and agent authenticate. Without ``ca_files``, the system's authorities apply."""

    token_file: Path | None = None
    ca_files: tuple[Path, ...] = ()
    check_name: bool = True

    @classmethod
    def of(cls, options: Options) -> Trust:
        return cls(options.token_file, (options.tls_ca_file,) if options.tls_ca_file else ())

    def context(self) -> ssl.SSLContext | None:
        anchors = [found for path in self.ca_files for found in tls.certificates(path)]
        return tls.trusting(anchors, check_name=self.check_name) if anchors else None


def is_url(text: str) -> bool:
    looks_like_one = re.fullmatch(r"([\w.-]*|\[[0-9a-fA-F:]+\]):\d+(/.*)?", text)
    return "://" in text or (bool(looks_like_one) and not Path(text).exists())


def on_this_host(agent_dir: runtime.AgentDir, options: Options) -> tuple[str, Trust]:
    agent, host = agent_dir.agent(), agent_dir.listen.host
    address = Address("127.0.0.1" if host in ("", "0.0.0.0", "::") else host, agent.port)
    known = tuple(filter(None, (options.tls_ca_file, options.tls_cert_file)))
    # The name is not checked: the agent is on this host, and its certificate may omit loopback.
    trust = Trust(options.token_file, known, check_name=False)
    return f"{'https' if agent.tls else 'http'}://{address}", trust


def locate(url: str, run: str | None, options: Options) -> tuple[str, Trust]:
    """``:0`` stands for this user's agent on this host, whichever port it has."""
    if not re.fullmatch(r"(localhost|127\.0\.0\.1)?:0", url):
        return "localhost" * url.startswith(":") + url, Trust.of(options)
    agents = runtime.running_agents(options)
    job = run or os.environ.get("SLURM_JOB_ID")
    agents = [agent for agent in agents if agent.slurm_job == job] or agents
    found = [on_this_host(agent, options) for agent in agents]
    if not found:
        raise Unusable(
            "none of your agents runs on this host; ask on the job's host as its user, "
            "or give the address from the page"
        )
    if len(found) > 1:
        jobs = (f" (Slurm job {agent.slurm_job})" * bool(agent.slurm_job) for agent in agents)
        choices = ", ".join(where + job for (where, _), job in zip(found, jobs, strict=True))
        raise Unusable(f"several of your agents run on this host; name one of {choices}")
    return found[0]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which would carry the token to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def get(url: str, route: str, query: Mapping[str, str | None], trust: Trust) -> bytes:
    """``url`` may be any link to the agent, such as the one in an alert."""
    scheme = "https" if trust.ca_files else "http"
    try:
        parts = urlsplit(url if "://" in url else f"{scheme}://{url}")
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
    if trust.token_file:
        request.add_header("Authorization", f"Bearer {read_token(trust.token_file)}")
    proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname) else None)
    try:
        secure = urllib.request.HTTPSHandler(context=trust.context())
        opener = urllib.request.build_opener(proxies, secure, _NoRedirects)
        with opener.open(request, None, _REQUEST_TIMEOUT) as got:
            return bytes(got.read())
    except urllib.error.HTTPError as error:
        text = error.read(1000).decode(errors="replace").strip()
        raise Unusable(f"{base} answered {error.code}: {text}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = getattr(error, "reason", error)
        if isinstance(why, ssl.SSLCertVerificationError):
            fix = "give its authority as --tls-ca-file, and use a name that its certificate has"
            raise Unusable(f"{base} is not trusted ({why.verify_message}); {fix}") from None
        fix = "check that the job runs"
        if isinstance(why, ssl.SSLError):
            fix = "if it runs without TLS, use http://"
        elif isinstance(why, ConnectionResetError) and parts.scheme == "http":
            fix = "if it runs with TLS, use https://"
        raise Unusable(f"no agent answers at {base} ({why}); {fix}") from None
