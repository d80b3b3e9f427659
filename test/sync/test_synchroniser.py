import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carla_sync.sync.statistics import Gaps
from carla_sync.sync.synchroniser import Limits, Synchroniser

MS = 1_000_000


def run(synchroniser, arrivals, flush=True):
    frames = [frame for stream, stamp in arrivals for frame in synchroniser.add(stream, stamp)]
    frames += synchroniser.flush() if flush else []
    return [(f.reference_stamp_ns, f.complete, dict(f.stamps_ns)) for f in frames]


def brute_force(streams, reference, threshold, optional=()):
    frames = []
    for stamp in streams[reference]:
        matches = {}
        for name, stamps in streams.items():
            near = sorted((abs(s - stamp), s) for s in stamps if abs(s - stamp) <= threshold)
            if near and name != reference:
                matches[name] = near[0][1]
        needed = streams.keys() - {reference, *optional}
        frames.append((stamp, needed <= matches.keys(), matches))
    return frames


def in_time_order(streams, delays_ms=None):
    arrivals = [(name, stamp) for name, stamps in streams.items() for stamp in stamps]
    return sorted(arrivals, key=lambda a: a[1] + (delays_ms or {}).get(a[0], 0) * MS)


def every(period_ms, start_ms, stop_ms):
    return list(range(start_ms * MS, stop_ms * MS, period_ms * MS))


# A coarse grid makes ties, repeats and gaps of exactly the threshold common.
stamp_lists = st.lists(st.integers(0, 150).map(lambda n: n * 10 * MS), max_size=25).map(sorted)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(stamp_lists, min_size=1, max_size=4), st.integers(0, 40), st.data())
def test_equals_brute_force_for_any_interleaving(lists, threshold, data):
    streams = {str(index): stamps for index, stamps in enumerate(lists)}
    reference = data.draw(st.sampled_from(sorted(streams)))
    optional = data.draw(st.sets(st.sampled_from(sorted(streams))))
    order = data.draw(st.permutations([name for name in streams for _ in streams[name]]))
    sources = {name: iter(stamps) for name, stamps in streams.items()}
    synchroniser = Synchroniser(list(streams), reference, threshold * 10 * MS, optional=optional)
    found = run(synchroniser, [(name, next(sources[name])) for name in order])
    assert found == brute_force(streams, reference, threshold * 10 * MS, optional)


def test_a_frame_comes_as_soon_as_nothing_closer_can():
    synchroniser = Synchroniser(["lidar", "camera"], "lidar", 50 * MS)
    assert run(synchroniser, [("camera", 70 * MS), ("lidar", 100 * MS)], flush=False) == []
    assert run(synchroniser, [("camera", 103 * MS)], flush=False) == [
        (100 * MS, True, {"camera": 103 * MS})
    ]


def test_the_threshold_is_inclusive_and_the_earlier_wins_a_tie():
    arrivals = [("camera", 50), ("camera", 150), ("lidar", 100), ("lidar", 201)]
    frames = run(Synchroniser(["lidar", "camera"], "lidar", 50), arrivals)
    assert frames == [(100, True, {"camera": 50}), (201, False, {})]


@pytest.mark.parametrize("late", ["camera", "lidar", "imu"])
@pytest.mark.parametrize(("reference", "threshold_ms"), [("lidar", 50), ("imu", 5)])
def test_a_fast_imu_and_a_stream_300_ms_late_still_match(late, reference, threshold_ms):
    streams = {"lidar": every(100, 0, 9000), "camera": every(33, 7, 9000), "imu": every(5, 1, 9000)}
    synchroniser = Synchroniser(list(streams), reference, threshold_ms * MS)
    found = run(synchroniser, in_time_order(streams, {late: 300}))
    assert found == brute_force(streams, reference, threshold_ms * MS)


def test_a_stalled_stream_delays_frames_only_by_the_wait_and_loses_none():
    streams = {
        "lidar": every(100, 0, 60_000),
        "imu": every(5, 0, 60_000),
        "camera": every(100, 0, 1000) + every(100, 50_000, 60_000),
    }
    synchroniser = Synchroniser(list(streams), "lidar", 50 * MS, optional=["camera"])
    arrivals = in_time_order(streams)
    half = len(arrivals) // 2
    early = run(synchroniser, arrivals[:half], flush=False)
    assert early[-1][0] >= arrivals[half][1] - 2200 * MS
    rest = run(synchroniser, arrivals[half:])
    assert early + rest == brute_force(streams, "lidar", 50 * MS, ["camera"])


def test_a_stalled_reference_evicts_and_counts_and_never_takes_the_second_nearest():
    limits = Limits(max_bytes=3_500_000)
    synchroniser = Synchroniser(["lidar", "camera"], "lidar", 50 * MS, limits=limits)
    for stamp in every(20, 0, 200):
        synchroniser.add("camera", stamp, size_bytes=1_000_000)
    assert synchroniser.counts()["camera"]["evicted"] == 7
    frames = run(synchroniser, [("lidar", 121 * MS), ("lidar", 139 * MS)])
    assert frames == [(121 * MS, False, {}), (139 * MS, True, {"camera": 140 * MS})]


def test_constant_stamps_cannot_fill_memory():
    synchroniser = Synchroniser(["a", "b"], "a", 0, limits=Limits(max_bytes=10_000))
    assert len(run(synchroniser, [("a", 0)] * 1000, flush=False)) > 950


@pytest.mark.parametrize("lag", [0, 4, -4])
def test_a_looping_bag_matches_anew_and_never_across_the_jump(lag):
    first = {"lidar": every(100, 0, 3000), "camera": every(100, 20, 3000)}
    second = {"lidar": every(100, 0, 3000), "camera": every(100, 30, 3000)}
    arrivals = sorted(
        (index + (lag if name == "camera" else 0), name, stamp)
        for name in first
        for index, stamp in enumerate(first[name] + second[name])
    )
    frames = run(Synchroniser(list(first), "lidar", 50 * MS), [a[1:] for a in arrivals])
    assert frames == brute_force(first, "lidar", 50 * MS) + brute_force(second, "lidar", 50 * MS)


@pytest.mark.parametrize("stray_ms", [0, 10**9])
@pytest.mark.parametrize("stream", ["lidar", "camera"])
def test_one_stray_stamp_is_no_jump(stream, stray_ms):
    streams = {"lidar": every(100, 5000, 9000), "camera": every(100, 4990, 9000)}
    arrivals = in_time_order(streams)
    arrivals.insert(21, (stream, stray_ms * MS))
    synchroniser = Synchroniser(list(streams), "lidar", 50 * MS)
    complete = [frame for frame in run(synchroniser, arrivals) if frame[1]]
    assert complete == brute_force(streams, "lidar", 50 * MS)
    assert synchroniser.counts()[stream]["jumps"] == 0


def test_a_stream_that_was_silent_through_a_jump_matches_again():
    before = {"lidar": every(100, 0, 5000), "camera": every(100, 0, 500)}
    after = {"lidar": every(100, 0, 9000), "camera": every(100, 1000, 9000)}
    frames = run(
        Synchroniser(list(before), "lidar", 50 * MS), in_time_order(before) + in_time_order(after)
    )
    assert len(frames) == 140
    assert frames[-60:] == brute_force(after, "lidar", 50 * MS)[-60:]


def test_gap_statistics():
    assert Gaps.of([n * MS for n in (*range(100), 1000)]).document() == pytest.approx(
        {"min_ms": 0, "mean_ms": 5950 / 101, "median_ms": 50, "p99_ms": 99, "max_ms": 1000}
    )


@pytest.mark.parametrize("late", ["lidar", "camera", "gnss"])
def test_with_a_known_lag_a_slow_stream_is_not_waited_for(late):
    streams = {
        "lidar": every(100, 0, 9000),
        "camera": every(70, 0, 9000),
        "gnss": every(4000, 49, 9000),
    }
    limits = Limits(queue_size=1000, max_lag_ns=300 * MS)
    synchroniser = Synchroniser(list(streams), "lidar", 50 * MS, limits=limits)
    arrivals = in_time_order(streams, {late: 300})
    early = run(synchroniser, arrivals[:75], flush=False)
    assert early[-1][0] >= arrivals[74][1] - 700 * MS
    assert early + run(synchroniser, arrivals[75:]) == brute_force(streams, "lidar", 50 * MS)
