"""Parts that the launch files share. `ros2 launch` runs on the system's Python, so this module
imports nothing that pip installs."""

import os
import secrets
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ament_index_python.packages import PackageNotFoundError, get_package_share_directory
from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    EmitEvent,
    GroupAction,
    OpaqueFunction,
    RegisterEventHandler,
)
from launch.event_handlers import OnProcessExit, OnShutdown
from launch.events.process import SignalProcess
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node, PushRosNamespace
from launch_ros.parameter_descriptions import ParameterValue

from carla_sync.messages import topics
from carla_sync.runtime import LAUNCH_ID, LAUNCH_PID

THIS_LAUNCH = {LAUNCH_ID: LaunchConfiguration(LAUNCH_ID), LAUNCH_PID: str(os.getpid())}
LOCKSTEP_ARGUMENTS = {
    "wait_for": ("", "Comma-separated topics. Time does not pass a frame until each answers it."),
    "wait_timeout_s": ("60", "How long a topic of wait_for may take. 0 is no limit."),
}

# Long enough to restore a server and finish a bag before launch escalates to SIGKILL.
_PATIENCE_S = "60"
_BOOLEANS = ["true", "false", "True", "False", "1", "0"]
# Many launch files have an `output` argument that says where their nodes print.
_LAUNCH_OUTPUTS = ("screen", "log", "both", "own_log", "full")
_DISPLAYED = [f"viewer/{name}" for name in topics.VIEWED]
_NAMESPACE_HELP = "For the nodes, their services and their topics."

# Each one's default and help.
Arguments = Mapping[str, tuple[str | None, str]]


class RunFailed(Exception):
    """The only way to make `ros2 launch` exit with a failure."""


def describe(arguments: Arguments, build: Any) -> LaunchDescription:
    """`build` turns the arguments' values into actions. All of it is in a scope of its own, so that
    another launch file can include it, even twice."""

    def with_values(context: LaunchContext) -> Any:
        settings = context.launch_configurations
        settings[LAUNCH_ID] = secrets.token_hex(4)
        values = {name: settings[name] for name in arguments}
        if values.get("output") in _LAUNCH_OUTPUTS and _is_included(context):
            values["output"] = ""
        flags = {
            name: is_true(values[name])
            for name, (default, _) in arguments.items()
            if default in _BOOLEANS[:2]
        }
        # A parent with a `namespace` argument of its own has usually entered it already.
        namespace = settings["namespace"]
        is_inside = f"{settings.get('ros_namespace', '')}/".endswith(f"/{namespace.strip('/')}/")
        entering = [PushRosNamespace(namespace)] if namespace and not is_inside else []
        return [*entering, *build(values | flags)]

    declarations = [
        DeclareLaunchArgument(
            name,
            default_value=default,
            description=text,
            choices=_BOOLEANS if default in _BOOLEANS[:2] else None,
        )
        for name, (default, text) in {**arguments, "namespace": ("", _NAMESPACE_HELP)}.items()
    ]
    return LaunchDescription([GroupAction([*declarations, OpaqueFunction(function=with_values)])])


def is_true(text: str) -> bool:
    return text.lower() in ("true", "1")


def changed(values: Mapping[str, Any], arguments: Arguments) -> dict[str, Any]:
    """Those that are not at their default, since the rest would override a parameter file."""
    return {
        name: value
        for name, value in values.items()
        if (str(value).lower() if isinstance(value, bool) else value) != arguments[name][0]
    }


def _is_included(context: LaunchContext) -> bool:
    own_name = Path(context.locals.current_launch_file_path).name
    return own_name not in (Path(argument).name for argument in sys.argv)


def share_folder() -> Path:
    return Path(get_package_share_directory("carla_sync"))


def config_file(name: str) -> Path:
    return share_folder() / "config" / name


def dds_profiles(*, sends_images: bool) -> dict[str, str]:
    """Our large-message profiles, wherever the user has none of their own."""
    environment = {}
    if not os.environ.get("CYCLONEDDS_URI"):
        environment["CYCLONEDDS_URI"] = f"file://{config_file('cyclonedds.xml')}"
    own_fast_dds = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
    # Only a sender needs the large segment, and shared memory is scarce in a container.
    if sends_images and not any(map(os.environ.get, own_fast_dds)):
        local = os.environ.get("ROS_LOCALHOST_ONLY") == "1" or (
            os.environ.get("ROS_DISTRO") != "humble"
            and os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE") in ("LOCALHOST", "OFF")
        )
        profile = config_file("fastdds_localhost.xml" if local else "fastdds.xml")
        environment[own_fast_dds[0]] = str(profile)
    return environment


def use_dds_profiles() -> None:
    """For this process, before it starts ROS. A pip install may have no share folder."""
    with suppress(PackageNotFoundError):
        os.environ.update(dds_profiles(sends_images=True))


def node(name: str, *, sends_images: bool = False, **parameters: Any) -> Node:
    """Text stays text: by default launch would read an output named 2024 or `on` as YAML."""
    typed = {
        key: ParameterValue(value, value_type=type(value))
        for key, value in parameters.items()
        if value != ""
    }
    return Node(
        package="carla_sync",
        executable=f"{name}_node",
        parameters=[typed] if typed else None,
        output="screen",
        additional_env=dds_profiles(sends_images=sends_images) | THIS_LAUNCH,
        sigterm_timeout=_PATIENCE_S,
        sigkill_timeout=_PATIENCE_S,
    )


def viewer_and_rviz() -> list[Node]:
    rviz = Node(
        package="rviz2",
        executable="rviz2",
        arguments=["-d", str(config_file("carla_sync.rviz"))],
        parameters=[{"use_sim_time": True}],
        remappings=[(f"/{topic}", topic) for topic in ("clock", *_DISPLAYED)],
        additional_env=dds_profiles(sends_images=False),
    )
    return [node("viewer", sends_images=True), rviz]


def until_all_end(essential: Sequence[Any], *, helpers: Sequence[Any] = ()) -> list[Any]:
    """The processes, and handlers that stop them all once the essential ones have ended or one has
    failed. A parent launch file's processes go on. With none, the launch then ends by itself."""
    running = {*essential, *helpers}
    signalled: set[Any] = set()
    failures: list[str] = []

    def on_exit(event: Any, context: LaunchContext) -> Any:
        running.discard(event.action)
        if event.action in helpers:
            return None
        if event.returncode:
            failures.append(f"{event.process_name} failed")
        if context.is_shutdown:
            return report_failure()
        if failures or running.isdisjoint(essential):
            others = running - signalled
            signalled.update(others)
            stop = SignalProcess(signal_number=signal.SIGINT, process_matcher=others.__contains__)
            return EmitEvent(event=stop)
        return None

    def on_shutdown(event: Any, _context: LaunchContext) -> None:
        if event.reason == "idle":
            report_failure()

    def report_failure() -> None:
        if failures:
            raise RunFailed(failures[0])

    handlers = [OnProcessExit(target_action=process, on_exit=on_exit) for process in running]
    handlers.append(OnShutdown(on_shutdown=on_shutdown))
    return [*map(RegisterEventHandler, handlers), *essential, *helpers]
