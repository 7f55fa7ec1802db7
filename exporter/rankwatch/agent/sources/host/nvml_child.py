"""The process that calls NVML, since a call can hang for good when a GPU fails.

It is run by its path, and imports nothing of rankwatch. It prints a line of JSON for each piece of
news, and ends when its standard input closes. NVML makes no CUDA context.
"""

import contextlib
import json
import os
import threading
import time
from typing import Any

import pynvml

_WAIT_MILLISECONDS = 10_000
_RETRY_AFTER = 1.0


class _Gpu:
    def __init__(self, index: int, events: Any) -> None:
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        self.pci = pynvml.nvmlDeviceGetPciInfo(self.handle).busId
        self.errors: int | None = None
        self.is_lost = False
        # One at a time, since a GPU without ECC refuses the whole request.
        for kind in (pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeDoubleBitEccError):
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlDeviceRegisterEvents(self.handle, kind, events)

    def check(self) -> None:
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        try:
            errors = pynvml.nvmlDeviceGetTotalEccErrors(self.handle, *kind)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST and not self.is_lost:
                self.is_lost = True
                self.report(f"that {self.uuid} has fallen off the bus")
            return
        if self.errors is not None and errors > self.errors:
            self.report(f"an uncorrectable ECC error on {self.uuid}")
        self.errors = errors

    def report(self, what: str, xid: int | None = None) -> None:
        _say(event={"source": "nvml", "text": f"NVML reports {what}", "gpu": self.uuid, "xid": xid})


def _say(**news: object) -> None:
    print(json.dumps(news), flush=True)


def _watch() -> None:
    pynvml.nvmlInit()
    events, gpus, said = pynvml.nvmlEventSetCreate(), [], None
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # it is another job's, or was lost earlier
            gpus.append(_Gpu(index, events))
    while True:
        for gpu in gpus:
            gpu.check()
        listed = [{"uuid": g.uuid, "pci": g.pci, "uncorrected_ecc_errors": g.errors} for g in gpus]
        if listed != said:
            _say(gpus=(said := listed))
        try:
            event = pynvml.nvmlEventSetWait(events, _WAIT_MILLISECONDS)
            # Comparing the handles needs no further call to a driver that may be about to hang.
            address = bytes(event.device)
            for gpu in (gpu for gpu in gpus if bytes(gpu.handle) == address):
                if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                    gpu.report(f"Xid {event.eventData} on {gpu.uuid}", event.eventData)
                else:
                    gpu.report(f"an uncorrectable ECC error on {gpu.uuid}")
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(_RETRY_AFTER)  # with a GPU lost, the wait fails at once


def _leave_with_the_agent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_leave_with_the_agent, daemon=True).start()
    try:
        _watch()
    except pynvml.NVMLError as error:
        _say(problem=str(error))
