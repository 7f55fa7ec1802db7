"""A rank's series while its script goes through groups and wait counters without end."""

from tests.harness import needs
from tests.harness.site import together
from tests.harness.waiting import becomes, until

DROPPED = "rankwatch_collector_dropped"
CHURN = """
for group in passing:
    dist.destroy_process_group(group)
passing = [dist.new_group() for _ in range(20)]
for _ in range(20):
    with torch.monitor._WaitCounter(f"passing.{next(numbers)}").guard():
        pass
"""


def series_of_rank_0(site):
    return sum(sample.labels.get("rank") == "0" for sample in site.metrics().samples)


def test_series_are_capped_the_drops_are_counted_and_a_stuck_group_is_never_dropped(site):
    needs.torch_at_least(2, 10)
    ranks = site.puppets(2, "--stuck-after=8s")
    together(ranks, "import itertools; numbers, passing = itertools.count(), []")
    together(ranks, "kept = [None] + [dist.new_group() for _ in range(7)]")
    together(
        ranks, "for group in kept: dist.barrier(group); dist.broadcast(torch.ones(1), 0, group)"
    )
    together(ranks, CHURN.replace("range(20)]", "()]").replace("range(20):", "range(40):"))
    until(lambda: (site.metrics().value(DROPPED, rank=0, collector="wait_counters") or 0) >= 20)
    # The counters can be read before the groups are.
    series = until(lambda: (count := series_of_rank_0(site)) > 120 and count)
    assert series <= 150

    def groups():
        metrics = site.metrics()
        shown = metrics.by("group", "torch_process_group_info", rank=0)
        return shown.keys(), len(shown) + (
            metrics.value(DROPPED, rank=0, collector="collectives") or 0
        )

    ever = set()
    for _ in range(8):
        together(ranks, CHURN)
        site.get("/trace?rank=0")  # the agent reads the journal first
        becomes(lambda: groups()[1], 28)
        ever |= groups()[0]
    assert 40 < len(ever) < 70
    newest = ranks[0].do("result = passing[-1].group_name")
    assert newest not in ever
    ranks[0].begin("dist.barrier(passing[-1])")
    becomes(lambda: site.metrics().in_flight(0), {newest: 1})
