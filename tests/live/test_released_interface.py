"""What the release's users, probes and agents rely on, as one hung job on two hosts shows it."""

import contextlib
import hmac
import http.client
import json
import pickle
import subprocess
from dataclasses import dataclass
from functools import partial

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.demo.processes import free_port
from tests.harness import needs, released
from tests.harness.client import blame
from tests.harness.probe_socket import connected
from tests.harness.released import INTERFACE, fields
from tests.harness.site import (
    PUPPET,
    PYTHON,
    RANKWATCH,
    Site,
    join,
    rank_variables,
    together,
    torchrun,
)
from tests.harness.waiting import TIMEOUT, becomes, until

TRAIN = """
import rankwatch
rankwatch.register_source("loader", lambda: {"shard": 3})
with rankwatch.phase("warm-up", timeout="1h"):
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
        rankwatch.step()
"""
READ_STORE = """
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
result = {key: store.get(f"rankwatch/{key}").decode() for key in ("secret", "agents", "seeds")}
"""


@dataclass
class Job:
    host: Site
    """Rank 0's, which waits for rank 1 on the other host."""
    other: Site
    store: dict

    @property
    def leader(self):
        return self.host if self.host.saved() else self.other


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    needs.torch_at_least(2, 10)
    with contextlib.ExitStack() as stack:
        sites = [Site(tmp_path_factory.mktemp("host")) for _ in range(2)]
        port = free_port()
        for index, site in enumerate(sites):
            stack.callback(site.close)
            launcher = torchrun(1, "--nnodes=2", f"--node-rank={index}", port=port)
            site.run(
                [*launcher, PUPPET, "--no-init"], "--run=llm", "--stuck-after=4s", "--linger=5s"
            )
        ranks = join([site.ranks(1)[0] for site in sites])
        together(ranks, TRAIN)
        for site in sites:
            until(lambda site=site: len(site.states()) == 2)
        found = Job(*sites, ranks[0].do(READ_STORE))
        ranks[1].begin("def load_batch():\n  time.sleep(3600)\nload_batch()")
        ranks[0].begin("def reduce():\n  dist.all_reduce(torch.ones(4))\nreduce()")
        becomes(lambda: blame(found.host.answer("/diagnosis").json()), {1: "absent"})
        until(lambda: found.leader.saved())
        yield found


def becomes_compatible(section, part, read):
    """A starved agent answers partly, so the request is repeated until the reply is complete."""
    becomes(lambda: released.broken_in(section, part, INTERFACE[section][part], read()), [])


def facts_of(reply):
    kind = reply.headers["Content-Type"].partition(";")[0]
    facts = {f"status {reply.status}", f"type {kind}"}
    with contextlib.suppress(ValueError):
        facts |= fields(reply.json())
    return facts


@pytest.mark.parametrize("request_line", INTERFACE["replies"])
def test_replies(job, request_line):
    method, path = request_line.split()
    site = job.leader if "/incidents" in path else job.host
    path = path.replace("ID", job.leader.saved()[0].name)

    becomes_compatible("replies", request_line, lambda: facts_of(site.get(path, method=method)))


@pytest.mark.parametrize("line", INTERFACE["live output"])
def test_the_json_of_commands(job, line):
    command = [*RANKWATCH, *line.replace("URL", job.host.url).split()[1:]]

    def read():
        done = subprocess.run(command, capture_output=True, env=job.host.env, timeout=TIMEOUT)
        return fields(json.loads(done.stdout or "null"))

    becomes_compatible("live output", line, read)


def test_a_scrape_has_the_released_types_and_labels(job):
    def read():
        today = {}
        for site in (job.host, job.other):
            for family in text_string_to_metric_families(site.get("/metrics").text):
                for sample in family.samples:
                    facts = today.setdefault(sample.name, {family.type})
                    facts |= {f"label {label}" for label in sample.labels}
        return today

    def problems():
        today = read()
        return [
            problem
            for name in INTERFACE["scrape"]["metrics of a hung job"]
            for problem in released.broken_in(
                "metrics", name, INTERFACE["metrics"][name], today.get(name, ())
            )
        ]

    becomes(problems, [])


# Between agents


def call(job, verb, body):
    """Call the agent in the way that a released agent calls its peers."""
    key = hmac.new(b"", job.store["secret"].encode(), "sha256").hexdigest()
    with contextlib.closing(http.client.HTTPConnection(job.host.address, timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {key}"}
        connection.request("POST", f"/peer/{verb}", msgspec.msgpack.encode(body), headers)
        reply = connection.getresponse()
        data = reply.read()
    assert reply.status == 200, f"/peer/{verb} refuses {body}: {data}"
    return msgspec.msgpack.decode(data)


WINDOW = [[0.5, 0.5, 0.5], [100.0, 100.0, 100.0]]
BODIES = {
    "ask": {"question": "health", "ranks": "0", "deadline": 2.3},
    "lead": None,
    "ended": [{"rank": 1, "state": "exited", "end": {"how": "exited with status 0", "at": 1.0}}],
    "pace": {"loads": {0: [WINDOW], 1: [WINDOW]}},
    "roster": None,
}


@pytest.mark.parametrize("question", INTERFACE["peer questions"])
def test_the_questions_of_a_released_agent(job, question):
    ask = {"question": question, "ranks": None, "deadline": 20.0}
    becomes_compatible("peer questions", question, lambda: fields(call(job, "ask", ask)))


@pytest.mark.parametrize("verb", INTERFACE["peer verbs"])
def test_the_calls_of_a_released_agent(job, verb):
    becomes_compatible("peer verbs", verb, lambda: fields(call(job, verb, BODIES[verb])))


def test_a_released_agent_can_narrow_a_question_and_set_its_deadline(job):
    assert call(job, "ask", BODIES["ask"] | {"ranks": "1"})["found"] == {}
    hurried = {"question": "stacks-subprocesses", "ranks": "0", "deadline": 0.001}
    becomes(lambda: call(job, "ask", hurried)["errors"], {0: "no answer within 0.001 s"})


def test_a_released_agent_finds_its_peers_in_the_store(job):
    lines = {key: job.store[key].splitlines() for key in ("agents", "seeds")}
    today = {f"rankwatch/{key}": fields(list(map(json.loads, lines[key]))) for key in lines}
    released.assert_compatible("store", today)


# Between a probe and an agent


def test_the_journal_still_says_what_a_released_agent_reads(job):
    before = released.events_of((released.FOLDER / "journals/finished/rank-0").read_text())
    (journal,) = job.host.runtime.glob("*/worker-*/journal")
    today = released.events_of(journal.read_text())
    assert not [
        problem
        for event in before.keys() - {"destroyed", "farewell"}  # This job has not ended.
        for problem in released.broken_in("journal", event, before[event], today.get(event, ()))
    ]


def ask_probe(connection, stream, request):
    """The fields of the reply's header and parts, read without today's readers."""
    connection.sendall(f"{request}\n".encode())
    reply = json.loads(stream.readline())
    facts = set() if "error" in reply else {"no error"}
    for name, size in reply["parts"].items():
        data = stream.read(size)
        is_pickle = data.startswith(pickle.PROTO)
        reply[name] = pickle.loads(data) if is_pickle else json.loads(data or "null")
        facts |= {f"{name} is a pickle"} if is_pickle else set()
    return facts | fields(reply) | (set() if reply["parts"] else {"no parts"})


def test_the_requests_of_a_released_agent_and_the_profile_of_a_job_that_trains(site, monkeypatch):
    """It needs a job of its own: a probe serves one connection, and a hung rank has no profile."""
    needs.torch_at_least(2, 10)
    site.run([PYTHON, PUPPET], "--no-spawn-agent", env=rank_variables(0, 1, free_port()))
    (rank,) = site.ranks(1)
    rank.do(TRAIN)
    (path,) = until(lambda: list(site.runtime.glob("*/worker-*/probe.sock")))
    monkeypatch.chdir(path.parent)  # the whole path is too long for a socket
    with connected(path.name) as probe:
        for request in INTERFACE["probe requests"]:
            becomes_compatible("probe requests", request, partial(ask_probe, *probe, request))
    assert "traceEvents" in json.loads(path.with_name("profile.json").read_text())

    site.agent()
    until(lambda: site.metrics().states())
    rank.begin("while True:\n  dist.all_reduce(torch.ones(4))\n  time.sleep(0.02)")
    for route in INTERFACE["profiles"]:
        becomes_compatible("profiles", route, lambda route=route: facts_of(site.get(route)))
