"""`inspect` and the watch behind it, on cameras that the simulator turned at a known time."""

import json
from dataclasses import replace

import pytest
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import Writer

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.drift import DriftWatch
from carla_sync.dataset.cameras.projection import Projector
from carla_sync.dataset.sources.opening import open_frames
from support import faults
from support.boards import calibrate
from support.drives import overlay
from support.foreign_bags import inspected, run
from support.recordings import P
from support.rigs import sensor

pytestmark = pytest.mark.slow

# One frame for each of the monitor's checks keeps the drives cheap.
SLOW = {"rate_hz": 2}
RGB = f"{P}/rgb/image"


def record(folder, seed, simulator=None, duration=8):
    sensors = faults.lidar(), faults.camera(**SLOW)
    scenario = {"duration": duration, "seed": seed, "traffic_density": 0.7, "walkers": 20}
    return faults.drive(folder / "bag", *sensors, simulator=simulator, **scenario)


def watched(bag):
    """What the monitor would say at each frame, by seconds into the recording."""
    with open_frames(bag) as frames:
        camera, watch = CameraFrames(frames, Projector(frames), "rgb"), DriftWatch()
        start_ns = frames.bag.topics["/tf"].receive_ns[0]
        for one in camera.observe(camera.indices).values():
            if one.exposure.after_sweep_s == 0:
                yield (one.exposure.sweep_ns - start_ns) / 1e9, watch.add(one)


def alarms(bag):
    return (at_s for at_s, check in watched(bag) if check.state == "misaligned")


def findings(bag):
    return [one for one in inspected(bag)["findings"] if one["code"] == "misaligned"]


@pytest.mark.parametrize(
    ("degrees", "verdict", "state"),
    [(0, "aligned", "aligned"), (0.5, "extrinsics", "misaligned"), (1, "extrinsics", "misaligned")],
)
def test_every_command_takes_one_name_and_gives_one_verdict(tmp_path, degrees, verdict, state):
    """In a copy with no sidecar, as another recorder would leave it."""
    ours = record(tmp_path, 23, faults.TurnedCamera(0, yaw=degrees), duration=4)
    bag, name = faults.restamped(ours, tmp_path / "copy", "rgb", 0), ("--camera", "rgb")
    (drawn,) = overlay(bag, tmp_path / "overlays", *name)["cameras"].values()
    mount = json.loads(run("inspect", bag, "--json", *name, code=None))["mounts"][RGB]
    start = calibrate("scene", bag, tmp_path / "out.yaml", *name)[0]["start"]
    *_, (_, live) = watched(ours)
    assert [drawn["verdict"], mount["verdict"], start["verdict"], live.verdict] == [verdict] * 4
    assert (mount["state"], live.state, start["improved"]) == (state, state, bool(degrees))
    assert drawn.get("turn_deg", [0, 0, 0]) == pytest.approx([0, -degrees, 0], abs=0.15)


@pytest.mark.parametrize(("posed_from_s", "severity"), [(0.7, "error"), (9, "warning")])
def test_a_few_frames_without_poses_do_not_excuse_a_turn(tmp_path, posed_from_s, severity):
    ours = record(tmp_path, 23, faults.TurnedCamera(0, yaw=1.5), duration=4)
    ours = faults.restamped(ours, tmp_path / "late", "rgb", 2)
    with AnyReader([ours]) as old, Writer(tmp_path / "copy", version=8) as new:
        copies = {
            c.id: new.add_connection(c.topic, c.msgtype, typestore=old.typestore)
            for c in old.connections
            if not c.msgtype.startswith(("vision_msgs", "nav_msgs"))
        }
        for found, time_ns, data in old.messages([c for c in old.connections if c.id in copies]):
            if found.topic != "/tf" or time_ns > old.start_time + posed_from_s * 1e9:
                new.write(copies[found.id], time_ns, data)
    assert [one["severity"] for one in findings(tmp_path / "copy")] == [severity]


def test_a_late_camera_is_told_from_a_turned_one(tmp_path):
    bag = faults.restamped(record(tmp_path, 23, duration=5), tmp_path / "copy", "rgb", 30)
    report = inspected(bag)
    (found,) = (one for one in report["findings"] if one["code"] == "misaligned")
    assert report["mounts"][RGB]["verdict"] == "timing"
    assert found["camera_late_ms"] == pytest.approx(30, abs=5)


@pytest.mark.parametrize(("axis", "degrees"), [("roll", 1), ("pitch", -1), ("yaw", 1), ("yaw", 6)])
def test_a_turn_is_flagged_with_its_time(tmp_path, axis, degrees):
    bag = record(tmp_path, 21, faults.TurnedCamera(4.2, **{axis: degrees}))
    assert 4.2 < next(alarms(bag)) < 4.2 + 5
    (found,) = findings(bag)
    assert (found["topic"], found["severity"]) == (RGB, "error")
    assert found["at_s"] == pytest.approx(4.2, abs=0.6)
    assert found["turn_deg"] == pytest.approx(abs(degrees), rel=0.3)


@pytest.mark.parametrize(("degrees", "state"), [(0, "aligned"), (1, "misaligned")])
def test_frames_with_few_edges_each_are_judged_together(tmp_path, degrees, state):
    """With CARLA's default drop-off, most sweeps show under 50 edges."""
    rays = {"channels": 32, "points_per_second": 300_000, "noise_stddev": 0.02}
    thin = sensor("lidar", rays | {"dropoff_general_rate": 0.45, "dropoff_zero_intensity": 0.4})
    sensors, turned = (thin, faults.camera(**SLOW)), faults.TurnedCamera(3.2, yaw=degrees)
    bag = faults.drive(tmp_path / "bag", *sensors, simulator=turned, duration=8, seed=71)
    assert inspected(bag)["mounts"][RGB]["state"] == state


def test_a_slow_camera_that_shares_each_image_among_sweeps(tmp_path):
    lidar = faults.lidar()
    lidar["attributes"] |= {"rotation_frequency": 20, "points_per_second": 576_000}
    sensors, turned = (lidar, faults.camera(**SLOW)), faults.TurnedCamera(3.2, yaw=1)
    scenario = {"duration": 6, "seed": 21, "sync": {"threshold_ms": 50}}
    (found,) = findings(faults.drive(tmp_path / "bag", *sensors, simulator=turned, **scenario))
    assert found["at_s"] == pytest.approx(3.2, abs=0.6)


def test_a_stretch_with_no_edges_does_not_put_a_turn_later(tmp_path):
    class Blinded(faults.TurnedCamera):
        def tick(self):
            tick = super().tick()
            if not 3.2 < self._ticks * self._step_s < 7.2:
                return tick
            scan = tick.measure("lidar")
            few = scan._replace(
                points=scan.points[:0], channel_counts=0 * scan.channel_counts, reflectivity=None
            )
            return replace(tick, measure=lambda n: few if n == "lidar" else tick.measure(n))

    (found,) = findings(record(tmp_path, 21, Blinded(2.2, yaw=1), duration=10))
    assert found["at_s"] == pytest.approx(2.2, abs=0.6)


def test_a_camera_that_was_never_right_is_flagged_from_the_start(tmp_path):
    (found,) = findings(record(tmp_path, 22, faults.TurnedCamera(0, pitch=1.5), duration=3))
    assert "from the start" in found["message"]


@pytest.mark.parametrize("seed", range(30, 40))
def test_a_clean_drive_raises_no_alarm(tmp_path, seed):
    bag = record(tmp_path, seed, duration=6)
    assert not list(alarms(bag))
    report = inspected(bag)
    assert report["findings"] == [] and report["mounts"][RGB]["state"] == "aligned"


def test_a_turn_beyond_the_search_is_not_called_good(tmp_path):
    """The frames before it agree."""
    report = inspected(record(tmp_path, 1, faults.TurnedCamera(3.2, yaw=20), duration=6))
    assert report["findings"] == [] and report["mounts"][RGB]["state"] == "unknown"


def test_a_lidar_too_sparse_to_check_is_said_in_every_form(tmp_path):
    sensors = sensor("lidar", {"channels": 2, "points_per_second": 2000}), faults.camera(**SLOW)
    bag = faults.drive(tmp_path / "bag", *sensors, sensor("semantic", **SLOW), duration=3)
    report, page = inspected(bag), tmp_path / "report.html"
    assert report["findings"] == [] and list(report["mounts"]) == [RGB]
    assert report["mounts"][RGB]["state"] == "unknown"
    for text in (run("inspect", bag, "--html", page), page.read_text(encoding="utf-8")):
        assert "1 of 1 camera mounts could not be checked" in text and "too sparse" in text
        assert "Nothing wrong" not in text


def test_each_camera_has_its_own_verdict_and_reason(tmp_path):
    """One camera's wrong clock must not hide another's turn."""
    sensors = faults.lidar(), faults.camera(**SLOW), sensor("rgb", id="late", **SLOW)
    turned = faults.TurnedCamera(0, pitch=1.5)
    bag = faults.drive(tmp_path / "bag", *sensors, simulator=turned, duration=3, seed=22)
    mounts = inspected(faults.restamped(bag, tmp_path / "a", "late", 37_000))["mounts"]
    assert mounts[RGB]["state"] == "misaligned"
    assert "cannot be synchronised" in mounts[f"{P}/late/image"]["reason"]
    for folder, topic, reason in (
        ("b", "/tf_static", "no transform links it"),
        ("c", f"{P}/rgb/camera_info", "no calibrated camera_info"),
        ("d", f"{P}/lidar", "no LiDAR"),
    ):
        mount = inspected(faults.restamped(bag, tmp_path / folder, "late", 0, [topic]))["mounts"]
        assert mount[RGB]["state"] == "unknown" and reason in mount[RGB]["reason"]


@pytest.mark.parametrize(("late_ms", "severity"), [(0, "error"), (1, "warning")])
def test_with_no_poses_motion_may_be_the_cause(tmp_path, late_ms, severity):
    bag = record(tmp_path, 22, faults.TurnedCamera(0, pitch=1.5), duration=3)
    (found,) = findings(faults.restamped(bag, tmp_path / "copy", "rgb", late_ms, ["/tf"]))
    assert found["severity"] == severity
    assert ("motion between" in found["message"]) == bool(late_ms)


def test_a_recording_that_follows_its_camera_is_checked(tmp_path):
    sensors, turned = (faults.lidar(), faults.camera(**SLOW)), faults.TurnedCamera(0, pitch=1.5)
    scenario = {"duration": 3, "seed": 22, "sync": {"reference": "rgb"}}
    assert findings(faults.drive(tmp_path / "bag", *sensors, simulator=turned, **scenario))
