"""Plays a bag half a second at a time, and goes on once the monitor has reported on that time.

The monitor skips frames when it is short of processor time. With this player it never is, so what
it finds does not depend on the speed of the machine.
"""

import sys

import rclpy
import rosbag2_py
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.duration import Duration
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

STEP_NS = 500_000_000

rclpy.init()
node = rclpy.create_node("patient_player")
reader = rosbag2_py.SequentialReader()
reader.open(rosbag2_py.StorageOptions(sys.argv[1], "mcap"), rosbag2_py.ConverterOptions("", ""))
latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
publishers = {
    topic.name: node.create_publisher(
        get_message(topic.type), topic.name, latched if topic.name == "/tf_static" else 100
    )
    for topic in reader.get_all_topics_and_types()
}
clock = node.create_publisher(Clock, "/clock", 10)
reported_ns = [0]
node.create_subscription(
    DiagnosticArray,
    "/diagnostics",
    lambda report: reported_ns.append(Time.from_msg(report.header.stamp).nanoseconds),
    10,
)


def send_clock(time_ns):
    clock.publish(Clock(clock=Time(nanoseconds=time_ns).to_msg()))
    rclpy.spin_once(node, timeout_sec=0.05)


messages = []
while reader.has_next():
    messages.append(reader.read_next())
step_start_ns = messages[0][2]
# The monitor learns what the sensors are from their first messages.
while not node.count_publishers("/diagnostics"):
    for topic, data, time_ns in messages:
        if time_ns < step_start_ns + STEP_NS:
            publishers[topic].publish(data)
    for _ in range(10):
        send_clock(step_start_ns)

for topic, data, time_ns in messages:
    publishers[topic].publish(data)
    if time_ns >= step_start_ns + STEP_NS:
        step_start_ns = time_ns
        for publisher in publishers.values():
            publisher.wait_for_all_acked(Duration(seconds=30))
        while reported_ns[-1] < time_ns:
            send_clock(time_ns)
