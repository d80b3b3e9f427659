import json
import os
import sys
from pathlib import Path

import numpy as np

from support.foreign_bags import run
from support.recordings import P, Recorded, triple
from support.rigs import sensor, write_rig
from support.ros import launch, program

RIG = Path(__file__).parents[2] / "examples" / "follow_lane.yaml"
REPEATED_S = 50 if os.environ.get("CARLA_SYNC_SOAK") else 6


def test_it_drives_a_lap_and_a_slower_node_repeats_it_exactly(start, tmp_path):
    assert start(*launch("follow_lane", output="lap")).wait(timeout_s=900) == 0
    lap = Recorded(tmp_path / "lap")
    assert not lap["collision"] and not lap["lane_invasion"]
    x, y, _ = np.array([triple(m.pose.pose.position) for m in lap["odometry"]]).T
    assert np.ptp(np.unwrap(np.arctan2(y, x))) > 2 * np.pi  # around the central block
    # The car ahead halts from 10 s to 18 s.
    speeds = [m.twist.twist.linear.x for m in lap["odometry"]]
    assert speeds[8 * 20] > 5 and speeds[17 * 20] < 0.1 and speeds[25 * 20] > 5

    start(*program("hesitant_driver"))
    driven = {"control": "ros", "wait_for": f"{P}/ackermann_cmd", "speed": "max"}
    assert start(*launch(rig=RIG, output="again", duration=REPEATED_S, **driven)).wait(900) == 0
    again = Recorded(tmp_path / "again")
    assert len(again["lidar"]) == 10 * REPEATED_S
    for topic, messages in again.raw.items():
        assert messages == lap.raw[topic][: len(messages)], topic


def test_on_an_empty_road_it_arrives_at_a_red_light_and_waits(start, tmp_path):
    start(sys.executable, RIG.with_suffix(".py"))
    driven = {"control": "ros", "wait_for": f"{P}/ackermann_cmd", "speed": "max"}
    rig = tmp_path / "empty.yaml"
    rig.write_text(RIG.read_text().replace("walkers: 0", "walkers: 0, traffic_density: 0"))
    assert start(*launch(rig=rig, output="red", duration=28, **driven)).wait(900) == 0
    last = Recorded(tmp_path / "red")["odometry"][-1]
    # The stop line is at y = 1, and the car's nose is 2.2 m ahead of its origin.
    assert 3.2 < last.pose.pose.position.y < 5 and last.twist.twist.linear.x < 0.1


def test_the_readmes_recipe_scores_the_example_detector(start, tmp_path):
    lidar = sensor("lidar", {"channels": 64, "points_per_second": 400_000}, id="lidar_top", z=2.5)
    rig = write_rig(tmp_path / "rig.yaml", lidar, duration=0.3)
    start(sys.executable, RIG.with_name("detect_objects.py"))
    start(*launch(rig=rig, wait_for="/detections", extra="/detections", output="run1")).succeeds()
    run("evaluate", tmp_path / "run1", "--detections", "/detections", "-o", tmp_path / "scores")
    scores = json.loads((tmp_path / "scores/scores.json").read_text())
    assert (scores["frames"], scores["frames_without_answer"]) == (3, 0)
    assert scores["ap"]["car"] > 0.2
