"""The bridge as ROS users expect a node to be: services, parameters, namespaces and inclusion."""

import os
import time

import pytest

from support.processes import wait_until
from support.recordings import Recorded
from support.rigs import sensor, write_rig
from support.ros import PROGRAMS, launch, program

# From simulation_interfaces.
UNSUPPORTED, OK, FAILED, ALREADY = 0, 1, 4, 101


def test_it_plays_pauses_steps_and_quits(start, tmp_path):
    pytest.importorskip("simulation_interfaces")
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), duration=3600)
    run = start(*launch(rig=rig, output="bag", paused="true", threshold_ms=20))
    seen = start(*program("controller")).result()
    run.succeeds()
    played_s, ticks, ticks_later = seen.pop("played")
    assert 4 < ticks == ticks_later <= 4 + 20 * 0.5 * (played_s + 0.1) + 1
    refusal, accepted = seen.pop("weather")
    assert "not a weather preset" in refusal and accepted is True
    assert seen == {
        "features": [24, 25, 26, 31, 32],
        "state": 2,
        "parameters": [3600, 20],
        "port": [2, "The CARLA server's port."],
        "no step": [OK, 0],
        "three steps": [OK, 3],
        "one more": [OK, 4],
        "pause again": ALREADY,
        "stop": UNSUPPORTED,
        "speed": ["Bad speed -1; give a number above 0, or max.", True],
        "play": [OK, FAILED],
        "pause": OK,
        "quit": OK,
    }
    recorded = Recorded(tmp_path / "bag")
    assert (recorded.sidecar["status"], len(recorded["odometry"])) == ("interrupted", ticks)


@pytest.mark.skipif(not os.environ.get("CARLA_SYNC_SOAK"), reason="set CARLA_SYNC_SOAK")
def test_a_run_that_quits_after_a_long_rest_has_not_failed(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), duration=3600)
    run = start(*launch(rig=rig, output="bag", paused="true"))

    def call(service, kind, request):
        kind = f"simulation_interfaces/srv/{kind}"
        start("ros2", "service", "call", f"/bridge/{service}", kind, request).succeeds()

    call("step_simulation", "StepSimulation", "{steps: 4}")
    time.sleep(31)  # longer than the recorder waits for a run's last messages
    call("set_simulation_state", "SetSimulationState", "{state: {state: 3}}")
    run.succeeds()
    assert Recorded(tmp_path / "bag").sidecar["status"] == "interrupted"


@pytest.mark.parametrize("repeat", range(50 if os.environ.get("CARLA_SYNC_SOAK") else 1))
def test_two_cars_record_side_by_side_inside_a_users_launch_file(start, tmp_path, repeat):
    write_rig(tmp_path / "rig.yaml", sensor("rgb"), sensor("lidar"), duration=6)
    (tmp_path / "parameters.yaml").write_text(
        "/**:\n  ros__parameters: {threshold_ms: 20, compression: none, split_duration_s: 3.0}\n"
    )
    run = start("ros2", "launch", PROGRAMS / "two_cars.launch.py")
    # Of two that start at once, one gives /clock up at its first tick.
    listed = start(*program("graph", "/a/clock", "/b/clock", "/clock")).result()
    wait_until(lambda: run.output.count("process has finished cleanly") == 6)
    (tmp_path / "leave").touch()
    assert "SIGINT" not in run.succeeds().output

    assert {"/a/carla/red/lidar", "/b/carla/blue/rgb/image", "/a/clock", "/tf"} <= listed.keys()
    assert not [topic for topic in listed if "carla_sync" in topic]
    assert listed["/clock"] == 1
    (dated,) = (tmp_path / "recordings").iterdir()
    for folder, ego in (dated, "red"), (tmp_path / "blue", "blue"):
        recorded = Recorded(folder)
        recorded.assert_accounted_for()
        assert len(recorded[f"/carla/{ego}/lidar"]) == len(recorded["/sync/frames"]) == 60
        assert {message.transforms[0].child_frame_id for message in recorded["/tf"]} == {ego}
        assert recorded.sidecar["sync"]["threshold_ms"] == 20
        assert recorded.sidecar["rig"]["recording"]["compression"] == "none"
        assert len(list(folder.glob("*.mcap"))) == 2


def test_it_says_which_nodes_it_waits_for_and_answers_meanwhile(start):
    arguments = "--ros-args", "-p", "duration:=5", "-p", "port:=2000.0"
    arguments += "-p", "followers:=[sync,recorder]"
    bridge = start("ros2", "run", "carla_sync", "bridge_node", *arguments)
    bridge.wait_for("Waiting for the sync and recorder node")
    asked = start("ros2", "param", "get", "--no-daemon", "--spin-time", 2, "/bridge", "duration")
    assert "Double value is: 5.0" in asked.succeeds().output
