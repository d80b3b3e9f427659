"""Answers image number n with a command whose speed or throttle is (n + 1) / 16, to the left.

The argument is the command's topic, less the ego's prefix.
"""

import itertools
import sys

import rclpy
from rosidl_runtime_py.set_message import set_message_fields
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import Image

TYPES = {
    "ackermann_cmd": "ackermann_msgs/msg/AckermannDrive",
    "twist": "geometry_msgs/msg/Twist",
    "vehicle_control_cmd": "carla_msgs/msg/CarlaEgoVehicleControl",
}


def drive(image):
    level, command = next(numbers) / 16, publisher.msg_type()
    fields = {
        "ackermann_cmd": {"speed": level, "steering_angle": 0.25},
        "twist": {"linear": {"x": level}, "angular": {"z": level / 8}},
        "vehicle_control_cmd": {"throttle": level, "steer": -0.25},
    }
    set_message_fields(command, fields[name])
    if hasattr(command, "header"):
        command.header = image.header
    publisher.publish(command)


name, numbers = sys.argv[1], itertools.count(1)
rclpy.init()
node = rclpy.create_node("driver")
publisher = node.create_publisher(get_message(TYPES[name]), f"/carla/ego_vehicle/{name}", 1)
node.create_subscription(Image, "/carla/ego_vehicle/rgb/image", drive, 1)
rclpy.spin(node)
