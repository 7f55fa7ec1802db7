"""What an agent can and cannot see of its jobs, for ``rankwatch doctor``."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from rankwatch import runtime
from rankwatch.agent.cluster.asking import DEADLINE
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.agent.host import Host
from rankwatch.agent.metrics.targets import Listing
from rankwatch.agent.scheduling import on_disk
from rankwatch.agent.sinks.incidents import IncidentSaver
from rankwatch.agent.sources.host import checks as host_checks
from rankwatch.agent.workers.view import COLLECTIVES
from rankwatch.agent.workers.worker import Worker
from rankwatch.options import Options, is_loopback
from rankwatch.ranks import in_words
from rankwatch.records.checks import DIRECTORY_ANSWERS_WITHIN, Check, check_torch


async def examine(host: Host, runs: list[str]) -> list[Check]:
    checks = [_scrapes(host), *map(_of_listing, host.targets.listings.values())]
    evidence = host.discovery.evidence
    await evidence.refresh()
    checks += host_checks.of_host(evidence.state(), has_gpus=evidence.has_gpus)
    saver = next(sink for sink in host.sinks if isinstance(sink, IncidentSaver))
    for run in runs:
        checks += await _of_job(host.jobs[run].job, saver)
    return checks if runs else [*checks, Check("job", "note", "no worker has reported to it")]


def _scrapes(host: Host) -> Check:
    if host.scrapers.is_monitored(host.clock()):
        return Check("scrapes", "ok", "a monitoring system scrapes this agent")
    fix = (
        "have Prometheus read the targets directory, with a refresh_interval of 10s"
        if host.targets.listings
        else "add it to Prometheus's targets, or use --targets-dir"
    )
    return Check("scrapes", "note", "nothing scrapes this agent", fix)


def _of_listing(listing: Listing) -> Check:
    if listing.problem:
        return Check.failed("targets", listing.problem)
    if listing.address is None:
        fix = "check that its file system and the name server answer"
        return Check("targets", "problem", f"not yet listed in {listing.directory}", fix)
    detail = f"listed as {listing.address} in {listing.directory}"
    if is_loopback(listing.address.host):
        fix = "for a Prometheus on another host, give --listen an address that it can reach"
        return Check("targets", "note", detail, fix)
    return Check("targets", "ok", detail)


async def _of_job(job: JobClient, saver: IncidentSaver) -> list[Check]:
    health, stacks, incidents = await asyncio.gather(
        job.ask(questions.HEALTH),
        job.ask_here(questions.STACKS, None, DEADLINE),
        _of_incident_dir(job, saver),
    )
    alike: dict[Check, list[int]] = defaultdict(list)
    for rank, worker in sorted(job.workers.items()):
        for check in _of_worker(worker):
            alike[check].append(rank)
    for rank, taken in stacks.found.items():
        limited = Check("ptrace", "problem", "no stacks under a held GIL", taken.note)
        alike[
            limited if taken.note else Check("ptrace", "ok", "stacks are read from outside")
        ].append(rank)
    for rank, why in stacks.errors.items():
        if not job.workers[rank].has_ended:
            alike[Check("ptrace", "problem", "no stacks", why)].append(rank)
    for rank, why in health.errors.items():
        fix = "run every host under rankwatch, and let the hosts reach each other's port"
        alike[Check("peers", "problem", why, fix)].append(rank)
    checks = [
        Check(check.name, check.result, f"{job.run}, {in_words(ranks)}: {check.detail}", check.fix)
        for check, ranks in alike.items()
    ]
    if not health.errors:
        checks.append(Check("peers", "ok", f"{job.run}: all {len(health.found)} ranks answer"))
    return [*checks, incidents]


async def _of_incident_dir(job: JobClient, saver: IncidentSaver) -> Check:
    chosen = Options(incident_dir=job.incident_dir)
    try:
        problem = await on_disk(
            runtime.incident_dir_problem, chosen, within=DIRECTORY_ANSWERS_WITHIN
        )
    except TimeoutError:
        return Check.silent("incidents", job.incident_dir)
    if problem := problem or saver.problems.get(job):
        return Check.failed("incidents", problem)
    return Check("incidents", "ok", f"{job.run}: saved in {job.incident_dir}")


def _of_worker(worker: Worker) -> Iterator[Check]:
    info, recorders = worker.info, worker.recorders()
    if info.torch:
        yield check_torch(info.torch.version)
    for backend in info.unrecorded:
        yield Check("recorder", "problem", f"this torch does not record {backend}", "upgrade torch")
    for backend in info.switched_off:
        fix = "set TORCH_FR_BUFFER_SIZE=2000 before the job starts"
        yield Check("recorder", "problem", f"off for {backend}", fix)
    for recorder in recorders:
        yield Check("recorder", "ok", f"on for {recorder.backend}")
    if not worker.has_ended:
        yield host_checks.of_cgroup(worker.witness.has_cgroup)
        process = worker.client.process
        yield host_checks.of_files(process.pid if process else None)
    view = worker.view()
    if unseen := view.progress.unseen:
        detail = f"with {unseen.value} a wait is read from stacks, and shapes are not compared"
        yield Check("recorder", "note", detail)
    if isinstance(score := view.straggler_score, str):
        yield Check("stragglers", "note", f"no score, because {score}")
    elif score is not None:
        yield Check("stragglers", "ok", "scored")
    for source, status in view.reads().items():
        if status.success is False and (recorders or source != COLLECTIVES):
            yield Check("collectors", "problem", f"{source} cannot be read", "see the agent's log")
