"""Every alert has the same labels and text on Prometheus and on vmalert. The agent is a stand-in.

vmalert accepts templates at its start that it then cannot expand, so each must really fire.
"""

import contextlib

import pytest

from rankwatch import catalogue
from rankwatch.catalogue import PageAlert
from rankwatch.mixin import rules
from tests.harness import fake_targets
from tests.harness.fake_targets import FakeJob, line
from tests.harness.monitoring import monitoring
from tests.harness.victoria import victoria
from tests.harness.waiting import becomes, until

OWNER = {"user": "ada", "account": "", "job_name": '{{ "a" }} 100% ü', "partition": "gpu"}
# These wait for a minute or more before they fire.
HELD = {"RankwatchAgentDown", "RankwatchBlind"}
TEXTS = {
    ("slow", "TorchStraggler"): "In slow, rank 1 on node-0 costs the job 18%. "
    "That loses 0.37 rank-hours per hour.",
    ("explained", "TorchStraggler"): "In explained, rank 1 on node-0 costs the job 18%, in its "
    "DataLoader, at load (train.py:12). That loses 0.37 rank-hours per hour.",
    ("slowed", "TorchJobSlow"): "Steps of slowed take 30% longer than the usual 0.25 s. "
    "What grew most is the time that a rank spends in garbage collection.",
    ("stalled", "TorchJobStalled"): "stalled has made no progress for 1m 15s, and its learned "
    "threshold is 30s. So far, rank 1 is in <a>.",
}


def hung(job):
    return job.exposition(lambda rank: "idle" if rank == 1 else "stuck")


def decided(run, name, *, owner=None, pod=None, **labels):
    """A job whose agent has opened a page."""
    job = {"run": run, **({"namespace": "ml"} if pod else {})}
    where = {"host": "node-0", "pod_key": "k" * bool(pod)}
    named = where if "rank" in labels else {}
    page = {"alert": name.value, "page": "a", "origin": "code", **named, **labels}
    text = {"summary": "it is <so>", "advice": "Mend it"}
    return [
        line(catalogue.JOB_INFO, 1, **job, **where, **(pod or {}), **(owner or {})),
        line(catalogue.PAGE, 1, **job, **page, **(owner or {})),
        line(catalogue.PAGE_TEXT, 9, **job, **text),
        line(catalogue.HOST_STALLED, 100, **job, group="0"),
        line(catalogue.HOST_TIME_LEFT, 500, **job, group="0"),
    ]


def every_job():
    culprit = {"rank": 1, "cause": "absent"}
    yield from decided('it\'s "odd" & ü', PageAlert.CULPRIT, **culprit)
    yield from decided("5", PageAlert.CULPRIT, owner=OWNER, **culprit)
    yield from decided("pod", PageAlert.CULPRIT, pod={"pod": "llm-x", "node": "gpu-3"}, **culprit)
    yield from decided("dead", PageAlert.UNHEALTHY, rank=1, reason="dead")
    yield from decided("aborted", PageAlert.UNHEALTHY, reason="aborted")
    for name in (PageAlert.STUCK, PageAlert.INIT, PageAlert.NEAR_TIMEOUT):
        yield from decided(name.name, name)
    yield hung(FakeJob("saving", 2).add(catalogue.PAUSED, 1, rank=1))
    yield FakeJob("idle", 2).exposition(lambda rank: "idle")
    for run in ("slow", "explained"):
        yield FakeJob(run, 2).exposition(scores=lambda rank: 0.184 * rank)
    for rank, activity in enumerate(["gc", "input"]):
        why = {"host": "node-0", "activity": activity, "site": "load (train.py:12)"}
        yield line(catalogue.STRAGGLER_REASON, 1, run="explained", rank=rank, **why)
    yield FakeJob("slowed", 2).add(catalogue.USUAL_STEP, 0.25).exposition()
    yield line(catalogue.SLOWDOWN, 0.304, run="slowed", activity="gc")
    yield FakeJob("stalled", 2).add(catalogue.LEARNED_THRESHOLD, 30).exposition()
    yield line(catalogue.NO_PROGRESS, 75, run="stalled", summary="rank 1 is in <a>")
    restarting = FakeJob("restarting", 1)
    restarting.add(catalogue.WORKER_UNHEALTHY, 1, rank=0, reason="restarting")
    yield restarting.exposition(lambda rank: "failed")
    for run in ("saving", "idle", "restarting"):
        yield line(catalogue.JOB_INFO, 1, run=run, host="node-0", **OWNER)
    for run in ("slow", "explained", "slowed", "stalled"):
        yield line(catalogue.JOB_INFO, 1, run=run, host="node-0")
    evicted = {"run": "evicted", "host": "llm-1", "pod_key": "k"}
    yield line(catalogue.JOB_INFO, 1, **evicted, pod="llm-1-x", node="gpu-3")
    yield line(catalogue.EVICTED, 1, **evicted)
    released = FakeJob("0.1.0", 2)
    yield hung(released) + line(catalogue.CULPRIT, 1, run="0.1.0", host="node-0", **culprit)


@pytest.mark.parametrize("age", ["old", pytest.param("new", marks=pytest.mark.slow)])
def test_vmalert_sends_what_prometheus_sends(tmp_path, age):
    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(fake_targets.served(tmp_path, "".join(every_job())))
        watched = stack.enter_context(monitoring(agent))
        stack.enter_context(victoria(age, watched, [agent], {"cluster": "victoria"}))

        def received(cluster):
            found = {}
            for alert in watched.alertmanager.get("/api/v2/alerts").json():
                labels = {k: v for k, v in alert["labels"].items() if k != "alertgroup"}
                if labels.pop("cluster", None) == cluster:
                    notes = {name: text for name, text in alert["annotations"].items() if text}
                    found[labels["run"], labels["alertname"]] = labels, notes
            return found

        names = {alert.name for alert in rules.ALERTS} - HELD
        until(lambda: {name for _, name in received(None)} >= names)
        expected = received(None)
        becomes(lambda: received("victoria"), expected)
    assert expected["pod", "TorchRankCulprit"][0]["node"] == "gpu-3"
    assert expected["idle", "TorchJobIdle"][0]["job_name"] == OWNER["job_name"]
    assert ("0.1.0", "TorchRankCulprit") in expected
    assert {key: expected[key][1]["description"] for key in TEXTS} == TEXTS
