"""The series that the paging rules read.

A rule's alerts reach Alertmanager by themselves. So that a companion never fires without the alert
that inhibits it, it starts one scrape later and ends one scrape sooner.
"""

import time
from collections.abc import Iterator

from msgspec.structs import astuple

from rankwatch import catalogue
from rankwatch.agent.metrics.scrapers import Scrapers
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.monitor.pages import Page
from rankwatch.agent.monitor.readers import LONGEST_INTERVAL
from rankwatch.catalogue import MAX_TEXT, Sample


def of_job(monitor: JobMonitor, scrapers: Scrapers) -> Iterator[Sample]:
    job, pages, now = monitor.job, monitor.verdicts.pages, monitor.job.clock()

    def was_scraped(since: float) -> bool:
        return now - since > LONGEST_INTERVAL or scrapers.have_seen(
            job.run, min(job.workers), since=since, times=1, now=now, periodic_only=True
        )

    for rank, is_reachable in monitor.verdicts.reachable.values().items():
        yield catalogue.REACHABLE, (job.run, str(rank)), is_reachable
    if not (job.roster.is_seed or pages.has_led):
        return  # a few dozen copies are enough, however large the job is
    if (page := pages.current) and pages.shown_since is not None:
        yield from _alerts(job.run, page, 1, 1 if was_scraped(pages.shown_since) else None)
        text = page.summary[:MAX_TEXT], page.advice[:MAX_TEXT], page.incident
        newest = round(time.time()) if pages.leads else 1
        yield catalogue.PAGE_TEXT, (job.run, str(job.roster.own_address), *text), newest
    # Once the job is ending, the agent may get only one more scrape.
    goes_on = not all(w.has_ended or w.was_told_to_stop for w in job.workers.values())
    for closed in pages.closed.values():
        is_outlasting = goes_on and closed.page.is_read and not was_scraped(closed.at)
        yield from _alerts(job.run, closed.page, None if is_outlasting else 0, 0)


def _alerts(run: str, page: Page, first: int | None, companions: int | None) -> Iterator[Sample]:
    """None leaves a series out, and the rules then go by its last value."""
    for one in page.alerts:
        if (value := first if one.name is page.alerts[0].name else companions) is not None:
            who = "" if one.rank is None else str(one.rank), one.host, one.pod_key
            why = one.cause, one.reason, page.origin
            labels = run, one.name.value, page.id, *who, *why, *astuple(page.owner)
            yield catalogue.PAGE, labels, value
