"""A user's launch file with an `output` of its own, a parameter file, two runs, and a process
that ends once a file named `leave` exists."""

from launch import LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    GroupAction,
    IncludeLaunchDescription,
)
from launch.substitutions import PathJoinSubstitution
from launch_ros.actions import PushRosNamespace, SetParametersFromFile
from launch_ros.substitutions import FindPackageShare

COLLECT = PathJoinSubstitution([FindPackageShare("carla_sync"), "launch", "collect.launch.py"])


def collect(**arguments):
    given = {"rig": "rig.yaml", "simulator": "builtin", "speed": "1"} | arguments
    return IncludeLaunchDescription(COLLECT, launch_arguments=given.items())


def generate_launch_description():
    return LaunchDescription(
        [
            DeclareLaunchArgument("output", default_value="screen"),
            SetParametersFromFile("parameters.yaml"),
            GroupAction([PushRosNamespace("a"), collect(ego="red", namespace="a")]),
            GroupAction([collect(ego="blue", namespace="b", output="blue")]),
            ExecuteProcess(cmd=["sh", "-c", "until [ -e leave ]; do sleep 0.1; done"], name="own"),
        ]
    )
