"""The example's node, slowed at random."""

import random
import runpy
import time
from pathlib import Path

import rclpy

example = runpy.run_path(Path(__file__).parents[3] / "examples" / "follow_lane.py")


class Hesitant(example["FollowLane"]):
    def steer(self, paint):
        time.sleep(random.choice([0, 0, 0, 0.02, 0.2]))
        super().steer(paint)


rclpy.init()
rclpy.spin(Hesitant())
