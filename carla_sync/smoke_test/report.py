"""Records the smoke test's rig, and reports on it."""

import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from carla_sync import __version__
from carla_sync.api import Matching, open_dataset
from carla_sync.collect import collect
from carla_sync.files.config import Document
from carla_sync.messages import topics
from carla_sync.recording.sidecar import Sidecar
from carla_sync.results import SparseResult
from carla_sync.rig.loading import parse_rig
from carla_sync.rig.model import Rig
from carla_sync.simulation.planning import data_topic, plan_topics
from carla_sync.simulation.protocol import Simulator
from carla_sync.smoke_test import objects
from carla_sync.smoke_test.checks import CHANNELS, RAYS_PER_RING, SmokeCheck, check_frames, judged

# These maps are quick to load, and have pavements for the walkers.
_SMALL_MAPS = tuple(
    f"Town{number}{layered}"
    for number in ("02", "01", "10HD", "03", "05")
    for layered in ("", "_Opt")
)
_DEPTH = {"type": "sensor.camera.depth", "attributes": {"image_size_x": 320, "image_size_y": 240}}
_RAYS = {"channels": CHANNELS, "points_per_second": CHANNELS * RAYS_PER_RING * 10}
# The sensors are rotated and off-centre, so that a wrong sign on any axis shows.
_SENSORS = [
    {
        "id": "lidar",
        "type": "sensor.lidar.ray_cast",
        **{"y": 0.2, "z": 2.6, "yaw": -70, "pitch": 3, "roll": -2},
        "attributes": _RAYS | {"range": 60, "dropoff_general_rate": 0},
    },
    {"id": "depth_front", **_DEPTH, "x": 0.3, "z": 2.5},
    {"id": "depth_right", **_DEPTH, "y": 0.5, "z": 2.5, "yaw": 75, "pitch": -8, "roll": 6},
    {"id": "rgb", **_DEPTH, "type": "sensor.camera.rgb", "x": 0.3, "z": 2.5},
    {
        "id": objects.STREAM,
        "type": "sensor.lidar.ray_cast_semantic",
        "z": 2.6,
        "attributes": {"channels": 48, "points_per_second": 288_000, "range": 40, "upper_fov": 0},
    },
    {"id": "imu", "type": "sensor.other.imu", "yaw": 40, "pitch": 25, "roll": -30},
    {"id": "gnss", "type": "sensor.other.gnss"},
]


class SmokeReport(SparseResult):
    """Holds the smoke test's results. It is meant to be posted, so it names no host, user or
    path."""

    carla_sync: str
    python: str
    simulator: str
    carla_version: str | None = None
    carla_client_version: str | None = None
    map: str
    ego_vehicle: str | None = None
    simulated_s: float | None
    wall_s: float | None
    checks: list[SmokeCheck]

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if check.result == "FAILED"]


def smoke_rig(duration: object = None, **overrides: object) -> Rig:
    scenario = {"id": "smoke_test", "duration": 20, "traffic_density": 0.15, "walkers": 40}
    content = {"scenario": scenario, "sensors": _SENSORS}
    return parse_rig(Document(Path("The smoke test"), content), duration=duration, **overrides)


def on_another_map(rig: Rig, other_maps: Sequence[str]) -> Rig:
    """Returns a copy of the rig that loads a small map from `other_maps`, since some faults show
    only after a change of map."""
    chosen = next((name for name in _SMALL_MAPS if name in other_maps), None)
    return rig.model_copy(update={"scenario": rig.scenario.model_copy(update={"map": chosen})})


def run_smoke_test(
    rig: Rig,
    simulator: Simulator,
    folder: Path,
    *,
    stop: threading.Event | None = None,
    on_tick: Callable[[float], None] = lambda _elapsed_s: None,
) -> SmokeReport:
    sidecar = collect(rig, simulator, folder, stop=stop, on_tick=on_tick)
    checks = list(_counts(rig, sidecar))
    if sidecar.sync.frames:
        streams = [*map(data_topic, rig.sensors), topics.ODOMETRY]
        matching = Matching(reference=streams[0], topics=streams[1:])
        with open_dataset(folder, matching=matching) as dataset:
            frames = list(dataset)
            checks += [*check_frames(frames), *objects.check_objects(frames)]
    return SmokeReport(
        carla_sync=__version__,
        python=f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **sidecar.model_dump(include=set(SmokeReport.model_fields), exclude_none=True),
        simulated_s=sidecar.recording_duration_sec,
        wall_s=round(sidecar.wall_time_sec.total, 1) if sidecar.wall_time_sec else None,
        checks=checks,
    )


def _counts(rig: Rig, sidecar: Sidecar) -> Iterator[SmokeCheck]:
    yield judged("run", sidecar.status == "complete", sidecar.reason or "complete")
    if asked := rig.scenario.map:
        yield judged("map change", sidecar.map == asked, f"asked for {asked}, got {sidecar.map}")
    planned = {topic.name: topic.planned for topic in plan_topics(rig)}
    wrong = [
        f"{name} has {account.kept} of {planned[name]} {account.left_out}"
        for name, account in sidecar.topics.items()
        if name in planned and account.kept != planned[name]
    ]
    whole = f"{sum(planned.values())} messages on {len(planned)} topics, as planned"
    yield judged("counts", not wrong, "; ".join(wrong) or whole)
    sync, due = sidecar.sync, planned[sidecar.sync.reference]
    detail = f"{sync.frames} of {due} complete, largest gap {sync.max_gap_ms:g} ms"
    yield judged("frames", sync.frames == due and sync.max_gap_ms == 0, detail)
