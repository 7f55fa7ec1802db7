"""From a real job, through a real Prometheus, to what the dashboards show."""

import socket

from tests.harness import fake_targets, needs
from tests.harness.client import PROMETHEUS
from tests.harness.grafana import grafana, url
from tests.harness.monitoring import monitoring
from tests.harness.site import together
from tests.harness.waiting import becomes, until

ODD_NAME = 'it\'s "llm" & <co> #1 (a\\b) ü'
HOST = socket.gethostname()
# torch spells a UUID without the prefix that dcgm-exporter has.
UUID = "5f4c7c08-0131-4dfb-86c4-83b2e461a384"
HAS_A_GPU = f"""
    from types import SimpleNamespace
    torch.cuda.is_initialized = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch._C._cuda_hasPrimaryContext = lambda index: True
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid="{UUID}")
"""
DCGM = fake_targets.dcgm(
    ["GPU-another", f"GPU-{UUID}"],
    GPU_UTIL=96,
    FB_USED=40959,
    XID_ERRORS=78,
    SM_CLOCK=1409,
    GPU_TEMP=70,
    POWER_USAGE=299,
)
GPU_PANELS = {
    "GPU utilization": "97%",
    "GPU memory": "40 GiB",
    "GPU Xid error": "79",
    "GPU clock": "1.41 GHz",
    "GPU temperature": "71 °C",
    "GPU power": "300 W",
}
WORK = """
    import rankwatch
    for _ in range(3):
        dist.barrier()
        rankwatch.step()
"""


def test_a_job_that_runs_hangs_heals_and_dies(site):
    """Each check waits for what it expects, since a scrape that times out empties the panels."""
    needs.torch_at_least(2, 10)
    with (
        fake_targets.served(site.directory, DCGM) as dcgm,
        monitoring(site, dcgm) as watched,
        grafana(watched) as browser,
    ):
        ranks = site.joined_puppets(3, f"--run={ODD_NAME}", "--stuck-after=5s")
        ranks[0].do(HAS_A_GPU)
        together(ranks, "tp = dist.new_group([0, 1], group_desc='tp')")
        ranks[0].do("from torch.monitor import _WaitCounter\nwith _WaitCounter('load').guard(): 0")
        fleet = browser.open(url("fleet"))

        def works_until_fine():
            until(lambda: together(ranks, WORK) and fleet.rows("Jobs", "Status") == [("fine",)])

        works_until_fine()
        job = browser.open(fleet.row("Jobs", Job=ODD_NAME)["Job"]["link"])
        assert job.choices("run") == [ODD_NAME]
        until(lambda: together(ranks, WORK) and job.lines("Steps"))
        until(
            lambda: (
                together(ranks, WORK)
                and job.rows("Verdict", "Status", "Verdict")
                == [("fine", "the job is making progress")]
            )
        )

        ranks[0].begin("with _WaitCounter('load').guard(): dist.barrier()")
        ranks[1].begin("dist.barrier()")
        becomes(lambda: job.rows("Ranks blamed", "Rank", "Cause", "Host"), [("2", "absent", HOST)])
        # Saving an incident reads native stacks, which pauses a rank so that it gives no trace.
        until(site.saved)
        sentence = shows_the_hang(fleet, job)
        shows_the_culprit(browser.open(job.row("Ranks blamed", Rank="2")["Rank"]["link"]), site)
        shows_a_victim(browser.open(job.row("Who is waiting", Rank="0")["Rank"]["link"]))

        ranks[2].do("dist.barrier()")
        ranks[0].finish(), ranks[1].finish()
        works_until_fine()
        assert (sentence,) in job.rows("Verdicts in this time range", "Verdict")

        # After this scrape, the agent keeps exporting the death until the rules have seen it.
        site.metrics(PROMETHEUS)
        ranks[0].begin("dist.barrier()")
        ranks[1].begin("os.kill(os.getpid(), signal.SIGKILL)")
        until(lambda: watched.query('rank_cause:torch_job_blame:timestamp{cause="dead"}'))
        until(lambda: site.metrics(PROMETHEUS) and site.job.process.poll() is not None)
        assert site.job.wait() == 1
        until(lambda: not watched.query("run:torch_worker_info:count"))
        shows_the_death(fleet, job, browser)


def verdict_sentence(job, status, beginning):
    """Returns the verdict's sentence if it has this status and beginning, and otherwise None."""
    match job.rows("Verdict", "Status", "Verdict"):
        case [(shown, sentence)] if shown == status and sentence.startswith(beginning):
            return sentence
    return None


def number(dashboard, title):
    return shown[0]["value"] if (shown := dashboard.panel(title)) else 0


def shows_the_hang(fleet, job):
    becomes(
        lambda: job.lines("Rank states"), {"rank 0": "stuck", "rank 1": "stuck", "rank 2": "idle"}
    )
    becomes(lambda: list(map(job.text, ("Ranks", "Stuck ranks", "Unhealthy ranks"))), list("320"))
    until(lambda: number(job, "Longest wait") > 5)
    until(lambda: (job.text("Time left") or "").endswith(" mins"))
    until(lambda: 1700 < job.lines("Time left to the timeout", "value").get("time left", 0) < 1795)
    assert job.lines("Rank states", "history")["rank 0"][-2:] == ["running", "stuck"]
    assert (
        job.lines("Rank states", "link")["rank 2"] == job.panel("Ranks blamed")[0]["Rank"]["link"]
    )
    first = [("2", "idle", HOST)]
    becomes(lambda: job.rows("Ranks to look at", "Rank", "State", "Host")[:1], first)
    waiting = [("0", "0", "default_pg"), ("1", "0", "default_pg")]
    becomes(lambda: sorted(job.rows("Who is waiting", "Rank", "Group", "Description")), waiting)
    becomes(lambda: job.lines("Operations in flight"), {"default_pg (0)": "2", "tp (1)": "0"})
    ages = job.lines("Oldest operation in flight", "value")
    assert ages["default_pg (0)"] > ages["threshold"] == 5
    becomes(lambda: job.lines("Operations completed", "value")["default_pg (0)"], 0)
    # The counter moves once a second, as often as it is scraped here, so one step may show none.
    until(lambda: 0.6 < job.lines("Time spent waiting", "value")["default_pg (0)"] < 0.7)
    # A score needs 30 s of progress.
    absent = {"Lost to stragglers", "Time lost to stragglers", "Time lost to uneven work"}
    absent |= {"Stragglers", "Ranks without a score", "Time by activity"}
    if needs.torch_release() >= (2, 15):  # where entries are not read periodically
        absent.add("Data passed to collectives")
    becomes(lambda: job.empty_panels() - absent, set())

    def agreed_sentence():
        """Returns the sentence once both dashboards show the same one.

        The sentence's end changes when the culprit's stack has been read.
        """
        sentence = verdict_sentence(job, "stuck", f"rank 2 on {HOST} has not entered barrier #")
        rows = fleet.rows("Jobs", "Status", "Job", "Verdict", "Ranks", "Stuck")
        return rows == [("stuck", ODD_NAME, sentence, "3", "2")] and sentence

    sentence = until(agreed_sentence)
    becomes(lambda: list(map(fleet.text, ("Stuck", "Failed", "Fine"))), list("100"))
    becomes(lambda: fleet.lines("Ranks by state")["stuck"], "2")
    absent = {"Hosts blamed", "Hosts of stragglers"}
    becomes(fleet.empty_panels, absent)
    return sentence


def shows_the_culprit(rank, site):
    assert rank.choices("rank") == ["0", "1", "2"]
    becomes(lambda: rank.text("State"), "idle")
    becomes(lambda: rank.rows("Groups", "Description", "In flight"), [("default_pg", "0")])
    assert GPU_PANELS.keys() <= rank.empty_panels()
    (row,) = until(lambda: len(rows := rank.panel("This rank")) == 1 and rows)
    assert [row[name]["text"] for name in ("Host", "Local rank", "Attempt")] == [HOST, "2", "0"]
    replies = {}
    for name in ("Stacks", "Trace", "Agent"):
        assert row[name]["link"].startswith(f"{site.url}/")
        replies[name] = site.answer(row[name]["link"].removeprefix(site.url))
        assert replies[name].status == 200, replies[name].text
    assert "rank 2" in replies["Stacks"].text
    assert "rank 0" not in replies["Stacks"].text
    assert replies["Trace"].json()["entries"]
    assert "has not entered barrier" in replies["Agent"].text


def shows_a_victim(rank):
    becomes(lambda: rank.text("State"), "stuck")
    until(lambda: number(rank, "No progress for") > 5)
    becomes(
        lambda: rank.rows("Groups", "Description", "Backend", "Size", "In flight", "Timeout"),
        [("default_pg", "gloo", "3", "1", "30 mins"), ("tp", "gloo", "2", "0", "30 mins")],
    )
    assert rank.lines("Oldest operation in flight", "value")["group 0"] > 5
    becomes(lambda: rank.row("Wait counters", Counter="load")["In progress"]["text"], "1")
    becomes(lambda: rank.rows("This rank", "GPU"), [(f"GPU-{UUID}",)])
    shown = {title: rank.lines(title) for title in GPU_PANELS}
    assert shown == {title: {"GPU 1": text} for title, text in GPU_PANELS.items()}
    absent = {"Phases", "Straggler score", "Behind the score", "Time by activity"}
    becomes(lambda: rank.empty_panels() - absent, set())


def shows_the_death(fleet, job, browser):
    sentence = until(
        lambda: verdict_sentence(job, "failed", f"rank 1 on {HOST} is dead: killed by SIGKILL")
    )
    assert job.text("Ranks") == "3"
    assert job.lines("Rank states")["rank 1"] == "failed"
    becomes(lambda: job.rows("Ranks blamed", "Rank", "Cause"), [("1", "dead"), ("2", "absent")])
    becomes(lambda: fleet.rows("Jobs", "Status", "Verdict", "Stuck"), [("failed", sentence, "")])
    # Neither says anything against the host, and they were less than five minutes apart.
    assert fleet.rows("Hosts blamed", "Host") == []
    assert fleet.rows("Failures by origin", "Origin", "Failures") == [("unknown", "1")]
    rank = browser.open(job.row("Ranks blamed", Rank="1")["Rank"]["link"])
    assert rank.rows("This rank", "Rank", "Host") == [("1", HOST)]
