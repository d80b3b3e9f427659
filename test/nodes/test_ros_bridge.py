"""`ros_bridge.launch.py` and the ros_bridge interface, with the real carla_msgs."""

import json
import os
from importlib.util import find_spec

import pytest

from support.processes import run_command
from support.recordings import P, Recorded, triple
from support.rigs import KINDS, sensor, write_rig
from support.ros import launch, program
from support.ros_bridge import upstream


@pytest.fixture(autouse=True)
def message_packages():
    for package in ("carla_msgs", "derived_object_msgs"):
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")


def bridge(**arguments):
    return launch("ros_bridge", simulator="builtin", **arguments)


def objects_json(folder, *sensors):
    pseudo = [
        {"type": "sensor.pseudo.odom", "id": "odometry"},
        {"type": "actor.pseudo.control", "id": "control"},
    ]
    vehicle = {"type": "vehicle.tesla.model3", "id": "ego_vehicle", "sensors": [*sensors, *pseudo]}
    (folder / "objects.json").write_text(json.dumps({"objects": [vehicle]}))
    return folder / "objects.json"


def test_the_nodes_store_what_one_process_stores_and_ros_plays_it(start, tmp_path):
    sensors = map(sensor, ("rgb", "lidar", "collision"))
    rig = write_rig(tmp_path / "rig.yaml", *sensors, duration=0.6)
    start(*launch(rig=rig, output="nodes", interface="ros_bridge")).succeeds()
    direct = tmp_path / "direct"
    run_command("collect", rig, "--simulator", "builtin", "--interface", "ros_bridge", "-o", direct)
    ours, theirs = Recorded(direct), Recorded(tmp_path / "nodes")
    ours.assert_accounted_for()
    theirs.assert_accounted_for()
    assert (theirs.raw, theirs.log_times) == (ours.raw, ours.log_times)

    echo = start(
        "ros2",
        "topic",
        "echo",
        "--once",
        "--no-daemon",
        f"{P}/objects",
        "derived_object_msgs/msg/ObjectArray",
    )
    player = start("ros2", "bag", "play", direct, "--loop")
    assert "classification_certainty: 255" in echo.succeeds().output
    assert "gnoring" not in player.output


def test_a_node_written_for_ros_bridge_directs_a_run_that_lasts_until_it_is_stopped(
    start, tmp_path
):
    camera = {"type": KINDS["rgb"], "id": "rgb", "image_size_x": 32, "image_size_y": 24}
    camera["attached_objects"] = [{"type": "actor.pseudo.control", "id": "control"}]
    user = start(*program("ros_bridge_user"))
    run = start(
        *bridge(
            objects_definition_file=objects_json(tmp_path, camera),
            role_name="hero",
            spawn_point="5,-33.75,0,0,0,10",
            fixed_delta_seconds=0.1,
            passive="False",
            record="True",
            output="bag",
        )
    )
    seen = user.result()
    run.press_ctrl_c()
    run.wait()
    assert (seen["paused"][1] - seen["paused"][0], seen["role"]) == (1, "hero")
    bag = Recorded(tmp_path / "bag")
    bag.assert_accounted_for()
    assert bag.sidecar["status"] == "complete"
    assert bag.sidecar["topics"]["/tf"]["left_out"] == {}
    assert bag.log_times["/carla/status"] == bag.log_times["/tf"]
    assert bag["/carla/status"][0].fixed_delta_seconds == pytest.approx(0.1)
    first = bag["/carla/hero/odometry"][0].pose.pose
    assert triple(first.position) == pytest.approx([5, -33.75, 0])
    assert first.orientation.z == pytest.approx(0.0872, abs=1e-4)
    assert bag["/tf"][-1].transforms[1].transform.translation.z == 9


def test_a_tick_waits_a_second_for_a_command_and_then_goes_on(start, tmp_path):
    waits = {"synchronous_mode_wait_for_vehicle_control_command": "True"}
    run = start(*bridge(objects_definition_file=objects_json(tmp_path), duration=0.1, **waits))
    assert "No vehicle command came within 1 s" in run.succeeds().output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"twon": "Town03"}, "did you mean town"),
        ({"town": "my.xodr"}, "no OpenDRIVE file"),
        ({"spawn_point": "1,2"}, "x,y,z,roll,pitch,yaw"),
        ({"role_name": "a", "ego_vehicle_role_name": "b"}, "disagree"),
    ],
)
def test_arguments_that_cannot_be_followed_are_refused(start, arguments, words):
    run = start(*bridge(**arguments))
    assert run.process.wait(60)
    assert words in run.output


def test_a_missing_message_package_comes_with_the_way_to_get_it(monkeypatch):
    from carla_sync.errors import BadInputError
    from carla_sync.nodes.bridge import commands

    monkeypatch.setattr(commands, "find_spec", lambda name: name != "carla_msgs")
    commands.require_installed(["derived_object_msgs/msg/ObjectArray"])
    with pytest.raises(BadInputError, match=r"needs carla_msgs\. Clone .*ros-carla-msgs"):
        commands.require_installed(["carla_msgs/msg/CarlaStatus"])


@pytest.mark.parametrize(
    ("package", "topic", "seconds"),
    [("carla_twist_to_control", "twist", 11), ("carla_ackermann_control", "ackermann_cmd", 32)],
)
def test_ros_bridges_own_controllers_hold_a_speed(start, tmp_path, package, topic, seconds):
    if os.environ["ROS_DISTRO"] != "humble":
        pytest.skip("ros-bridge's controllers are built for Humble")
    line = f"source {upstream('setup.bash')} && exec ros2 launch {package} {package}.launch.py"
    start("bash", "-c", line)
    asker = start(*program("speed_asker", topic, seconds))
    run = start(
        *bridge(objects_definition_file=objects_json(tmp_path), record="True", output="bag")
    )
    speeds_m_s = asker.result()
    run.press_ctrl_c()
    run.wait()
    assert speeds_m_s == pytest.approx([5] * 60, rel=0.1)
    commands = Recorded(tmp_path / "bag")["drive_command"][-100:]
    assert {message.status[0].name for message in commands} == {"pedals"}
