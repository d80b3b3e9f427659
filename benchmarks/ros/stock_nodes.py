"""Runs the usual pipeline's two Python nodes, and a user's node beside ours. Arguments: `publish
WORKLOAD FRAMES RATE`, `sync WORKLOAD` or `listen WORKLOAD`. Each prints one figure as it ends."""

import sys
import time
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
import rclpy
from cv_bridge import CvBridge
from message_filters import ApproximateTimeSynchronizer, Subscriber
from rclpy.executors import ExternalShutdownException, SingleThreadedExecutor
from rclpy.node import Node
from rclpy.time import Time
from sensor_msgs.msg import Image, Imu, PointCloud2, PointField
from sensor_msgs_py import point_cloud2
from std_msgs.msg import Header

from benchmarks.workloads import FRAME_HZ, TICK_HZ, prepared_buffers, workload_rig
from carla_sync.messages import topics
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.model import Sensor

DEPTH = 10
FIELDS = [
    PointField(name=name, offset=4 * i, datatype=PointField.FLOAT32, count=1)
    for i, name in enumerate(("x", "y", "z", "intensity"))
]


def message_type(sensor: Sensor) -> Any:
    return Image if sensor.type.is_camera else PointCloud2 if sensor.type.is_lidar else Imu


def convert(sensor: Sensor, raw: Any, header: Header, bridge: CvBridge) -> Any:
    if sensor.type is SensorType.IMU:
        return Imu(header=header)
    if sensor.type is SensorType.LIDAR:
        part = raw.points.view(np.float32).reshape(-1, 4)
        sweep = np.concatenate([part] * round(TICK_HZ / sensor.rate_hz))
        sweep[:, 1] *= -1
        return point_cloud2.create_cloud(header, FIELDS, sweep)
    if sensor.type is SensorType.RGB:
        return bridge.cv2_to_imgmsg(cv2.cvtColor(raw, cv2.COLOR_BGRA2BGR), "bgr8", header)
    if sensor.type is SensorType.SEMANTIC:
        return bridge.cv2_to_imgmsg(cv2.extractChannel(raw, 2), "mono8", header)
    weights = np.array([[65536, 256, 1, 0]]) * 1000 / (2**24 - 1)
    return bridge.cv2_to_imgmsg(cv2.transform(raw.astype(np.float32), weights), "32FC1", header)


def publish(node: Node, workload: str, frames: str, frames_per_s: str) -> None:
    """Publishes a workload at the given rate, and prints the rate that it reached."""
    rig, bridge = workload_rig(workload, int(frames)), CvBridge()
    buffers = prepared_buffers(rig)
    publishers = [node.create_publisher(message_type(s), s.id, DEPTH) for s in rig.sensors]
    while any(publisher.get_subscription_count() < 2 for publisher in publishers):
        time.sleep(0.05)
    time.sleep(1)
    started_s, ticks_per_frame = time.time(), TICK_HZ // FRAME_HZ
    for tick in range(1, int(frames) * ticks_per_frame + 1):
        time.sleep(max(started_s + tick / ticks_per_frame / float(frames_per_s) - time.time(), 0))
        header = Header(stamp=Time(nanoseconds=tick * 10**9 // TICK_HZ).to_msg(), frame_id="sensor")
        for sensor, publisher in zip(rig.sensors, publishers, strict=True):
            if tick % round(TICK_HZ / sensor.rate_hz) == 0:
                publisher.publish(convert(sensor, buffers[sensor.id], header, bridge))
    print(int(frames) / (time.time() - started_s), flush=True)
    while rclpy.ok():  # only this process can resend what was lost
        time.sleep(0.05)


def sync(node: Node, workload: str) -> None:
    """Runs the approximate synchroniser, and prints how many sets it made."""
    sensors = workload_rig(workload, 1).sensors
    inputs = [Subscriber(node, message_type(s), s.id, qos_profile=DEPTH) for s in sensors]
    sets: list[None] = []
    ApproximateTimeSynchronizer(inputs, DEPTH, 0.05).registerCallback(lambda *_: sets.append(None))
    _spin_and_count(node, sets)


def listen(node: Node, workload: str) -> None:
    """Takes our first camera and the LiDAR, and prints how many images it got."""
    images: list[None] = []
    camera = topics.Ego().image(workload_rig(workload, 1).sensors[0].id)
    node.create_subscription(Image, camera, lambda _: images.append(None), DEPTH)
    node.create_subscription(PointCloud2, topics.Ego().topic("lidar"), lambda _: None, DEPTH)
    _spin_and_count(node, images)


def _spin_and_count(node: Node, events: list[None]) -> None:
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    try:
        while rclpy.ok():
            executor.spin_once(0.1)
    finally:
        print(len(events), flush=True)


rclpy.init()
with suppress(KeyboardInterrupt, ExternalShutdownException):
    {"publish": publish, "sync": sync, "listen": listen}[sys.argv[1]](
        Node(f"stock_{sys.argv[1]}"), *sys.argv[2:]
    )
