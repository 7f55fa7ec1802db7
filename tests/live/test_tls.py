"""TLS to an agent and between a job's agents, with no fallback to plain text."""

import asyncio
import http.client
import json
import os
import signal
import subprocess

import pytest

from rankwatch import options, tls
from rankwatch.agent.cluster.caller import Caller
from rankwatch.agent.transport.certificates import Certificates
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.demo.processes import free_port
from rankwatch.mixin import flags, rules
from tests.harness import certificates, needs, training
from tests.harness.client import Reply
from tests.harness.kubernetes import Refused, rendered
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, rank_variables
from tests.harness.waiting import becomes, until


@pytest.fixture
def ca(tmp_path):
    return certificates.make(tmp_path, "ca")


def get(site, path, trusted):
    """Returns None unless the agent answers in TLS, with a certificate that ``trusted`` covers."""
    context = tls.trusting(tls.certificates(trusted), check_name=False)
    connection = http.client.HTTPSConnection(site.address, timeout=60, context=context)
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        return Reply(reply.status, dict(reply.headers), reply.read())
    except OSError:
        return None
    finally:
        connection.close()


def command(site, *arguments):
    done = subprocess.run([*RANKWATCH, *arguments], env=site.env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_a_job_on_two_hosts(site, other_site, ca):
    """One agent is the job's own, and the other a sidecar whose certificate names no address."""
    needs.torch_at_least(2, 8)
    first = certificates.make(site.directory, "first", ca)
    second = certificates.make(site.directory, "second", ca, "DNS:node-2")
    trust, targets, port = f"--tls-ca-file={ca[0]}", site.directory / "targets", free_port()
    other_site.start([*RANKWATCH, "agent", *certificates.flags(second), trust])
    until(lambda: get(other_site, "/-/healthy", ca[0]))
    own = [*certificates.flags(first), trust, f"--targets-dir={targets}"]
    jobs = [
        host.run([PYTHON, PUPPET], "--run=llm", *more, env=rank_variables(rank, 2, port))
        for rank, (host, more) in enumerate([(site, own), (other_site, ["--no-spawn-agent"])])
    ]
    ranks = training.begin(site.ranks(1) + other_site.ranks(1))

    def sees_all(host):
        reply = get(host, "/health", ca[0])
        return reply and len(reply.json()["workers"]) == 2

    until(lambda: sees_all(site) and sees_all(other_site))
    assert not site.is_up()
    (listed,) = json.loads(until(lambda: list(targets.glob("*.json")))[0].read_text())
    assert listed["labels"]["__scheme__"] == "https"

    url = f"https://{site.address}"
    # Each answer goes out without the ranks that are late.
    becomes(lambda: command(site, "diagnose", url, trust)[0], 0)
    until(lambda: "ranks 0 and 1, thread" in command(site, "stacks", site.address, trust)[1])
    until(lambda: "all 2 ranks answer" in command(site, "doctor", url, trust)[1])
    until(lambda: "all 2 ranks answer" in command(other_site, "doctor", trust)[1])
    assert "--tls-ca-file" in command(site, "stacks", url)[1]
    assert "use https://" in command(site, "stacks", site.url)[1]
    assert "mismatch" in command(site, "stacks", f"https://{other_site.address}", trust)[1]

    old = site.agent_pid()
    os.kill(old, signal.SIGKILL)
    until(lambda: sees_all(site) and site.agent_pid() != old)
    assert training.outcome(ranks, *jobs) == training.baseline(2)


def test_whom_an_agent_trusts_and_a_new_certificate_needs_no_restart(site, ca):
    pair = certificates.make(site.directory, "agent", ca, "DNS:rankwatch")
    sibling = certificates.make(site.directory, "sibling", ca)
    stranger = certificates.make(site.directory, "stranger")
    pair[0].write_text(pair[0].read_text() + ca[0].read_text())
    agent = site.start([*RANKWATCH, "agent", *certificates.flags(pair)])
    until(lambda: get(site, "/-/healthy", ca[0]))

    async def call(own, ca_file):
        caller, to = Caller(Certificates(*own, ca_file)), options.parse_address(site.address)
        with pytest.raises(Unavailable) as refusal:
            await caller.call(to, "/peer/roster", "no key", None, bool, 60)
        return str(refusal.value)

    assert "answered 403" in asyncio.run(call(pair, None))
    assert "answered 403" in asyncio.run(call(sibling, ca[0]))
    assert "is not trusted" in asyncio.run(call(stranger, stranger[0]))
    sibling[0].write_text(sibling[0].read_text() + ca[0].read_text())
    assert "is not trusted" in asyncio.run(call(sibling, None)), "a chain is no CA file"

    pair[0].write_bytes(stranger[0].read_bytes())
    until(lambda: "keeping the old certificate" in agent.output)
    assert get(site, "/-/healthy", ca[0]).status == 200
    pair[1].write_bytes(stranger[1].read_bytes())
    until(lambda: get(site, "/-/healthy", stranger[0]))
    assert get(site, "/-/healthy", ca[0]) is None


def test_bad_files_are_refused_with_the_reason(tmp_path, ca):
    cert, key = certificates.make(tmp_path, "agent", ca)
    locked = tmp_path / "locked.key"
    encrypt = ["pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:sesame"]
    subprocess.run([needs.program("openssl"), *encrypt], check=True)
    for given, expected in [
        ((tmp_path / "none", key, None), "--tls-cert-file: cannot use"),
        ((key, key, None), "certificates in PEM form"),
        (("", key, None), "expected a path"),
        ((cert, None, None), "--tls-key-file: not given"),
        ((cert, ca[1], None), "the certificate's own private key"),
        ((cert, locked, None), "unencrypted"),
        ((cert, tmp_path / "none", None), "No such file"),
        ((cert, key, key), "--tls-ca-file: cannot use"),
        ((None, key, None), "--tls-key-file needs --tls-cert-file"),
        ((None, None, ca[0]), "turns no TLS on"),
    ]:
        (problem,) = options.resolve(dict(zip(options.TLS_OPTIONS, given, strict=True)), {})[1]
        assert expected in problem.message
    cert.write_text(cert.read_text() + key.read_text())
    assert options.resolve({"tls_cert_file": cert}, {})[1] == []


def test_a_job_that_asks_for_tls_is_never_served_in_plain_text(site, ca):
    def start(**keywords):
        code = f"import rankwatch, sys; rankwatch.start(**{keywords}); print('on', flush=True)"
        job = site.start([PYTHON, "-c", f"{code}; sys.stdin.read()"], env, stdin=subprocess.PIPE)
        until(lambda: "on\n" in job.output)
        return job

    env = training.alone() | {"PYTHONPATH": os.path.dirname(os.path.dirname(tls.__file__))}
    assert site.run(["true"], f"--tls-cert-file={ca[0]}").wait() == 2
    bad = start(run="bad", tls_cert_file=str(ca[0]))
    assert "Training goes on, but is not exported" in bad.output
    assert not site.is_up()

    site.agent()
    secret = start(run="secret", tls_cert_file=str(ca[0]), tls_key_file=str(ca[1]))
    until(lambda: "runs without TLS" in secret.output)
    public = start(run="public")
    until(lambda: 'run="public"' in site.metrics().text)
    assert "secret" not in site.metrics().text
    assert site.get("/stacks?run=secret").status == 404
    for job in (bad, secret, public):
        job.process.stdin.close()
        assert job.wait() == 0


@pytest.mark.parametrize(
    ("base", "curl"),
    [("https://{instance}", "curl -k 'https://"), ("https://proxy/{instance}", "curl 'http://")],
)
def test_the_commands_in_alerts_follow_the_agents_scheme(base, curl):
    expected = rules.rule_file(flags.parse((), (), (), None, None, base))
    assert json.dumps(expected).count("curl") == json.dumps(expected).count(curl) > 0
    monitor = {"scheme": "https", "tlsConfig": {"serverName": "rankwatch"}}
    objects = rendered({"agentBase": base, "podMonitor": monitor})
    assert objects["PrometheusRule"][0]["spec"] == expected
    assert monitor.items() <= objects["PodMonitor"][0]["spec"]["podMetricsEndpoints"][0].items()
    with pytest.raises(Refused, match="answer no http"):
        rendered({"podMonitor": monitor})
