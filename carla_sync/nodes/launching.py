"""Provides the parts that the launch files share. `ros2 launch` runs on the system's Python, so
this module imports nothing that pip installs."""

import os
import secrets
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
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
from launch.logging import get_logger
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node, PushRosNamespace
from launch_ros.parameter_descriptions import ParameterValue

from carla_sync.files.config import expand_home, suggestion, yaml_text
from carla_sync.files.ros_parameters import BOOLEANS, FileValues, read_parameter_file
from carla_sync.messages import topics
from carla_sync.runtime import LAUNCH_ID, LAUNCH_PID

THIS_LAUNCH = {LAUNCH_PID: str(os.getpid())}
THIS_RUN = THIS_LAUNCH | {LAUNCH_ID: LaunchConfiguration(LAUNCH_ID)}
LOCKSTEP_ARGUMENTS = {
    "wait_for": (
        "",
        "Comma-separated topics that your nodes publish. After each frame, the run waits for a "
        "message on each.",
    ),
    "wait_timeout_s": (
        "60",
        "Seconds to wait for each message on a wait_for topic. 0 is no limit.",
    ),
}
STORAGE_ARGUMENT = (
    "",
    "Bag format: mcap (the default), sqlite3, or mcap_threaded, which compresses faster.",
)

# Long enough to restore a server and finish a bag before launch escalates to SIGKILL.
_SHUTDOWN_TIMEOUT_S = "60"
# Many launch files have an `output` argument that says where their nodes print.
_LAUNCH_OUTPUTS = ("screen", "log", "both", "own_log", "full")
_DISPLAYED = [topics.STATIC_MARKERS.lstrip("/"), *(f"viewer/{name}" for name in topics.VIEWED)]
_COMMON_ARGUMENTS = {
    "namespace": ("", "ROS namespace for the nodes, their services and their topics."),
    "params_file": ("", "A ROS parameter file. Its values apply unless an argument is given."),
}
# Launch itself reads these from the command line, though no file declares them.
_ARGUMENTS_OF_LAUNCH = (
    "emulate_tty",
    "launch-prefix",
    "launch-prefix-filter",
    "ros_namespace",
    "sigkill_timeout",
    "sigterm_timeout",
)
# The launch configuration that holds the arguments which nobody gave, with their defaults.
_DEFAULTED = "carla_sync_defaulted_arguments"
# The launch configuration that is set when every argument on the command line is ours.
_OWNS_COMMAND_LINE = "carla_sync_owns_command_line"
# Fast DDS 3 renamed these elements, and rejects a whole file that has an old name.
_FAST_DDS_3_NAMES = {
    "heartbeatPeriod": "heartbeat_period",
    "nackResponseDelay": "nack_response_delay",
}

# Maps each launch argument's name to its default and its help.
Arguments = Mapping[str, tuple[str | None, str]]


class RunFailed(Exception):
    """Makes `ros2 launch` exit with a failure, which only an exception can do."""


def describe(
    arguments: Arguments,
    build: Callable[[dict[str, Any]], list[Any]],
    nodes: Sequence[str] = ("bridge", "sync", "recorder"),
) -> LaunchDescription:
    """Returns a launch description that declares `arguments` and runs the actions that `build`
    makes from their values. `nodes` names the nodes that the parameter file may configure.
    Everything is in a scoped group, so that another launch file can include it, even twice."""

    def with_values(context: LaunchContext) -> list[Any]:
        settings = context.launch_configurations
        settings[LAUNCH_ID] = secrets.token_hex(4)
        values = {name: settings[name] for name in (*arguments, "namespace")}
        defaulted = settings[_DEFAULTED]
        given = {name: text for name, text in values.items() if defaulted.get(name) != text}
        if values.get("output") in _LAUNCH_OUTPUTS and _is_included(context):
            values["output"] = ""
            given.pop("output", None)
        if settings["params_file"]:
            values |= _apply_parameter_file(context, nodes, values, given) | given
        flags = {
            name: flag(name, values[name])
            for name, (default, _) in arguments.items()
            if default in ("true", "false")
        }
        namespace = _namespace_to_enter(context, values.pop("namespace"))
        entering = [PushRosNamespace(namespace)] if namespace else []
        return [*entering, *build(values | flags)]

    actions = [*declare({**arguments, **_COMMON_ARGUMENTS}), OpaqueFunction(function=with_values)]
    return refusing_unknown_arguments([GroupAction(actions)])


def declare(arguments: Arguments) -> list[Any]:
    """Declares the launch arguments, and notes which kept their defaults, so that a parameter file
    can override those."""

    def note_defaults(context: LaunchContext) -> None:
        settings = context.launch_configurations
        absent = {name: text for name, (text, _) in arguments.items() if name not in settings}
        settings[_DEFAULTED] = settings.get(_DEFAULTED, {}) | absent

    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=text)
        for name, (default, text) in arguments.items()
    ]
    return [OpaqueFunction(function=note_defaults), *declarations]


def refusing_unknown_arguments(actions: Sequence[Any]) -> LaunchDescription:
    """Returns a launch description of these actions that fails on an undeclared command-line
    argument, such as a misspelt one. The check is skipped if another launch file includes this one,
    since the arguments are then that file's."""

    def check(context: LaunchContext) -> None:
        if _is_included(context):
            return
        context.launch_configurations[_OWNS_COMMAND_LINE] = "true"
        known = [argument.name for argument in description.get_launch_arguments()]
        for name in (argument.partition(":=")[0] for argument in context.argv):
            if name not in (*known, *_ARGUMENTS_OF_LAUNCH):
                raise RunFailed(f"Unknown launch argument {name}; {suggestion(name, known)}")

    description = LaunchDescription([OpaqueFunction(function=check), *actions])
    return description


def flag(name: str, text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise RunFailed(f"Bad {name} {text!r}; use true or false.")
    return BOOLEANS[text.lower()]


def warn_of_unused(of_recorder: Mapping[str, str]) -> None:
    """Warns of recorder arguments that were given with record:=false. They are not an error, since
    a parent launch file may pass them and switch `record` off."""
    if given := [name for name, value in of_recorder.items() if value]:
        get_logger("carla_sync").warning(f"With record:=false, {', '.join(given)} has no effect.")


def changed(values: Mapping[str, Any], arguments: Arguments) -> dict[str, Any]:
    """Returns the launch arguments that differ from their defaults. Only these go to the nodes,
    because a default that was passed too would override the parameter file."""
    return {
        name: value
        for name, value in values.items()
        if (str(value).lower() if isinstance(value, bool) else value) != arguments[name][0]
    }


def _is_included(context: LaunchContext) -> bool:
    """Says whether another launch file, perhaps one of the same name, has included this one."""
    own = Path(context.locals.current_launch_file_path)
    if "carla_sync" in sys.argv and own.name in sys.argv:
        return False
    return os.path.realpath(own) not in map(os.path.realpath, sys.argv)


def _namespace_to_enter(context: LaunchContext, namespace: str) -> str:
    """Returns the namespace to push, or empty text if a parent launch file has already pushed
    it."""
    current = context.launch_configurations.get("ros_namespace", "")
    return "" if f"{current}/".endswith(f"/{namespace.strip('/')}/") else namespace


def _apply_parameter_file(
    context: LaunchContext,
    nodes: Sequence[str],
    values: Mapping[str, str],
    given: Mapping[str, str],
) -> dict[str, str]:
    """Reads `params_file`. Returns the values in it that are launch arguments, and passes the rest
    to the nodes as parameters."""
    settings = context.launch_configurations
    path = expand_home(settings["params_file"])

    def read(namespace: str) -> FileValues:
        current = settings.get("ros_namespace", "")
        inside = Path("/", current, _namespace_to_enter(context, namespace))
        return read_parameter_file(path, str(inside), nodes, values.keys())

    found = read(values["namespace"])
    if "namespace" in found.arguments and "namespace" not in given:
        namespace = found.arguments["namespace"]
        found = read(namespace)
        found.arguments["namespace"] = namespace
    # A parent's file is usually meant for the parent's own nodes.
    if found.unused and _OWNS_COMMAND_LINE in settings:
        problem = (
            f"{path} has values for {', '.join(found.unused)}, which this launch does not start. "
            f"Its nodes are {', '.join(nodes)}; in a namespace, write /**/{nodes[0]}."
        )
        if not found.applies:
            raise RunFailed(problem)
        get_logger("carla_sync").warning(problem)
    if found.others:
        sections = {f"/**/{name}": {"ros__parameters": own} for name, own in found.others.items()}
        others = _scratch_file(f"{settings[LAUNCH_ID]}.yaml", yaml_text(sections))
        # SetParametersFromFile would add it to a parent's list, and so to the parent's nodes.
        settings["global_params"] = [*settings.get("global_params", []), str(others)]
    return found.arguments


@cache
def _scratch_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="carla_sync_launch_")


def _scratch_file(name: str, text: str) -> Path:
    """Writes a file that lasts as long as this process."""
    path = Path(_scratch_folder().name, name)
    if not path.exists():  # a node may be reading it already
        path.write_text(text)
    return path


def share_folder() -> Path:
    return Path(get_package_share_directory("carla_sync"))


def config_file(name: str) -> Path:
    return share_folder() / "config" / name


def dds_profiles(*, sends_images: bool) -> dict[str, str]:
    """Returns the environment variables that select our DDS profiles for large messages, except
    where the user has set their own."""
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
        if os.environ.get("ROS_DISTRO", "") < "kilted":  # their names are in alphabetical order
            environment["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(profile)
        else:
            environment["FASTDDS_DEFAULT_PROFILES_FILE"] = str(_for_fast_dds_3(profile))
    return environment


def _for_fast_dds_3(profile: Path) -> Path:
    text = profile.read_text()
    for old, new in _FAST_DDS_3_NAMES.items():
        text = text.replace(old, new)
    return _scratch_file(profile.name, text)


def use_dds_profiles() -> None:
    """Selects our DDS profiles for this process. Call it before starting ROS. It does nothing after
    a pip install that has no share folder."""
    with suppress(PackageNotFoundError):
        os.environ.update(dds_profiles(sends_images=True))


def node(name: str, *, in_run: bool = False, sends_images: bool = False, **parameters: Any) -> Node:
    """Returns the launch action for one of our nodes, such as `sync`. `in_run` ties the node to
    this launch's simulated run, so that it does not look for live sensors."""
    # By default, launch would read an output named 2024 or `on` as YAML.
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
        additional_env=dds_profiles(sends_images=sends_images)
        | (THIS_RUN if in_run else THIS_LAUNCH),
        sigterm_timeout=_SHUTDOWN_TIMEOUT_S,
        sigkill_timeout=_SHUTDOWN_TIMEOUT_S,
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
    """Returns the processes, with handlers that stop them all once every essential process has
    ended or one has failed. The processes of a parent launch file keep running; if there are none,
    the launch ends."""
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
