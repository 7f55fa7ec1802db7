"""A stand-in for NVIDIA's C library, behind the real nvidia-ml-py. It follows a file of orders."""

import ctypes
import json
import time

import pynvml

_SUCCESS = pynvml.NVML_SUCCESS


def _number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 1


def _point(handle, number):
    ctypes.c_void_p.from_address(ctypes.addressof(handle)).value = number + 1


class Library:
    def __init__(self, root):
        self._gpus = json.loads((root / "gpus.json").read_text())
        self._orders = (root / "nvml-orders").open()
        self._hangs = root / "nvml-hangs"
        self._kinds, self._errors, self._lost = {}, {}, set()

    def nvmlInitWithFlags(self, flags):
        while self._hangs.exists():
            time.sleep(1)
        return _SUCCESS if self._gpus else pynvml.NVML_ERROR_DRIVER_NOT_LOADED

    def nvmlEventSetCreate(self, events):
        return _SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self._gpus)
        return _SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        _point(handle._obj, index.value)
        return _SUCCESS

    def nvmlDeviceGetUUID(self, handle, buffer, size):
        buffer.value = self._gpus[_number(handle)]["uuid"].encode()
        return _SUCCESS

    def nvmlDeviceGetPciInfo_v3(self, handle, info):
        info._obj.busId = f"0000{self._gpus[_number(handle)]['pci'].upper()}.0".encode()
        return _SUCCESS

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        self._kinds[_number(handle)] = self._kinds.get(_number(handle), 0) | kinds.value
        return _SUCCESS

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, counter, count):
        count._obj.value = self._errors.get(_number(handle), 3)  # from before the job
        return pynvml.NVML_ERROR_GPU_IS_LOST if _number(handle) in self._lost else _SUCCESS

    def nvmlEventSetWait_v2(self, events, event, milliseconds):
        give_up_at = time.monotonic() + milliseconds.value / 1000
        while not (line := self._orders.readline()):
            if time.monotonic() > give_up_at:
                return pynvml.NVML_ERROR_TIMEOUT
            time.sleep(0.05)
        what, gpu, code = json.loads(line)
        if what == "lose":
            self._lost.add(gpu)
        elif what == "ecc":
            self._errors[gpu] = self._errors.get(gpu, 3) + 1
        kind = {
            "xid": pynvml.nvmlEventTypeXidCriticalError,
            "ecc": pynvml.nvmlEventTypeDoubleBitEccError,
        }.get(what, 0)
        if not kind & self._kinds.get(gpu, 0):
            return pynvml.NVML_ERROR_TIMEOUT
        _point(event._obj.device, gpu)
        event._obj.eventType, event._obj.eventData = kind, code
        return _SUCCESS
