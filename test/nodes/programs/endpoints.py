"""Prints what `ros2 topic info --verbose` would for each argument: its nodes and their QoS."""

import json
import sys
import time

import rclpy


def described(endpoints):
    profiles = {one.node_name: one.qos_profile for one in endpoints}
    return {name: [qos.reliability.name, qos.durability.name] for name, qos in profiles.items()}


rclpy.init()
node, found = rclpy.create_node("endpoints"), {}
while not {"bridge", "sync", "recorder"} <= set(node.get_node_names()):
    time.sleep(0.05)
time.sleep(3)
for topic in sys.argv[1:]:
    found[topic] = {
        "publishers": described(node.get_publishers_info_by_topic(topic)),
        "subscribers": described(node.get_subscriptions_info_by_topic(topic)),
    }
print("RESULT", json.dumps(found))
