"""A user's launch file, in which the bridge publishes its camera on /unfiltered."""

from launch import LaunchDescription
from launch.actions import IncludeLaunchDescription
from launch.substitutions import PathJoinSubstitution
from launch_ros.actions import SetRemap
from launch_ros.substitutions import FindPackageShare

COLLECT = PathJoinSubstitution([FindPackageShare("carla_sync"), "launch", "collect.launch.py"])


def generate_launch_description():
    return LaunchDescription(
        [
            SetRemap("bridge:/carla/ego_vehicle/rgb/image", "/unfiltered"),
            IncludeLaunchDescription(COLLECT),
        ]
    )
