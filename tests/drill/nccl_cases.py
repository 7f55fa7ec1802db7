"""The right answer for each job on NCCL. It depends on the version of torch."""

import dataclasses
import functools

from tests.drill import case

# The watchdog's tick, and the wait before a GPU's events are read, delay a verdict.
Case = functools.partial(case.Case, threshold=12)
AT_ONCE = {"threshold": 300, "thresholds": 0}
TIMING, BLOCKING = {"TORCH_NCCL_ENABLE_TIMING": "1"}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}
# The older backend waits four times this long between a timeout and its abort.
QUICK_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
ABSENT = {"culprits": {1: "absent"}, "says": ("in load_batch",), "site": "time.sleep(9999)"}
GPU_OR_NETWORK = {"culprits": {}, "says": ("a GPU or the network", "Xid")}

# fmt: off


def faults_for_any_gpu(is_older):
    stuck_gpu = {"culprits": {1: "device"}, "says": ("its GPU has not started",)}
    return [
        Case("nccl_job loader_hang", 3, **ABSENT),
        Case("nccl_job hung_kernel", 3, env=TIMING, **(stuck_gpu if is_older else GPU_OR_NETWORK)),
        Case("nccl_job device_assert", 3, {1: "dead"}, **AT_ONCE),
        Case("nccl_job first_collective", 3, **ABSENT),
        Case("nccl_job mismatch", 3, {1: "mismatch"}, ("broadcast", "all_reduce"), **AT_ONCE),
        Case("nccl_job loader_hang --timeout=30", 3, env=QUICK_ABORT, times_out=True, **ABSENT),
    ]


def more_for_any_gpu(is_older):
    yield from [
        Case("nccl_job plain", 3),
        Case("nccl_job late_to_a_group --bind", 3, **ABSENT),
        Case("nccl_job mesh --bind", 4, **ABSENT),
        Case("nccl_job overtaken_receive", 3, **ABSENT),
        Case("nccl_job uneven_gather_mismatch", 3, {1: "mismatch"}, **AT_ONCE),
        Case("nccl_job graphed", 3),
        Case("nccl_job graph_hang", 3, **ABSENT),
        *_DEMO_FAULTS,
    ]
    if not is_older:
        yield _demo("p2p-recv", {1: "deadlock", 2: "deadlock"})
        return
    yield from [
        Case("nccl_job hung_kernel", 3, {}, ("a GPU or the network", "ENABLE_TIMING=1")),
        Case("nccl_job device_assert_while_loading", 3, {1: "dead"}, ("SIGABRT",), **AT_ONCE),
        Case("nccl_job plain", 3, env=BLOCKING),
        Case("nccl_job loader_hang", 3, env=BLOCKING, **ABSENT),
        # The receive is not recorded until its pair of ranks has a communicator.
        _demo("p2p-recv", {1: "absent"}, says=("it is in recv",)),
    ]


def _for_the_model(is_older):
    yield from faults_for_any_gpu(is_older)
    yield from more_for_any_gpu(is_older)
    yield Case("inference_server waits", 3)
    yield Case("inference_server hangs", 3, {1: "absent"}, site="time.sleep(9999)")
    yield Case("cut_network", 3, **GPU_OR_NETWORK)
    if is_older:
        yield Case("cut_network", 3, {}, ("every member's GPU has started it",), env=TIMING)


def _demo(fault, culprits=None, *arguments, **more):
    command = ["demo", f"--fault={fault}", "--rank=1", "--at-step=20", *arguments]
    return Case(" ".join(command), 4, culprits, **more)


_DEMO_FAULTS = [
    *(_demo(fault, {1: "absent"}) for fault in ("sleep", "subgroup-cascade", "store-wait")),
    _demo("gil", {1: "gil"}),
    _demo("sigstop", {1: "frozen"}),
    _demo("init-hang", {1: "init"}),
    *(_demo(fault, {1: "dead"}, **AT_ONCE) for fault in ("crash", "early-exit")),
    *(_demo(fault, {1: "mismatch"}, **AT_ONCE) for fault in ("op-mismatch", "size-mismatch")),
    _demo("order-deadlock", {0: "deadlock", 1: "deadlock"}, **AT_ONCE),
    *(_demo(name, None, "--steps=100") for name in ("none", "checkpoint-pause", "dtype-mismatch")),
]

ON_THE_MODEL = [
    dataclasses.replace(one, standin=version)
    for version, cases in {
        "2.9": [Case("nccl_job mesh --bind", 4, **ABSENT)],
        "2.13": _for_the_model(is_older=True),
        "2.16": _for_the_model(is_older=False),
    }.items()
    for one in cases
]
