"""Which groups and wait counters get onto /metrics when a script makes them without end."""

from rankwatch.cardinality import CardinalityLimiter


def churned():
    limiter = CardinalityLimiter(0)
    shown = {name for n in range(1000) for name in limiter.admit(["default", f"g{n}"], 32, 0)}
    assert shown == {"default", *(f"g{n}" for n in range(47))}
    return limiter


def test_new_names_are_limited_but_known_and_urgent_ones_are_not():
    limiter = churned()
    assert limiter.admit(["late", "stuck", "g7"], 32, 0, urgent={"stuck"}) == ["stuck", "g7"]
    assert limiter.admit(["later", "latest", "stuck", "g7"], 2, 60) == ["later", "stuck"]


def test_names_that_stay_get_the_credit_that_passing_ones_cannot_spend():
    limiter, staying = churned(), [f"s{n}" for n in range(20)]
    assert [limiter.admit(staying, 32, now) for now in (1, 10, 11)] == [[], [], staying[:16]]


def test_groups_that_no_scrape_saw_do_not_keep_a_lasting_one_out(start_job):
    job = start_job()
    rank = job.ranks[0]
    for number in range(1, 100):
        rank.make_group(number)
        job.run_for(0.5)
        rank.write("destroyed", serial=number)
    rank.make_group(100)
    job.run_for(13)
    assert set(job.hosts[0].metrics().by("group", "torch_process_group_info", rank=0)) == {
        "0",
        "100",
    }
