import zlib

import cv2
import numpy as np
import pytest

from support.processes import command
from support.recordings import P, Recorded, cloud, image
from support.rigs import sensor, write_rig
from support.ros import program

IMAGE, CLOUD = "sensor_msgs/msg/Image", "sensor_msgs/msg/PointCloud2"


def test_replay_publishes_each_frame_under_one_stamp(start, tmp_path):
    sensors = [sensor(kind) for kind in ("rgb", "depth", "instance", "lidar", "imu", "gnss")]
    rig = write_rig(tmp_path / "rig.yaml", *sensors)
    start(*command("collect", rig, "--simulator", "builtin", "-o", "bag")).succeeds()
    start(*command("unpack", "bag", "-o", "pairs")).succeeds()
    topics = {f"{P}/{name}/image": IMAGE for name in ("rgb", "depth", "instance")} | {
        f"{P}/rgb/camera_info": "sensor_msgs/msg/CameraInfo",
        f"{P}/lidar": CLOUD,
        f"{P}/imu": "sensor_msgs/msg/Imu",
        f"{P}/gnss": "sensor_msgs/msg/NavSatFix",
        f"{P}/odometry": "nav_msgs/msg/Odometry",
        "/tf_static": "tf2_msgs/msg/TFMessage",
    }
    listener = start(*program("subscriber", *(f"{name}={kind}" for name, kind in topics.items())))
    listener.wait_for("listening")
    start(*command("replay", "pairs", "--rate", 20)).succeeds()
    listener.press_ctrl_c()
    seen, recorded = listener.result(), Recorded(tmp_path / "bag")
    assert "ego_vehicle/rgb_optical" in seen.pop("/tf_static")[0]["frames"]
    (stamps,) = {tuple(found["stamp"] for found in messages) for messages in seen.values()}
    assert len(set(stamps)) == 10
    for name in ("rgb", "depth", "instance"):
        stored = [zlib.crc32(image(m).tobytes()) for m in recorded[f"{name}/image"]]
        assert [found["crc"] for found in seen[f"{P}/{name}/image"]] == stored
    stored = [zlib.crc32(cloud(m)["y"].tobytes()) for m in recorded["lidar"]]
    assert [found["crc"] for found in seen[f"{P}/lidar"]] == stored


@pytest.mark.quick
def test_replay_takes_a_folder_made_by_hand(start, tmp_path):
    for name in ("image/front cam", "pointcloud/1"):
        (tmp_path / "pairs" / name).mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "pairs/image/front cam/a.png"), np.zeros((4, 6, 3), np.uint8))
    np.save(tmp_path / "pairs/pointcloud/1/a.npy", np.ones((5, 3), np.float32))
    listener = start(*program("subscriber", f"/front_cam/image={IMAGE}", f"/x1/points={CLOUD}"))
    player = start(*command("replay", "pairs", "--loop"))
    listener.wait_for("heard /front_cam/image")
    listener.wait_for("heard /x1/points")
    player.press_ctrl_c()
    player.succeeds()
