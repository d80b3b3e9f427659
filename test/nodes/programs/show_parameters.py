"""As a launch prefix, this prints the parameters that ROS would give a node, in its place."""

import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launch stops its helpers when the others end

import json  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

import rclpy  # noqa: E402
from rclpy.signals import SignalHandlerOptions  # noqa: E402

rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
name = Path(sys.argv[1]).name.removesuffix("_node")
node = rclpy.create_node(name, automatically_declare_parameters_from_overrides=True)
values = {key: found.value for key, found in node.get_parameters_by_prefix("").items()}
print("PARAMETERS", json.dumps({node.get_fully_qualified_name(): values}))
node.destroy_node()
rclpy.shutdown()
