"""Asks for 5 m/s on `twist` or `ackermann_cmd`, and reports the speeds of the last three seconds.

The arguments are the topic, less the ego's prefix, and the simulated seconds to ask for.
"""

import json
import sys

import rclpy
from ackermann_msgs.msg import AckermannDrive
from carla_msgs.msg import CarlaEgoVehicleStatus
from geometry_msgs.msg import Twist, Vector3

name, ticks = sys.argv[1], 20 * int(sys.argv[2])
command = Twist(linear=Vector3(x=5.0)) if name == "twist" else AckermannDrive(speed=5.0)
rclpy.init()
node, speeds_m_s = rclpy.create_node("speed_asker"), []
publisher = node.create_publisher(type(command), f"/carla/ego_vehicle/{name}", 1)


def ask(status):
    speeds_m_s.append(status.velocity)
    publisher.publish(command)


node.create_subscription(CarlaEgoVehicleStatus, "/carla/ego_vehicle/vehicle_status", ask, 10)
while len(speeds_m_s) < ticks:
    rclpy.spin_once(node)
print("RESULT", json.dumps(speeds_m_s[-60:]))
