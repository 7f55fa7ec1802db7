"""What the probe and torch's worker server cost a busy worker."""

import statistics
import time
from pathlib import Path

from benchmarks.figure import Figure
from tests.harness.site import together

WINDOW = 150  # a full ring is read once in this time
LATER_WINDOW = 2 * WINDOW
PAST_GROUPS = 3000
SCRAPE_INTERVAL = 15
# A thread that exists only because of rankwatch inherits the probe's blocked signals.
SIGTERM_BIT = 1 << 14

TRAIN = """
for _ in range(%d):
    for group in groups:
        dist.all_reduce(torch.ones(4), group=group)
    time.sleep(0.02)
"""
TRAIN_FOR = """
until, goes_on = time.monotonic() + %f, True
while goes_on:
    for group in groups:
        dist.all_reduce(goes_on := torch.full([4], float(time.monotonic() < until)), group=group)
    goes_on = goes_on.all()
    time.sleep(0.02)
"""
PARSE_WHOLE_DUMP = """
began = time.thread_time()
json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
result = time.thread_time() - began
"""
CHURN = """
for _ in range(%d):
    passing = dist.new_group([0])
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(4), group=passing)
        dist.destroy_process_group(passing)
"""
READ_STATUS = """
began = time.thread_time()
torch._C._distributed_c10d._dump_fr_trace_json(False, False)
result = time.thread_time() - began
"""
# The most CPU time that the probe's thread got between two turns of a loop that wants the GIL.
MAX_GIL_HOLD = """
import threading
probe = next(thread for thread in threading.enumerate() if thread.name == "rankwatch")
clock, until, result = time.pthread_getcpuclockid(probe.ident), time.monotonic() + 20, 0
last = time.clock_gettime(clock)
while time.monotonic() < until:
    used = time.clock_gettime(clock)
    result, last = max(result, used - last), used
"""
# Steps with and without the hooks take turns. Each follows other work, as in a real loop.
TIME_STEPS = """
import statistics
weights = torch.zeros(1, requires_grad=True)
weights.grad, optimizer = torch.ones(1), torch.optim.SGD([weights], lr=0.1)
module = sys.modules["torch.optim.optimizer"]
hooks = [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]
ours, times = [dict(registered) for registered in hooks], ([], [])
for turn in range(6000):
    for registered, own in zip(hooks, ours):
        registered.clear()
        registered.update(own if turn % 2 else {})
    torch.ones(128, 128) @ torch.ones(128, 128)
    began = time.perf_counter()
    optimizer.step()
    times[turn % 2].append(time.perf_counter() - began)
plain, hooked = map(statistics.median, times)
result = hooked - plain, plain
"""


def our_cpu_seconds(pid):
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        blocked = (task / "status").read_text().partition("SigBlk:")[2].split()[0]
        if int(blocked, 16) & SIGTERM_BIT:
            total += int((task / "schedstat").read_text().split()[0])
    return total / 1e9


def measure(site, count, past_groups=0, later=LATER_WINDOW):
    """Also returns the share of a core at the job's start, and that in the later window."""
    ranks = site.puppets(count)
    together(ranks, CHURN % past_groups)
    together(ranks, "groups = [None, dist.new_group(), dist.new_group()]")
    together(ranks, TRAIN % 700)  # fills the ring
    for rank in ranks:
        rank.begin(TRAIN_FOR % (WINDOW + later + 3))
    shares = [share_of_core(site, ranks, window) for window in (WINDOW, later)]
    for rank in ranks:
        rank.finish()
    return ranks, *shares


def share_of_core(site, ranks, window):
    began, before = time.monotonic(), [our_cpu_seconds(rank.pid) for rank in ranks]
    while time.monotonic() - began < window:
        site.get("/metrics")
        time.sleep(1)
    used = [our_cpu_seconds(rank.pid) - then for rank, then in zip(ranks, before, strict=True)]
    share = 100 * max(used) / (time.monotonic() - began)
    assert share > 0, "the probe's threads were not found"
    return share


def run(site):
    ranks, at_first, share = measure(site, 2)
    parse = statistics.median(ranks[0].do(PARSE_WHOLE_DUMP) for _ in range(9))
    baseline = "parsing the whole dump in the worker every 15 s", 100 * parse / SCRAPE_INTERVAL
    yield Figure("probe and server, all defaults", share, "% of a core", 0.15, baseline)
    yield Figure(f"the same in the job's first {WINDOW} s", at_first, "% of a core", 0.15, baseline)
    hold = 1000 * ranks[0].do(MAX_GIL_HOLD)
    yield Figure("longest hold of the GIL", hold, "ms", 2, ("parsing the whole dump", 1000 * parse))
    hooks, step = ranks[0].do(TIME_STEPS)
    yield Figure("added to a step", 1e6 * hooks, "µs", 20, ("SGD on one number", 1e6 * step))
    site.kill_all()
    yield from after_churn(site)


def after_churn(site):
    ranks, _, share = measure(site, 2, past_groups=PAST_GROUPS, later=WINDOW)
    read = statistics.median(ranks[0].do(READ_STATUS) for _ in range(9))
    baseline = "reading the status every second", 100 * read
    yield Figure(f"after {PAST_GROUPS} past groups", share, "% of a core", 0.3, baseline)
    hold = 1000 * ranks[0].do(MAX_GIL_HOLD)
    yield Figure("longest hold of the GIL then", hold, "ms", 2, ("one read of it", 1000 * read))
