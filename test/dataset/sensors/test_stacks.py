"""What common stacks publish by default, rebuilt on a street whose truth is known.

The topics, types, frames, encodings and fields are the stacks' own. The images are smaller.
"""

import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.api import open_dataset
from support.drives import OPTICAL_FROM_BODY, export, kitti_table, pose
from support.foreign_bags import T0, S, inspected, messages, run
from support.recordings import moved
from support.streets import (
    BASE_FROM_CAMERA,
    BASE_FROM_LIDAR,
    K,
    Recording,
    ns,
    photo,
    pixels_of,
    straight,
    sweep,
)

TIMES_S = np.arange(8) / 10
PHOTO = photo()
DEPTH_M = np.linspace(0.5, 9, PHOTO[..., 0].size, dtype="f4").reshape(PHOTO.shape[:2])


def other(recording, topic, kind, definition, time_s, *values):
    """Adds a message of one of the stack's own types."""
    messages("mcap").define(kind, definition)
    recording.records.append((topic, ns(time_s), messages("mcap").make(kind, *values)))


def packets(recording, topic, kind, frame, time_s):
    header = messages("mcap").header(ns(time_s), frame)
    other(recording, topic, kind, "std_msgs/Header header", time_s, header)


def jpeg(recording, topic, frame, time_s, data, text):
    message = messages("mcap").compressed(ns(time_s), text, bytes(data))
    message.header.frame_id = frame
    recording.records.append((topic, ns(time_s), message))


def nuscenes_rows(folder, name):
    return json.loads((folder / "v1.0-trainval" / f"{name}.json").read_text())


def matrix(row):
    w, *xyz = row["rotation"]
    return pose(row["translation"], np.degrees(Rotation.from_quat([*xyz, w]).as_rotvec()))


def world_from_sensors(folder, channel):
    """Reads a nuScenes export for the time and the place of each of a channel's files."""
    rows = {
        row["token"]: row
        for name in ("ego_pose", "calibrated_sensor")
        for row in nuscenes_rows(folder, name)
    }
    return {
        (data["timestamp"] * 1000 - T0) / S: matrix(rows[data["ego_pose_token"]])
        @ matrix(rows[data["calibrated_sensor_token"]])
        for data in nuscenes_rows(folder, "sample_data")
        if f"/{channel}/" in data["filename"]
    }


def require_places(folder, channel, base_from_sensor, count):
    places = world_from_sensors(folder, channel)
    assert len(places) == count
    for time_s, world_from_sensor in places.items():
        assert world_from_sensor == pytest.approx(straight(time_s) @ base_from_sensor, abs=1e-4)


def kitti_pixels(folder, camera="P2"):
    table = kitti_table(folder / "training/calib/000000.txt")
    xyz = np.fromfile(folder / "training/velodyne/000000.bin", "f4").reshape(-1, 4)[:, :3]
    rectified = moved(np.vstack([table["Tr_velo_to_cam"].reshape(3, 4), [0, 0, 0, 1]]), xyz)
    scaled = np.c_[rectified, np.ones(len(xyz))] @ table[camera].reshape(3, 4).T
    return scaled[:, :2] / scaled[:, 2:]


def require_kitti_pixels(folder, world_from_camera, world_points, camera="P2"):
    ahead = moved(np.linalg.inv(world_from_camera), world_points)[:, 2] > 3
    truth = pixels_of(np.linalg.inv(world_from_camera), xyz=world_points)
    assert ahead.sum() > 500 and abs(kitti_pixels(folder, camera) - truth)[ahead].max() < 0.05


@pytest.mark.parametrize("parts", [1, 6])
def test_isaac_sim(tmp_path, parts):
    """Nova Carter sends its mounts on /tf, and clouds with only x, y and z. Unless it is set to
    publish full scans, the RTX LiDAR sends a wedge with each frame, at 60 Hz."""
    recording, in_world = Recording(base=None), []
    base_from_right = BASE_FROM_CAMERA @ pose((0.15, 0, 0))
    recording.move("odom", "base_link", hz=60)
    recording.move("base_link", "front_3d_lidar", lambda _: BASE_FROM_LIDAR, hz=60)
    for side, mount, baseline_m in (
        ("left", BASE_FROM_CAMERA, 0),
        ("right", base_from_right, 0.15),
    ):
        frame, topic = f"front_stereo_camera_{side}_optical", f"/front_stereo_camera/{side}"
        recording.move("base_link", frame, lambda _, mount=mount: mount, hz=60)
        for time_s in TIMES_S[:5]:
            recording.image(time_s, PHOTO, frame, f"{topic}/image_raw", "rgb8")
            p = np.c_[K, [-baseline_m * K[0, 0], 0, 0]]
            recording.info(time_s, frame=frame, topic=f"{topic}/camera_info", p=p)
    for tick in range(5 * parts):
        time_s = (tick + 1 - parts) / (10 * parts)
        xyz, times_s, truth = sweep(lambda _, time_s=time_s: straight(time_s), 0)
        part = (times_s * 10 * parts + 1e-6).astype(int) == tick % parts
        recording.cloud(time_s, xyz[part], "front_3d_lidar", "/front_3d_lidar/lidar_points")
        in_world.append(truth[part])
    (summary,) = export("kitti", tmp_path / "out", recording.write(tmp_path))["bags"]
    assert summary["samples"] == 5
    for camera, mount in (("P2", BASE_FROM_CAMERA), ("P3", base_from_right)):
        require_kitti_pixels(tmp_path / "out", mount, np.concatenate(in_world[:parts]), camera)


def test_nav2(tmp_path):
    """The simulated TurtleBot 4 has a depth camera and a 2D scanner. Every cloud in the bag is the
    planner's, and image_transport sends each image again in forms that cannot all hold it."""
    recording, optical = Recording(base=None), "oakd_rgb_camera_optical_frame"
    recording.link(0, "base_link", optical, BASE_FROM_CAMERA, "/tf_static")
    recording.link(0, "base_link", "rplidar_link", pose((0, 0, 0.2), (0, 0, 90)), "/tf_static")
    recording.move("map", "odom", lambda _: pose(), hz=10)
    recording.move("odom", "base_link")
    cells = np.mgrid[0:3:0.05, 0:3:0.05, 0:1].reshape(3, -1).T + 0.025
    ends = np.random.default_rng(0).uniform((0, 0, 0.2), (3, 3, 0.2), (360, 3))
    for time_s in TIMES_S:
        recording.image(time_s, PHOTO, optical, "/rgbd_camera/image", "rgb8")
        recording.image(time_s, DEPTH_M, optical, "/rgbd_camera/depth_image", "32FC1")
        recording.info(time_s, frame=optical, topic="/rgbd_camera/camera_info")
        packed, text = cv2.imencode(".jpg", PHOTO)[1], "rgb8; jpeg compressed bgr8"
        jpeg(recording, "/rgbd_camera/image/compressed", optical, time_s, packed, text)
        jpeg(recording, "/rgbd_camera/image/compressedDepth", "", time_s, b"", "")
        jpeg(recording, "/rgbd_camera/depth_image/compressed", optical, time_s, b"", "32FC1")
        recording.cloud(time_s, cells, "odom", "/cost_cloud", total_cost=np.ones(3600, "f4"))
        recording.cloud(time_s, ends, "odom", "/local_costmap/clearing_endpoints")
        header, ranges = messages("mcap").header(ns(time_s), "rplidar_link"), np.ones(360, "f4")
        scan = messages("mcap").make("sensor_msgs/LaserScan", header, *[0.0] * 7, ranges, ranges)
        recording.records.append(("/scan", ns(time_s), scan))
    bag = recording.write(tmp_path)
    (summary,) = export("nuscenes", tmp_path / "out", bag)["bags"]
    assert summary["channels"] == {"CAM_FRONT": "/rgbd_camera/image"}
    require_places(tmp_path / "out", "CAM_FRONT", BASE_FROM_CAMERA, 8)
    said = run("export", bag, "--format", "kitti", "-o", tmp_path / "kitti", code=2)
    assert "/scan" in said and "laser_geometry" in said
    assert [finding["topic"] for finding in inspected(bag)["findings"]] == ["/scan"]


def test_hesai(tmp_path):
    """The driver sends packets and a count of lost ones beside the clouds, whose points have
    absolute times. The LiDAR's forward direction is its -y."""
    recording, turned = Recording(base=None), pose(rotvec_deg=(0, 0, 90))
    recording.link(0, "base_link", "hesai_lidar", BASE_FROM_LIDAR @ turned, "/tf_static")
    recording.link(0, "base_link", "camera", BASE_FROM_CAMERA, "/tf_static")
    recording.move("odom", "base_link")
    for time_s in TIMES_S:
        xyz, times_s, _ = sweep(straight, time_s)
        fields = {"intensity": np.full(len(xyz), 40, "f4"), "ring": np.zeros(len(xyz), "u2")}
        fields["timestamp"] = ns(time_s) / S + times_s
        recording.cloud(time_s, moved(turned.T, xyz), "hesai_lidar", "/lidar_points", **fields)
        packets(recording, "/lidar_packets", "hesai_ros_driver/UdpFrame", "hesai_lidar", time_s)
        counts = "uint32 total_packet_count\nuint32 total_packet_loss_count"
        other(recording, "/lidar_packets_loss", "hesai_ros_driver/LossPacket", counts, time_s, 9, 0)
        recording.image(time_s + 0.02, PHOTO)
        recording.info(time_s + 0.02)
    (summary,) = export("kitti", tmp_path / "out", recording.write(tmp_path))["bags"]
    assert summary["samples"] == 8 and "packets" not in " ".join(summary["warnings"])
    require_kitti_pixels(tmp_path / "out", straight(0.02) @ BASE_FROM_CAMERA, sweep(straight, 0)[2])


def test_spot(tmp_path):
    """Spot has no LiDAR. Each of its five grey cameras has a depth image in a frame of its own,
    and that depth again as the camera sees it. The front ones are mounted on their sides."""
    recording, mounts = Recording(base=None), {}
    recording.move("odom", "body")
    places = {"frontleft": (-33, 78), "frontright": (33, 102), "left": (90, 0), "right": (-90, 180)}
    for name, (yaw_deg, roll_deg) in (places | {"back": (180, 0)}).items():
        mount = pose((0.3, 0, 0), (0, 0, yaw_deg)) @ pose(rotvec_deg=(0, 20, 0))
        mounts[name] = mount @ OPTICAL_FROM_BODY.T @ pose(rotvec_deg=(0, 0, roll_deg))
        recording.link(0, "body", name, mounts[name] @ pose((0.07, 0, 0)), "/tf_static")
        recording.link(0, name, f"{name}_fisheye", pose((-0.07, 0, 0)), "/tf_static")
        depth_mm = (DEPTH_M * 1000).astype("u2")
        for folder, frame, pixels, encoding in (
            ("camera", f"{name}_fisheye", PHOTO[..., 0], "mono8"),
            ("depth", name, depth_mm, "16UC1"),
            ("depth_registered", f"{name}_fisheye", depth_mm, "16UC1"),
        ):
            for time_s in TIMES_S[:3]:
                recording.image(time_s, pixels, frame, f"/{folder}/{name}/image", encoding)
                recording.info(time_s, frame=frame, topic=f"/{folder}/{name}/camera_info")
    bag = recording.write(tmp_path)
    said = run("export", bag, "--format", "nuscenes", "-o", tmp_path / "out", code=2)
    assert "--reference" in said and "/camera/left/image" in said and "depth" not in said
    (summary,) = export("nuscenes", tmp_path / "out", bag, "--reference", "camera/left")["bags"]
    assert sorted(summary["channels"].values()) == sorted(f"/camera/{n}/image" for n in mounts)
    for channel, topic in summary["channels"].items():
        require_places(tmp_path / "out", channel, mounts[topic.split("/")[2]], 3)


def test_apollo(tmp_path):
    """Apollo's bags have each sweep as packets, as measured, and compensated to its end. The
    vehicle's frame has y forward, and the cameras' intrinsics are in files, not in the bag."""
    recording, novatel = Recording(base=None), pose(rotvec_deg=(0, 0, -90))
    recording.move("world", "novatel", lambda time_s: straight(time_s) @ novatel, hz=100)
    recording.link(0, "novatel", "velodyne64", novatel.T @ BASE_FROM_LIDAR, "/tf_static")
    lidar, yuyv = "/apollo/sensor/velodyne64", np.dstack([PHOTO[..., 0], 128 + 0 * PHOTO[..., 0]])
    for time_s in TIMES_S:
        xyz, times_s, in_world = sweep(straight, time_s)
        end_s = time_s + times_s.max()
        fields = {"intensity": np.full(len(xyz), 40, "u1"), "timestamp": ns(time_s) / S + times_s}
        still = moved(np.linalg.inv(straight(end_s) @ BASE_FROM_LIDAR), in_world)
        recording.cloud(end_s, xyz, "velodyne64", f"{lidar}/PointCloud2", **fields)
        recording.cloud(end_s, still, "velodyne64", f"{lidar}/compensator/PointCloud2", **fields)
        kind = "velodyne_msgs/VelodyneScanUnified"
        packets(recording, f"{lidar}/VelodyneScanUnified", kind, "velodyne64", end_s)
        for name in ("short", "long"):
            topic = f"/apollo/sensor/camera/traffic/image_{name}"
            recording.image(end_s, yuyv, f"{name}_camera", topic, "yuyv")
    bag = recording.write(tmp_path)
    said = run("export", bag, "--format", "kitti", "-o", tmp_path / "kitti", code=2)
    assert "/apollo/sensor/camera/traffic/image_" in said and "camera_info" in said
    (summary,) = export("bev", tmp_path / "bev", bag)["bags"]
    assert summary["topics"][f"{lidar}/PointCloud2"]["exported"] == summary["samples"] == 8
    with open_dataset(bag) as dataset:
        world_from_lidar = straight((dataset[0].sweep.time_ns - T0) / S) @ BASE_FROM_LIDAR
        in_world = moved(world_from_lidar, dataset[0].sweep.xyz)
    assert in_world == pytest.approx(sweep(straight, 0)[2], abs=1e-3)
