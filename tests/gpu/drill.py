"""Running the drill's NCCL jobs without Prometheus. What the agent exports stands for the page."""

import contextlib
import functools
import io
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.gpu.cases import SLOW_GPU, TIMED
from tests.harness.client import PROMETHEUS
from tests.harness.site import ROOT, Site
from tests.harness.waiting import until

_ONE_JOB_WITHIN, _ANSWER_WITHIN = 120, 25
_SCRAPE_INTERVAL = 0.5
_STRAGGLER = "torch_job_straggler_info"
_NOT_KEPT = "runtime", "cache", "state"


def run_all(chosen, stack, out, *, at_once=1, seconds=math.inf):
    """Prints a line for each job, and returns whether all got their right answers."""
    print(f"torch {stack['torch']} on {len(stack['gpus'])} x {stack['gpus'][0]}", flush=True)
    if any(case.ranks * at_once > len(stack["gpus"]) for case in chosen):
        print("Ranks share a GPU, so their step times say little about a real job's.")
    results, ends_at = [], time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(at_once) as pool:
        run = functools.partial(_run_one, Path(scratch), ends_at)
        try:
            for case, found in zip(chosen, pool.map(run, itertools.count(), chosen), strict=True):
                if not found:
                    print(f"not run, for lack of time: {case}")
                    continue
                results.append(found)
                mark = "WRONG" if found["faults"] else "right"
                print(f"{mark}  {case}  ({found['seconds']:.0f} s)", flush=True)
                for line in filter(None, [found["said"], *found["faults"]]):
                    print(f"       {line}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
            (Path(scratch) / "results.json").write_text(json.dumps(stack | {"jobs": results}))
            _pack(scratch, out)
    right = sum(not found["faults"] for found in results)
    print(f"{right} of {len(chosen)} right. The replies, incidents and logs are in {out}")
    return right == len(chosen)


def _run_one(scratch, ends_at, number, case):
    if time.monotonic() >= ends_at:
        return None
    name = "-".join([str(number), *re.findall(r"\w+", case.command)[:3]])
    return _Run(case, scratch / name, ends_at).result()


def _pack(folder, out):
    def kept(member):
        member.uname = member.gname = ""
        return None if set(member.name.split("/")[2:3]) & set(_NOT_KEPT) else member

    out.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(out, "w:gz") as archive:
        archive.add(folder, "gpu-drill", filter=kept)


class _Run:
    def __init__(self, case, folder, ends_at):
        self._case, self._folder = case, folder
        self._began = time.monotonic()
        self._ends_at = min(ends_at, self._began + _ONE_JOB_WITHIN)
        self._named = set()
        """Each culprit that was ever exported."""
        self._job, self._said, self._gpus = None, "", {}

    def result(self):
        self._site, faults = Site(self._folder), []
        try:
            command = [sys.executable, "-m", "tests.gpu.recording_agent", "agent"]
            paths = str(ROOT / "exporter"), str(ROOT), os.environ.get("PYTHONPATH")
            self._site.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            self._site.start(command, {"REPLIES": str(self._folder / "replies")})
            until(self._site.is_up, self._time_left())
            self._job = self._case.start(self._site)
            if self._case.command == SLOW_GPU:
                faults += self._slow()
            else:
                faults += self._healthy() if self._case.culprits is None else self._faulty()
        except (AssertionError, subprocess.TimeoutExpired):
            faults.append(f"it ran out of time{self._first_error()}")
            self._save_what_it_shows()
        except (OSError, ValueError) as error:
            faults.append(f"the agent gave no usable answer: {error!r}")
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                self._site.close()
        return {
            "job": str(self._case),
            "folder": self._folder.name,
            "culprits": self._case.culprits,
            "said": self._said,
            "faults": faults,
            "seconds": time.monotonic() - self._began,
        }

    def _faulty(self):
        case, site = self._case, self._site
        until(lambda: "FAULT" in self._job.output or self._has_ended(), self._time_left())
        if "FAULT" not in self._job.output:
            yield self._last_words("before its fault")
            return
        earlier = site.saved(complete=False)  # a slow start can pass the short threshold

        due_at = time.monotonic() + case.thresholds * case.threshold + _ANSWER_WITHIN

        def incidents():
            return [f for f in site.saved() if f not in earlier and "-pause-" not in f.name]

        def is_answered():
            assert time.monotonic() < due_at
            return self._said and incidents()

        self._scrape_until(lambda: self._has_ended() or is_answered())
        self._scrape_until(lambda: self._has_ended() or not case.times_out)
        if case.times_out and not self._job.process.returncode:
            yield "the job did not fail"
        if changed := self._named - case.culprits.items():
            yield f"it also named {sorted(changed)}"
        yield from case.faults_in_answer(dict(self._named - changed), self._said)
        if not incidents():
            yield "no incident was saved"
        for folder in incidents():
            yield from case.faults_in_incident(folder)

    def _slow(self):
        """Rank 1's GPU costs a fifth. Ranks that share a GPU also wait for their time slices."""
        site = self._site
        self._scrape_until(lambda: self._has_ended() or site.metrics().select(_STRAGGLER))
        if self._has_ended():
            yield self._last_words("before a straggler was named")
            return
        verdict = site.get("/diagnosis").json()
        self._said, found = verdict["summary"], verdict["stragglers"]
        if (named := [(one["rank"], one["activity"]) for one in found]) != [(1, "gpu")]:
            yield f"it named {named}"
        elif not 0.1 <= found[0]["score"] <= 0.3:
            yield "the loss is not near 20%"

    def _healthy(self):
        job = self._job
        self._scrape_until(lambda: "CAPTURING" in job.output or self._has_ended())
        for path in () if self._has_ended() else ("/diagnosis", "/trace", "/stacks"):
            if (status := self._site.get(path).status) != 200:
                yield f"{path} answered {status} during the capture"
        self._scrape_until(self._has_ended)
        if job.process.returncode:
            yield self._last_words("although nothing was planted")
            return
        if self._said or self._site.saved():
            yield "it was not called healthy"
        chosen = re.findall(r"^GPU (\d+) (\S+)$", job.output, re.MULTILINE)
        if self._case.on_gpu and self._gpus != {int(rank): f"GPU-{uuid}" for rank, uuid in chosen}:
            yield f"the label gpu_uuid was {self._gpus}"
        if self._case.command.split(" --")[0] in TIMED:
            yield from self._compare_step_times()

    def _compare_step_times(self):
        watched, self._job = self._job, self._case.start(self._site, with_rankwatch=False)
        if self._job.process.wait(self._time_left()):
            yield self._last_words("without rankwatch")
            return
        ours, plain = (float(re.search(r"STEP (\S+)", j.output)[1]) for j in (watched, self._job))
        self._said = (
            f"median step: {ours * 1000:.2f} ms with rankwatch, {plain * 1000:.2f} ms without "
            f"({ours / plain - 1:+.1%})"
        )

    def _scrape_until(self, condition):
        while True:
            metrics = self._site.metrics(PROMETHEUS)
            self._named |= metrics.label_by_rank("cause", "torch_job_culprit_info").items()
            gpus = metrics.label_by_rank("gpu_uuid", "torch_worker_info")
            self._gpus |= {rank: uuid for rank, uuid in gpus.items() if uuid}
            for verdict in metrics.select("torch_job_verdict_info"):
                if verdict.labels["status"] not in ("healthy", "suspect"):
                    self._said = verdict.labels["summary"]
            if condition():
                return
            assert self._time_left() > 0
            time.sleep(_SCRAPE_INTERVAL)

    def _save_what_it_shows(self):
        for route in ("diagnosis", "stacks", "metrics"):
            with contextlib.suppress(OSError):
                (self._folder / f"last-{route}").write_bytes(self._site.get(f"/{route}").body)

    def _has_ended(self):
        return self._job.process.poll() is not None

    def _time_left(self):
        return self._ends_at - time.monotonic()

    def _last_words(self, when):
        status = self._job.process.returncode
        return f"the job ended with status {status} {when}{self._first_error()}"

    def _first_error(self):
        output = self._job.output if self._job else ""
        found = re.search(r"\b(?!ChildFailed)\w*(?:Error|WARN)\b.*", output)
        return f": {found[0]}" if found else ""
