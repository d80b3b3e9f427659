"""A user's filter with a queue of one, which inverts each image. Arguments: its input and output
topics, and the number of images that it passes on. With --restamp it forgets their stamps."""

import sys
import time

import numpy as np
import rclpy
from sensor_msgs.msg import Image

source, target, limit = sys.argv[1:4]


def invert(image):
    seen.append(image.header.stamp)
    time.sleep(0.05)
    image.data = (255 - np.frombuffer(image.data, np.uint8)).tobytes()
    if "--restamp" in sys.argv:
        image.header = Image().header
    if len(seen) <= int(limit):
        publisher.publish(image)


rclpy.init()
node, seen = rclpy.create_node("inverter"), []
publisher = node.create_publisher(Image, target, 10)
node.create_subscription(Image, source, invert, 1)
rclpy.spin(node)
