"""Deciding whether this process is a rank, and keeping our failures away from it.

A process becomes a rank when torchrun's variables say so, when it calls ``start()`` with any
launcher's variables, or when it initialises torch.distributed. Until then it gets no probe.
Under ``rankwatch env`` alone, only the last counts, since nobody has said that this is a job.
"""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

from rankwatch import log, options, runtime
from rankwatch.probe import (
    directories,
    environment,
    exit_report,
    identity,
    imports,
    journal,
    last_scrape,
    profiling,
    progress,
    ray_train,
    secrets,
    service,
    sources,
    timers,
)
from rankwatch.probe.supervisor import Supervisor
from rankwatch.probe.worker import Worker

_P = ParamSpec("_P")


class RankInfo(NamedTuple):
    journal: Path
    run: str
    rank: int


def _never_raises(step: Callable[_P, None]) -> Callable[_P, None]:
    """Guards what the script or torch calls: an error of ours ends exporting, not training."""

    @functools.wraps(step)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if _session.off or (environment.is_disabled() and not _session.has_begun):
            return
        try:
            step(*args, **kwargs)
        except runtime.SetupError as error:
            _session.disable(str(error))
        except OSError as error:
            _session.disable(f"{error}; free space or descriptors, or change --runtime-dir")
        except Exception as error:
            if _is_unwrapped() and not (_session.has_begun or "RANK" in os.environ):
                _session.off = True  # a script that merely imports an old torch hears nothing of us
                return
            version = getattr(sys.modules.get("torch.version"), "__version__", "")
            _session.disable(
                f"cannot follow torch {version} ({error!r}); "
                "use torch 2.6 to 2.16 or a newer rankwatch"
            )

    return guarded


class _Session:
    def __init__(self) -> None:
        self.off = False
        self._options = options.Options()
        self._agent_dir: runtime.AgentDir | None = None
        self._supervisor: Supervisor | None = None
        self._worker: Worker | None = None
        self._parent_journal: journal.Journal | None = None
        self._child: exit_report.Child | None = None
        self._started = False
        self._started_for_collector = False
        self._attached = False
        self._has_had_group = False

    @property
    def has_begun(self) -> bool:
        """From here on, it is too late to opt out."""
        return self._agent_dir is not None

    @_never_raises
    def start(self, keywords: Mapping[str, object]) -> None:
        if self._started:
            if self._started_for_collector and any(v is not None for v in keywords.values()):
                self._warn("order", "start()'s options are ignored; call it before collector()")
            return
        self._started = True
        agent_dir = self._configure(keywords)
        if self._options.tls_cert_file and (environment.LAUNCHER in os.environ or self._worker):
            agent = agent_dir.agent()  # the launcher may know nothing of the script's options
            if agent.alive and not agent.tls:
                self._warn("tls", runtime.without_tls(agent_dir.listen))
        directories.check_incidents(self._options, self._warn)
        if not {environment.LAUNCHER, options.variable("targets_dir")} <= os.environ.keys():
            directories.check_targets(self._options, self._warn)  # otherwise the launcher did this
        if self._worker:
            self._worker.configure(self._options)
        elif launched := identity.launched_as(os.environ):
            self._export(launched, None, initialising=False)
        imports.after_torch(self.attach)
        if not self.off and not identity.is_launched_worker(os.environ) and not self._has_group():
            self._become_parent()

    def start_for_collector(self) -> None:
        if environment.LAUNCHER in os.environ:  # a later start() may still add its options
            imports.after_torch(self.attach)
        elif not self._started:
            self.start({})
            self._started_for_collector = True

    def rank_info(self) -> RankInfo | None:
        worker = self._worker
        if worker is None or worker.position is None:
            return None
        run = self._options.run or worker.run or identity.last_resort_name()
        return RankInfo(worker.journal.directory, run, worker.position.rank)

    @_never_raises
    def attach(self) -> None:
        """Call this once torch.distributed is loaded."""
        from rankwatch.probe import cuda_api, optimizer_steps, torch_api

        if not self._attached:
            self._attached = True
            cuda_api.watch()
            optimizer_steps.watch()
            torch_api.enable_recorder()
            torch_api.on_rendezvous(self._on_rendezvous)
            torch_api.on_group_created(self._on_group_created)
            torch_api.on_expired_timers(self.capture_expired_timers)
            torch_api.delay_teardown_after_abort()
            if _is_unwrapped():
                torch_api.on_launching(self._on_launching, self._on_stop_signal)
            torch_api.on_users_profiler(profiling.note_users_profiler, when_watched=profiling.allow)
        if self._worker:
            self._worker.attach()
        elif identity.is_launched_worker(os.environ) and (self._started or not _is_unwrapped()):
            launched = identity.launched_as(os.environ)
            assert launched
            self._export(launched, None, initialising=False)
        if self._has_group():
            self._on_group_created(just_now=False)

    def register_source(self, name: str, function: Callable[[], object]) -> None:
        try:
            sources.register(name, function)
        except ValueError as error:
            self._warn("source", f"register_source({name!r}): {error}. It is not served")

    def capture_expired_timers(self, run_id: str, expired: Mapping[int, Iterable[object]]) -> None:
        try:
            timers.capture(self._agent_dir or self._configure({}), run_id, expired)
        except Exception as error:  # the kill must go ahead
            self._warn("timers", f"nothing was saved of an expired timer ({error!r})")

    def disable(self, why: str) -> None:
        self.off = True
        if self._worker:
            self._worker.abandon()
        self._stop_being_parent()
        self._warn("off", f"{why}. Training goes on, but is not exported")

    @_never_raises
    def end(self, *, is_killed_next: bool = False) -> None:
        self.off = True
        worker, error = self._worker, getattr(sys, "last_value", None)
        may_stay = _is_unwrapped() and not (is_killed_next or (worker and worker.launcher))
        if worker:
            how = self._child.exit() if self._child else exit_report.of_process()
            worker.end(how, is_killed_next=is_killed_next, may_stay=may_stay)
        if own := self._parent_journal:
            if environment.SITE_PYTHON in os.environ:
                self._report_as_torchrun(error, own.write)
                own.write("finished", pid=os.getpid(), status=int(error is not None))
                self._stay_for([own.directory], self._options)
            own.tidy()
        elif launcher := os.environ.get(environment.LAUNCHER):
            self._report_as_torchrun(error, functools.partial(self._tell_launcher, launcher))
        elif may_stay:
            # A process that only started the ranks has read no options yet.
            chosen = self._options if self._agent_dir else options.resolve({}, os.environ)[0]
            own_run = {worker.journal.directory: worker.run} if worker else {}
            self._stay_for(last_scrape.ended_ranks(chosen, own_run), chosen)

    def _report_as_torchrun(self, error: BaseException | None, write: Callable[..., None]) -> None:
        """Only torchrun, which this may be, can tell a stray SIGTERM from a cancellation."""
        if self._attached:
            from rankwatch.probe import torch_api

            if statuses := torch_api.failed_children(error):
                write("gave_up", statuses=statuses)
            elif torch_api.was_told_to_stop(error):
                write("signalled", at=time.monotonic())

    def _tell_launcher(self, launcher: str, event: str, **fields: object) -> None:
        agent_dir = self._agent_dir or self._configure({})
        journal.tell_launcher(agent_dir.path / launcher, event, **fields)

    def _stay_for(self, directories: list[Path], chosen: options.Options) -> None:
        if directories:
            with contextlib.suppress(BaseException):  # from the script's handler of a signal
                last_scrape.wait(directories, chosen, self._who())

    @_never_raises
    def _on_launching(self) -> None:
        """As torchrun. The first rank to join a group starts the agent, so there may be none."""
        if not (self._parent_journal or self._worker):
            self._begin_parent_journal(self._agent_dir or self._configure({}))

    @_never_raises
    def _on_stop_signal(self) -> None:
        if self._parent_journal:
            self._parent_journal.write("stop_requested", at=time.monotonic())

    def forget_parent_process(self) -> None:
        """After a fork. The child is a DataLoader worker, or becomes a rank of its own later."""
        worker, self._worker, self._supervisor = self._worker, None, None
        self._child = None
        self._stop_being_parent()
        progress.forget()
        if worker:
            with contextlib.suppress(OSError):
                worker.release_descriptors()

    @_never_raises
    def _on_rendezvous(self, url: str, rank: int | None, world_size: int | None) -> None:
        self._forget_closed_worker()
        launched = identity.launched_as(os.environ)
        if rank is not None:
            self._export(identity.position(os.environ, rank, world_size), url, initialising=True)
        elif launched and url.startswith("env://"):
            self._export(launched, url, initialising=True)

    @_never_raises
    def _on_group_created(self, *, just_now: bool = True) -> None:
        from rankwatch.probe import torch_api

        self._forget_closed_worker()
        if not self._worker:
            world = torch_api.default_group()
            position = identity.position(os.environ, world.rank(), world.size())
            self._export(position, torch_api.store_url(), initialising=True)
        if self._worker:
            self._worker.group_created(just_now=just_now)
        if not self._has_had_group:
            self._has_had_group = True
            ray_train.on_end(functools.partial(self.end, is_killed_next=True))

    def _forget_closed_worker(self) -> None:
        """The script has closed our descriptors, as some do when they start. Begin again."""
        if self._worker and not self._worker.journal.is_open:
            self._worker.abandon()
            self._worker = None

    def _has_group(self) -> bool:
        if not self._attached:
            return False
        from rankwatch.probe import torch_api

        return torch_api.default_group() is not None

    def _configure(self, keywords: Mapping[str, object]) -> runtime.AgentDir:
        if sys.platform != "linux":
            raise runtime.SetupError("rankwatch needs Linux")
        if environment.LAUNCHER in os.environ:  # the operator's flags win over the script
            keywords = {k: v for k, v in keywords.items() if options.variable(k) not in os.environ}
        self._options, problems = options.resolve(keywords, os.environ, spell="start({}=)".format)
        for problem in problems:
            # Falling back to the default of one of these would expose more than the user meant to.
            if problem.name in ("listen", "token_file", *options.TLS_OPTIONS):
                raise runtime.SetupError(problem.message)
            self._warn(problem.name, f"{problem.message}. Using the default")
        if self._options.token_file:
            secrets.tokens.add(options.read_token(self._options.token_file))
        self._agent_dir = self._agent_dir or runtime.open_agent_dir(self._options)
        return self._agent_dir

    def _export(self, position: identity.Position, url: str | None, *, initialising: bool) -> None:
        if self._worker:
            self._worker.identify(position, url, joined=False)
            return
        agent_dir = self._agent_dir or self._configure({})
        ancestors = journal.of_ancestors(agent_dir)
        if any(_is_helper_of(events, position, initialising) for events in ancestors.values()):
            return
        above = (name for name in ancestors if name.startswith("launcher-") and _is_unwrapped())
        self._worker = Worker(
            agent_dir,
            self._options,
            launcher=next(above, os.environ.get(environment.LAUNCHER)),
            ancestors=list(ancestors),
            supervise_agent=self._supervise_agent,
            warn=self._warn,
        )
        self._worker.identify(position, url, joined=False)
        self._stop_being_parent()
        if self._attached:
            self._worker.attach()
        self._worker.serve()
        if _is_unwrapped() and not self._worker.launcher:
            self._worker.trace_sigterm()
        if _is_unwrapped() and not self._started:
            directories.check_targets(self._options, self._warn)
        # A multiprocessing child may leave through os._exit, and forgets its error before atexit.
        util = sys.modules.get("multiprocessing.util")
        if util and util.process.parent_process():
            self._child = exit_report.Child()
            util.Finalize(None, self.end, exitpriority=-100)

    def _become_parent(self) -> None:
        """This process may spawn the ranks, so pass the probe on and keep the agent running."""
        assert self._agent_dir
        if environment.LAUNCHER in os.environ:
            return
        if not self._worker and not journal.of_ancestors(self._agent_dir):
            self._begin_parent_journal(self._agent_dir)
            service.start_thread(self._supervise_agent_for_children)
        name = self._parent_journal.name if self._parent_journal else None
        settled = dataclasses.replace(self._options, listen=self._agent_dir.listen)
        os.environ.update(environment.for_children(settled, name, os.environ))

    def _begin_parent_journal(self, agent_dir: runtime.AgentDir) -> None:
        self._parent_journal = journal.Journal(agent_dir, "launcher", is_wrapper=False)
        self._parent_journal.write_settings(self._options)

    def _stop_being_parent(self) -> None:
        if self._parent_journal:
            self._parent_journal.close()
            self._parent_journal = None

    @_never_raises
    def _supervise_agent_for_children(self) -> None:
        while (own := self._parent_journal) and not self.off:
            with contextlib.suppress(OSError):
                own.restore()
            self._check_agent()
            time.sleep(1)

    def _supervise_agent(self) -> None:
        """A rank looks after the agent only when its launcher is not here to do so."""
        assert self._agent_dir
        launcher = os.environ.get(environment.LAUNCHER)
        if launcher is None or runtime.journal_holder(self._agent_dir.path / launcher) is None:
            self._check_agent()

    def _check_agent(self) -> None:
        assert self._agent_dir
        if not self._supervisor:
            self._supervisor = Supervisor(self._agent_dir, self._options, warn=self._warn)
        self._supervisor.check()

    def _who(self) -> tuple[str | None, int | None]:
        run, position = (worker.run, worker.position) if (worker := self._worker) else (None, None)
        return identity.for_log(self._options.run or run, position)

    def _warn(self, topic: str, message: str) -> None:
        log.warn_once(topic, message, *self._who(), self._options.listen.port)


def _is_unwrapped() -> bool:
    """Whether the variables of ``rankwatch env`` are set, and no ``rankwatch run`` is above us."""
    return environment.SITE_PYTHON in os.environ and environment.LAUNCHER not in os.environ


def _is_helper_of(events: dict[str, Any], position: identity.Position, initialising: bool) -> bool:
    """Whether this process only works for an ancestor that is the real rank.

    DataLoader and compile workers inherit a rank's variables, and torch's asynchronous checkpoint
    process even initialises a group under its parent's rank. Lightning's rank 0, on the other
    hand, starts the other ranks itself.
    """
    if "identity" not in events:
        return False
    ours = identity.fingerprint(os.environ)
    inherited = bool(ours) and ours == events["hello"]["fingerprint"]
    if not initialising:
        return inherited
    ancestor = events["identity"]
    return bool(ancestor["joined"] and (inherited or ancestor["rank"] == position.rank))


_session = _Session()
start = _session.start
boot = _session.attach
start_for_collector = _session.start_for_collector
rank_info = _session.rank_info
register_source = _session.register_source
capture_expired_timers = _session.capture_expired_timers
atexit.register(_session.end)
os.register_at_fork(after_in_child=_session.forget_parent_process)
