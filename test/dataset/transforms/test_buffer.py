"""Which frames are the vehicle and the world, and links that tf2 gets wrong or ignores."""

import numpy as np
import pytest

from carla_sync.api import Matching, open_dataset
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import flips_between_two
from support import drives
from support.drives import pose, turning
from support.foreign_bags import S, inspected, run
from support.streets import (
    BASE_FROM_CAMERA,
    BASE_FROM_LIDAR,
    Recording,
    error_px,
    mounted,
    ns,
    pixels_of,
    straight,
)

inv = np.linalg.inv
MOVING = pixels_of(mounted(straight))
CORRECTIONS = {
    "slow": (2, lambda s: pose((3 + 0.05 * s, 1, 0), (0, 0, 20))),
    "jumping": (100, lambda s: pose((3 * np.floor(s / 0.11), 0, 0))),
    "fixed": (10, lambda s: pose((3, 1, 0))),
}


def findings(bag):
    return {finding["code"]: finding["severity"] for finding in inspected(bag)["findings"]}


def vehicle_pose(source, frame=2, **choice):
    with open_dataset(source, matching=Matching(**choice)) as dataset:
        return dataset[frame].pose()


@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize(
    "names", ["map odom base_link", "map camera_init body", "a b c", "odom map x"]
)
def test_the_vehicle_is_found_from_how_the_links_move(tmp_path, names, correction):
    (top, world, base), (hz, path) = names.split(), CORRECTIONS[correction]
    drive = Recording(base=None).sense()
    drive.move(top, world, path, hz)
    drive.move(world, base)
    drive.move(base, "mast", lambda s: pose((0, 0, 1), (0, 0, 0)), 10)
    drive.link(0, "mast", "lidar", inv(pose((0, 0, 1))) @ BASE_FROM_LIDAR, "/tf_static")
    drive.move(base, "camera", lambda s: BASE_FROM_CAMERA @ pose(rotvec_deg=(0, 9 * s, 0)))
    bag, panned = drive.write(tmp_path), BASE_FROM_CAMERA @ pose(rotvec_deg=(0, 0.27, 0))
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert error_px(source, pixels_of(mounted(straight, base_from_camera=panned))) < 1e-3
        assert vehicle_pose(source) == pytest.approx(straight(0.2))


def test_the_base_and_the_world_can_be_chosen(tmp_path):
    drive, (hz, correction) = Recording().sense(), CORRECTIONS["slow"]
    drive.move("map", "odom", correction, hz)
    drive.move("odom", "base_link")
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        found = vehicle_pose(source, base_frame="/lidar", world_frame="map")
        assert found == pytest.approx(correction(0.2) @ straight(0.2) @ BASE_FROM_LIDAR)
    said = run("overlay", bag, "-o", tmp_path / "out", "--world-frame", "mpa", code=2)
    assert "No transform links mpa" in said and "map, odom" in said and "--world-frame" in said


def test_a_world_frame_given_as_the_base_is_named_as_the_cause(tmp_path):
    drive = Recording().sense()
    drive.move("odom", "base_link")
    bag, cause = drive.write(tmp_path), "the base frame is set to odom, which is a world frame"
    nuscenes = "export", bag, "--format", "nuscenes", "-o", tmp_path / "nuscenes"
    said = run(*nuscenes, "--base-frame", "odom", code=2)
    assert cause in said and "Try: --world-frame odom" in said
    run(*nuscenes, "--world-frame", "odom")
    said = run("overlay", bag, "-o", tmp_path / "out", "--no-check", "--base-frame", "odom")
    assert cause in said and "has no poses" not in said


def localised_over_fixed_odometry(drive):
    drive.move("map", "odom")
    drive.move("odom", "base_link", lambda s: pose())


def inverted(drive):
    drive.move("base_link", "odom_wheel", lambda s: inv(straight(s)))


def both_parents(drive):
    drive.move(
        "map", "base_link", lambda s: pose((2 * np.floor(s / 0.02), 0, 0)) @ straight(s), 100
    )
    drive.move("odom", "base_link")


def odometry_of_the_lidar(drive):
    drive.move("odom", "lidar", lambda s: straight(s) @ BASE_FROM_LIDAR)


def latched_and_moving(drive):
    drive.link(0, "odom", "base_link", pose(), "/tf_static")
    drive.move("odom", "base_link")


def among_links_that_tf2_ignores(drive):
    drive.move("odom", "base_link")
    for topic in ("/tf", "/tf_static"):
        for parent, child in (("lidar", "lidar"), ("", "camera"), ("base_link", "")):
            drive.link(0.01, parent, child, pose((5, 0, 0)), topic)
        drive.link(0.01, "base_link", "camera", pose((np.nan, 0, 0)), topic)


def two_publishers_and_a_topic(drive):
    drive.move("odom", "base_link")
    drive.move("odom", "base_link", lambda s: pose((0, 0.4, 0)) @ straight(s), 20, 0.003)
    drive.records += [drives.odometry(ns(s), straight(s)) for s in np.arange(-1, 9) / 10]


def beside_another_robot(drive):
    drive.move("odom", "base_link", topic="/lidar/tf")
    drive.move("odom", "base_link", turning, 100, topic="/other/tf")


@pytest.mark.parametrize(
    ("publish", "finding"),
    [
        (localised_over_fixed_odometry, None),
        (inverted, None),
        (both_parents, "two-parents"),
        (odometry_of_the_lidar, "two-parents"),
        (latched_and_moving, None),
        (among_links_that_tf2_ignores, "invalid-transforms"),
        (two_publishers_and_a_topic, "two-publishers"),
        (beside_another_robot, None),
    ],
)
def test_untidy_trees_give_the_true_motion(tmp_path, publish, finding):
    drive = Recording().sense()
    publish(drive)
    bag = drive.write(tmp_path)
    assert error_px(bag, MOVING) < 1e-3
    assert vehicle_pose(bag) == pytest.approx(straight(0.2))
    assert list(findings(bag)) == ([finding] if finding else [])


def test_odometry_with_no_child_is_taken_as_the_vehicles(tmp_path):
    drive = Recording().sense()
    drive.records += [drives.odometry(ns(s), straight(s), "") for s in np.arange(-1, 9) / 10]
    bag = drive.write(tmp_path)
    assert "taken to hold the poses of base_link" in run("overlay", bag, "-o", tmp_path / "out")
    assert error_px(bag, MOVING) < 1e-3
    assert error_px(bag, MOVING, matching=Matching(base_frame="base_link")) < 1e-3


def test_a_reset_of_the_odometry_is_not_motion(tmp_path):
    drive = Recording().sense()
    drive.move("odom", "base_link", lambda s: pose((50 * (s < 0.11), 0, 0)) @ straight(s))
    with open_dataset(drive.write(tmp_path)) as dataset:
        causes = [frame.view().uncompensated for frame in dataset]
        assert causes == ["", "the poses jump at that time", ""]


@pytest.mark.parametrize("stamped", [True, False])
def test_a_static_link_that_changes_holds_from_then_on(tmp_path, stamped):
    drive, later = Recording().sense(8), pose(rotvec_deg=(0, 0, 4)) @ BASE_FROM_CAMERA
    topic, _, message = drives.mount("base_link", "camera", later, ns(0.47) if stamped else 0)
    drive.records.append((topic, ns(0.48), message))
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert error_px(source, pixels_of(mounted()), 4) < 1e-3
        assert error_px(source, pixels_of(mounted(base_from_camera=later)), 5) < 1e-3
    assert findings(bag) == {"static-changes": "warning"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("second", ["a dead end", "the same place", "another place"])
def test_two_parents_are_resolved_unless_they_contradict(tmp_path, second, order):
    drive, housing = Recording().sense(), pose((0, 0, 0.04), (0, 0, 180))
    links = [drive.records.pop(0), drives.mount("housing", "lidar", housing)]
    if second != "a dead end":
        place = BASE_FROM_LIDAR @ inv(housing) if second == "the same place" else BASE_FROM_LIDAR
        links.append(drives.mount("base_link", "housing", place))
    drive.records += links[::order]
    bag = drive.write(tmp_path)
    if second == "another place":
        assert "lidar has two parents" in run("overlay", bag, "-o", tmp_path / "out", code=2)
        assert findings(bag) == {"two-parents": "error"}
        file = drives.extrinsics_file(tmp_path / "e.yaml", mounted())
        assert error_px(bag, pixels_of(mounted()), extrinsics=file) < 1e-3
    else:
        assert error_px(bag, pixels_of(mounted())) < 1e-3
        assert findings(bag) == {"two-parents": "warning"}


@pytest.mark.parametrize("link", ["odometry", "latched mount", "repeated mount"])
def test_two_publishers_that_disagree_are_refused(tmp_path, link):
    drive, off = Recording().sense(), pose((0.3, 0, 0), (0, 0, 2))
    drive.move("odom", "base_link")
    if link == "odometry":
        drive.move("odom", "base_link", lambda s: off @ straight(s), 10, 0.007)
    elif link == "latched mount":
        drive.link(0.01, "base_link", "camera", off @ BASE_FROM_CAMERA, "/tf_static")
    else:
        drive.move("base_link", "camera", lambda s: off @ BASE_FROM_CAMERA, 10)
    bag = drive.write(tmp_path)
    with pytest.raises(BadInputError, match="Two publishers"):
        error_px(bag, MOVING)
    assert findings(bag)["two-publishers"] == "error"


@pytest.mark.parametrize("seed", range(40))
def test_noise_and_uneven_stamps_are_not_two_publishers(seed):
    random = np.random.default_rng(seed)
    hz, speed_m_s = random.choice([10, 50, 100]), random.choice([0, 2, 25])
    times_s = np.arange(400) / hz
    yaws = 0.2 * times_s * (speed_m_s > 0)
    places = speed_m_s / 0.2 * np.column_stack([np.sin(yaws), 1 - np.cos(yaws), 0 * yaws])
    poses = np.column_stack([places, 0 * yaws, 0 * yaws, np.sin(yaws / 2), np.cos(yaws / 2)])
    late_s = np.resize([0.9, 0], 400) / hz if seed % 2 else random.uniform(0, 0.8, 400) / hz
    noisy = poses + random.normal(0, random.choice([0, 0.02, 0.5]), (400, 7)) * [
        1,
        1,
        0,
        0,
        0,
        0,
        0,
    ]
    assert not flips_between_two(((times_s + late_s) * S).astype(int), noisy)
    poses[:: random.choice([2, 3, 5]), 2] += 0.3
    assert flips_between_two((times_s * S).astype(int), poses)
