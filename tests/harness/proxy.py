"""nginx in front of an agent, under a path prefix and with its defaults, which replace ``Host``."""

import contextlib

from rankwatch.demo.processes import fetch, free_port, running
from tests.harness import needs
from tests.harness.waiting import TIMEOUT

PREFIX = "/agents/node-7"


@contextlib.contextmanager
def nginx(site):
    """Yields the agent's address behind it."""
    program, port = needs.program("nginx", "/usr/sbin/nginx"), free_port()
    folder = site.directory / "nginx"
    folder.mkdir()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        f"""
        daemon off; master_process off; pid {folder}/pid; error_log stderr;
        events {{}}
        http {{
          access_log off; {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
          server {{
            listen 127.0.0.1:{port};
            location {PREFIX}/ {{ proxy_pass {site.url}/; }}
            location / {{ return 404; }}
          }}
        }}
        """
    )
    url = f"http://127.0.0.1:{port}{PREFIX}"
    with running([program, "-p", folder, "-c", "nginx.conf"], folder / "log") as started:
        started.wait_for("nginx", lambda: fetch(f"{url}/-/healthy"), TIMEOUT)
        yield url
