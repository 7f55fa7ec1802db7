"""A small deterministic job for puppets, and its result without rankwatch."""

import contextlib
import functools
import tempfile
from pathlib import Path

from rankwatch.demo.processes import free_port
from tests.harness.site import PUPPET, PYTHON, Site, rank_variables, together

STEPS = 20
_BEGIN = """
import hashlib, random
random.seed(dist.get_rank())
torch.manual_seed(dist.get_rank())
weights, done = torch.zeros(16, requires_grad=True), 0

def train(until):
    global done
    for done in range(done + 1, until + 1):
        inputs = torch.randn(8, 16) * random.random()
        loss = (torch.dropout(inputs, 0.1, True) @ weights - inputs.sum(1)).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
        dist.all_reduce(gradient)
        weights.data -= 0.05 * gradient

def checksum():
    state = weights.tolist(), torch.get_rng_state().tolist(), random.getstate()
    return hashlib.sha256(repr(state).encode()).hexdigest()
"""


def alone():
    """The variables of a job of one rank, which spares the start of torchrun."""
    return rank_variables(0, 1, free_port())


def begin(ranks):
    together(ranks, _BEGIN + "train(2)")
    return ranks


def step(ranks):
    together(ranks, "train(done + 1)")


def outcome(ranks, *jobs):
    """Train to the end: each rank's weights and random state, and each job's exit status."""
    checksums = together(ranks, f"train({STEPS}); result = checksum()")
    for rank in ranks:
        rank.close()
    return checksums, {job.wait() for job in jobs}


@functools.cache
def baseline(count):
    with tempfile.TemporaryDirectory() as path, contextlib.closing(Site(Path(path))) as site:
        port = free_port()
        jobs = [site.start([PYTHON, PUPPET], rank_variables(n, count, port)) for n in range(count)]
        return outcome(begin(site.ranks(count)), *jobs)
