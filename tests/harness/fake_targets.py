"""Stand-ins for what cannot run here, a large fleet and dcgm-exporter, as targets to be scraped."""

import collections
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from rankwatch import catalogue

_HOST_SIZE = 8


def line(name, value, **labels):
    pairs = (f"{key}={json.dumps(str(text), ensure_ascii=False)}" for key, text in labels.items())
    return f"{name}{{{','.join(pairs)}}} {value}\n"


def dcgm(gpus, **values):
    """``gpus`` are UUIDs. Each field's value grows with the GPU's index."""
    return "".join(
        line(f"DCGM_FI_DEV_{field}", value + index, gpu=index, UUID=uuid, namespace="gpu-operator")
        for field, value in values.items()
        for index, uuid in enumerate(gpus)
    )


class FakeJob:
    """A job with eight ranks per host and per group, and one group of all ranks.

    ``labels`` are the labels of the scrape target.
    """

    def __init__(self, run, size, **labels):
        self.size, self._labels = size, {"run": run, **labels}
        self._more = []

    def add(self, metric, value, **labels):
        assert labels.keys() == set(metric.labels) - {"run"}
        self._more.append(self._line(metric, value, **labels))
        return self

    def blames(self, rank, cause, origin="machine"):
        where = {"rank": rank, "host": self.host(rank), "cause": cause, "origin": origin}
        self.add(catalogue.CULPRIT, 1, **where, group="0", op="all_reduce", site="train.py:9")
        if origin == "machine":
            self.add(catalogue.FAULTY_HOST, 1, host=self.host(rank), origin=origin)
        self._more.append(self._line(catalogue.PAGE, 1, alert="TorchRankCulprit", page=1, **where))
        said = {"summary": f"it is rank {rank}", "origin": origin, "advice": "Mend it"}
        return self.add(catalogue.VERDICT, 1, status="stuck", cause=cause, **said)

    def loses(self, counted, since="2026-01-01T00:00:00Z", **hours):
        for cause in catalogue.Loss:
            self.add(catalogue.LOST, 3600 * hours.get(cause.value, 0), cause=cause.value)
        return self.add(catalogue.COUNTED, 3600 * counted, since=since)

    def host(self, rank):
        return f"node-{rank // _HOST_SIZE}"

    def exposition(self, states=lambda rank: "running", scores=lambda rank: 0, ages=lambda rank: 0):
        """Counters are written as the placeholder ``{now}``, so they grow by 1 each second."""
        lines = [self._line(catalogue.STUCK_AFTER, 60), *self._more]
        for rank in range(self.size):
            lines += self._worker(rank, states(rank), scores(rank), ages(rank))
        for (metric, group), value in self._waits(states, ages).items():
            lines.append(self._line(metric, value, group=group))
        return "".join(lines)

    def _waits(self, states, ages):
        """Yields the series about waits, as if one agent served all ranks."""
        sums = collections.Counter()
        for rank in range(self.size):
            stalled = _waited(states(rank))
            for group, _, _, oldest in self._groups(rank, states(rank), ages(rank)):
                if oldest > catalogue.WAITING_AFTER:
                    sums[catalogue.HOST_IN_FLIGHT, group] += 1
                    for metric, value in [
                        (catalogue.HOST_OLDEST, oldest),
                        (catalogue.HOST_STALLED, min(oldest, stalled)),
                    ]:
                        sums[metric, group] = max(sums[metric, group], value)
                    sums[catalogue.HOST_TIME_LEFT, group] = 600 - sums[catalogue.HOST_OLDEST, group]
        return sums

    def _groups(self, rank, state, age):
        world = ("0", "default_pg", self.size, _waited(state) if state == "stuck" else 0)
        return world, (1 + rank // _HOST_SIZE, "tp", _HOST_SIZE, age)

    def _worker(self, rank, state, score, age):
        def own(metric, value, **labels):
            return self._line(metric, value, rank=rank, **labels)

        yield own(catalogue.WORKER_INFO, 1, host=self.host(rank), gpu_uuid=f"GPU-{rank}")
        yield own(catalogue.WORKER_HEALTHY, int(state not in ("gil", "frozen", "failed")))
        yield own(catalogue.LAST_PROGRESS, _waited(state))
        if score is None:
            yield own(catalogue.UNSCORED, 1, reason="it makes no steps")
        else:
            yield own(catalogue.STRAGGLER_SCORE, score)
        for activity in catalogue.ThreadActivity:
            seconds = "{now}" if activity.value in ("input", "other") else 0
            yield own(catalogue.TIME_SPENT, seconds, activity=activity.value)
        yield own(catalogue.CURRENT_STATE, 1, state=state)
        for known in catalogue.State:
            yield own(catalogue.WORKER_STATE, int(known.value == state), state=known.value)
        for group, desc, size, oldest in self._groups(rank, state, age):
            yield own(
                catalogue.GROUP_INFO,
                1,
                group=group,
                desc=desc,
                backend="gloo",
                size=size,
                members="0-3",
            )
            yield own(catalogue.IN_FLIGHT, int(oldest > 0), group=group)
            yield own(catalogue.OLDEST, oldest, group=group)
            yield own(catalogue.TIMEOUT, 600, group=group)
            yield own(catalogue.COMPLETED, "{now}", group=group)
            yield own(catalogue.WAITED, "{now}", group=group)

    def _line(self, metric, value, **labels):
        return line(metric, value, **self._labels, **labels)


def _waited(state):
    return 100 if state in ("stuck", "idle") else 0


@contextlib.contextmanager
def served(directory, text=""):
    """Serve a scrape target that ``monitoring`` accepts in place of a site.

    Its ``text`` may be changed at any time.
    """
    target = SimpleNamespace(directory=directory, text=text)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = target.text.replace("{now}", f"{time.monotonic():.3f}").encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        target.address = f"127.0.0.1:{server.server_port}"
        try:
            yield target
        finally:
            server.shutdown()
