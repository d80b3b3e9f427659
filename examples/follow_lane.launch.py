"""follow_lane.py drives a lap of the built-in street. Try output:=, seed:= and rviz:=true."""

import signal
import sys
from pathlib import Path

from launch import LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    EmitEvent,
    ExecuteProcess,
    IncludeLaunchDescription,
    RegisterEventHandler,
)
from launch.event_handlers import OnProcessExit
from launch.events import matches_action
from launch.events.process import SignalProcess

from carla_sync.nodes.launching import share_folder

HERE = Path(__file__).parent
DEFAULTS = {
    "rig": str(HERE / "follow_lane.yaml"),
    "simulator": "builtin",
    "control": "ros",
    "wait_for": "carla/ego_vehicle/ackermann_cmd",
    "speed": "max",
}


def generate_launch_description():
    driver = ExecuteProcess(cmd=[sys.executable, str(HERE / "follow_lane.py")], output="screen")
    stop = SignalProcess(signal_number=signal.SIGINT, process_matcher=matches_action(driver))

    def stop_with_the_bridge(event, _context):
        return EmitEvent(event=stop) if event.process_name.startswith("bridge_node") else None

    return LaunchDescription(
        [
            *(DeclareLaunchArgument(name, default_value=text) for name, text in DEFAULTS.items()),
            IncludeLaunchDescription(str(share_folder() / "launch" / "collect.launch.py")),
            driver,
            RegisterEventHandler(OnProcessExit(on_exit=stop_with_the_bridge)),
        ]
    )
