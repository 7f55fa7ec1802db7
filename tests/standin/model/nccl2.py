"""The backend of torch 2.16: ``nccl2/``, recorded by ``hooks/FlightRecorderHook.cpp``."""

from tests.standin.model.group import Group, Work

_UNHEALTHY_FOR = 15.0


class Nccl2Group(Group):
    backend, tick = "nccl2", 1.0
    is_eager = True
    """``_nccl2_device`` binds a device if the script gave none."""

    def __init__(self, *args):
        super().__init__(*args)
        self.op_id, self.sequence_number = -1, 0

    def collective(self, op, inputs, outputs, caller, *, is_async):
        entries = self._record(op, inputs, outputs, caller)
        return (yield from self._enqueue(self._collective_kernel(op, inputs), entries, is_async))

    def uneven_all_gather(self, outputs, caller):
        """The hook sees one call, whatever the backend makes of it."""
        own = outputs[self.ranks.index(self.process.rank)]
        entries = self._record("all_gather", [own], outputs, caller)
        kernel = self._collective_kernel("broadcasts", outputs)
        return (yield from self._enqueue(kernel, entries, False))

    def p2p(self, messages, caller, *, is_batch):
        """The members of a batch end together (``CoalescedBatchResult``), and nothing closes it."""
        entries = []
        for kind, peer, tensor in messages:
            tensors = ([tensor], []) if kind == "send" else ([], [tensor])
            entries += self._record(self._p2p_name(kind, peer), *tensors, caller, is_p2p=True)
        kernel = self._p2p_kernel(messages, self.communicator)
        return (yield from self._enqueue(kernel, entries, True))

    def watch(self):
        """``timeoutWatchdog``. A CUDA error only ends that thread. A work's time runs from when
        its stream reaches it (``WorkNCCL::checkStatus``)."""
        process = self.process
        if process.gpu.error:
            return
        self._collect()
        starts = (work.kernel.started_at for work in self.works)
        if any(at is not None and process.cluster.now - at >= self.timeout for at in starts):
            process.write_dump()  # FlightRecorderHook::onAbort
            process.is_healthy = False
            process.abort("timeout watchdog detected operation timeout", _UNHEALTHY_FOR)

    def _record(self, name, inputs, outputs, caller, is_p2p=False):
        """``FlightRecorderHook::onPre`` runs before the backend is called, and has no events."""
        self.op_id += 1
        if self.process.gpu.capture is not None:
            return []
        self.collectives += not is_p2p
        self.messages += is_p2p
        self.status["last_enqueued_collective"] = self.op_id
        return [self.process.recorder.record(self, name, inputs, outputs, caller, is_p2p=is_p2p)]

    def _enqueue(self, kernel, entries, is_async):
        """Each call first collects what has ended (``checkAndAbortIfTimedOutOrError``)."""
        self.sequence_number += 1
        if entries:
            self._collect()
        work = Work(self, kernel, entries, self.op_id, self.process.cluster.now)
        yield from self._launch(kernel, is_async=is_async)
        self.works += [work] * bool(entries)
        return work

    def _collect(self):
        """``checkWorkQueue``, whose results reach ``FlightRecorderHook::onResult``."""
        for work in [work for work in self.works if work.kernel.ended_at is not None]:
            self.works.remove(work)
            completed = max(self.status["last_completed_collective"], work.seq)
            self.status["last_completed_collective"] = completed
            for entry in work.entries:
                self.process.recorder.retire(entry, work.kernel, is_timed=self.is_timed)
