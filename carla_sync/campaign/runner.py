"""Runs a campaign from start to end. This module pairs runs with servers, and dask places them on
workers."""

import logging
import queue
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from distributed import Client, Event, Future, KilledWorker, Scheduler, SpecCluster, Worker

from carla_sync.campaign.dask_tasks import RunOutcome, attempt_run, check_server
from carla_sync.campaign.dispatch import MAX_FAILURES_IN_A_ROW, Dispatcher
from carla_sync.campaign.folder import CampaignFolder
from carla_sync.campaign.jobs import ProbeJob, RecordJob, Reply
from carla_sync.campaign.plan import Plan, Server
from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.files.config import Problem, shown, suggestion
from carla_sync.files.text import counted
from carla_sync.recording.manifest import Failure, Manifest
from carla_sync.simulation.carla.settings import short_name

_POLL_S = 0.2
_CONNECT_TIMEOUT_S = 10
# The scenario keys that only a server can check.
_OFFERED = ("map", "vehicle")
_LOST = "The dask scheduler went away; start it again, and repeat the command to resume."

_Value = TypeVar("_Value")
# This callback takes the number of finished runs, and a sentence on what just happened.
OnNews = Callable[[int, str], None]


def run_campaign(
    plan: Plan,
    output: Path,
    *,
    scheduler: str | None,
    python: str | None,
    stop: threading.Event,
    on_news: OnNews,
) -> Manifest:
    """Records the runs that are not yet finished in `output`, and returns the manifest."""
    folder = CampaignFolder(output, plan)
    with ExitStack() as stack:
        # A new folder is made only once the servers have passed their check.
        if is_resumed := folder.has_manifest():
            stack.enter_context(folder.held())
        if folder.unfinished():
            at_once = len(plan.file.servers) or plan.file.workers
            client = stack.enter_context(_open_client(scheduler, at_once))
            campaign = _Campaign(client, plan, folder, python, stop, on_news)
            campaign.check_servers()
            if not is_resumed:
                stack.enter_context(folder.held())
            campaign.record()
    return folder.manifest()


class _Campaign:
    def __init__(
        self,
        client: Client,
        plan: Plan,
        folder: CampaignFolder,
        python: str | None,
        stop: threading.Event,
        on_news: OnNews,
    ) -> None:
        self._client, self._plan, self._folder = client, plan, folder
        self._python, self._stop, self._on_news = python, stop, on_news
        self._runs = {run.name: run for run in plan.runs}
        self._servers = {str(server): server for server in plan.file.servers} or {
            f"worker {n + 1}": Server("", 0) for n in range(plan.file.workers)
        }
        self._offers: dict[str, dict[str, list[str]]] = {}
        self._running: dict[Future[Any], tuple[str, str]] = {}
        self._stop_runs = Event(f"carla-sync-{uuid.uuid4()}", client)
        # A SimpleQueue's `get` can lose its timeout when a signal arrives, and then never returns.
        self._ended: queue.Queue[Future[Any]] = queue.Queue()

    def check_servers(self) -> None:
        """Queries each server, and stops using those that do not answer. Raises an error if a run
        needs a map or vehicle that no remaining server has."""
        if not self._client.nthreads():
            self._say("The scheduler has no worker yet; waiting for one.")
        if not self._plan.file.servers:
            return
        timeout_s = self._plan.setting(self._plan.runs[0], "timeout_s")
        asked = {
            self._submit(check_server, ProbeJob(**server._asdict(), timeout_s=timeout_s)): name
            for name, server in self._servers.items()
        }
        for _ in asked:
            if (future := self._next_ended()) is None:
                raise CarlaSyncError("The campaign was stopped before its first run.")
            reply = _result(
                future, Reply(error="The dask workers died while checking this server.")
            )
            if reply.error:
                self._set_aside(asked[future], reply.error)
            else:
                self._offers[asked[future]] = reply.offers
        if not self._offers:
            problem = next(iter(self._folder.set_aside.values()))
            raise CarlaSyncError(f"None of the servers can be used. {problem}")
        for name in self._folder.unfinished():
            if not any(self._suits(name, server) for server in self._offers):
                raise BadInputError(self._not_offered(name))

    def record(self) -> None:
        folder = self._folder
        # A run that has crashed servers before must not keep the others from their turn.
        names = sorted(folder.unfinished(), key=lambda name: len(folder.runs[name].failures))
        usable = [server for server in self._servers if server not in folder.set_aside]
        dispatcher = Dispatcher(names, usable, self._suits)
        self._say(f"{counted(len(names), 'run')} to record, up to {len(usable)} at a time.")
        try:
            while not self._stop.is_set():
                for name, server in dispatcher.assign():
                    job = self._job(name, server)
                    self._running[self._submit(attempt_run, job, self._stop_runs)] = name, server
                if not self._running:
                    return
                if future := self._next_ended():
                    outcome = _result(
                        future, RunOutcome(reason="The dask workers died while recording this run.")
                    )
                    self._handle_outcome(dispatcher, *self._running.pop(future), outcome)
        finally:
            if self._running and self._client.status == "running":
                self._end_runs_under_way()

    def _end_runs_under_way(self) -> None:
        """Stops the submitted runs. It waits only for those that have started, because the others
        may be queued behind someone else's work."""
        ours = {future.key for future in self._running}
        try:
            self._stop_runs.set()
            self._say("Stopping; each run closes its bag and restores its server.")
            while any(ours & begun.keys() for begun in self._client.call_stack().values()):
                time.sleep(_POLL_S)
        except (CancelledError, OSError):
            raise CarlaSyncError(_LOST) from None
        self._folder.load()

    def _handle_outcome(
        self, dispatcher: Dispatcher, name: str, server: str, outcome: RunOutcome
    ) -> None:
        """Records a run's outcome, and stops using any server that it shows to be faulty."""
        problems = {server: outcome.server_problem} if outcome.server_problem else {}
        if outcome.figures:
            self._folder.finish(name, outcome.figures)
            self._say(f"{name} is complete, recorded on {outcome.figures.server}.")
            problem = (
                f"It failed {MAX_FAILURES_IN_A_ROW} runs in a row that other servers finished; "
                "check its log."
            )
            problems = dict.fromkeys(dispatcher.succeeded(name, server), problem)
        else:
            self._folder.fail(name, Failure(server=server, reason=outcome.reason, log=outcome.log))
            self._say(f"{name} failed on {server}: {outcome.reason}")
            dispatcher.failed(name, server)
        for useless, problem in problems.items():
            dispatcher.set_aside(useless)
            self._set_aside(useless, problem)

    def _say(self, news: str) -> None:
        self._on_news(len(self._runs) - len(self._folder.unfinished()), news)

    def _set_aside(self, server: str, problem: str) -> None:
        self._folder.set_aside[server] = problem
        self._say(f"{server} is set aside: {problem}")

    def _suits(self, name: str, server: str) -> bool:
        return not self._offers or all(self._has(server, name, key) for key in _OFFERED)

    def _has(self, server: str, name: str, key: str) -> bool:
        wanted = self._plan.setting(self._runs[name], key)
        return not wanted or short_name(wanted) in self._offers[server][key]

    def _not_offered(self, name: str) -> str:
        with_map = [server for server in self._offers if self._has(server, name, "map")]
        key, file = "vehicle" if with_map else "map", self._plan.file
        wanted = self._plan.setting(self._runs[name], key)
        known = {value for s in with_map or self._offers for value in self._offers[s][key]}
        hint = suggestion(wanted, sorted(known))
        message = f"no server that answers has the {key} {shown(wanted)}; {hint}"
        places = [("matrix", key), ("scenario", key), ("matrix", "rig")]
        given = (place for place in places if place[1] in getattr(file, place[0]))
        return self._plan.document.describe(Problem(next(given, ("rig",)), message))

    def _job(self, name: str, server: str) -> RecordJob:
        return RecordJob(
            folder=self._folder.path.absolute(),
            name=name,
            rig=self._plan.rig(self._runs[name]).model_dump(mode="json"),
            simulator=self._plan.file.simulator,
            server=server,
            **self._servers[server]._asdict(),
        )

    def _submit(self, task: Callable[..., object], *arguments: object) -> "Future[Any]":
        if self._client.status != "running":
            raise CarlaSyncError(_LOST)
        future = self._client.submit(task, self._python, *arguments, pure=False)
        future.add_done_callback(self._ended.put)
        return future

    def _next_ended(self) -> "Future[Any] | None":
        """Waits for the next task to end and returns it, or returns None once a stop is
        requested."""
        while not self._stop.is_set():
            try:
                return self._ended.get(timeout=_POLL_S)
            except queue.Empty:
                if self._client.status != "running":
                    raise CarlaSyncError(_LOST) from None
        return None


def _result(future: "Future[Any]", if_workers_died: _Value) -> _Value:
    try:
        return future.result()
    except KilledWorker:
        return if_workers_died
    except (CancelledError, OSError):
        raise CarlaSyncError(_LOST) from None
    except (ImportError, RuntimeError) as error:
        raise CarlaSyncError(
            f"The dask cluster cannot load our task ({error.__cause__ or type(error).__name__}); "
            "install the same versions of carla_sync and dask on its scheduler and workers."
        ) from None


@contextmanager
def _open_client(scheduler: str | None, at_once: int) -> Iterator[Client]:
    # Whatever goes wrong reaches us as an exception, and dask would also log its traceback.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_local_cluster(at_once))
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_TIMEOUT_S))
        except ValueError:
            raise BadInputError(
                f"A dask scheduler's address looks like tcp://head:8786; got {scheduler!r}.",
                Option("scheduler"),
            ) from None
        except (OSError, RuntimeError, TypeError) as error:
            raise CarlaSyncError(
                f"Cannot reach a dask scheduler at {scheduler} ({error}); start one, or name none "
                "to record on this machine.",
                Option("scheduler"),
            ) from None
        yield client


class _WithoutHttp:
    """Disables the HTTP status server, which a dask scheduler or worker starts even with no
    dashboard."""

    def start_http_server(self, *_: object, **__: object) -> None:
        pass


class _LocalScheduler(_WithoutHttp, Scheduler):
    pass


class _LocalWorker(_WithoutHttp, Worker):
    pass


def _local_cluster(threads: int) -> SpecCluster:
    """Returns a dask cluster inside this process. It opens no port, because anyone who reached one
    could run code. Threads are enough, since each only waits for a process."""
    # With no network, dask warns that it cannot find this machine's address, which is not needed.
    warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)
    local = {"protocol": "inproc://", "dashboard": False}
    worker = {"nthreads": threads, "memory_limit": None}
    return SpecCluster(
        scheduler={"cls": _LocalScheduler, "options": local},
        workers={"local": {"cls": _LocalWorker, "options": local | worker}},
        silence_logs=logging.CRITICAL,
    )
