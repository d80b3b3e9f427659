"""`inspect` and the watch behind it, on cameras that the simulator turned at a known time."""

import pytest

from carla_sync.datasets.projection import Projector
from carla_sync.datasets.source import open_frames
from carla_sync.quality import watch
from support import faults
from support.foreign_bags import inspected
from support.recordings import P

# One frame for each of the monitor's checks keeps the drives cheap.
SLOW = {"rate_hz": 2}


def record(folder, seed, simulator=None, duration=8):
    sensors = faults.lidar(), faults.camera(**SLOW)
    scenario = {"duration": duration, "seed": seed, "traffic_density": 0.7, "walkers": 20}
    return faults.drive(folder / "bag", *sensors, simulator=simulator, **scenario)


def alarms(bag):
    """Seconds into the recording, and the health then."""
    with open_frames(bag) as frames:
        projector, watcher = Projector(frames), watch.Watch()
        start_ns = frames.bag.topics["/tf"].receive_ns[0]
        for frame in frames:
            if frame.captures["rgb"].stamp_ns == frame.captures["lidar"].stamp_ns:
                sweep, (lens, pose, _) = projector.sweep(frame), projector.view(frame, "rgb")
                found = watch.check(sweep.time_ns, sweep, projector.image(frame, "rgb"), lens, pose)
                if found and watcher.add(found).state == watch.MISALIGNED:
                    yield (sweep.time_ns - start_ns) / 1e9


def findings(bag):
    return [one for one in inspected(bag)["findings"] if one["code"] == "misaligned"]


@pytest.mark.parametrize(("axis", "degrees"), [("roll", 1), ("pitch", -1), ("yaw", 1), ("yaw", 6)])
def test_a_knock_is_flagged_with_its_time(tmp_path, axis, degrees):
    bag = record(tmp_path, 21, faults.Knocked(4.2, **{axis: degrees}))
    assert 4.2 < next(alarms(bag)) < 4.2 + 5
    (found,) = findings(bag)
    assert (found["topic"], found["severity"]) == (f"{P}/rgb/image", "error")
    assert found["at_s"] == pytest.approx(4.2, abs=0.6)
    assert found["turn_deg"] == pytest.approx(abs(degrees), rel=0.3)


def test_a_camera_that_was_never_right_is_flagged_from_the_start(tmp_path):
    (found,) = findings(record(tmp_path, 22, faults.Knocked(0, pitch=1.5), duration=3))
    assert "from the start" in found["message"]


@pytest.mark.parametrize("seed", range(30, 40))
def test_a_clean_drive_raises_no_alarm(tmp_path, seed):
    bag = record(tmp_path, seed, duration=6)
    assert not list(alarms(bag))
    assert not findings(bag)
