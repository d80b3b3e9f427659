"""LiDARs that send a wedge of the turn with each tick, as CARLA's does through ros-bridge."""

import numpy as np
import pytest

from carla_sync.api import Matching, open_dataset
from support.drives import export, turning
from support.foreign_bags import Unpacked, inspected, run
from support.recordings import moved
from support.streets import BASE_FROM_LIDAR, Recording, ns

LIDAR = "/carla/hero/lidar"
# A round wall about the world's origin, on which every point must end up.
WALL_M = 30.0


def wedge(time_s, start_deg, width_deg):
    """The rays of half a degree that a LiDAR turning clockwise casts at one instant."""
    first, last = (
        int(np.ceil(2 * degrees - 1e-6)) for degrees in (start_deg, start_deg + width_deg)
    )
    angles = -np.radians((np.arange(first, last) + 0.5) / 2)
    rays = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    world_from_lidar = turning(time_s) @ BASE_FROM_LIDAR
    origin, along = world_from_lidar[:2, 3], (rays @ world_from_lidar[:3, :3].T)[:, :2]
    reach_m = -along @ origin + np.sqrt((along @ origin) ** 2 - origin @ origin + WALL_M**2)
    return rays * reach_m[:, None]


def recorded(folder, arcs, times_s=None, lost=(), images=slice(0), timed=False):
    times_s = np.arange(len(arcs)) / 50 if times_s is None else times_s
    recording = Recording()
    recording.move("map", "base_link", turning, hz=100, until_s=times_s[-1] + 0.2)
    for number, (time_s, arc) in enumerate(zip(times_s, arcs, strict=True)):
        xyz, columns = wedge(time_s, *arc), {}
        if timed:  # the second half of the wedge is measured 10 ms later
            later = np.arange(len(xyz)) >= len(xyz) // 2
            xyz[later], columns = wedge(time_s + 0.01, *arc)[later], {"t": np.uint32(later * 1e7)}
        if number not in lost:
            recording.cloud(time_s, xyz, topic=LIDAR, **columns)
    for time_s in times_s[images]:
        recording.image(time_s)
        recording.info(time_s)
    return recording.write(folder)


def spinning(width_deg, count):
    return [(number * width_deg, width_deg) for number in range(count)]


def whole_sweeps(bag, rays=720):
    """Checks that each sweep has every direction once, in its true place. Gives their stamps."""
    with open_dataset(bag) as dataset:
        for frame in dataset:
            cloud = frame.cloud()
            directions = np.floor(np.degrees(np.arctan2(cloud["y"], cloud["x"])) * 2)
            assert len(np.unique(directions)) == len(directions) == pytest.approx(rays, abs=2)
            in_world = moved(frame.pose(LIDAR), frame.sweep.xyz)
            assert abs(np.hypot(*in_world.T[:2]) - WALL_M).max() < 0.005
        return [frame.sweep.time_ns for frame in dataset]


@pytest.mark.parametrize("parts", [2, 3, 5, 12, 20 / 7, 4 / 3, 1.1, 7.5])
def test_any_fraction_of_a_turn_is_joined_with_each_wedge_in_its_place(tmp_path, parts):
    bag = recorded(tmp_path, spinning(360 / parts, int(np.ceil(4 * parts)) + 1))
    assert len(whole_sweeps(bag)) == int((np.ceil(4 * parts) + 1) / parts)


@pytest.mark.parametrize("seed", range(3))
def test_ticks_of_uneven_length_are_joined_and_a_lost_one_leaves_no_hole(tmp_path, seed):
    times_s = np.cumsum(np.random.default_rng(seed).uniform(0.012, 0.04, 30))
    arcs = list(zip(3600 * np.append(0, times_s), 3600 * np.diff(times_s, prepend=0), strict=False))
    assert len(whole_sweeps(recorded(tmp_path, arcs, times_s, lost=[14]))) >= 5


def test_wedges_within_a_narrow_view_are_joined_to_that_view(tmp_path):
    bag = recorded(tmp_path, [(-60, 40), (-20, 40), (20, 40)] * 3)
    assert len(whole_sweeps(bag, rays=240)) == 3


def test_wedges_keep_their_own_point_times(tmp_path):
    assert len(whole_sweeps(recorded(tmp_path, spinning(90, 12), timed=True))) == 3


def test_every_message_is_accounted_for_around_a_lost_one(tmp_path):
    bag = recorded(tmp_path, spinning(120, 14), lost=[4])
    assert whole_sweeps(bag) == [ns(number / 50) for number in (2, 7, 10, 13)]
    entry = Unpacked(bag, tmp_path / "out").streams[LIDAR]
    assert (entry["exported"], entry["left_out"]) == (12, {"partial_sweep": 1})
    with open_dataset(bag) as of_bag, open_dataset(tmp_path / "out") as of_folder:
        for one, other in zip(of_bag, of_folder, strict=True):
            assert np.array_equal(one.cloud(), other.cloud()) and other.sweep.is_deskewed


@pytest.mark.parametrize("first", [0, 1])
def test_sweeps_end_when_the_images_are_taken(tmp_path, first):
    times_s = np.arange(9) / 10
    bag = recorded(tmp_path, spinning(180, 9), times_s, images=slice(first, None, 2))
    assert whole_sweeps(bag) == [ns(time_s) for time_s in times_s[2 - first :: 2]]


@pytest.mark.parametrize("seed", range(4))
def test_a_lidar_with_a_narrow_view_is_left_alone(tmp_path, seed):
    random = np.random.default_rng(seed)
    width_deg = (30, 120, 180, 300)[seed]
    # What it sees varies a little with the scene.
    arcs = [
        (random.uniform(0, 4) - width_deg / 2, width_deg - random.uniform(0, 8)) for _ in range(9)
    ]
    with open_dataset(recorded(tmp_path, arcs)) as dataset:
        assert len(dataset) == 9


def test_inspect_says_what_the_jobs_do_and_the_option_turns_it_off(tmp_path):
    bag = recorded(tmp_path, spinning(90, 8))
    (finding,) = inspected(bag)["findings"]
    assert (finding["code"], finding["degrees"]) == ("partial-sweep", 90)
    (summary,) = export("bev", tmp_path / "a", bag)["bags"]
    assert summary["samples"] == 2 and finding["message"] in " ".join(summary["notes"])
    with open_dataset(bag, matching=Matching(keep_partial_sweeps=True)) as dataset:
        assert [len(frame.cloud()) for frame in dataset] == [180] * 8


@pytest.mark.parametrize("arcs", [[(180, 180)] * 6, [(0, 90), (180, 90)] * 3])
def test_wedges_that_never_make_a_turn_are_refused_by_name(tmp_path, arcs):
    bag = recorded(tmp_path, arcs)
    assert [(f["code"], f["severity"]) for f in inspected(bag)["findings"]] == [
        ("partial-sweep", "error")
    ]
    said = run("export", bag, "--format", "bev", "-o", tmp_path / "a", code=2)
    assert "sensor_tick" in said and "--keep-partial-sweeps" in said
    assert export("bev", tmp_path / "b", bag, "--keep-partial-sweeps")["bags"][0]["samples"] == 6


def test_a_cloud_along_one_ray_is_no_wedge(tmp_path):
    recording = Recording()
    for number in range(10):
        recording.cloud(number / 10, np.full((50, 3), 1.0 + number), topic=LIDAR)
    with open_dataset(recording.write(tmp_path)) as dataset:
        assert len(dataset) == 10
