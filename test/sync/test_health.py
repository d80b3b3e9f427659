import numpy as np
import pytest

from carla_sync.sync.health import HealthMonitor

S = 10**9


def watch(camera_stamp_ns, seconds, expected_hz=None, camera_hz=10.0, silent_after_s=np.inf):
    """A LiDAR on the receiver's clock, and a camera whose stamp is a function of true time."""
    monitor = HealthMonitor()
    monitor.watch({"lidar": expected_hz, "camera": expected_hz}, "lidar")
    rng = np.random.default_rng(0)
    events = [(n * S // 10, "lidar") for n in range(1, seconds * 10)]
    events += [
        (int(n * S / camera_hz), "camera")
        for n in range(1, int(min(seconds, silent_after_s) * camera_hz))
    ]
    for time_ns, name in sorted(events):
        stamp_ns = camera_stamp_ns(time_ns) if name == "camera" else time_ns
        monitor.add(name, stamp_ns, time_ns + int(rng.uniform(5e6, 9e6)))
    found = monitor.check(seconds * S)
    assert found["lidar"].problems == []
    return found["camera"]


@pytest.mark.parametrize(("camera_hz", "warns"), [(10, 0), (9.6, 0), (9.4, 1), (10.6, 1)])
def test_a_rate_more_than_5_percent_off(camera_hz, warns):
    health = watch(int, 30, expected_hz=10, camera_hz=camera_hz)
    assert (health.rate_hz, len(health.problems)) == (pytest.approx(camera_hz), warns)


def test_silence():
    assert watch(int, 30, silent_after_s=26).problems == ["silent for 4 s"]


def test_an_offset_clock():
    (problem,) = watch(lambda t: t + 37 * S, 30).problems
    assert problem.startswith("clock is +37.0") or problem.startswith("clock is +36.99")


@pytest.mark.parametrize("ppm", [0, 40, -40])
def test_drift(ppm):
    health = watch(lambda t: t + t * ppm // 10**6, 900)
    assert health.drift_ppm == pytest.approx(ppm, abs=1)
    assert ["drifts" in problem for problem in health.problems] == [True] * bool(ppm)
