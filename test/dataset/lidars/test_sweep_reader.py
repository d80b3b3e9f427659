"""Clouds in any frame, and point times that do not mean what they seem to."""

import numpy as np
import pytest

from carla_sync.api import Deskewing, open_dataset
from support import drives, streets, worlds
from support.drives import pose
from support.foreign_bags import inspected, run
from support.recordings import moved
from support.rigs import make_rig, sensor
from support.streets import (
    BASE_FROM_LIDAR,
    POINTS,
    Recording,
    error_px,
    mounted,
    pixels_of,
    straight,
)

inv = np.linalg.inv


def codes(bag):
    return {finding["code"] for finding in inspected(bag)["findings"]}


def swerving(time_s):
    return pose((5 * time_s + 3 * time_s**2, 0, 0), (0, 0, 25 * time_s**2))


@pytest.mark.parametrize("poses", ["tf", "odometry", "tf under a map"])
@pytest.mark.parametrize("far_m", [20, 300_000])
def test_a_cloud_in_the_world_is_seen_from_the_vehicle(tmp_path, poses, far_m):
    def path(time_s):
        return pose((far_m, 0, 0), (0, 0, 30)) @ straight(time_s)

    drive, above = Recording("body"), pose((5, 5, 0)) if "map" in poses else pose()
    if poses == "odometry":
        drive.records += [
            drives.odometry(streets.ns(s), path(s), "body") for s in np.arange(9) / 10
        ]
    else:
        drive.move("odom", "body", path)
        drive.move("map", "odom", lambda s: above, 5)
    in_body = moved(BASE_FROM_LIDAR, POINTS)
    for time_s in (0, 0.1):
        world = moved(above @ path(time_s), in_body)
        times = np.linspace(0, 0.1, len(POINTS))
        drive.cloud(time_s, world, "map" if "map" in poses else "odom", time=times)
        drive.image(time_s + 0.03)
    drive.info(0)
    bag, rounding_m = drive.write(tmp_path), far_m * 1e-7 + 1e-5
    assert error_px(bag, pixels_of(mounted(straight)), 1) < 60 * rounding_m
    drives.export("kitti", tmp_path / "kitti", bag)
    written = np.fromfile(tmp_path / "kitti/training/velodyne/000001.bin", "f4").reshape(-1, 4)
    assert abs(written[:, :3] - in_body).max() < rounding_m
    assert "frame body" in run("export", bag, "--format", "bev", "-o", tmp_path / "bev")
    assert "cloud-in-world" in codes(bag)


def test_each_cloud_of_a_shared_topic_is_placed_by_its_own_frame(tmp_path):
    drive, rear = Recording().sense(), pose((-1, 0, 1), (0, 0, 180))
    drive.link(0, "base_link", "rear", rear, "/tf_static")
    drive.cloud(0.01, moved(inv(rear) @ BASE_FROM_LIDAR, POINTS), "rear")
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert max(error_px(source, pixels_of(mounted()), frame) for frame in range(3)) < 1e-3
    assert codes(bag) == {"mixed-frames"}
    assert drives.export("kitti", tmp_path / "kitti", bag)["bags"][0]["samples"] == 4


def test_a_cloud_with_no_frame_needs_extrinsics(tmp_path):
    drive = Recording()
    drive.cloud(0, frame="")
    drive.image(0)
    drive.info(0)
    said = run("overlay", drive.write(tmp_path), "-o", tmp_path / "out", code=2)
    assert "no transform links it to lidar_points" in said and "--extrinsics" in said


def test_a_cloud_in_millimetres_is_refused(tmp_path):
    drive = Recording()
    drive.cloud(0, 1000 * POINTS)
    said = run("export", drive.write(tmp_path), "--format", "bev", "-o", tmp_path / "out", code=1)
    assert "millimetres" in said


def swept(
    folder,
    path,
    stamp_s=0.0,
    still_s=None,
    topic="/lidar/points",
    poses=None,
    delays_s=(0,),
    **scanner,
):
    """Times count from the sweep's start. Also gives the second sweep as it is at its stamp."""
    drive, truths = Recording(), []
    drive.move("odom", "base_link", poses or path, until_s=1.1)
    for start_s in np.arange(8) / 10:
        xyz, times_s, world = streets.sweep(path, start_s, **scanner)
        if still_s is not None:
            xyz = moved(inv(path(start_s + still_s) @ BASE_FROM_LIDAR), world)
        drive.cloud(start_s + stamp_s, xyz, topic=topic, t=(times_s * 1e9).astype("u4"))
        _, sent_ns, cloud = drive.records.pop()
        drive.records.append((topic, sent_ns + 1e9 * delays_s[len(truths) % len(delays_s)], cloud))
        truths.append(moved(inv(path(start_s + stamp_s) @ BASE_FROM_LIDAR), world))
    return drive.write(folder), truths[1]


def error_m(bag, truth, **options):
    with open_dataset(bag, **options) as dataset:
        return abs(dataset[1].sweep.xyz - truth).max()


@pytest.mark.slow
@pytest.mark.parametrize("has_rings", [True, False])
@pytest.mark.parametrize(
    ("how", "finding"),
    [
        ({"topic": "/rectified/points"}, None),
        ({"still_s": 0}, "already-deskewed"),
        ({"stamp_s": 0.1}, "stamp-convention"),
        ({"stamp_s": 0.05}, "stamp-convention"),
    ],
)
def test_what_point_times_mean_is_tested_against_the_motion(tmp_path, how, finding, has_rings):
    bag, truth = swept(tmp_path, swerving, noise_m=0.01, has_rings=has_rings, **how)
    assert error_m(bag, truth) < 0.02
    assert codes(bag) == ({finding} if finding else set())
    if finding:
        assert error_m(bag, truth, deskewing=Deskewing(stamp_marks="start")) > 0.1


def jittering(time_s):
    random = np.random.default_rng(round(time_s * 1000) + 1000)
    return straight(time_s) @ pose(random.normal(0, 0.03, 3), random.normal(0, 0.2, 3))


def test_a_bias_in_the_positions_does_not_hide_what_the_heading_shows(tmp_path):
    def slipping(time_s):
        return pose((0.3 * time_s, 0.4 * time_s, 0)) @ swerving(time_s)

    bag, truth = swept(tmp_path, swerving, stamp_s=0.1, poses=slipping)
    assert error_m(bag, truth) < 0.07


@pytest.mark.parametrize("doubt", ["noisy poses", "arrives too early"])
def test_a_stamp_that_stays_in_doubt_is_refused(tmp_path, doubt):
    if doubt == "noisy poses":
        bag, truth = swept(tmp_path, straight, stamp_s=0.1, poses=jittering, has_rings=False)
    else:
        bag, truth = swept(tmp_path, straight, stamp_s=0.1, delays_s=(0.002, 0.003, 0.005))
    assert "--stamp-marks" in run("unpack", bag, "-o", tmp_path / "out", "--deskew", code=2)
    assert error_m(bag, truth, deskewing=Deskewing(stamp_marks="end")) < 0.6  # of 0.9 m
    assert inspected(bag)["findings"][0]["code"] == "stamp-convention"
    assert not inspected(bag, "--stamp-marks", "end")["findings"]


def test_only_a_robosense_gets_its_drivers_build_flag(tmp_path):
    for topic in ("/velodyne_points", "/rslidar_points"):
        drive = Recording()
        drive.cloud(0, topic=topic)
        assert ("XYZIRT" in run("inspect", drive.write(tmp_path / topic[1:]))) == ("rsl" in topic)


def test_a_cloud_that_is_deskewed_to_its_end_is_moved_to_its_stamp(tmp_path):
    bag, truth = swept(tmp_path, straight, still_s=0.09975)
    assert error_m(bag, truth) < 0.005
    run("unpack", bag, "-o", tmp_path / "folder", "--deskew")
    assert error_m(tmp_path / "folder", truth) < 0.005


def test_points_on_the_vehicle_itself_are_not_deskewed(tmp_path):
    rig = make_rig(sensor("lidar", z=1.7, sweep="raw"), duration=0.3, tick_hz=50)
    recorded = worlds.record(tmp_path / "in", rig, worlds.scene(ego=worlds.straight(10)))
    with open_dataset(recorded.folder) as dataset:
        sweep = dataset[1].sweep
    measured = np.column_stack([sweep.cloud[axis][sweep.indices] for axis in "xyz"])
    moved_m = np.linalg.norm(sweep.xyz - measured, axis=1)
    is_own = np.linalg.norm(measured, axis=1) < 1.5
    assert is_own.sum() > 100 and not moved_m[is_own].any() and moved_m.max() > 0.1
