import shutil
import sys
from pathlib import Path

import pytest

from support.processes import command
from support.rigs import sensor, write_rig
from support.ros import launch, program

IMAGE = "sensor_msgs/msg/Image"
MARKERS = "visualization_msgs/msg/MarkerArray"
RELEASED = Path(__file__).parents[1] / "released/stored/recording"
DISTORTION = {"model": "plumb_bob", "coefficients": [-0.1, 0.02, 0, 0, 0]}
SILENT_CAMERA = """
import rclpy
from sensor_msgs.msg import Image
rclpy.init()
node = rclpy.create_node("silent")
node.create_publisher(Image, "/carla/ego_vehicle/front/image", 1)
rclpy.spin(node)
"""


@pytest.mark.parametrize("way", ["collect", "replay"])
def test_the_viewer_feeds_every_display_of_rviz(start, tmp_path, monkeypatch, way):
    if start("ros2", "pkg", "prefix", "rviz2").wait() or not shutil.which("xvfb-run"):
        pytest.skip("rviz2 or xvfb-run is not installed")
    sensors = sensor("rgb", rate_hz=12), sensor("semantic"), sensor("radar"), sensor("lidar")
    rig = write_rig(tmp_path / "rig.yaml", *sensors, duration=3600)
    arguments = launch(rig=rig, record="false", rviz="true")
    if way == "replay":
        start(
            *command("collect", rig, "--simulator", "builtin", "--duration", 8, "-o", "bag")
        ).succeeds()
        arguments = launch("replay", bag="bag", loop="true")
    topics = {f"/viewer/{name}": IMAGE for name in ("image", "labels", "overlay")} | {
        "/viewer/cloud": "sensor_msgs/msg/PointCloud2",
        "/viewer/boxes": MARKERS,
    }
    listener = start(*program("subscriber", *(f"{name}={kind}" for name, kind in topics.items())))
    run = start("xvfb-run", "-a", *arguments)
    for topic in topics:
        listener.wait_for(f"heard {topic}")
    listener.press_ctrl_c()
    seen = listener.result()
    assert "ring" in seen["/viewer/cloud"][0]["fields"]
    assert seen["/viewer/boxes"][0]["count"] > 20
    plain = {found["stamp"]: found["crc"] for found in seen["/viewer/image"]}
    assert all(found["crc"] != plain.get(found["stamp"]) for found in seen["/viewer/overlay"])
    assert "process has died" not in run.output


@pytest.mark.quick
def test_the_viewer_chooses_by_role_and_not_by_name(start, tmp_path):
    """The radar, the label camera and a camera that sends nothing come first by name."""
    sensors = [sensor("radar", id="a"), sensor("semantic", id="b"), sensor("depth", id="c")]
    sensors += [sensor("rgb", id="d", distortion=DISTORTION), sensor("lidar", id="e")]
    rig = write_rig(tmp_path / "rig.yaml", *sensors, duration=3600)
    topics = {f"/viewer/{name}": IMAGE for name in ("image", "labels", "overlay")}
    topics["/viewer/cloud"] = "sensor_msgs/msg/PointCloud2"
    listener = start(*program("subscriber", *(f"{name}={kind}" for name, kind in topics.items())))
    start(sys.executable, "-c", SILENT_CAMERA)
    start("ros2", "run", "carla_sync", "viewer_node")
    start(*launch(rig=rig, record="false"))
    for topic in topics:
        listener.wait_for(f"heard {topic}")
    listener.press_ctrl_c()
    frames = {topic: seen[0]["frame"] for topic, seen in listener.result().items()}
    assert frames == {
        "/viewer/image": "ego_vehicle/d_optical",
        "/viewer/labels": "ego_vehicle/b_optical",
        "/viewer/overlay": "ego_vehicle/d_optical",
        "/viewer/cloud": "ego_vehicle/e",
    }


@pytest.mark.parametrize("has_markers", [True, False], ids=["new", "released"])
def test_the_viewer_shows_boxes_whether_or_not_the_bag_has_markers(start, tmp_path, has_markers):
    bag = RELEASED
    if has_markers:
        rig, bag = write_rig(tmp_path / "rig.yaml", sensor("lidar")), tmp_path / "bag"
        start(*command("collect", rig, "--simulator", "builtin", "-o", bag)).succeeds()
    listener = start(*program("subscriber", f"/viewer/boxes={MARKERS}"))
    start("ros2", "run", "carla_sync", "viewer_node")
    start("ros2", "bag", "play", bag, "--loop", "--rate", 0.5)
    listener.wait_for("heard /viewer/boxes")
    listener.press_ctrl_c()
    for seen in listener.result()["/viewer/boxes"]:
        assert {"car", "labels"} <= set(seen["kinds"])
        assert ("ego" in seen["kinds"]) == has_markers
