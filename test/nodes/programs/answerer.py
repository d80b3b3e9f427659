"""A perception node on default settings with a short queue. It looks up each message's pose at
its stamp, takes its time, and answers. It prints what it saw on SIGINT."""

import argparse
import json
import signal
import threading
import time
import zlib

import rclpy
from geometry_msgs.msg import PointStamped
from message_filters import ApproximateTimeSynchronizer, Subscriber
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time
from sensor_msgs.msg import Image, PointCloud2
from std_msgs.msg import Empty
from tf2_ros import Buffer, TransformListener

parser = argparse.ArgumentParser()
parser.add_argument("source")
parser.add_argument("answer")
parser.add_argument("--delay", type=float, default=0)
parser.add_argument("--queue", type=int, default=1)
parser.add_argument("--headerless", action="store_true")
parser.add_argument("--second-stage", action="store_true", help="Takes another one's answers.")
parser.add_argument("--stuck-after", type=int, help="From then on it repeats an old stamp.")
parser.add_argument("--with-cloud", help="It pairs each image with a cloud of this topic.")
options = parser.parse_args()


def answer(message):
    stamp = Time.from_msg(message.header.stamp)
    located = transforms.can_transform("map", message.header.frame_id, stamp)
    crc = zlib.crc32(getattr(message, "data", b""))
    seen.append({"stamp": stamp.nanoseconds, "located": bool(located), "crc": crc})
    headers.append(message.header)
    time.sleep(options.delay)
    header = headers[: options.stuck_after][-1]
    publisher.publish(Empty() if options.headerless else PointStamped(header=header))


stop = threading.Event()
signal.signal(signal.SIGINT, lambda *_: stop.set())
rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
node = rclpy.create_node(f"answers_{options.answer.strip('/')}")
seen, headers, transforms = [], [], Buffer()
publisher = node.create_publisher(Empty if options.headerless else PointStamped, options.answer, 1)
source_type = PointStamped if options.second_stage else Image
if options.with_cloud:
    inputs = (
        Subscriber(node, Image, options.source),
        Subscriber(node, PointCloud2, options.with_cloud),
    )
    pairs = ApproximateTimeSynchronizer(inputs, 10, 0.04)
    pairs.registerCallback(lambda image, _cloud: answer(image))
else:
    node.create_subscription(source_type, options.source, answer, options.queue)
listener = TransformListener(transforms, node)
while not stop.is_set():
    rclpy.spin_once(node, timeout_sec=0.1)
print("RESULT", json.dumps(seen))
