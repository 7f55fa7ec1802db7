"""Dumps of hung NCCL jobs, with each rank's in turn left out or cut short."""

import pytest

from tests.harness import nccl_hangs
from tests.harness.client import blame
from tests.unit.test_dump_files import save, verdict


@pytest.mark.parametrize("hang", nccl_hangs.HANGS, ids=str)
def test_no_single_victims_dump_is_needed(tmp_path, hang):
    folder = hang.folder(tmp_path)
    for victim in sorted(set(range(16)) - hang.culprits.keys()):
        rest = [folder / f"_dump_{rank}" for rank in range(16) if rank != victim]
        assert blame(verdict(*rest)) == hang.culprits, f"without rank {victim}"


@pytest.mark.parametrize("hang", nccl_hangs.HANGS, ids=str)
def test_a_ring_that_dropped_pending_entries_gets_no_innocent_rank_named(tmp_path, hang):
    folder, culprits = hang.folder(tmp_path), set(hang.culprits)
    dumps = {rank: nccl_hangs.load(folder, rank) for rank in range(16)}
    copies = save(tmp_path / "cut", dumps)
    for rank in range(16):
        for kept in (slice(3, None), slice(-2, None)):
            cut = {**dumps[rank], "entries": dumps[rank].get("entries", [])[kept]}
            named = blame(verdict(save(copies, {rank: cut}))).keys()
            assert culprits - {rank} <= named <= culprits, (rank, kept)
        save(copies, {rank: dumps[rank]})
