"""Performs the two jobs that need a simulator's client: querying a server, and recording a run."""

import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter

from carla_sync.errors import CarlaSyncError
from carla_sync.files.config import Document
from carla_sync.files.output import hold, replace_text
from carla_sync.recording.manifest import ATTEMPTS, RUN_FILE, RunSummary
from carla_sync.results import Result
from carla_sync.rig.loading import parse_rig


class ProbeJob(Result):
    """Describes a request to list a CARLA server's maps and vehicles."""

    host: str
    port: int
    timeout_s: float


class RecordJob(Result):
    """Describes a request to record one run on one server."""

    folder: Path
    name: str
    rig: dict[str, Any]
    simulator: str
    server: str
    host: str
    port: int
    # The name of this attempt, which the dask worker gives it as it begins.
    attempt: str = ""

    def attempt_folder(self) -> Path:
        return self.folder / ATTEMPTS / self.name / self.attempt


class Reply(Result):
    """Holds the result that a job's process sends back."""

    # Empty if the job was done.
    error: str = ""
    # A probe lists the server's values for the scenario keys `map` and `vehicle` here.
    offers: dict[str, list[str]] = {}


def perform(job_json: str, stop: threading.Event) -> Reply:
    """Runs the job that the JSON describes, and returns its result or its error."""
    job: ProbeJob | RecordJob = TypeAdapter(ProbeJob | RecordJob).validate_json(job_json)
    try:
        if isinstance(job, ProbeJob):
            return Reply(offers=_probe(job))
        try:
            _record(job, stop)
        except OSError as error:
            return Reply(error=f"Cannot write to {job.folder} ({error.strerror}); check its disk.")
    except CarlaSyncError as error:
        # Its options are those of a single run, which a campaign does not have.
        return Reply(error=error.sentence)
    return Reply()


def _probe(job: ProbeJob) -> dict[str, list[str]]:
    from carla_sync.simulation.carla.connection import connect
    from carla_sync.simulation.carla.settings import short_name

    try:
        client = connect(job.host, job.port).client
        client.set_timeout(job.timeout_s)
        maps = [short_name(path) for path in client.get_available_maps()]
        vehicles = client.get_world().get_blueprint_library().filter("vehicle.*")
        return {"map": maps, "vehicle": [blueprint.id for blueprint in vehicles]}
    except RuntimeError:
        raise CarlaSyncError(
            f"The CARLA server at {job.host}:{job.port} has stopped answering; restart it."
        ) from None


def _record(job: RecordJob, stop: threading.Event) -> None:
    from carla_sync.collect import collect
    from carla_sync.simulation.backends import make_simulator

    attempt, finished = job.attempt_folder(), job.folder / job.name
    with ExitStack() as held:
        # A killed campaign's process may still be using this server, or finishing this run.
        for name in (job.server, job.name):
            _wait_for(job.folder / ATTEMPTS / ".locks" / quote(name), held, stop)
        if finished.exists():
            return
        rig = parse_rig(Document(Path(job.name), job.rig))
        simulator = make_simulator(job.simulator, job.host, job.port, stop)
        sidecar = collect(rig, simulator, attempt, stop=stop)
        if sidecar.status != "complete":
            raise CarlaSyncError(sidecar.reason or sidecar.status)
        figures = RunSummary(
            server=job.server,
            frames=sidecar.sync.frames,
            incomplete_frames=sidecar.sync.incomplete_frames,
            max_gap_ms=sidecar.sync.max_gap_ms,
            classes=_objects_by_class(attempt, rig.scenario.ego),
        )
        replace_text(attempt / RUN_FILE, figures.json_text())
        attempt.rename(finished)


def _wait_for(lock: Path, held: ExitStack, stop: threading.Event) -> None:
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.touch()
    while not stop.is_set():
        try:
            return held.enter_context(hold(lock))
        except BlockingIOError:
            stop.wait(0.2)
    raise CarlaSyncError("The run was stopped before it began.")


def _objects_by_class(recording: Path, ego: str) -> dict[str, int]:
    """Counts the distinct objects of each class that have a ground-truth box in a recording."""
    from carla_sync.bags.bag import Bag
    from carla_sync.messages.boxes import decode_boxes_3d
    from carla_sync.messages.topics import Ego

    topic = Ego(ego).objects
    with Bag(recording) as bag:
        messages = bag.messages(topic) if topic in bag.topics else ()
        classes = {box.id: box.class_name for found in messages for box in decode_boxes_3d(found)}
    return dict(sorted(Counter(classes.values()).items()))
