"""Rate, offset, drift and jumps, on long streams and on live windows."""

from collections import deque

import numpy as np
import pytest

from carla_sync.sync import clocks
from carla_sync.sync.clocks import Timing
from carla_sync.sync.jumps import find_jumps
from support.foreign_bags import MS, S, steady


def noisy(rng, hz, seconds, ppm=0.0, clock_ns=0, delay_ms=10):
    true_ns = steady(hz, seconds)[0]
    errors_ns = (true_ns - true_ns[0]) * ppm / 1e6 + rng.normal(0, 2 * MS, len(true_ns))
    receive_ns = true_ns + rng.exponential(delay_ms * MS, len(true_ns)).astype(np.int64)
    order = np.argsort(receive_ns)
    return Timing((true_ns + clock_ns + errors_ns.astype(np.int64))[order], receive_ns[order])


@pytest.mark.parametrize("ppm", [2.3, -2.3])
def test_four_hours_of_slow_drift_are_measured_within_a_tenth(ppm):
    rng = np.random.default_rng(0)
    found = clocks.drift(noisy(rng, 30, 4 * 3600, ppm), noisy(rng, 10, 4 * 3600))
    assert found.is_significant and found.parts_per_billion == pytest.approx(ppm * 1000, rel=0.1)


def test_jitter_and_a_change_of_delay_are_neither_drift_nor_jump():
    rng = np.random.default_rng(1)
    for seconds in (3, 10, 60) * 30:
        stream = noisy(rng, 10, seconds, delay_ms=rng.choice([1, 30, 200]))
        stream.receive_ns[rng.integers(len(stream.receive_ns)) :] += rng.choice([0, 80 * MS])
        assert not clocks.drift(stream).is_significant
        assert find_jumps(stream) == []


def test_a_live_window_gives_integers():
    rng = np.random.default_rng(2)
    camera, lidar = noisy(rng, 30, 20, clock_ns=-37 * S), noisy(rng, 10, 20)
    window = Timing(*(deque(times.tolist(), maxlen=300) for times in camera))
    period_ns, offset_ns = clocks.period_ns(window.stamps_ns), clocks.offset_ns(window, lidar)
    assert period_ns == pytest.approx(S / 30, rel=0.005) and type(period_ns) is int
    assert offset_ns == pytest.approx(-37 * S, abs=5 * MS) and type(offset_ns) is int
    assert clocks.period_ns([5]) is clocks.drift(Timing([5], [6])) is None


def test_streams_on_simulated_time_agree_at_any_pace():
    camera_ns, lidar_ns = np.arange(0, 60 * S, 50 * MS), np.arange(40 * S, 60 * S, 100 * MS)
    camera, lidar = Timing(camera_ns, camera_ns * 7), Timing(lidar_ns, lidar_ns * 7)
    assert abs(clocks.offset_ns(camera, lidar)) < MS
