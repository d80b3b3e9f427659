"""Most of these launch a program in each node's place, which prints what rclpy gives it."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.recordings import Recorded
from support.rigs import sensor, write_rig
from support.ros import PROGRAMS, launch

SHOW = f"launch-prefix:={sys.executable} {PROGRAMS / 'show_parameters.py'}"
PARENT = """
from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription
from launch_ros.actions import Node, SetParameter
from carla_sync.nodes.launching import share_folder

def generate_launch_description():
    return LaunchDescription([
        DeclareLaunchArgument("output", default_value="screen"),
        SetParameter("shared", 1),
        IncludeLaunchDescription(str(share_folder() / "launch" / "collect.launch.py")),
        Node(package="carla_sync", executable="sync_node", namespace="own", output="screen"),
    ])
"""


@pytest.fixture
def parameters(start, tmp_path):
    """Gives the parameters of each node that a command starts, with this as params.yaml."""

    def of(command, text=None):
        if text:
            (tmp_path / "params.yaml").write_text(text.replace("RP", "ros__parameters"))
            command = [*command, "params_file:=params.yaml"]
        shown = re.findall(r"PARAMETERS (.*)", start(*command, SHOW).succeeds().output)
        return {name: values for line in shown for name, values in json.loads(line).items()}

    return of


def holds(values, **expected):
    return {name: values.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("file", "arguments", "message"),
    [
        ("collect", {"durration": 5}, "argument durration; did you mean duration?"),
        ("collect", {"zzz": 5}, "argument zzz; use one of rig, output"),
        ("record", {"topic": "/a"}, "did you mean topics?"),
        ("replay", {"bga": "a"}, "did you mean bag?"),
        ("follow_lane", {"ouput": "a"}, "did you mean output?"),
        ("replay", {}, "There is nothing to play"),
        ("collect", {"record": "maybe"}, "Bad record 'maybe'"),
        ("record", {"params_file": "absent.yaml"}, "Cannot read absent.yaml"),
        ("replay", {"params_file": "flat.yaml"}, "then ros__parameters"),
        ("collect", {"params_file": "bridge.yaml", "namespace": "a"}, "write /**/bridge"),
        ("follow_lane", {"params_file": "bridge.yaml", "namespace": "a"}, "write /**/bridge"),
    ],
)
def test_bad_arguments_start_nothing(start, tmp_path, file, arguments, message):
    (tmp_path / "flat.yaml").write_text("rate: 2")
    (tmp_path / "bridge.yaml").write_text("bridge: {ros__parameters: {seed: 2}}")
    run = start(*launch(file, **arguments))
    assert run.wait() != 0
    assert message in run.output
    assert "process started" not in run.output


@pytest.mark.quick
def test_arguments_reach_the_nodes_that_need_them(parameters):
    of_recorder = {"output": "2024", "extra": "^/a|/b$", "storage": "sqlite3"}
    of_bridge = {"split_size_mb": "5", "split_duration_s": "2.5"}
    found = parameters(launch(**of_recorder, **of_bridge))
    assert holds(found["/recorder"], **of_recorder, **dict.fromkeys(of_bridge))
    assert holds(found["/bridge"], **of_bridge, **dict.fromkeys(of_recorder))
    found = parameters(launch("record", storage="sqlite3"))
    assert (found["/recorder"]["storage"], found["/sync"].get("storage")) == ("sqlite3", None)


def test_a_given_argument_overrides_the_file_even_as_its_default(parameters):
    text = """
    /**: {RP: {duration: 5, record: false, port: 3000, namespace: a}}
    /**/bridge: {RP: {seed: 1, speed: 2}}
    /a/sync: {RP: {threshold_ms: 20, use_sim_time: true}}
    /a/recorder: {RP: {output: from_file}}
    """
    found = parameters(launch(seed=2, speed="auto", record="true"), text)
    assert holds(found["/a/bridge"], duration="5", port="3000", seed="2", speed=None)
    assert holds(found["/a/bridge"], threshold_ms="20", use_sim_time=False)
    assert holds(found["/a/sync"], use_sim_time=True)
    assert holds(found["/a/recorder"], output="from_file", duration=None)
    assert parameters(launch(), text).keys() == {"/a/bridge", "/a/sync"}


def test_record_and_replay_take_a_file(parameters, tmp_path):
    found = parameters(launch("record"), "recorder: {RP: {topics: [/a, /b], use_sim_time: on}}")
    for node in ("/sync", "/recorder"):
        assert holds(found[node], topics="/a,/b", use_sim_time=True)
    (tmp_path / "metadata.yaml").touch()
    found = parameters(launch("replay"), "player: {RP: {bag: ., rviz: false, loop: true}}")
    assert holds(found["/player"], bag=str(tmp_path), loop=True)


def test_a_file_overrides_the_defaults_of_the_example(parameters):
    found = parameters(launch("follow_lane", seed=3), "bridge: {RP: {speed: 1}}")
    assert holds(found["/bridge"], speed="1", control="ros", seed="3")


def test_a_parent_of_the_same_name_keeps_its_own_arguments_and_parameters(parameters, tmp_path):
    (tmp_path / "collect.launch.py").write_text(PARENT)
    command = ["ros2", "launch", "collect.launch.py", "model:=large"]
    found = parameters(command, "/**: {RP: {output: from_file, depth: 3}}")
    assert holds(found["/recorder"], output="from_file", depth="3", shared=1)
    assert holds(found["/own/sync"], depth=None, shared=1)
    assert "/recorder" in parameters(command, "planner: {RP: {record: false}}")


def test_a_run_is_recorded_as_its_file_says(each_dds, start, tmp_path):
    write_rig(tmp_path / "rig.yaml", sensor("lidar"), duration=60)
    (tmp_path / "params.yaml").write_text(
        "/**: {ros__parameters: {rig: rig.yaml, duration: 1, seed: 7, output: bag}}"
    )
    start(*launch(params_file="params.yaml", split_duration_s=0.5)).succeeds()
    recorded = Recorded(tmp_path / "bag")
    assert (recorded.sidecar["seed"], len(recorded["lidar"])) == (7, 10)
    assert len(list((tmp_path / "bag").glob("*.mcap"))) == 2


FAST_DDS_2 = "FASTRTPS_DEFAULT_PROFILES_FILE", ["heartbeatPeriod", "nackResponseDelay"]
FAST_DDS_3 = "FASTDDS_DEFAULT_PROFILES_FILE", ["heartbeat_period", "nack_response_delay"]


@pytest.mark.parametrize("discovery", ["LOCALHOST", "SUBNET"])
@pytest.mark.parametrize(
    ("distro", "names"),
    [("jazzy", FAST_DDS_2), *((name, FAST_DDS_3) for name in ("kilted", "lyrical", "rolling"))],
)
def test_fast_dds_gets_the_names_of_its_release(monkeypatch, distro, names, discovery):
    """The names are those in XMLParserCommon.cpp of Fast DDS 2.14.5, 3.2.5 and 3.6.2."""
    from carla_sync.nodes.launching import dds_profiles

    for name in ("ROS_LOCALHOST_ONLY", FAST_DDS_2[0], FAST_DDS_3[0]):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ROS_DISTRO", distro)
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", discovery)
    variable, elements = names
    environment = dds_profiles(sends_images=True)
    assert environment.keys() - {"CYCLONEDDS_URI"} == {variable}
    profile = Path(environment[variable]).read_text()
    times = ElementTree.fromstring(profile).find(".//{*}times")
    assert [element.tag.rpartition("}")[2] for element in times] == elements
    assert ("UDPv4" in profile) == (discovery == "SUBNET")
