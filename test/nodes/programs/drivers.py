"""Drivers in one process. Each argument is the JSON of one; see `Driver` for its keys.

The stamp of every message that was published is appended to published/TOPIC.
"""

import json
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import rclpy
from rclpy.duration import Duration
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.time import Time
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import CameraInfo, Image
from sensor_msgs_py.point_cloud2 import create_cloud_xyz32
from std_msgs.msg import Header


@dataclass
class Driver:
    topic: str
    type: str
    hz: float = 10
    count: int = 3000
    best_effort: bool = False
    # It starts once it has this many subscribers.
    readers: int = 2
    clock_offset_s: float = 0
    jitter_s: float = 0
    # Of a camera: its side in pixels, and the images that get lost on the way or are empty.
    side: int = 32
    lost: list = field(default_factory=list)
    empty: list = field(default_factory=list)

    def run(self):
        qos = QoSProfile(depth=100)
        if self.best_effort:
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        kind = get_message(self.type)
        publishers = [node.create_publisher(kind, self.topic, qos)]
        if kind is Image:
            info_topic = f"{self.topic.rpartition('/')[0]}/camera_info"
            publishers.append(node.create_publisher(CameraInfo, info_topic, 100))
        while any(one.get_subscription_count() < self.readers for one in publishers):
            time.sleep(0.05)
        time.sleep(bool(self.readers))  # a reader may find the writer later than it is found
        period_ns, rng = round(1e9 / self.hz), np.random.default_rng(0)
        first_ns = (time.time_ns() // period_ns + 1) * period_ns
        with Path("published", self.topic.replace("/", "_")).open("a", buffering=1) as log:
            for number in range(self.count):
                due_ns = first_ns + number * period_ns
                time.sleep(max(due_ns - time.time_ns(), 0) / 1e9)
                error_s = self.clock_offset_s + rng.uniform(-self.jitter_s, self.jitter_s)
                stamp_ns = due_ns + round(error_s * 1e9)
                header = Header(stamp=Time(nanoseconds=stamp_ns).to_msg(), frame_id="sensor")
                if number not in self.lost:
                    publishers[0].publish(self.message(kind, header, number))
                for info in publishers[1:]:
                    info.publish(CameraInfo(header=header, width=self.side, height=self.side))
                print(stamp_ns, file=log)
        time.sleep(1)  # nothing acknowledges a best-effort message

    def message(self, kind, header, number):
        if kind.__name__ == "PointCloud2":
            return create_cloud_xyz32(header, np.full((50, 3), 1.0 + number))
        message = kind()
        if hasattr(message, "header"):
            message.header = header
        elif hasattr(message, "clock"):
            message.clock = header.stamp
        if kind is Image:
            message.encoding = "bgr8"
        if kind is Image and number not in self.empty:
            message.width, message.height, message.step = self.side, self.side, 3 * self.side
            message.data.frombytes(bytes([number % 256]) * (3 * self.side**2))
        return message


Path("published").mkdir(exist_ok=True)
rclpy.init()
node = rclpy.create_node(f"drivers_{time.time_ns()}")
threads = [threading.Thread(target=Driver(**json.loads(one)).run) for one in sys.argv[1:]]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
for publisher in node.publishers:  # Fast DDS may take seconds to resend what a burst displaced
    publisher.wait_for_all_acked(Duration(seconds=30))
node.destroy_node()
rclpy.shutdown()
