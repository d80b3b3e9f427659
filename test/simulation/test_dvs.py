"""The DVS camera on the built-in simulator."""

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.loading import load_rig
from support.foreign_bags import Unpacked
from support.recordings import cloud, image, stamp
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene


@pytest.mark.parametrize("interface", ["standard", "ros_bridge"])
def test_events_are_where_and_when_the_picture_changed(tmp_path, interface):
    """A car crosses the view from 0.1 s to 0.2 s, and nothing else moves."""
    crossing = car(7, lambda t: CarlaPose(10, 10 * np.clip(t, 0.1, 0.2), yaw=90))
    rig = make_rig(sensor("rgb"), sensor("dvs"), duration=0.3)
    rig = rig.model_copy(update={"interface": interface})
    bag = record(tmp_path / "run", rig, scene(crossing))
    ticks_ns = bag.stamps("rgb/image")
    for topic in ("events", "image", "camera_info"):
        assert bag.stamps(f"dvs/{topic}") == ticks_ns[2:4]
    greys = [m.data.reshape(90, 160, -1)[..., :3] @ (0.114, 0.587, 0.299) for m in bag["rgb/image"]]
    for number, message in enumerate(bag["dvs/events"], 2):
        assert [(f.name, f.offset, f.datatype) for f in message.fields] == [
            ("x", 0, 4), ("y", 2, 4), ("t", 4, 8), ("pol", 12, 1),
        ]  # fmt: skip
        events, change = cloud(message), np.log(greys[number] / greys[number - 1])
        assert ((change[events["y"], events["x"]] > 0) == events["pol"]).all()
        assert (
            np.diff(events["t"], prepend=ticks_ns[number - 1], append=stamp(message)) >= 0
        ).all()
        counts = np.zeros((90, 160))
        np.add.at(counts, (events["y"], events["x"]), 1)
        assert abs(counts - abs(change) / 0.3).max() < 1.1 and counts.max() > 2
        picture = image(bag.at("dvs/image", stamp(message)))
        assert np.array_equal(picture[..., 2] > 0, (counts > 0) & (change > 0))
        assert np.array_equal(picture[..., 0] > 0, (counts > 0) & (change < 0))
    bag.assert_accounted_for()
    assert load_rig(bag.folder / "metadata.json") == rig
    unpacked = Unpacked(bag.folder, tmp_path / "folder")
    assert unpacked.summary["frames"] == 6
    assert {unpacked.summary["streams"][name]["role"] for name in ("dvs", "dvs_events")} == {
        "events"
    }


def test_events_follow_the_clock_of_their_camera(tmp_path):
    crossing = car(7, lambda t: CarlaPose(10, 10 * np.clip(t, 0.1, 0.2), yaw=90))
    late = sensor("dvs") | {"id": "late", "clock": {"offset_ms": 300}}
    rig = make_rig(sensor("imu"), sensor("dvs"), late, duration=0.2)
    bag = record(tmp_path / "run", rig, scene(crossing))
    assert len(bag["dvs/events"]) == 2
    for true, skewed in zip(bag["dvs/events"], bag["late/events"], strict=True):
        assert stamp(skewed) - stamp(true) == 300_000_000
        assert np.array_equal(cloud(skewed)["t"], cloud(true)["t"] + 300_000_000)
