"""Once the given topics have one publisher each, prints every visible topic's number of them."""

import json
import sys
import time

import rclpy
from rclpy.topic_or_service_is_hidden import topic_or_service_is_hidden

rclpy.init()
node = rclpy.create_node("graph")
while not all(map(node.count_publishers, sys.argv[1:])):
    time.sleep(0.05)
time.sleep(1.5)
while any(node.count_publishers(topic) > 1 for topic in sys.argv[1:]):
    time.sleep(0.05)
visible = [t for t, _ in node.get_topic_names_and_types() if not topic_or_service_is_hidden(t)]
print("RESULT", json.dumps({topic: node.count_publishers(topic) for topic in visible}))
