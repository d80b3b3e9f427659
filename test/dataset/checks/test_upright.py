"""Exports have z up, however the LiDAR hangs and whichever way the world lies."""

import numpy as np
import pytest

from carla_sync.api import Matching, open_dataset
from support import drives
from support.data import public_data
from support.drives import pose
from support.foreign_bags import messages, run
from support.moving_lidars import TIMES_S, curve, findings, nuscenes_cloud, publish, sensing
from support.recordings import moved
from support.streets import BASE_FROM_CAMERA, BASE_FROM_LIDAR, Recording, ns

inv = np.linalg.inv
FLIP = pose(rotvec_deg=(180, 0, 0))


def road_m(xyz):
    """The least and the greatest height of the lowest fifth of the points, all on the road."""
    return np.percentile(xyz[:, 2], (0, 20))


@pytest.mark.slow
@pytest.mark.parametrize("turn_deg", [(180, 0, 0), (0, 180, 0), (0, 12, 0), (25, -30, 70)])
def test_a_lidar_that_is_its_own_vehicle_is_levelled(tmp_path, turn_deg):
    drive, mount = Recording(base=None), BASE_FROM_LIDAR @ pose(rotvec_deg=turn_deg)
    drive.link(0, "lidar", "camera", inv(mount) @ BASE_FROM_CAMERA, "/tf_static")
    drive.move("start", "lidar", lambda s: inv(curve(-0.2) @ mount) @ curve(s) @ mount)
    bag = sensing(drive, curve, mount).write(tmp_path)
    world_from_ego, xyz = nuscenes_cloud(bag, tmp_path / "nuscenes")
    assert road_m(xyz) == pytest.approx([-1.9, -1.9], abs=0.08)
    assert world_from_ego[2, 2] > np.cos(np.radians(0.3))
    drives.export("kitti", tmp_path / "kitti", bag)
    xyz = np.fromfile(tmp_path / "kitti/training/velodyne/000000.bin", "f4").reshape(-1, 4)
    assert road_m(xyz) == pytest.approx([-1.9, -1.9], abs=0.08)
    assert findings(bag) == {"tilted-lidar": "warning", "tilted-world": "warning"}
    with open_dataset(bag) as dataset:  # x still points the way that it drives
        assert (inv(dataset[0].pose()) @ dataset[1].pose())[0, 3] > 0.5


def test_a_tilt_that_tf_has_is_no_finding_and_one_that_it_lacks_is_refused(tmp_path):
    mount = BASE_FROM_LIDAR @ pose(rotvec_deg=(0, 20, 0))
    drive = sensing(Recording(), curve, mount)
    bag = drive.write(tmp_path / "wrong")
    said = run("export", bag, "--format", "kitti", "-o", tmp_path / "out", code=2)
    assert "tilted by 20 degrees" in said and "--extrinsics" in said
    assert findings(bag) == {"tilted-lidar": "error"}
    file = drives.extrinsics_file(tmp_path / "e.yaml", inv(BASE_FROM_CAMERA) @ mount)
    assert findings(bag, "--extrinsics", file) == {"tilted-lidar": "warning"}
    drive.records[0] = drives.mount("base_link", "lidar", mount)
    assert not findings(drive.write(tmp_path / "right"))


def room(height_m):
    """A Mid-360's view of a hall that is 3 m high, in the axes of a level LiDAR."""
    azimuths, elevations = np.radians(np.meshgrid(np.arange(0.5, 360), np.linspace(-7, 52, 40)))
    rays = np.dstack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)]).reshape(-1, 3)
    walls = np.where(rays > 0, (9, 7, 3 - height_m), (-8, -6, -height_m))
    return rays * (walls / rays).min(axis=1)[:, None]


@pytest.mark.parametrize("is_hanging", [False, True])
@pytest.mark.parametrize("has_imu", [False, True])
def test_indoors_gravity_tells_the_floor_from_the_ceiling(tmp_path, is_hanging, has_imu):
    drive = Recording(base=None)
    for time_s in TIMES_S[:2]:
        drive.cloud(time_s, room(1.5))
        imu = messages().imu(ns(time_s), (0, 0, -1 if is_hanging else 1))
        imu.header.frame_id = "lidar"
        drive.records += [("/imu", ns(time_s), imu)] * has_imu
    bag, arguments = drive.write(tmp_path), ["--format", "bev", "-o", tmp_path / "out"]
    if not has_imu:
        assert "--lidar-up" in run("export", bag, *arguments, code=2)
        arguments += ["--lidar-up", "-z" if is_hanging else "z"]
    assert ("upside down" in run("export", bag, *arguments)) == is_hanging


def test_a_robot_whose_lidar_sees_only_the_ceiling_is_believed(tmp_path):
    drive = Recording()
    drive.cloud(0, room(1.5))
    assert not findings(drive.write(tmp_path))


WORLDS = {
    "y up": pose(rotvec_deg=(-90, 0, 0)),
    "y down": pose(rotvec_deg=(90, 0, 0)),
    "NED": pose(rotvec_deg=(0, 0, 90)) @ FLIP,
}


@pytest.mark.parametrize("has_map", [False, True])
@pytest.mark.parametrize("world", WORLDS)
def test_a_world_that_lacks_z_up_is_turned(tmp_path, world, has_map):
    drive = publish(Recording().sense(), lambda s: WORLDS[world] @ curve(s))
    if has_map:
        drive.link(0, "map", "odom", pose((7, 0, 0)) @ inv(WORLDS[world]), "/tf_static")
    bag = drive.write(tmp_path)
    truth = pose((7 * has_map, 0, 0))
    assert nuscenes_cloud(bag, tmp_path / "out")[0] == pytest.approx(truth, abs=1e-6)
    assert findings(bag) == {"tilted-world": "warning"}
    with open_dataset(bag, matching=Matching(world_frame="odom")) as dataset:
        assert dataset[0].pose() == pytest.approx(WORLDS[world], abs=1e-6)


def test_a_steep_street_is_no_tilted_world(tmp_path):
    hill = pose(rotvec_deg=(0, -15, 0))
    bag = publish(sensing(Recording()), lambda s: hill @ curve(s)).write(tmp_path)
    assert nuscenes_cloud(bag, tmp_path / "out")[0] == pytest.approx(hill, abs=1e-6)


@pytest.mark.parametrize("turn_deg", [(0, 0, 0), (180, 0, 0), (0, 25, 0)])
@pytest.mark.parametrize("name", ["sustech_front", "ddad_camera_01"])
def test_real_roads_show_which_way_is_up(tmp_path, name, turn_deg):
    drive, turn = Recording(base=None), pose(rotvec_deg=turn_deg)
    with open_dataset(public_data(f"rigs/{name}")) as dataset:
        drive.cloud(0, moved(turn, dataset[0].sweep.xyz[::3]))
    drive.link(0, "odom", "lidar", inv(turn))
    bag, is_hanging = drive.write(tmp_path), turn[2, 2] < 0
    if is_hanging:  # with no IMU or camera, the road could be a ceiling
        assert findings(bag)["tilted-lidar"] == "error"
    with open_dataset(bag, matching=Matching(lidar_up="-z" if is_hanging else None)) as dataset:
        tilt_deg = np.degrees(np.arccos(min(dataset[0].pose()[2, 2], 1)))
    assert tilt_deg < (4 if any(turn_deg) else 1e-3)
