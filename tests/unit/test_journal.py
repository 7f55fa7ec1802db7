"""A journal under endless churn of groups, as agents read it that keep up, lag or start late."""

import contextlib

from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.options import Address
from rankwatch.probe.journal import Journal
from rankwatch.records.journal import Settings
from rankwatch.runtime import AgentDir


def test_it_stays_small_and_every_reader_knows_the_live_groups(tmp_path):
    with contextlib.ExitStack() as cleanup:
        journal = Journal(AgentDir(tmp_path, Address()), "worker")
        cleanup.callback(journal.close)

        def reader():
            journal_reader = cleanup.enter_context(
                contextlib.closing(JournalReader(journal.directory))
            )
            info = WorkerInfo(journal_reader.hello, Settings())

            def catch_up():
                for event in journal_reader.poll():
                    info.apply(event)
                return info

            return catch_up

        def create(serial):
            journal.write("group", serial=serial, name=str(serial), spans=[(0, 2, 1)], backends=[])

        journal.write("identity", run="llm", rank=1, joined=True)
        create(0), create(1)
        keeping_up, lagging = reader(), reader()
        for serial in range(2, 20_000):
            create(serial)
            journal.write("destroyed", serial=serial - 1)
            if serial % 100 == 0:
                assert list(keeping_up().groups) == ["0", str(serial)]
            if serial == 4000:
                journal.write("identity", run="llm", rank=7, joined=True)
        assert sum(path.stat().st_size for path in journal.directory.iterdir()) < 640_000
        for info in (keeping_up(), lagging(), reader()()):
            assert (list(info.groups), info.rank) == (["0", "19999"], 7)
            assert "19998" in info.destroyed
            assert len(info.destroyed) <= 2000
