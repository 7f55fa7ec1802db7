"""No request harms a real worker."""

import random

from rankwatch import runtime
from tests.harness.fuzzing import FACTOR, TEXTS, with_odd_bytes
from tests.harness.probe_socket import connected, next_reply
from tests.harness.site import PUPPET, PYTHON, free_port, rank_variables
from tests.harness.waiting import until

VERBS = [
    "status",
    "entries",
    "frames",
    "source",
    "source-again",
    "ping",
    "profile-outcome",
    "stacks",
]


def test_every_request_is_answered_and_training_goes_on(site, monkeypatch):
    job = site.run([PYTHON, PUPPET], "--no-spawn-agent", env=rank_variables(0, 1, free_port()))
    (rank,) = site.ranks(1)
    step = "ones = torch.ones(4); dist.all_reduce(ones); result = ones.sum().item()"
    assert rank.do(step) == 4
    (path,) = until(lambda: list(site.runtime.glob(f"*/worker-*/{runtime.PROBE_SOCKET}")))
    monkeypatch.chdir(path.parent)  # the whole path is too long for a socket
    chance = random.Random(0)
    requests = [b"profile", b"profile soon", b"profile 1 2"]
    for _ in range(500 * FACTOR):
        words = [chance.choice(VERBS), *chance.choices(TEXTS, k=chance.choice([0, 1, 1, 2]))]
        request = " ".join(words).encode(errors="surrogatepass")
        requests.append(with_odd_bytes(request, chance) if chance.random() < 0.3 else request)
    with connected(path.name) as (connection, stream):
        refused = 0
        for request in requests:
            connection.sendall(request.replace(b"\n", b" ")[:10_000] + b"\n")
            refused += next_reply(stream)[0] is not None
        assert 0 < refused < len(requests)
        connection.sendall(b"frames gloo\n")  # and leaves before the reply
    with connected(path.name) as (connection, stream):
        connection.sendall(b"status\n")
        assert next_reply(stream)[0] is None
    assert rank.do(step) == 4
    rank.close()
    assert (job.wait(), [line for line in job.our_lines("warning") if "probe" in line]) == (0, [])
