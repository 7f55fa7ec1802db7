"""The dashboards as a person would see them, through Grafana's libraries and without its server."""

import contextlib
import json
import os
import shutil
import subprocess
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from rankwatch.mixin import dashboards
from rankwatch.mixin.settings import DEFAULTS
from tests.harness import needs
from tests.harness.site import ROOT
from tests.harness.waiting import until

SCRIPTS = ROOT / "tests/grafana"


def libraries():
    path = ROOT / ".tools/grafana"
    installed, pinned = path / "installed.json", SCRIPTS / "package-lock.json"
    if installed.exists() and installed.read_text() == pinned.read_text():
        return path / "node_modules"
    message = "Grafana's libraries are missing or stale; run scripts/get-grafana-libraries.sh"
    return pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


def type_errors(boards, directory):
    """What tsc says of each board against Grafana's schema, by the board's name."""
    (directory / "node_modules").symlink_to(libraries())
    options = {"strict": True, "noEmit": True, "skipLibCheck": True, "types": []}
    options |= {"module": "preserve", "target": "es2022"}
    (directory / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    shutil.copy(SCRIPTS / "schema.ts", directory)
    for name, board in boards.items():
        head = "import type { Board } from './schema';\nconst board: Board = "
        (directory / f"{name}.ts").write_text(head + json.dumps(board, indent=1))
    command = [needs.program("node"), "node_modules/typescript/bin/tsc"]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert not done.stderr
    errors = {}
    for line in done.stdout.splitlines():
        if not line.startswith(" "):
            errors.setdefault(line.partition(".ts(")[0], []).append(line)
    return errors


def url(name, since="2m", **variables):
    parameters = {f"var-{key}": value for key, value in variables.items()}
    return f"/d/rankwatch-{name}?" + urlencode({**parameters, "from": f"now-{since}"})


class Dashboard:
    """An open dashboard. Each read of a panel runs its queries again."""

    def __init__(self, ask, board, parameters):
        self._ask = lambda **more: ask({"board": board, "parameters": parameters, **more})
        self.types = {panel["title"]: panel["type"] for panel in board["panels"]}

    def choices(self, variable):
        return self._ask()["options"][variable]

    def panel(self, title):
        """Returns a table's rows as cells by heading, or else the last cell of each series."""
        oldest, newest = self._ask(title=title)["shown"]
        for old, new in zip(oldest, newest, strict=True):
            for one, other in zip(old.items(), new.items(), strict=True):
                assert one == other, f"{title} differs between Grafana's releases"
        return newest

    def rows(self, title, *headings):
        """Returns each row's texts in these columns. A column that is left out reads as empty."""
        rows = self.panel(title)
        return [tuple(row[h]["text"] if h in row else "" for h in headings) for row in rows]

    def row(self, title, **texts):
        """It waits for the row, since a missed scrape empties a table for a moment."""

        def fits(row):
            return all(h in row and row[h]["text"] == text for h, text in texts.items())

        (found,) = until(lambda: list(filter(fits, self.panel(title))))
        return found

    def text(self, title):
        (found,) = self.panel(title) or [{"text": None}]
        return found["text"]

    def lines(self, title, part="text"):
        series = self.panel(title)
        found = {line["name"]: line[part] for line in series}
        assert len(found) == len(series), "two lines have one name"
        return found

    def empty_panels(self):
        return {title for title in self.types if not self.panel(title)}


class Grafana:
    def __init__(self, node, prometheus):
        self._node, self._prometheus = node, prometheus

    def open(self, address, settings=DEFAULTS, *, at=None):
        """With ``at``, show the two minutes up to that time, unless the URL has a time range."""
        parts = urlsplit(address)
        (board,) = (b for b in dashboards.every(settings) if parts.path == f"/d/{b['uid']}")
        parameters = dict(parse_qsl(parts.query, keep_blank_values=True))
        if at is not None:
            parameters = {"time": round(1000 * at) - 60_000, "time.window": 120_000} | parameters
        return Dashboard(self._ask, board, parameters)

    def _ask(self, request):
        print(json.dumps({"prometheus": self._prometheus, **request}), file=self._node.stdin)
        self._node.stdin.flush()
        reply = json.loads(self._node.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply


@contextlib.contextmanager
def grafana(monitoring):
    prometheus = monitoring.api("status/flags")["web.external-url"]
    command = [needs.program("node"), SCRIPTS / "display.cjs"]
    env = {**os.environ, "NODE_PATH": str(libraries())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env=env, **pipes) as node:
        try:
            yield Grafana(node, prometheus)
        finally:
            node.kill()
