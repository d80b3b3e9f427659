"""Choosing views of a moving board: the shipped rig, through the commands in the manual."""

import math

import numpy as np
import pytest

from support.boards import BOARD, calibrate, errors, run, true_transform
from support.recordings import Recorded


@pytest.mark.slow
def test_both_calibrations_from_one_bag_of_a_moving_board(tmp_path):
    bag = tmp_path / "bag"
    collected = run(
        "collect", "checkerboard", "--simulator", "builtin", "--duration", 14, "-o", bag
    )
    assert collected.exit_code == 0
    recorded = Recorded(bag)
    assert recorded.sidecar["map"] == "checkerboard"

    camera, _ = calibrate("camera", bag, tmp_path / "camera.yaml", *BOARD)
    focal_px = 640 / math.tan(math.radians(40))
    truth = [focal_px, 0, 639.5, 0, focal_px, 359.5, 0, 0, 1]
    assert camera["camera_matrix"]["data"] == pytest.approx(truth, abs=3)
    assert not camera["start"]["improved"]

    found, _ = calibrate("board", bag, tmp_path / "board.yaml", *BOARD, "--camera", "rgb_front")
    turn_deg, shift_m = errors(found, true_transform(recorded, "rgb_front", "lidar_top"))
    assert np.linalg.norm(turn_deg) < 0.2
    assert np.linalg.norm(shift_m) < 0.01
    # A pose has ten frames, and the board moves during the first three.
    assert [int(name) // 10 for name in found["views"]] == list(range(7))
    assert all(int(name) % 10 >= 3 for name in found["views"])
    named = [*found["views"], *(name for names in found["left_out"].values() for name in names)]
    assert sorted(map(int, named)) == list(range(70))
