"""Ranks that train in step at a scripted pace, and the samples that their probes would send."""

import bisect
import json
import random
import time

from rankwatch import runtime

_SCRIPT, _TORCH = "/jobs/train.py", "/site-packages/torch"
STACKS = {
    "compute": [("forward", _SCRIPT)],
    "extra": [("decode", _SCRIPT)],
    "gc": [("collect_garbage", _SCRIPT)],
    "input": [("__next__", f"{_TORCH}/utils/data/dataloader.py"), ("next_batch", _SCRIPT)],
    "checkpoint": [("save", f"{_TORCH}/serialization.py"), ("keep", _SCRIPT)],
    "gpu": [("synchronize", f"{_TORCH}/cuda/__init__.py"), ("train", _SCRIPT)],
    "wait": [("all_reduce", f"{_TORCH}/distributed/distributed_c10d.py"), ("train", _SCRIPT)],
}
_FUNCTIONS = [("", ""), *dict.fromkeys(frame for stack in STACKS.values() for frame in stack)]
_NUMBERED = {
    kind: [number for frame in stack for number in (_FUNCTIONS.index(frame), 7)]
    for kind, stack in STACKS.items()
}


class PacedJob:
    """``work(rank, step)`` gives seconds by kind. All ranks then wait for the last, and for
    ``transfer`` more. With ``calls_per_step`` there is no optimizer. Each round of work
    ``counts_as`` that many steps."""

    def __init__(
        self, size, work, *, transfer=0.0, calls_per_step=None, counts_as=1, seed=0, clock=None
    ):
        self.work, self.transfer, self.calls_per_step = work, transfer, calls_per_step
        self.counts_as = counts_as
        self.clock, self.random = clock or time.monotonic, random.Random(seed)
        self._starts, self._steps = [self.clock()], []
        self.probes = [_Probe(self, rank) for rank in range(size)]

    def at(self, rank, instant):
        """The step, when it began, and what the rank does."""
        while self._starts[-1] <= instant:
            step = [self.work(rank, len(self._steps)) for rank in range(len(self.probes))]
            longest = max(sum(parts.values()) for parts in step) + self.transfer
            self._steps.append(step)
            self._starts.append(self._starts[-1] + longest + 0.002 * self.random.random())
        step = bisect.bisect(self._starts, instant) - 1
        ends = began = self._starts[step]
        for kind, seconds in self._steps[step][rank].items():
            if instant < (ends := ends + seconds):
                return step * self.counts_as, began, kind
        return step * self.counts_as, began, "wait"


class _Probe:
    def __init__(self, job, rank):
        self._job, self._rank = job, rank
        self._sampled_until, self._interval = job.clock(), 1 / 3
        self.count = 0

    def __call__(self, words):
        job, samples, interval = self._job, [], self._interval
        while self._sampled_until + interval <= job.clock():
            at = self._sampled_until + interval * job.random.random()
            step, _, kind = job.at(self._rank, at)
            position = (None, step * job.calls_per_step) if job.calls_per_step else (step, 0)
            in_gc = interval * (kind == "gc")
            samples.append([interval, in_gc, at, *position, None, False, [_NUMBERED[kind]]])
            self._sampled_until += interval
        self._interval = 1 / 40 if "closely" in words else 1 / 3
        self.count += len(samples)
        known = next(int(word[10:]) for word in words if word.startswith("functions:"))
        step, began, _ = job.at(self._rank, job.clock())
        steps = None if job.calls_per_step else (began, step)
        reply = [known, _FUNCTIONS[known:], steps, samples]
        return {runtime.STACK_SAMPLES: json.dumps(reply).encode()}


def pace(virtual_job, work, **options):
    paced = PacedJob(virtual_job.size, work, **options)
    for rank, probe in zip(virtual_job.ranks, paced.probes, strict=True):
        rank.samples = probe
    return paced
