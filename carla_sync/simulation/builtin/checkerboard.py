"""Builds a yard in which a checkerboard is held still in a series of poses, ahead of a parked
ego."""

import math
from collections.abc import Sequence

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array
from carla_sync.rig.model import Scenario
from carla_sync.simulation.builtin.street import Street
from carla_sync.simulation.builtin.world import Body, Cuboid, Motion, World, standing

MAP = "checkerboard"

# 7 x 5 inner corners, in the middle of the plate.
_SQUARES = (8, 6)
_SQUARE_M = 0.1
_PLATE_M = (0.9, 0.7)
_THICKNESS_M = 0.004
# The camera casts one ray a pixel, so soft borders stand in for a lens's blur.
_BLUR_M = 0.008
_WHITE, _BLACK = 235, 25

_POSES = 12
_POSE_S = 2.0
_MOVE_S = 0.5


def build_yard(scenario: Scenario) -> Street:
    return yard(_seeded_poses(np.random.default_rng(scenario.seed)))


def yard(poses: Sequence[CarlaPose]) -> Street:
    """Builds the yard with the board in these poses, which repeat. At zero angles the board is
    upright and faces the ego."""
    half_size_m = (_THICKNESS_M / 2, _PLATE_M[0] / 2, _PLATE_M[1] / 2)
    plate = Cuboid((0, 0, 0), half_size_m, "Dynamic", (_WHITE,) * 3, _print)
    motion = _held(poses)

    def stand(time_s: float) -> CarlaPose:
        x, y, z = motion(time_s)[:3]
        return CarlaPose(x + 0.3, y, z)

    post = Cuboid((0, 0, -1.25), (0.015, 0.015, 1.25), "Dynamic", (50, 50, 50))
    bodies = [Body([plate], motion), Body([post], stand), *_surroundings()]
    return Street(World(standing(CarlaPose()), bodies), 0.0, 0, 0)


def _seeded_poses(rng: np.random.Generator) -> list[CarlaPose]:
    def spread(low: float, high: float) -> Array:
        """Draws a random value for each board pose, one from each of equal parts of the range, so
        that every seed covers the whole range."""
        return low + (high - low) * (rng.permutation(_POSES) + rng.random(_POSES)) / _POSES

    ahead_m, bearing_deg = spread(2.4, 3.6), spread(-24, 24)
    # Held like a diamond, all four edges cross a spinning LiDAR's rings.
    roll_deg = spread(30, 55) * np.resize([1, -1], _POSES)
    columns = (
        1 + ahead_m * np.cos(np.radians(bearing_deg)),
        ahead_m * np.sin(np.radians(bearing_deg)),
        1.9 + (ahead_m - 2.3) * spread(-0.22, 0.22),
        roll_deg,
        spread(-28, 28),
        bearing_deg + spread(-32, 32),
    )
    return [CarlaPose(*row) for row in np.column_stack(columns).tolist()]


def _held(poses: Sequence[CarlaPose]) -> Motion:
    def motion(time_s: float) -> CarlaPose:
        turn = max(math.ceil(time_s / _POSE_S) - 1, 0)
        before, after = (np.array(poses[i % len(poses)]) for i in (max(turn - 1, 0), turn))
        share = (1 - math.cos(math.pi * min((time_s - turn * _POSE_S) / _MOVE_S, 1))) / 2
        return CarlaPose(*(before + share * (after - before)).tolist())

    return motion


def _print(points_m: Array) -> Array:
    """Returns the colour of the checkerboard's pattern at 3 x N points on the plate."""
    waves, inside = [], []
    for along_m, squares in zip(points_m[1:], _SQUARES, strict=True):
        from_border_m = np.arcsin(np.sin(np.pi * along_m / _SQUARE_M)) * _SQUARE_M / np.pi
        waves.append(np.clip(2 * from_border_m / _BLUR_M, -1, 1))
        inside.append(np.clip((squares * _SQUARE_M / 2 - abs(along_m)) / _BLUR_M + 0.5, 0, 1))
    ink = (1 + waves[0] * waves[1]) / 2 * inside[0] * inside[1]
    return np.repeat(np.rint(_WHITE + (_BLACK - _WHITE) * ink)[:, None], 3, axis=1)


def _surroundings() -> list[Body]:
    """Returns walls, crates and blank signs of the board's size, which a detector has to tell from
    the board."""
    wall = Cuboid((0, 0, 3.2), (0.5, 9, 3.2), "Buildings", (150, 175, 205))
    crate = Cuboid((0, 0, 0.8), (0.45, 0.4, 0.8), "Static", (60, 110, 150))
    sign = Cuboid((0, 0, 1.9), (0.01, 0.45, 0.35), "TrafficSigns", (190, 90, 20))
    pole = Cuboid((0.05, 0, 0.95), (0.03, 0.03, 0.95), "Poles", (110, 110, 110))
    places = [
        ([wall], CarlaPose(10)),
        ([wall], CarlaPose(1, 7, yaw=90)),
        ([wall], CarlaPose(1, -7, yaw=90)),
        ([crate], CarlaPose(6.5, 2.5, yaw=25)),
        ([crate], CarlaPose(-2.5, -3, yaw=60)),
        ([sign, pole], CarlaPose(6, -2.5, yaw=-15)),
        ([sign, pole], CarlaPose(1.5, 3.2, yaw=70)),
    ]
    return [Body(blocks, standing(pose)) for blocks, pose in places]
