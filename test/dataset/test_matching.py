"""Unpack's pairs against brute force, and what it does about bad clocks."""

import re
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carla_sync.sync.synchroniser import NO_MATCH, match
from support.data import public_data
from support.foreign_bags import (
    CAMERA,
    FORMATS,
    LIDAR,
    MS,
    T0,
    S,
    Unpacked,
    brute_force,
    drive,
    messages,
    ring,
    run,
    steady,
    write_bag,
)

# Steps of 25 ms make ties and repeats; the long ones outlast the synchroniser's buffers.
STAMPS = st.lists(st.sampled_from([0, 1, 1, 2, 3, 4, 9, 400]), max_size=60).flatmap(
    lambda steps: st.permutations((np.cumsum(steps, dtype=int) * 25 * MS).tolist())
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(STAMPS, STAMPS, STAMPS, st.sampled_from([0, 25 * MS, 50 * MS, 20 * S]))
def test_offline_matching_equals_brute_force(reference, first, second, threshold_ns):
    streams = {"r": reference, "a": first, "b": second}
    chosen = match({k: np.array(v, np.int64) for k, v in streams.items()}, "r", threshold_ns)
    for name in "ab":
        pairs = zip(chosen["r"], chosen[name], strict=True)
        found = [(reference[r], streams[name][i]) for r, i in pairs if i != NO_MATCH]
        assert found == (
            brute_force(reference, streams[name], threshold_ns) if streams[name] else []
        )


def rough(rng, hz, worst_delay_ms):
    stamps_ns = steady(hz, 12)[0] + rng.integers(-8 * MS, 8 * MS, 12 * hz)
    kept = (rng.random(len(stamps_ns)) > 0.1) & (abs(stamps_ns - T0 - hz * S // 4) > S // 2)
    return stamps_ns[kept], stamps_ns[kept] + rng.integers(0, worst_delay_ms * MS, kept.sum())


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("worst_delay_ms", [150, 900])
@pytest.mark.parametrize(("reference", "other"), [(LIDAR, CAMERA), (CAMERA, LIDAR)])
def test_jittered_reordered_streams_with_drop_outs(
    tmp_path, storage, worst_delay_ms, reference, other
):
    rng = np.random.default_rng(worst_delay_ms)
    streams = {LIDAR: rough(rng, 10, worst_delay_ms), CAMERA: rough(rng, 25, worst_delay_ms)}
    bag = write_bag(tmp_path, drive(streams, storage), storage)
    found = Unpacked(bag, tmp_path / "out", "--reference", reference, "--threshold-ms", 30)
    assert found.pairs(other) == brute_force(streams[reference][0], streams[other][0], 30 * MS)


@pytest.mark.parametrize("storage", FORMATS)
def test_stored_order_does_not_matter_and_each_file_is_its_own_message(tmp_path, storage):
    built, records = messages(storage), []
    for i, stamp_ns in enumerate(steady(10, 6)[0]):
        points = ring(4)
        points["intensity"] = i
        records.append((LIDAR, stamp_ns, built.cloud(stamp_ns, points)))
        image = built.image(stamp_ns + MS, np.full((2, 2), i, np.int32), "32SC1")
        records.append((CAMERA, stamp_ns + MS, image))
    shuffled = [records[i] for i in np.random.default_rng(0).permutation(len(records))]
    found = Unpacked(
        write_bag(tmp_path, shuffled, storage), tmp_path / "out", "--cloud-format", "npy"
    )
    assert len(found.rows) == 60
    for i, row in enumerate(found.rows):
        assert np.load(found.folder / row["file"])[0, 0] == i
        assert np.load(found.folder / row["reference_file"])["intensity"][0] == i


def kitti(sensor):
    folder = public_data("frames/kitti_raw/2011_09_26/2011_09_26_drive_0005_sync")
    lines = (folder / sensor / "timestamps.txt").read_text().splitlines()
    return np.array([line for line in lines if line], "datetime64[ns]").astype(np.int64)


def tum(name, column):
    lines = public_data(f"frames/tum_fr1_xyz/{name}.txt").read_text().splitlines()
    return [int(Decimal(line.split()[column]) * S) for line in lines if line[0] != "#"]


@pytest.mark.parametrize(
    ("reference", "other", "threshold_ms"),
    [
        (lambda: kitti("velodyne_points"), lambda: kitti("image_02"), 50),
        (lambda: kitti("velodyne_points"), lambda: kitti("oxts"), 15),
        (lambda: tum("associations", 2), lambda: tum("associations", 0), 20),
        (lambda: tum("associations", 0), lambda: tum("groundtruth", 0), 4),
    ],
    ids=["kitti-camera", "kitti-oxts", "tum-colour", "tum-poses"],
)
def test_real_stamps(tmp_path, reference, other, threshold_ms):
    reference_ns, other_ns = reference(), other()
    bag = write_bag(tmp_path, drive({LIDAR: (reference_ns,) * 2, CAMERA: (other_ns,) * 2}))
    found = Unpacked(bag, tmp_path / "out", "--threshold-ms", threshold_ms)
    assert found.pairs() == brute_force(reference_ns, other_ns, threshold_ms * MS)


@pytest.mark.parametrize("clock_ns", [37 * S, -37 * S, 500 * S - T0])
@pytest.mark.parametrize("shifted", [LIDAR, CAMERA])
def test_clocks_apart_are_refused_with_the_offset_that_fixes_them(tmp_path, clock_ns, shifted):
    true = {LIDAR: steady(2, 50), CAMERA: steady(4, 50, phase_ms=10)}
    streams = true | {shifted: (true[shifted][0] + clock_ns, true[shifted][1])}
    bag, out = write_bag(tmp_path, drive(streams)), tmp_path / "out"
    refusal = run("unpack", bag, "-o", out, code=2)
    assert not out.exists() and ("TAI" in refusal) == (abs(clock_ns) == 37 * S)
    (fix,) = re.findall(r"--offset (\S+)", refusal)
    assert fix == f"{shifted}={-clock_ns // S}"
    found = Unpacked(bag, out, "--offset", fix)
    assert found.pairs() == list(zip(streams[LIDAR][0], streams[CAMERA][0][::2], strict=True))
    assert {row["diff_ms"] for row in found.rows} == {"10.000000"}
    assert found.streams[shifted]["offset_ns"] == -clock_ns
    run("unpack", bag, "-o", tmp_path / "wrong", "--offset", f"{shifted}={clock_ns // S}", code=2)


def test_an_offset_of_zero_overrides(tmp_path):
    streams = {LIDAR: steady(2, 50), CAMERA: steady(4, 50, clock_ns=37 * S)}
    found = Unpacked(
        write_bag(tmp_path, drive(streams)), tmp_path / "out", "--offset", f"{CAMERA}=0"
    )
    assert found.pairs() == brute_force(streams[LIDAR][0], streams[CAMERA][0])


def test_no_pairs_is_an_error_that_explains(tmp_path):
    early = (steady(10, 2, clock_ns=-100 * S)[0],) * 2
    bag = write_bag(tmp_path, drive({LIDAR: (steady(10, 2)[0],) * 2, CAMERA: early}))
    error = run("unpack", bag, "-o", tmp_path / "out", code=1)
    assert "1699999900.000 to 1699999901.900" in error and f"--offset {CAMERA}=100" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("recorder_restarts", [False, True])
def test_nothing_is_matched_across_a_loop(tmp_path, recorder_restarts):
    """The second pass has the nearer images, and the first must not take them."""
    records, expected = [], []
    for lap, phase_ms in enumerate([20, 1]):
        streams = {LIDAR: steady(10, 3, latency_ms=90), CAMERA: steady(10, 3, phase_ms)}
        later_ns = 0 if recorder_restarts else lap * 3 * S
        records += [(topic, t + later_ns, message) for topic, t, message in drive(streams)]
        expected += zip(streams[LIDAR][0], streams[CAMERA][0], strict=True)
    assert Unpacked(write_bag(tmp_path, records), tmp_path / "out").pairs() == expected


def test_late_and_stray_messages_are_no_jump(tmp_path):
    streams = {LIDAR: steady(10, 8), CAMERA: steady(10, 8, 3)}
    streams[CAMERA][1][[20, 40, 41, 42]] += 2 * S
    streams[CAMERA][0][60] += 1000 * S
    found = Unpacked(write_bag(tmp_path, drive(streams)), tmp_path / "out")
    assert found.pairs() == brute_force(streams[LIDAR][0], streams[CAMERA][0])
    assert not found.summary["warnings"]


@pytest.mark.parametrize("step_s", [3, -3])
def test_a_clock_set_in_mid_bag_pairs_only_while_it_is_right(tmp_path, step_s):
    streams = {LIDAR: steady(10, 12), CAMERA: steady(10, 12, 3)}
    streams[CAMERA][0][:50] += step_s * S
    found = Unpacked(write_bag(tmp_path, drive(streams)), tmp_path / "out")
    assert found.pairs() == list(zip(streams[LIDAR][0][51:], streams[CAMERA][0][51:], strict=True))
    assert found.streams[CAMERA]["left_out"]["clocks_apart"] == 50


def test_zero_stamps_are_counted_and_equal_stamps_overwrite_nothing(tmp_path):
    streams = {LIDAR: steady(10, 2), CAMERA: steady(10, 2)}
    streams[LIDAR][0][0] = 0
    streams[LIDAR][0][6] = streams[LIDAR][0][5]
    streams[CAMERA][0][6] = streams[CAMERA][0][5]
    found = Unpacked(write_bag(tmp_path, drive(streams)), tmp_path / "out")
    assert found.streams[LIDAR]["left_out"] == {"zero_stamp": 1}
    assert found.streams[CAMERA]["left_out"] == {"not_matched": 1, "duplicate_stamp": 1}
    assert len(list(found.folder.rglob("*.pcd"))) == 19


def test_a_stream_with_no_stamps_is_offered_receive_time(tmp_path):
    streams = {LIDAR: steady(10, 2), CAMERA: ([0] * 20, steady(10, 2)[1])}
    bag, out = write_bag(tmp_path, drive(streams)), tmp_path / "out"
    assert f"--receive-time {CAMERA}" in run("unpack", bag, "-o", out, code=2)
    found = Unpacked(bag, out, "--receive-time", CAMERA)
    assert found.pairs() == brute_force(streams[LIDAR][0], streams[CAMERA][1])
    assert found.streams[CAMERA]["time_source"] == "receive"


def test_a_sweep_stamped_at_either_end_can_give_the_same_pairs(tmp_path):
    images = drive({CAMERA: steady(50, 2, 3)})
    for marks, lead_ms in (("start", 0), ("end", 100)):
        points = ring(11, extra=[("time", "f4")])
        points["time"] = np.linspace(0, 0.1, 11) - lead_ms / 1000
        starts_ns = steady(10, 1)[0]
        clouds = [
            (LIDAR, t + 110 * MS, messages().cloud(t + lead_ms * MS, points)) for t in starts_ns
        ]
        bag = write_bag(tmp_path / marks, images + clouds)
        found = Unpacked(bag, tmp_path / marks / "out", "--sweep-instant", "middle")
        assert f"marks the {marks} of the sweep" in found.output
        assert [image_ns for _, image_ns in found.pairs()] == list(starts_ns + 43 * MS)


def test_a_printed_offset_is_exact_to_the_nanosecond(tmp_path):
    clock_ns = -1_600_000_000_123_456_789
    stamps = {LIDAR: steady(10, 1)[0], CAMERA: steady(10, 1, clock_ns=clock_ns)[0]}
    bag = write_bag(tmp_path, drive({topic: (ns, ns) for topic, ns in stamps.items()}))
    error = run("unpack", bag, "-o", tmp_path / "out", "--threshold-ms", 0, code=1)
    (fix,) = re.findall(r"--offset (\S+)", error)
    found = Unpacked(bag, tmp_path / "out", "--threshold-ms", 0, "--offset", fix)
    assert found.pairs() == list(zip(*stamps.values(), strict=True))


@pytest.mark.parametrize(
    ("phases_ms", "advice"),
    [
        ((130, 210), "--threshold-ms 210"),
        ((40_000, 70_000), "--offset /a/image=-40 --offset /b/image=-70"),
    ],
)
def test_the_advice_for_no_frames_works_as_typed(tmp_path, phases_ms, advice):
    topics = zip((LIDAR, "/a/image", "/b/image"), (0, *phases_ms), strict=True)
    streams = {topic: steady(1, 1, phase_ms, latency_ms=0) for topic, phase_ms in topics}
    bag = write_bag(tmp_path, drive(streams))
    said = run("unpack", bag, "-o", tmp_path / "out", code=1)
    assert said.strip().endswith(f"Try: {advice}") and "has one message, at" in said
    assert ": 1 frame, " in run("unpack", bag, "-o", tmp_path / "out", *advice.split())


@pytest.mark.parametrize("every", [1, 5])
def test_the_advised_threshold_keeps_every_image_of_jittering_cameras(tmp_path, every):
    sweeps_ns = steady(5, 4)[0]
    jitter_ns = np.random.default_rng(0).integers(0, 8 * MS, (2, 20))
    late_ns = (sweeps_ns + np.array([[60], [75]]) * MS + jitter_ns)[:, ::every]
    stamps = {LIDAR: sweeps_ns, "/a/image": late_ns[0], "/b/image": late_ns[1]}
    stamps["/punctual/image"] = sweeps_ns
    bag = write_bag(tmp_path, drive({topic: (ns, ns) for topic, ns in stamps.items()}))
    said = run("unpack", bag, "-o", tmp_path / "out", code=1)
    assert "/a/image is at least 60" in said and "punctual" not in said
    (advised_ms,) = re.findall(r"Try: --threshold-ms (\d+)", said)
    assert int(advised_ms) <= 83
    said = run("unpack", bag, "-o", tmp_path / "out", "--threshold-ms", advised_ms)
    assert f": {20 // every} frames, " in said
