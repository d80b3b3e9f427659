"""Lets follow_lane.py drive a lap of the built-in street. Try output:=, seed:= and rviz:=true."""

import signal
import sys
from pathlib import Path

from launch.actions import EmitEvent, ExecuteProcess, IncludeLaunchDescription, RegisterEventHandler
from launch.event_handlers import OnProcessExit
from launch.events import matches_action
from launch.events.process import SignalProcess

from carla_sync.nodes import launching

HERE = Path(__file__).parent
# The arguments of collect.launch.py that have another default here.
ARGUMENTS = {
    "rig": (str(HERE / "follow_lane.yaml"), "A rig file, or a shipped rig's name."),
    "simulator": ("builtin", "The simulator: carla or builtin."),
    "control": ("ros", "Who drives: autopilot or ros."),
    "wait_for": (
        "carla/ego_vehicle/ackermann_cmd",
        "The run waits for a message on these topics after each frame.",
    ),
    "speed": ("max", "Limit on the real-time factor, or max for no limit."),
}


def generate_launch_description():
    driver = ExecuteProcess(cmd=[sys.executable, str(HERE / "follow_lane.py")], output="screen")
    stop = SignalProcess(signal_number=signal.SIGINT, process_matcher=matches_action(driver))

    def stop_with_the_bridge(event, _context):
        return EmitEvent(event=stop) if event.process_name.startswith("bridge_node") else None

    return launching.refusing_unknown_arguments(
        [
            *launching.declare(ARGUMENTS),
            IncludeLaunchDescription(
                str(launching.share_folder() / "launch" / "collect.launch.py")
            ),
            driver,
            RegisterEventHandler(OnProcessExit(on_exit=stop_with_the_bridge)),
        ]
    )
