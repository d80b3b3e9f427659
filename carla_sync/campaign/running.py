"""A campaign from start to end. We pair runs with servers, and dask places them on workers."""

import queue
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distributed import Client, Event, Future, KilledWorker

from carla_sync.campaign.cluster import open_client
from carla_sync.campaign.folder import Listing
from carla_sync.campaign.model import Server
from carla_sync.campaign.plan import Plan
from carla_sync.campaign.roster import MAX_STRIKES, Roster
from carla_sync.campaign.tasks import Health, Outcome, attempt_run, check_server
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.config import Problem
from carla_sync.rig import values
from carla_sync.simulation.carla.settings import short_name

_POLL_S = 0.2
# The scenario keys that only a server can check.
_OFFERED = ("map", "vehicle")
_LOST = "The dask scheduler went away; start it again, and repeat the command to resume."

# Takes the number of finished runs, and a sentence on what just happened.
Report = Callable[[int, str], None]


def run_campaign(
    plan: Plan,
    folder: Path,
    *,
    scheduler: str | None,
    python: str | None,
    stop: threading.Event,
    report: Report,
) -> dict[str, Any]:
    """Records the runs that `folder` lacks, and returns the content of campaign.json."""
    listing = Listing(folder, plan)
    with ExitStack() as stack:
        # A new folder is made only once the servers have passed their check.
        if is_resumed := listing.is_on_disk():
            stack.enter_context(listing.held())
        if listing.unfinished():
            at_once = len(plan.file.servers) or plan.file.workers
            client = stack.enter_context(open_client(scheduler, at_once))
            campaign = _Campaign(client, plan, folder, listing, python, stop, report)
            campaign.check_servers()
            if not is_resumed:
                stack.enter_context(listing.held())
            campaign.record()
    return listing.content()


class _Campaign:
    def __init__(
        self,
        client: Client,
        plan: Plan,
        folder: Path,
        listing: Listing,
        python: str | None,
        stop: threading.Event,
        report: Report,
    ) -> None:
        self._client, self._plan, self._listing = client, plan, listing
        self._folder, self._python = folder.absolute(), python
        self._stop, self._report = stop, report
        self._runs = {run.name: run for run in plan.runs}
        self._servers = {str(server): server for server in plan.file.servers} or {
            f"worker {n + 1}": Server("", 0) for n in range(plan.file.workers)
        }
        self._offers: dict[str, dict[str, list[str]]] = {}
        self._running: dict[Future[Any], tuple[str, str]] = {}
        self._stop_runs = Event(f"carla-sync-{uuid.uuid4()}", client)
        self._ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    def check_servers(self) -> None:
        """Sets aside those that do not answer, and refuses what none of the others has."""
        if not self._client.nthreads():
            self._say("The scheduler has no worker yet; waiting for one.")
        if not self._plan.file.servers:
            return
        timeout_s = self._plan.setting(self._plan.runs[0], "timeout_s")
        asked = {
            self._submit(check_server, *server, timeout_s): name
            for name, server in self._servers.items()
        }
        for _ in asked:
            if (future := self._next_ended()) is None:
                raise CarlaSyncError("The campaign was stopped before its first run.")
            health = _result(future, Health("The dask workers that asked it died."))
            if health.problem:
                self._set_aside(asked[future], health.problem)
            else:
                self._offers[asked[future]] = health.offers
        if not self._offers:
            problem = next(iter(self._listing.set_aside.values()))
            raise CarlaSyncError(f"None of the servers can be used. {problem}")
        for name in self._listing.unfinished():
            if not any(self._suits(name, server) for server in self._offers):
                raise BadInputError(self._not_offered(name))

    def record(self) -> None:
        listing = self._listing
        # A run that has crashed servers before must not keep the others from their turn.
        names = sorted(listing.unfinished(), key=lambda name: len(listing.runs[name]["failures"]))
        usable = [server for server in self._servers if server not in listing.set_aside]
        roster = Roster(names, usable, self._suits)
        self._say(f"{len(names):,} to record, up to {len(usable)} at a time.")
        try:
            while not self._stop.is_set():
                for name, server in roster.assign():
                    job = self._job(name, server)
                    self._running[self._submit(attempt_run, job, self._stop_runs)] = name, server
                if not self._running:
                    return
                if future := self._next_ended():
                    outcome = _result(future, Outcome(None, "The dask workers that ran it died."))
                    self._note(roster, *self._running.pop(future), outcome)
        finally:
            if self._running and self._client.status == "running":
                self._end_runs_under_way()

    def _end_runs_under_way(self) -> None:
        """Waits only for those that have begun: the others may be queued behind anyone's work."""
        ours = {future.key for future in self._running}
        try:
            self._stop_runs.set()
            self._say("Stopping; each run closes its bag and restores its server.")
            while any(ours & begun.keys() for begun in self._client.call_stack().values()):
                time.sleep(_POLL_S)
        except (CancelledError, OSError):
            raise CarlaSyncError(_LOST) from None
        self._listing.load()

    def _note(self, roster: Roster, name: str, server: str, outcome: Outcome) -> None:
        problems = {server: outcome.server_problem} if outcome.server_problem else {}
        if outcome.figures:
            self._listing.finish(name, outcome.figures)
            self._say(f"{name} is complete, from {outcome.figures['server']}.")
            problem = f"It failed {MAX_STRIKES} runs in a row that others finished; check its log."
            problems = dict.fromkeys(roster.succeeded(name, server), problem)
        else:
            self._listing.fail(
                name, {"server": server, "reason": outcome.reason, "log": outcome.log}
            )
            self._say(f"{name} failed on {server}: {outcome.reason}")
            roster.failed(name, server)
        for useless, problem in problems.items():
            roster.set_aside(useless)
            self._set_aside(useless, problem)

    def _say(self, news: str) -> None:
        self._report(len(self._runs) - len(self._listing.unfinished()), news)

    def _set_aside(self, server: str, problem: str) -> None:
        self._listing.set_aside[server] = problem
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
        hint = values.suggestion(wanted, sorted(known))
        message = f"no server that answers has the {key} {values.shown(wanted)}; {hint}"
        section = "matrix" if key in file.matrix else "scenario" if key in file.scenario else ""
        return self._plan.document.describe(
            Problem((section, key) if section else ("rig",), message)
        )

    def _job(self, name: str, server: str) -> dict[str, Any]:
        return {
            "folder": str(self._folder),
            "name": name,
            "rig": self._plan.rig(self._runs[name]).model_dump(mode="json"),
            "simulator": self._plan.file.simulator,
            "server": server,
            **self._servers[server]._asdict(),
        }

    def _submit(self, task: Callable[..., object], *arguments: object) -> "Future[Any]":
        if self._client.status != "running":
            raise CarlaSyncError(_LOST)
        future = self._client.submit(task, self._python, *arguments, pure=False)
        future.add_done_callback(self._ended.put)
        return future

    def _next_ended(self) -> "Future[Any] | None":
        """None once we are told to stop."""
        while not self._stop.is_set():
            try:
                return self._ended.get(timeout=_POLL_S)
            except queue.Empty:
                if self._client.status != "running":
                    raise CarlaSyncError(_LOST) from None
        return None


def _result(future: "Future[Any]", if_workers_died: Any) -> Any:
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
