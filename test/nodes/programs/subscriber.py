"""An outside subscriber on default settings, which decodes with cv_bridge and sensor_msgs_py.

Arguments are TOPIC=TYPE pairs, and --sensor-data for best-effort QoS.
It prints what it saw on SIGINT.
"""

import json
import signal
import sys
import threading
import zlib
from functools import partial

import rclpy
from cv_bridge import CvBridge
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from rosidl_runtime_py.utilities import get_message
from sensor_msgs_py import point_cloud2


def describe(message):
    kind = type(message).__name__
    if kind == "Clock":
        return {"stamp": message.clock.sec * 10**9 + message.clock.nanosec}
    if kind == "TFMessage":
        found = {"frames": [link.child_frame_id for link in message.transforms]}
        for link in message.transforms[:1]:
            stamp, rotation = link.header.stamp, link.transform.rotation
            found["first"] = stamp.sec * 10**9 + stamp.nanosec, link.header.frame_id
            found["xyzw"] = [getattr(rotation, part) for part in "xyzw"]
        return found
    if kind == "MarkerArray":
        return {"count": len(message.markers), "kinds": sorted({m.ns for m in message.markers})}
    found = {"stamp": message.header.stamp.sec * 10**9 + message.header.stamp.nanosec}
    found["frame"] = message.header.frame_id
    if kind == "Image":
        pixels = CvBridge().imgmsg_to_cv2(message)
        found |= {"shape": pixels.shape, "crc": zlib.crc32(pixels.tobytes())}
    elif kind == "CompressedImage":
        found["shape"] = CvBridge().compressed_imgmsg_to_cv2(message).shape
    elif kind == "PointCloud2":
        points = point_cloud2.read_points(message)
        found |= {"fields": points.dtype.names, "crc": zlib.crc32(points["y"].tobytes())}
    elif kind.startswith("Detection"):
        found["ids"] = [detection.id for detection in message.detections]
    elif kind == "DiagnosticArray":
        found["status"] = [
            {"name": s.name, "level": ord(s.level), "message": s.message}
            | {pair.key: pair.value for pair in s.values}
            for s in message.status
        ]
    return found


def receive(topic, message):
    seen[topic].append(describe(message))
    if len(seen[topic]) == 1:
        print("heard", topic)
    elif len(seen[topic]) % 10 == 0:
        print(len(seen[topic]), "of", topic)


stop = threading.Event()
signal.signal(signal.SIGINT, lambda *_: stop.set())
rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
node = rclpy.create_node("outsider")
seen = {}
usual_qos = qos_profile_sensor_data if "--sensor-data" in sys.argv else 200
for argument in (word for word in sys.argv[1:] if "=" in word):
    name, type_name = argument.split("=")
    seen[name] = []
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    qos = {"/tf_static": latched, "/clock": qos_profile_sensor_data}.get(name, usual_qos)
    node.create_subscription(get_message(type_name), name, partial(receive, name), qos)
print("listening")
while not (stop.is_set() or all(map(node.count_publishers, seen))):
    rclpy.spin_once(node, timeout_sec=0.05)
print("found every publisher")
while not stop.is_set():
    rclpy.spin_once(node, timeout_sec=0.05)
for _ in range(200):
    rclpy.spin_once(node, timeout_sec=0.001)
print("RESULT", json.dumps(seen))
node.destroy_node()
rclpy.shutdown()
