"""A hung job whose ranks each have a full ring of 20,000 entries."""

from tests.harness.site import together

SIZE = 20_000
_FILL = f"""
alone = dist.new_subgroups(1)[0]
def fill(depth):
    if depth:
        return fill(depth - 1)
    for _ in range({SIZE}):
        dist.all_reduce(torch.ones(4), group=alone)
fill(10)
dist.barrier()
"""


def hang(site, count, *options):
    """Rank 1 stays away from a barrier."""
    env = {"TORCH_FR_BUFFER_SIZE": str(SIZE)}
    ranks = site.joined_puppets(count, "--stuck-after=20s", *options, env=env)
    together(ranks, _FILL)
    for rank in ranks:
        rank.begin("time.sleep(9999)" if rank.rank == 1 else "dist.barrier()")
    return ranks
