"""A node written for ros-bridge. It pauses, steps and plays, drives by hand, and moves the car."""

import json

import rclpy
from carla_msgs.msg import (
    CarlaControl,
    CarlaEgoVehicleControl,
    CarlaEgoVehicleInfo,
    CarlaEgoVehicleStatus,
    CarlaStatus,
)
from geometry_msgs.msg import Point, Pose
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Bool

P = "/carla/hero"
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def listen(kind, topic, qos=100):
    heard = []
    node.create_subscription(kind, topic, heard.append, qos)
    return heard


def until(done):
    while not done():
        rclpy.spin_once(node, timeout_sec=0.05)


def send(topic, message):
    publisher = node.create_publisher(type(message), topic, 10)
    until(publisher.get_subscription_count)
    publisher.publish(message)


def paused():
    return [status.frame for status in statuses if not status.synchronous_mode_running]


rclpy.init()
node = rclpy.create_node("user")
statuses, places = listen(CarlaStatus, "/carla/status"), listen(Odometry, f"{P}/odometry")
states = listen(CarlaEgoVehicleStatus, f"{P}/vehicle_status")
until(lambda: statuses and places and states)
infos = listen(CarlaEgoVehicleInfo, f"{P}/vehicle_info", LATCHED)
until(lambda: infos)
send("/carla/control", CarlaControl(command=CarlaControl.PAUSE))
until(paused)
send("/carla/control", CarlaControl(command=CarlaControl.STEP_ONCE))
until(lambda: len(paused()) == 2)
send("/carla/control", CarlaControl(command=CarlaControl.PLAY))
send(f"{P}/rgb/control/set_transform", Pose(position=Point(z=9.0)))
send(f"{P}/control/set_transform", Pose(position=Point(x=300.0, y=300.0)))
until(lambda: places[-1].pose.pose.position.x > 299)
# Like a carla_manual_control that starts in mid-run, this latches before it has found the bridge.
rclpy.init(context=(context := rclpy.Context()))
late = rclpy.create_node(
    "late", context=context, enable_rosout=False, start_parameter_services=False
)
override = late.create_publisher(Bool, f"{P}/vehicle_control_manual_override", LATCHED)
override.publish(Bool(data=True))
manual = node.create_publisher(CarlaEgoVehicleControl, f"{P}/vehicle_control_cmd_manual", 10)
node.create_timer(0.1, lambda: manual.publish(CarlaEgoVehicleControl(throttle=0.5)))
until(lambda: states[-1].control.throttle == 0.5)
print("RESULT", json.dumps({"paused": paused(), "role": infos[0].rolename}))
