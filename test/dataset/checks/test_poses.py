"""Whose poses they are, in whatever message and axes they come."""

import numpy as np
import pytest

from carla_sync.api import BadInputError, Matching, open_dataset
from support import drives
from support.drives import pose
from support.foreign_bags import messages, run
from support.moving_lidars import curve, findings, nuscenes_cloud, parked, publish, sensing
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
FLIP = pose(rotvec_deg=(180, 0, 0))


def camera_from_lidar(source, **matching):
    with open_dataset(source, matching=Matching(**matching)) as dataset:
        return dataset[0].view().camera_from_lidar


def about(matrix):
    return pytest.approx(matrix, abs=2e-3)


@pytest.mark.parametrize("kind", ["PoseStamped", "PoseWithCovarianceStamped", "TransformStamped"])
def test_poses_come_in_any_stamped_message(tmp_path, kind):
    drive = publish(sensing(Recording()), curve, "/pose", kind, "map")
    publish(drive, lambda s: pose((30 * s, 5, 0)), "/goal_pose", "PoseStamped", "map")
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert camera_from_lidar(source) == about(mounted(curve))
    assert "error" not in findings(bag).values()


def test_a_pose_topic_gives_way_to_tf_unless_it_is_chosen(tmp_path):
    drive = publish(Recording().sense(), curve, "/pose", "PoseStamped", "map")
    drive.move("odom", "base_link")
    bag = drive.write(tmp_path)
    assert camera_from_lidar(bag) == about(mounted(straight)) and not findings(bag)
    assert camera_from_lidar(bag, poses="/pose") == about(mounted(curve))
    assert camera_from_lidar(bag, poses="none") == about(mounted())
    with pytest.raises(BadInputError, match="choose one of /tf, /pose, none"):
        camera_from_lidar(bag, poses="/odom")


def test_the_sweeps_choose_between_pose_topics_and_without_them_the_user_does(tmp_path):
    def both(drive):
        publish(drive, lambda s: pose((9 - 20 * s, 3, 0), (0, 0, 180)), "/a", "PoseStamped")
        return publish(drive, curve, "/b", "PoseStamped")

    assert camera_from_lidar(both(sensing(Recording())).write(tmp_path / "a")) == about(
        mounted(curve)
    )
    with pytest.raises(BadInputError, match="Both /a and /b"):
        camera_from_lidar(both(Recording().sense()).write(tmp_path / "b"))


def test_the_pose_of_a_lidar_that_faces_sideways_is_not_taken_for_the_vehicles(tmp_path):
    drive, mount = Recording(), BASE_FROM_LIDAR @ pose(rotvec_deg=(0, 0, 90))
    drive.records[0] = drives.mount("base_link", "lidar", mount)
    publish(sensing(drive, curve, mount), lambda s: curve(s) @ mount, "/pose", "PoseStamped")
    truth = mounted(curve) @ inv(BASE_FROM_LIDAR) @ mount
    assert camera_from_lidar(drive.write(tmp_path)) == about(truth)


def test_a_pose_topic_on_another_clock_costs_no_frames(tmp_path):
    drive = publish(Recording().sense(), curve, "/pose", "PoseStamped")
    for topic, _, message in drive.records:
        if topic == "/pose":
            message.header.stamp.sec = message.header.stamp.sec % 1000
    bag = drive.write(tmp_path)
    assert drives.export("kitti", tmp_path / "out", bag)["bags"][0]["samples"] == 3


def test_the_poses_of_a_tracked_object_are_not_used(tmp_path):
    drive = publish(sensing(Recording()), lambda s: pose((4, 2, 0)), "/cone", "PoseStamped")
    bag = drive.write(tmp_path)
    assert "so they are not used" in run("overlay", bag, "-o", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("heading_deg", [15, 90, 180])
def test_poses_with_no_heading_are_refused_unless_others_have_one(tmp_path, heading_deg):
    north = pose((5e5, 5e6, 0), (0, 0, heading_deg))
    drive = sensing(Recording(), straight)
    publish(drive, lambda s: pose((north @ straight(s))[:3, 3]), "/gps/odom")
    bag = drive.write(tmp_path / "gnss")
    said = run("export", bag, "--format", "kitti", "-o", tmp_path / "out", code=2)
    assert "heading" in said and "--poses none" in said and not (tmp_path / "out").exists()
    assert findings(bag) == {"no-heading": "error"}
    assert not findings(bag, "--trust", "no-heading") and not findings(bag, "--poses", "none")
    drives.export("bev", tmp_path / "bev", bag)  # it needs no poses
    bag = publish(drive, straight, "/wheels", world="wheels").write(tmp_path / "both")
    assert camera_from_lidar(bag) == about(mounted(straight))


def sideways(time_s):
    return pose((3 * time_s, 3 * time_s, 0))


def test_a_robot_may_really_move_sideways(tmp_path):
    bag = publish(sensing(Recording(), sideways), sideways).write(tmp_path)
    assert camera_from_lidar(bag) == about(mounted(sideways)) and not findings(bag)


@pytest.mark.parametrize(("path", "world"), [(curve, "odom"), (straight, "odom_ned")])
def test_ned_poses_that_name_base_link_are_read_as_such(tmp_path, path, world):
    ned_from_enu = pose(rotvec_deg=(0, 0, 90)) @ FLIP
    drive = publish(
        sensing(Recording(), path), lambda s: ned_from_enu @ path(s) @ FLIP, world=world
    )
    with open_dataset(drive.write(tmp_path)) as dataset:
        assert dataset[4].pose() == about(path(0.4))


@pytest.mark.parametrize("yaw_deg", [90, 180])
def test_poses_that_the_sweeps_contradict_are_refused(tmp_path, yaw_deg):
    mount = BASE_FROM_LIDAR @ pose(rotvec_deg=(0, 0, yaw_deg))
    bag = publish(sensing(Recording(), curve, mount), curve).write(tmp_path)
    assert "contradict" in run("overlay", bag, "-o", tmp_path / "out", code=2)
    assert findings(bag)["wrong-poses"] == "error"


@pytest.mark.parametrize("speed_m_s", [2, 3, 5])
def test_poses_in_centimetres_are_refused(tmp_path, speed_m_s):
    drive = sensing(Recording(), lambda s: pose((speed_m_s * s, 0, 0)))
    publish(drive, lambda s: pose((100 * speed_m_s * s, 0, 0), (0, 0, 0.1)))
    assert "not in metres" in run("overlay", drive.write(tmp_path), "-o", tmp_path / "out", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("tree", ["under the map", "in the map itself", "under base_link"])
def test_fixed_sensors_do_not_get_a_passing_cars_motion(tmp_path, tree):
    drive, lidar = Recording("base_link" if "base_link" in tree else "map"), BASE_FROM_LIDAR
    if tree == "in the map itself":
        drive.records[0] = drives.mount("map", "lidar", lidar := pose())
    drive.move("odom" if "base_link" in tree else "map", "base_link", curve)
    sensing(drive, parked, lidar)
    for _, _, message in drive.records if tree == "in the map itself" else ():
        if message.__msgtype__.endswith("PointCloud2"):
            message.header.frame_id = "map"
    bag = drive.write(tmp_path)
    with open_dataset(bag) as dataset:
        first, last = dataset[0], dataset[-1]
        assert last.view().camera_from_lidar == about(inv(BASE_FROM_CAMERA) @ lidar)
        assert first.pose() == about(last.pose())
        assert last.sweep.xyz[:, 0] == about(last.cloud()["x"].ravel())
    assert list(findings(bag)) == ["fixed-sensor"]
    assert nuscenes_cloud(bag, tmp_path / "out")[0] == about(first.pose())


def test_a_tunnel_that_shows_no_motion_contradicts_no_poses(tmp_path):
    azimuths, elevations = np.meshgrid(np.arange(0.5, 360, 0.7), np.linspace(-15, 15, 16))
    rays = np.dstack([np.cos(np.radians(azimuths)), np.sin(np.radians(azimuths))])
    rays = np.dstack([rays, np.tan(np.radians(elevations))]).reshape(-1, 3)
    ranges = np.minimum(5 / abs(rays[:, 1]), np.where(rays[:, 2] < 0, -1.9, 3) / rays[:, 2])
    drive = publish(Recording().sense(0), straight)
    for time_s in np.arange(6) / 10:
        drive.cloud(time_s, (rays * ranges[:, None])[ranges < 80])
    assert not findings(drive.write(tmp_path))


URDF = """<?xml version="1.0"?>
<robot name="cart">
  <joint name="a" type="fixed"><parent link="base_link"/><child link="mast"/></joint>
  <joint name="b" type="fixed">
    <origin xyz="0.5 0 1.9"/><parent link="mast"/><child link="lidar"/>
  </joint>
  <joint name="c" type="fixed">
    <parent link="mast"/><child link="camera"/>
    <origin xyz="0.9  -0.1 1.5" rpy="-1.57079633 0 -1.57079633"/>
  </joint>
  <joint name="broken" type="fixed"><child link="x"/><origin xyz="${x}"/></joint>
  <transmission><joint name="b"/></transmission>
</robot>"""


def described(text):
    drive = Recording(base=None).sense()
    drive.records.append(("/robot_description", ns(0), messages().make("std_msgs/String", text)))
    return drive


@pytest.mark.parametrize("topic", [None, "/tf_static", "/tf"])
def test_the_robot_description_gives_the_mounts_that_tf_lacks(tmp_path, topic):
    drive, calibrated = described(URDF), BASE_FROM_CAMERA
    if topic:
        calibrated = calibrated @ pose(rotvec_deg=(0, 2, 0))
        drive.link(0, "base_link", "camera", calibrated, topic)
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert error_px(source, pixels_of(mounted(base_from_camera=calibrated))) < 1e-3
    assert findings(bag) == {"urdf-mounts": "info"}


@pytest.mark.parametrize("text", ["", URDF[:300], '<!DOCTYPE r [<!ENTITY a "b">]>' + URDF[21:]])
def test_a_description_that_cannot_be_read_gives_no_mounts(tmp_path, text):
    said = run("overlay", described(text).write(tmp_path), "-o", tmp_path / "out", code=2)
    assert "no transform links it" in said


@pytest.mark.parametrize("topic", ["/tf_old", "/robot/transforms"])
def test_tf_may_be_recorded_under_any_name(tmp_path, topic):
    drive = Recording(base=None).sense()
    drive.move("odom", "base_link", topic=topic)
    drive.link(0, "base_link", "lidar", BASE_FROM_LIDAR, topic)
    drive.link(0, "lidar", "camera", inv(BASE_FROM_LIDAR) @ BASE_FROM_CAMERA, topic)
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert camera_from_lidar(source) == about(mounted(straight))
    assert not findings(bag)


def test_tf_overrules_an_older_copy_of_itself(tmp_path):
    drive = Recording().sense()
    drive.move("odom", "base_link")
    drive.move("odom", "base_link", curve, topic="/tf_old")
    drive.move("lidar", "camera", lambda _: pose((1, 1, 1)), topic="/tf_old")
    bag = drive.write(tmp_path)
    assert camera_from_lidar(bag) == about(mounted(straight)) and not findings(bag)
    assert camera_from_lidar(bag, poses="/tf_old") == about(mounted(curve))
