"""The older backend: ``ProcessGroupNCCL.cpp``, up to torch 2.14."""

from tests.standin.model.cluster import CudaError
from tests.standin.model.group import BackendError, Group, Work
from tests.standin.model.recorder import Event


class OlderGroup(Group):
    backend, tick, is_eager = "nccl", 0.1, False

    def __init__(self, *args):
        super().__init__(*args)
        self._is_blocking = self.process.env.get("TORCH_NCCL_BLOCKING_WAIT") == "1"

    @property
    def sequence_number(self):
        """``getSequenceNumberForGroup`` gives ``seqCollective_``."""
        return self.collectives

    def collective(self, op, inputs, outputs, caller, *, is_async):
        """``ProcessGroupNCCL::collective`` counts, makes the communicator, records, calls NCCL,
        and only then records the end event and enqueues."""
        self.collectives += 1
        self.op_id += 1
        yield from self.make_communicator()
        kernel, event = self._collective_kernel(op, inputs), self._event()
        entry = self._record(op, inputs, outputs, caller, event)
        return (yield from self._enqueue(kernel, entry, event, self.collectives, is_async))

    def uneven_all_gather(self, outputs, caller):
        """``ProcessGroupNCCL::allgather`` coalesces a broadcast for each rank. Members have no
        events, and ``endCoalescing`` adds the entry that has."""
        self.collectives += 1
        yield from self.make_communicator()
        for tensor in outputs:
            self.op_id += 1
            self._record("_broadcast_oop", [tensor], [tensor], caller, None)
        kernel, event = self._collective_kernel("broadcasts", outputs), self._event()
        entry = self._record("ALLGATHER_coalesced", [], [], caller, event)
        return (yield from self._enqueue(kernel, entry, event, self.collectives, False))

    def p2p(self, messages, caller, *, is_batch):
        """``ProcessGroupNCCL::pointToPoint``. Outside a batch, each pair of a lazily made group
        has a communicator and a stream of its own."""
        self.messages += 1
        communicator, ranks = self.communicator, self.ranks
        if not is_batch and self.process.bound_device is None:
            ranks = tuple(sorted((self.process.rank, messages[0][1])))
            communicator = self.communicator, ranks
        yield from self.make_communicator(communicator, ranks)
        kernel, event = self._p2p_kernel(messages, communicator), self._event()
        for kind, peer, tensor in messages:
            self.op_id += 1
            own_event, name = None if is_batch else event, self._p2p_name(kind, peer)
            entry = self._record(name, [tensor], [tensor], caller, own_event, is_p2p=True)
        if is_batch:
            entry = self._record("coalesced", [], [], caller, event, is_p2p=True)
        return (yield from self._enqueue(kernel, entry, event, self.messages, True))

    def wait(self, work):
        """Under blocking wait, ``WorkNCCL::wait`` also polls on the CPU, and raises on timeout."""
        yield from super().wait(work)
        while self._is_blocking and work.kernel.ended_at is None:
            self.process.gpu.check()
            if self._has_timed_out(work):
                raise BackendError(self._timeout_message(work))
            yield

    def watch(self):
        """``Watchdog::runLoop``. It alone moves the status on, in the order of its list."""
        process = self.process
        if process.cluster.is_dump_wanted and not self._is_blocking:
            process.write_dump()  # HeartbeatMonitor::runLoop, which polls the store
        for work in list(self.works):
            try:
                process.gpu.check()
            except CudaError as error:  # Watchdog::run rethrows it, which ends the process
                return process.abort(f"watchdog thread terminated with exception: {error}", 0)
            if work.kernel.ended_at is not None:
                self.status["last_completed_collective"] = work.seq
                process.recorder.retire(work.entries[0], work.kernel, is_timed=self.is_timed)
                self.works.remove(work)
            elif self._has_timed_out(work):
                process.cluster.is_dump_wanted = True  # broadcastDumpSignal
                wait = int(process.env.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) / 1000
                process.write_dump()
                return process.abort(self._timeout_message(work), 4 * wait)
            if self.is_timed and work.kernel.started_at is not None:
                started = max(self.status["last_started_collective"], work.seq)
                self.status["last_started_collective"] = started
        return None

    def _event(self):
        """Without a watchdog no work is kept, so ``CUDAEventCache`` hands out one event again."""
        return self.process.cached_event if self._is_blocking else Event(is_timed=self.is_timed)

    def _record(self, *args, **more):
        """``initWork`` records only what the watchdog may poll, which a capture forbids."""
        is_capturing = self.process.gpu.capture is not None
        return None if is_capturing else self.process.recorder.record(self, *args, **more)

    def _enqueue(self, kernel, entry, event, seq, is_async):
        """``workEnqueue`` does nothing under blocking wait, not even to the status."""
        work = Work(self, kernel, [entry], seq, self.process.cluster.now)
        yield from self._launch(kernel, is_async=is_async)
        event.kernel = kernel if entry else event.kernel
        if entry and not self._is_blocking:
            self.works.append(work)
            self.status["last_enqueued_collective"] = seq
        return work

    def _has_timed_out(self, work):
        """``WorkNCCL::checkTimeout`` counts from the call, whether or not the GPU got there."""
        return self.process.cluster.now - work.made_at >= self.timeout

    def _timeout_message(self, work):
        return f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={work.seq})"
