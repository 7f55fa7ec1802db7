"""What a stack shows: the user's line, a wait, or a pause."""

import os
import tracemalloc

import pytest

from rankwatch.agent.sources.stacks.source_files import SourceFiles
from rankwatch.agent.sources.stacks.summary import Hints, training_thread_first
from rankwatch.records import frames, pauses, waiting
from rankwatch.records.replies import Frame, Thread
from rankwatch.records.snapshot import Cue, Site

LIB = "/env/lib/python3.11/site-packages"
STD = "/usr/lib/python3.11"
C10D = f"{LIB}/torch/distributed/distributed_c10d.py"


def stack(*locations):
    return [Frame(name, file, 1) for name, file in (location.split() for location in locations)]


@pytest.mark.parametrize(
    ("location", "pause"),
    [
        ("save /env/site-packages/torch/serialization.py", "checkpoint"),
        ("write_data /env/site-packages/torch/distributed/checkpoint/filesystem.py", "checkpoint"),
        ("_save_checkpoint /env/site-packages/transformers/trainer.py", "checkpoint"),
        ("_compile /env/site-packages/torch/_dynamo/convert_frame.py", "compile"),
        ("checkpoint /env/site-packages/torch/utils/checkpoint.py", None),
        ("checkpointed_forward /jobs/model.py", None),
        ("_fn /env/site-packages/torch/_dynamo/eval_frame.py", None),
        ("load /env/site-packages/torch/serialization.py", None),
        ("Trainer._save_checkpoint /env/site-packages/transformers/trainer.py", "checkpoint"),
        ("<module> /env/site-packages/torch/_dynamo/convert_frame.py", None),
        ("TrainingArguments.main_process_first /env/site-packages/t/args.py", "rank-0-first"),
        ("PartialState._goes_first /env/site-packages/accelerate/state.py", "rank-0-first"),
        ("torch_distributed_zero_first /jobs/utils.py", "rank-0-first"),
        ("_DataConnector.prepare_data /env/site-packages/l/data_connector.py", "rank-0-first"),
        ("prepare_data /jobs/train.py", None),
    ],
)
def test_pauses_are_recognised_from_the_stack(location, pause):
    assert pauses.recognise_pause([Thread(1, tuple(stack(location)), "MainThread")]) == pause


def test_the_site_is_the_innermost_frame_of_user_code():
    found = frames.site_of(
        stack(
            "wait /usr/lib/python3.11/threading.py",
            "__next__ /env/lib/python3.11/site-packages/datasets/stream.py",
            "load_batch /home/torch/train.py",
            "main /home/torch/train.py",
        )
    )
    assert found == Site("load_batch", "/home/torch/train.py", 1, "__next__")


@pytest.mark.parametrize(
    ("location", "line", "blocked"),
    [
        ("wait /usr/lib/python3.11/threading.py", "waiter.acquire()", False),
        ("train /jobs/train.py", "work.wait()", True),
        ("train /jobs/train.py", "time.sleep(1)", False),
        ("recv /env/site-packages/torch/distributed/distributed_c10d.py", "", True),
        ("_engine_run_backward /env/site-packages/torch/autograd/graph.py", "", None),
    ],
)
def test_whether_a_stack_shows_a_wait_for_another_rank(location, line, blocked):
    assert waiting.is_blocked(stack(location), line) is blocked


@pytest.mark.parametrize(
    ("locations", "user_code", "function"),
    [
        ([f"get {LIB}/s3/io.py", f"read {LIB}/acme/io.py", f"main {LIB}/acme/cli.py"], (), "read"),
        (
            [f"read {LIB}/acme/io.py", f"main {LIB}/acme/cli.py", f"run {LIB}/hydra/main.py"],
            (),
            "read",
        ),
        ([f"read {LIB}/acme/io.py", f"go {LIB}/acme/cli.py"], (), "<module>"),
        ([f"read {LIB}/acme/io.py", f"go {LIB}/acme/cli.py"], ("acme",), "read"),
        ([f"read {LIB}/acme/io.py", f"go {LIB}/acme/cli.py"], ("acme.cli",), "go"),
        ([f"read {LIB}/acme_tools/io.py"], ("acme",), "<module>"),
        ([f"Trainer.train {LIB}/transformers/trainer.py"], (), "<module>"),
        ([f"run {LIB}/acme/io.py", "step /jobs/train.py"], (), "step"),
    ],
)
def test_which_installed_packages_are_the_users_own(locations, user_code, function):
    assert (
        frames.site_of(stack(*locations, "<module> /jobs/train.py"), user_code).function == function
    )


@pytest.mark.parametrize(
    ("locations", "line", "call"),
    [
        (
            [f"_new_process_group_helper {C10D}", f"new_group {C10D}", "main /jobs/train.py"],
            "",
            "new_group",
        ),
        (["main /jobs/train.py"], 'self.store.wait(["ready"])', waiting.STORE),
        (["main /jobs/train.py"], "group.monitored_barrier()", "monitored_barrier"),
        (["main /jobs/train.py"], "request.wait()", waiting.UNNAMED),
        (["main /jobs/train.py"], "config.get('x')", None),
        ([f"wait {STD}/threading.py", "main /jobs/train.py"], "waiter.wait()", None),
        ([f"synchronize {LIB}/torch/cuda/__init__.py"], "return _cuda_synchronize()", None),
    ],
)
def test_the_call_that_holds_a_thread(locations, line, call):
    assert waiting.held_in(stack(*locations), line) == call


@pytest.mark.parametrize(
    ("locations", "cue"),
    [
        ([f"FileBaton.wait {LIB}/torch/utils/file_baton.py"], Cue.LOCK),
        ([f"BaseFileLock.acquire {LIB}/filelock/_api.py"], Cue.LOCK),
        ([f"Cmd.cmdloop {STD}/cmd.py", f"Pdb.interaction {STD}/pdb.py"], Cue.DEBUGGER),
        (["step /jobs/train.py", f"Pdb._run {STD}/pdb.py"], None),
        ([f"_Iter._try_get_data {LIB}/torch/utils/data/dataloader.py"], Cue.LOADER),
    ],
)
def test_what_else_a_thread_waits_for(locations, cue):
    assert waiting.cue(stack(*locations)) == cue


@pytest.mark.parametrize(
    ("main", "pause"),
    [(f"Future.result {STD}/concurrent/futures/_base.py", "checkpoint"), ("step /jobs/t.py", None)],
)
def test_a_save_on_another_thread_is_a_pause_only_while_it_is_awaited(main, pause):
    saving = stack(f"save {LIB}/torch/distributed/checkpoint/state_dict_saver.py")
    threads = [Thread(1, tuple(stack(main)), "MainThread"), Thread(2, tuple(saving), "pool")]
    assert pauses.recognise_pause(threads) == pause


def test_the_user_can_name_more_pauses():
    threads = [Thread(1, tuple(stack("Loop.eval_all /jobs/train.py")), "MainThread")]
    assert pauses.recognise_pause(threads, ["warm_up", "eval_*"]) == "eval_all"
    assert pauses.recognise_pause(threads, ["eval"]) is None


@pytest.mark.parametrize(
    ("loop", "is_polling"),
    [
        ("for row in rows:", False),
        ("while done < len(rows):", False),
        ("while time.monotonic() < end:", False),
        ("while not os.path.exists(path):", True),
        ("while len(os.listdir(path)) < 8:", True),
        ("for attempt in itertools.count():", True),
        ("for attempt in range(10**6):\n  if is_ready(): break", True),
    ],
)
@pytest.mark.parametrize("in_helper", [False, True])
def test_a_loop_that_sleeps_polls_unless_it_counts_to_an_end(tmp_path, loop, is_polling, in_helper):
    path = tmp_path / "train.py"
    text = f"def rest(): time.sleep(1)\n{loop}\n  {'rest()' if in_helper else 'time.sleep(1)'}"
    path.write_text(text)
    locations = [("rest", str(path), 1)] * in_helper + [("main", str(path), text.count("\n") + 1)]
    assert bool(SourceFiles(None).polling_loop(locations)) is is_polling


def test_workers_share_one_copy_of_a_source_file_until_it_changes(tmp_path):
    paths = [tmp_path / f"{rank}.py" for rank in range(8)]
    paths[0].write_text("first = 1\n" * 100_000)
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    tracemalloc.start()
    lines = {SourceFiles(None).line(("main", str(path), 5)) for path in paths}
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert lines == {"first = 1"}
    assert kept < 2 * paths[0].stat().st_size
    paths[0].write_text("second = 2\n")
    os.utime(paths[0], (1, 1))
    assert SourceFiles(None).line(("main", str(paths[3]), 1)) == "second = 2"


@pytest.mark.parametrize(("successors", "chosen"), [((), 2), ((3,), 3)])
def test_the_training_thread_need_not_be_the_main_one(successors, chosen):
    threads = [Thread(number, tuple(stack("train /jobs/train.py"))) for number in (1, 2, 3)]
    hints = Hints(first_thread=2, training_threads=successors)
    assert training_thread_first(threads, hints)[0].thread_id == chosen
