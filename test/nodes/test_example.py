import os
from pathlib import Path

import numpy as np

from support.recordings import P, Recorded, triple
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
