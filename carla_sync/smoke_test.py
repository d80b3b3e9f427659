"""A short recording, checked against what must hold on any server."""

import math
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from carla_sync import __version__
from carla_sync.api import Frame, Matching, open_dataset
from carla_sync.bags.sidecar import Sidecar
from carla_sync.collect import collect
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages import topics
from carla_sync.rig.documents import Document
from carla_sync.rig.loading import parse_rig
from carla_sync.rig.model import Rig
from carla_sync.simulation.planning import data_topic, plan_topics
from carla_sync.simulation.protocol import EARTH_RADIUS_M, Simulator

PASSED, FAILED, UNTESTED = "passed", "FAILED", "untested"

_DEPTH = {"type": "sensor.camera.depth", "attributes": {"image_size_x": 320, "image_size_y": 240}}
# Turned and off-centre, so that a wrong sign on any axis shows.
_SENSORS = [
    {
        "id": "lidar",
        "type": "sensor.lidar.ray_cast",
        **{"y": 0.2, "z": 2.6, "yaw": -70, "pitch": 3, "roll": -2},
        "attributes": {"channels": 32, "range": 60, "points_per_second": 128_000},
    },
    {"id": "depth_front", **_DEPTH, "x": 0.3, "z": 2.5},
    {"id": "depth_right", **_DEPTH, "y": 0.5, "z": 2.5, "yaw": 75, "pitch": -8, "roll": 6},
    {"id": "rgb", **_DEPTH, "type": "sensor.camera.rgb", "x": 0.3, "z": 2.5},
    {"id": "imu", "type": "sensor.other.imu", "yaw": 40, "pitch": 25, "roll": -30},
    {"id": "gnss", "type": "sensor.other.gnss"},
]
_FACTS = ("simulator", "carla_version", "carla_client_version", "map", "ego_vehicle")
# Nearer points may lie on the vehicle, and a pixel further off spans too much road.
_NEAR_M, _FAR_M = 4.0, 40.0
_LEAST_POINTS = 200
_LEAST_DRIVE_M = 1.0


class Check(NamedTuple):
    name: str
    result: str
    detail: str


def smoke_rig(duration: object = None) -> Rig:
    scenario = {"id": "smoke_test", "duration": 8, "traffic_density": 0.05, "walkers": 3}
    content = {"scenario": scenario, "sensors": _SENSORS}
    return parse_rig(Document(Path("The smoke test"), content), duration=duration)


def smoke_test(
    rig: Rig,
    simulator: Simulator,
    folder: Path,
    *,
    stop: threading.Event | None = None,
    on_tick: Callable[[float], None] = lambda _elapsed_s: None,
) -> dict[str, Any]:
    """Records `smoke_rig` into `folder`. The report names no host, user or path of its own."""
    sidecar = collect(rig, simulator, folder, stop=stop, on_tick=on_tick)
    checks = list(_counts(rig, sidecar))
    if sidecar["sync"]["frames"]:
        streams = [*map(data_topic, rig.sensors), topics.ODOMETRY]
        matching = Matching(reference=streams[0], topics=streams[1:])
        with open_dataset(folder, matching=matching) as dataset:
            frames = list(dataset)
            checks += [_road(frames), _gravity(frames), _forward(frames), _turning(frames)]
            checks += [_north(frames), _depth(frames, "depth_front"), _depth(frames, "depth_right")]
    return {
        "carla_sync": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{key: sidecar[key] for key in _FACTS if sidecar.get(key)},
        "simulated_s": sidecar["recording_duration_sec"],
        "wall_s": round(sum(sidecar["wall_time_sec"].values()), 1),
        "checks": [check._asdict() for check in checks],
    }


def _judged(name: str, holds: object, detail: str) -> Check:
    return Check(name, PASSED if holds else FAILED, detail)


def _counts(rig: Rig, sidecar: Sidecar) -> Iterator[Check]:
    yield _judged("run", sidecar["status"] == "complete", sidecar["reason"] or "complete")
    planned = {topic.name: topic.planned for topic in plan_topics(rig)}
    wrong = [
        f"{name} has {entry['written']} of {planned[name]} {entry['left_out']}"
        for name, entry in sidecar["topics"].items()
        if name in planned and entry["written"] != planned[name]
    ]
    whole = f"{sum(planned.values())} messages on {len(planned)} topics, as planned"
    yield _judged("counts", not wrong, "; ".join(wrong) or whole)
    sync = sidecar["sync"]
    gap_ms = max(stream.get("max_ms") or 0 for stream in sync["streams"].values())
    frames, due = sync["frames"], planned[sync["reference"]]
    detail = f"{frames} of {due} complete, largest gap {gap_ms:g} ms"
    yield _judged("frames", frames == due and gap_ms == 0, detail)


def _pose(frame: Frame, stream: str | None = None) -> Array:
    pose = frame.pose(stream)
    assert pose is not None  # a recording has a pose for every tick
    return pose


def _in_vehicle(frame: Frame) -> Array:
    return transform_points(inverse(_pose(frame)) @ _pose(frame, "lidar"), frame.sweep.xyz)


def _values(frame: Frame, stream: str, pattern: str) -> Array:
    sample = frame.sample(stream)
    return np.array([sample[pattern.format(axis)] for axis in "xyz"])


def _imu_in_world(frames: Sequence[Frame], pattern: str) -> Array:
    return np.array([_pose(f, "imu")[:3, :3] @ _values(f, "imu", pattern) for f in frames])


def _road(frames: Sequence[Frame]) -> Check:
    name, points = "axes: LiDAR z is up", np.concatenate([_in_vehicle(f) for f in frames[::5]])
    reach_m = np.linalg.norm(points[:, :2], axis=1)
    heights_m = points[(reach_m > _NEAR_M) & (reach_m < 10), 2]
    if len(heights_m) < _LEAST_POINTS:
        return Check(name, FAILED, f"only {len(heights_m)} points lie near the vehicle")
    road_m = np.percentile(heights_m, 25)
    return _judged(name, abs(road_m) < 0.3, f"the road is at {road_m:+.2f} m (limit 0.3)")


def _gravity(frames: Sequence[Frame]) -> Check:
    x, y, z = np.median(_imu_in_world(frames, "accel_{}_m_s2"), axis=0)
    # Pulling away adds a few m/s² along the road.
    holds = abs(z - 9.81) < 0.5 and math.hypot(x, y) < 5
    return _judged("axes: IMU z is up", holds, f"{x:+.2f}, {y:+.2f}, {z:+.2f} m/s² in the map")


def _steps(frames: Sequence[Frame]) -> Array:
    """Each pose of the vehicle as seen from the one before."""
    poses = np.array([_pose(frame) for frame in frames])
    return np.linalg.inv(poses[:-1]) @ poses[1:]


def _forward(frames: Sequence[Frame]) -> Check:
    name = "axes: x is forward"
    ahead_m, left_m = _steps(frames)[:, :2, 3].sum(axis=0)
    if math.hypot(ahead_m, left_m) < _LEAST_DRIVE_M:
        return Check(name, UNTESTED, "the vehicle stood still")
    detail = f"it drove {ahead_m:.1f} m ahead and {left_m:.1f} m to the left"
    return _judged(name, abs(left_m) < 0.5 * ahead_m, detail)


def _turning(frames: Sequence[Frame]) -> Check:
    name, steps = "axes: gyroscope", _steps(frames)
    turns_deg = np.degrees(np.arctan2(steps[:, 1, 0], steps[:, 0, 0]))
    if (total_deg := abs(turns_deg).sum()) < 5:
        return Check(name, UNTESTED, "the vehicle did not turn")
    rates_deg_s = np.degrees(_imu_in_world(frames, "gyro_{}_rad_s")[:, 2])
    periods_s = np.diff([frame.stamps_ns["imu"] or 0 for frame in frames]) / 1e9
    error_deg = abs((rates_deg_s[:-1] + rates_deg_s[1:]) / 2 * periods_s - turns_deg).sum()
    detail = f"{error_deg:.1f} degrees from the poses, in {total_deg:.1f} of turning"
    return _judged(name, error_deg < 0.3 * total_deg, detail)


def _north(frames: Sequence[Frame]) -> Check:
    name, ends = "axes: GNSS", (frames[0], frames[-1])
    moved_m = _pose(ends[1])[:2, 3] - _pose(ends[0])[:2, 3]
    if np.linalg.norm(moved_m) < _LEAST_DRIVE_M:
        return Check(name, UNTESTED, "the vehicle stood still")
    fixes = [frame.sample("gnss") for frame in ends]
    first, last = np.radians([[fix["longitude_deg"], fix["latitude_deg"]] for fix in fixes])
    fixed_m = (last - first) * EARTH_RADIUS_M * np.array([math.cos(first[1]), 1])
    holds = np.linalg.norm(fixed_m - moved_m) < 0.05 * np.linalg.norm(moved_m)
    detail = "{:+.2f} m east and {:+.2f} m north, for {:+.2f} in x and {:+.2f} in y"
    return _judged(name, holds, detail.format(*fixed_m, *moved_m))


def _depth(frames: Sequence[Frame], camera: str) -> Check:
    """A flat road looks the same from a mirrored LiDAR, so what stands on it is judged apart."""
    name, found = f"LiDAR against {camera}", []
    for frame in frames:
        pixels, depth_m, indices = frame.project(camera)
        image = frame.image(camera)
        u, v = np.clip(pixels.round().astype(int), 0, np.array(image.shape[1::-1]) - 1).T
        height_m = _in_vehicle(frame)[np.searchsorted(frame.sweep.indices, indices), 2]
        rows = np.column_stack([abs(image[v, u] - depth_m), depth_m, height_m])
        found.append(rows[(depth_m > _NEAR_M) & (depth_m < _FAR_M)])
    error_m, depth_m, height_m = np.concatenate(found).T
    if len(error_m) < _LEAST_POINTS:
        return Check(name, FAILED, f"only {len(error_m)} points are in view")
    shares = error_m / depth_m
    medians = {"all": np.median(shares)}
    if (raised := height_m > 0.5).sum() >= _LEAST_POINTS:
        medians["above the road"] = np.median(shares[raised])
    parts = ", ".join(f"{label} {share:.2%}" for label, share in medians.items())
    detail = (
        f"median {np.median(error_m) * 1000:.0f} mm in {len(error_m):,} points; of depth: {parts}"
    )
    return _judged(name, all(share < 0.03 for share in medians.values()), f"{detail} (limit 3%)")
