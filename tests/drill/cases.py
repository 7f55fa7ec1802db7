"""The right answer for each job."""

from tests.drill.case import Case

# fmt: off

MISSED_WAITS = [
    Case(
        "store_wait", 3, {0: "absent"}, ("waiting in new_group", "in tokenise", "has not moved"),
        site="time.sleep(600)",
    ),
    Case(
        "own_subgroup_only", 4, dict.fromkeys(range(4), "mismatch"),
        ("different members", "@{dist.new_group(}"), site="dist.new_group(", thresholds=0,
    ),
    Case("side_thread", 3, {1: "absent"}, ("@{time.sleep(9999)}",), site="time.sleep(9999)"),
]

PAUSES = [
    Case("rank0_first", 2),
    Case("main_process_first", 3),
    Case("prepare_data_barrier", 3),
    Case("async_save_awaited", 2),
    Case(
        "checkpoint_hangs_on_one", 2, {0: "absent"}, ("in save", "checkpoint", "has not moved"),
        site="torch.save(", thresholds=3,
    ),
    Case(
        "checkpoint_hangs_on_all", 2, {},
        ("checkpoint, which has lasted too long", "@{torch.save(}"), thresholds=3,
    ),
]

WORDING = [
    Case(
        "raise_then_hang_at_exit", 3, {1: "absent"},
        ('raised FloatingPointError: loss is nan, in check', "from drain"), site="raise Floating",
        saved={"rankwatch diagnose": r"Traceback.*in check\n.*loss is nan"},
    ),
    Case(
        "loader_worker kill", 2, {1: "dead"}, (r"DataLoader worker \(pid \d+\) is killed",),
        never_says=("it was in",), thresholds=0,
    ),
    Case(
        "loader_worker hang", 2, {1: "absent"},
        ("its DataLoader, whose worker is in .*__getitem__",),
        site="time.sleep(9999)", saved={"stacks.txt": r"of a subprocess\n    \S*__getitem__"},
    ),
    Case("installed_package", 2, {1: "absent"}, (r"in read_shard \(train.py:5\)",)),
    Case(
        "idle_server", 2, {0: "absent"}, ("event loop that waits in next_request",),
        site="await inbox.get()",
    ),
    Case(
        "async_save_same_group", 3, {1: "mismatch"},
        ("on a second thread in gather_object", "two threads use one group", "@{dist.barrier()}"),
        thresholds=0,
    ),
    Case(
        "moe_unused_expert", 3, {1: "mismatch"}, (r"rank 1 .*\(moe\w+.py:\d+\), where .*\.py:",),
        site="net(torch.randn", thresholds=0,
    ),
    Case(
        "sharded_save_on_main", 2, {0: "mismatch", 1: "mismatch"},
        ("a tie", "@{return get_model_state_dict}", "@{dist.barrier()}"),
        site="return get_model_state_dict", thresholds=0,
    ),
    Case("log_on_rank0", 3, {0: "mismatch"}, thresholds=0),
    Case("oom_skip_batch", 3, {2: "mismatch"}, thresholds=0),
    Case(
        "one_batch_more", 3, {1: "dead", 2: "dead"},
        ("ranks 1 and 2 finished", "rank 0 had a step more", "uneven input"), thresholds=0,
    ),
    Case(
        "early_stop_one_rank", 3, {1: "dead"}, ("rank 1 .*left with status 0",),
        never_says=("compile", "it was in"), thresholds=0,
    ),
    Case(
        "crash_loop", 2, {1: "dead"}, ("corrupt shard 17", "the same error in 3 attempts"),
        site="raise RuntimeError", thresholds=0, launcher=("--max-restarts=2",),
        saved={"rankwatch diagnose": r'Traceback.*raise RuntimeError\("corrupt shard 17"\)'},
    ),
    Case("closes_descriptors", 1),
]

FRAMEWORKS = [
    Case("hf_trainer healthy", 2),
    Case("hf_trainer hang", 2, {1: "absent"}, ("__getitem__",), site="time.sleep(9999)"),
    Case("fsdp2_mesh healthy", 4),
    Case("fsdp2_mesh hang", 4, {3: "absent"}, ("in next_batch",), site="time.sleep(9999)"),
    Case("pipeline_stage healthy", 3),
    Case("pipeline_stage hang", 3, {1: "absent"}, (r"forward \(",), site="time.sleep(9999)"),
]

PUBLIC_REPORTS = [
    Case(
        "validate_on_rank0", 3, {0: "mismatch"}, ("broadcast", "@{dist.barrier()}"),
        site="return model(", thresholds=0,
    ),
    Case(
        "stale_build_lock", 2, {1: "absent"}, ("lock file",), never_says=("compile",),
        site="load_inline(",
    ),
    Case(
        "barrier_in_finally", 2, {1: "absent"}, (r"ValueError: shapes differ: \(2, 3\)",),
        site="raise ValueError",
    ),
    Case("map_in_a_pool", 2),
    Case("both_send_first", 2, {0: "deadlock", 1: "deadlock"}, ("send",), site="dist.send("),
    Case("unseen_breakpoint", 2, {1: "absent"}, ("debugger's prompt in main",)),
    Case("index_never_arrives", 2, {1: "absent"}, ("has not moved", "wait_for_file")),
    Case(
        "empty_shard", 2, {1: "absent"}, ("has been working for", "endless"), thresholds=3,
        options=("--pause-limit=24s",),
    ),
    Case("tracker_never_answers", 2, {0: "absent"}, ("new_group",), site="stdout.readline()"),
    Case("clustering_on_rank0", 2),
]

CASES = [*MISSED_WAITS, *PAUSES, *WORDING, *FRAMEWORKS, *PUBLIC_REPORTS]
