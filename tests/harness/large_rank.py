"""One real rank of a job of any size, on torch's fake backend, whose collectives end at once."""

from rankwatch.demo.processes import free_port
from tests.harness.site import PUPPET, PYTHON, rank_variables

_PREPARE = """
from torch.distributed import distributed_c10d, device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set()).discard("fake")
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
pp, tp = (16, 8) if size > 1000 else (2, 2)
grid = torch.arange(size).reshape(pp, size // pp // tp, tp)
weights = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weights], lr=0.1)

def clock():
    "It stands still while this thread waits for a core that another process has."
    waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.perf_counter() - waited / 1e9

def step():
    for group in groups:
        dist.all_reduce(torch.ones(4), group=group)
    optimizer.step()

def train(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        step()
        time.sleep(0.1)
"""
# A full collection takes a quarter of a second, and would fall into one of two runs by chance.
_SET_UP = """
import gc
gc.collect()
began = clock()
if {is_watched}:
    import rankwatch
    rankwatch.start()
dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
{layout}
result = clock() - began
"""
FEATURES = (
    "torch_worker_steps_total",
    "torch_worker_time_seconds_total",
    "torch_worker_straggler_score",
)
LAYOUTS = {
    "DeviceMesh": """
mesh = device_mesh.init_device_mesh("cpu", grid.shape, mesh_dim_names=("pp", "dp", "tp"))
groups = [None, *mesh.get_all_groups()]
""",
    # As parallel_state.initialize_model_parallel does, every rank makes every group: those of data,
    # data and context, context, model, tensor, pipeline, the two embeddings, and tensor and data.
    "Megatron": """
groups = [None]
for axes in [(1,), (1,), (), (0, 2), (2,), (0,), (0,), (0,), (1, 2)]:
    apart = [axis for axis in range(3) if axis not in axes]
    members = torch.Size([grid.shape[axis] for axis in axes]).numel()
    for ranks in grid.permute(*apart, *axes).reshape(-1, members).tolist():
        group = dist.new_group(ranks)
        if rank in ranks:
            groups.append(group)
""",
}


class LargeRank:
    def __init__(self, site, layout, size, *, is_watched=True, rank=0, port=None):
        self._set_up = _SET_UP.format(is_watched=is_watched, layout=LAYOUTS[layout])
        site.start([PYTHON, PUPPET, "--no-init"], rank_variables(rank, size, port or free_port()))
        (self.puppet,) = site.ranks(1)
        self.puppet.do(_PREPARE)

    def set_up(self):
        """Makes the groups, and returns the seconds that this took on the training thread."""
        return self.puppet.do(self._set_up)


def start_two(site, layout, size):
    """Two ranks of one job on one host, since a score needs a peer to compare with."""
    port = free_port()
    ranks = [LargeRank(site, layout, size, rank=rank, port=port) for rank in range(2)]
    for rank in ranks:
        rank.set_up()
    return ranks


def missing_features(metrics):
    return [name for name in FEATURES if not metrics.select(name, rank=0)]
