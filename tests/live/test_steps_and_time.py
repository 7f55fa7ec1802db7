"""Steps, and where the time goes, in real workers whose scripts know nothing of rankwatch."""

import pytest

from tests.harness import needs
from tests.harness.waiting import becomes, until

PREPARE = """
probe = sys.modules["rankwatch.probe.optimizer_steps"]

def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)

class Wrapping(torch.optim.Optimizer):
    def __init__(self):
        self.inner = optimizer()
        super().__init__(self.inner.param_groups[0]["params"], {})

    def step(self):
        self.inner.step()
"""
LOOPS = {
    "one": "a = optimizer()\nfor _ in range(9): a.step()",
    "two": "a, b = optimizer(), optimizer()\nfor _ in range(9): a.step(); b.step()",
    "wrapped": "a = Wrapping()\nfor _ in range(9): a.step()",
    "one-in-three": """
a, b = optimizer(), optimizer()
for n in range(9):
    a.step()
    if n % 3 == 0: b.step()
""",
    "accumulated": """
a = optimizer()
for n in range(36):
    dist.all_reduce(torch.ones(1))
    if n % 4 == 3: a.step()
""",
}
# Sampling goes on all the while, and so does the collector.
COMPILE = """
import torch._dynamo.testing, torch._dynamo.utils

def compiled_graphs():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    weights, backend = torch.ones(2, requires_grad=True), torch._dynamo.testing.CompileCounter()
    weights.grad, adam = torch.ones(2), torch.optim.Adam([weights])
    step = torch.compile(lambda: adam.step(), backend=backend)
    for _ in range(4):
        step()
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return backend.frame_count, backend.op_count, breaks, weights.tolist()

ours = compiled_graphs()
hooks = sys.modules["torch.optim.optimizer"]
assert hooks._global_optimizer_post_hooks
hooks._global_optimizer_pre_hooks.clear()
hooks._global_optimizer_post_hooks.clear()
result = [ours, compiled_graphs()]
"""
ACTIVITIES = """
import gc, io, threading

class Slow:
    def __len__(self): return 1
    def __getitem__(self, _): ctypes.PyDLL(None).usleep(500_000); return 0
    def __reduce__(self): time.sleep(0.5); return int, ()

def load(): next(iter(torch.utils.data.DataLoader(Slow())))
def save(): torch.save(Slow(), io.BytesIO())

def repeat(work, seconds):
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        work()

def beside_a_checkpoint():
    threading.Thread(target=save).start()
    time.sleep(0.5)
"""
SECONDS = 3


@pytest.fixture(scope="module")
def job(shared_site):
    ranks = shared_site.puppets(1)
    ranks[0].do(PREPARE + ACTIVITIES)
    return shared_site, ranks[0]


def steps(site):
    return site.metrics().value("torch_worker_steps_total", rank=0) or 0


@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_is_one_round_of_the_optimizers(job, loop):
    site, rank = job
    before = rank.do("probe._stepped.clear(); result = probe.steps")
    assert rank.do(LOOPS[loop] + "\nresult = probe.steps") == before + 9
    becomes(lambda: steps(site), before + 9)


@pytest.mark.parametrize(
    ("work", "activity"),
    [
        ("load", "input"),
        ("gc.collect", "gc"),
        ("save", "checkpoint"),
        ("beside_a_checkpoint", "other"),
    ],
)
def test_time_goes_to_what_the_training_thread_does_even_under_a_held_gil(job, work, activity):
    site, rank = job

    def spent():
        found = site.metrics().by("activity", "torch_worker_time_seconds_total", rank=0)
        return found.pop(activity, 0), sum(s for name, s in found.items() if name != "other")

    def settled():
        """The totals, once they hold all that has happened so far."""
        idle = until(lambda: other())
        until(lambda: other() > idle + 1)
        return spent()

    def other():
        return site.metrics().value("torch_worker_time_seconds_total", rank=0, activity="other")

    before = settled()
    rank.do(f"repeat({work}, {SECONDS})")
    own, rest = (now - then for now, then in zip(settled(), before, strict=True))
    assert own > SECONDS / 2
    assert rest < 0.7


def test_a_signal_that_arrives_in_a_collection_still_raises(job):
    _, rank = job
    interrupted = """
    def interrupt(*_): raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        repeat(gc.collect, 2)
    except KeyboardInterrupt:
        result = "interrupted"
    """
    assert rank.do(interrupted) == "interrupted"


def test_a_step_that_is_captured_in_a_graph_is_no_longer_counted_by_the_hook(job):
    _, rank = job
    capture = """
    from unittest import mock
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        a = optimizer(); a.step(); a.step()
    result, probe.is_hidden = probe.is_hidden, False
    """
    assert rank.do(capture)


def test_declared_steps_win(job):
    site, rank = job
    rank.do("import rankwatch; a = optimizer()")
    rank.do("for _ in range(3): a.step(); a.step(); rankwatch.step()")
    becomes(lambda: steps(site), 3)


def test_a_compiled_optimizer_gets_the_same_graphs(job):
    needs.torch_at_least(2, 8)
    _, rank = job
    ours, plain = rank.do(COMPILE)
    assert ours == plain
    assert ours[0] > 0
    assert rank.do("result = probe.is_hidden")
