"""A world of boxes on flat ground, in CARLA's axes. Everything is a function of time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.handedness import CarlaPose, carla_matrix
from carla_sync.geometry.transforms import Array, rigid
from carla_sync.simulation.protocol import Actor, Vector

Motion = Callable[[float], CarlaPose]
Colour = tuple[int, int, int]

EGO_ID = 1
DIFFERENCE_S = 0.002
# Like CARLA's, a box is a little larger than the shape that it holds.
_BOX_MARGIN_M = 0.03


class Block(NamedTuple):
    """A box aligned with its body."""

    centre_m: Vector
    half_size_m: Vector
    tag: str
    colour_bgr: Colour
    # N x 3 colours of 3 x N points in the block's frame, in place of the plain colour.
    print_bgr: Callable[[Array], Array] | None = None


@dataclass(frozen=True)
class Body:
    blocks: Sequence[Block]
    motion: Motion
    # Scenery has none.
    actor_id: int = 0

    @cached_property
    def box(self) -> tuple[CarlaPose, Vector]:
        centres, halves = (np.array([block[i] for block in self.blocks]) for i in (0, 1))
        low, high = (centres - halves).min(axis=0), (centres + halves).max(axis=0)
        x, y, z = (high - low) / 2 + (_BOX_MARGIN_M, _BOX_MARGIN_M, 0)
        return CarlaPose(*((low + high) / 2).tolist()), (float(x), float(y), float(z + 0.001))

    def actor(self, time_s: float) -> Actor:
        velocity_m_s = velocity(self.motion, time_s)
        return Actor(
            self.actor_id, self.blocks[0].tag, self.motion(time_s), velocity_m_s, *self.box
        )


def standing(pose: CarlaPose) -> Motion:
    return lambda _time_s: pose


def velocity(motion: Motion, time_s: float) -> Vector:
    before, after = motion(time_s - DIFFERENCE_S), motion(time_s + DIFFERENCE_S)
    x, y, z = ((b - a) / (2 * DIFFERENCE_S) for a, b in zip(before[:3], after[:3], strict=True))
    return x, y, z


class World:
    def __init__(self, ego: Motion, bodies: Sequence[Body]) -> None:
        self.ego = Body([Block((0, 0, 0.5), (2.2, 0.9, 0.5), "Car", (0, 0, 0))], ego, EGO_ID)
        # What sensors can see, which leaves out the ego.
        self.bodies = bodies
        self.blocks = [block for body in bodies for block in body.blocks]
        self.body_of_block = np.repeat(range(len(bodies)), [len(b.blocks) for b in bodies])
        self.half_size_m = np.array([block.half_size_m for block in self.blocks]).reshape(-1, 3)
        offsets = [rigid(np.eye(3), block.centre_m) for block in self.blocks]
        self._body_from_block = np.array(offsets).reshape(-1, 4, 4)

    def world_from_blocks(self, time_s: float) -> Array:
        if not self.bodies:
            return self._body_from_block
        world_from_body = carla_matrix([body.motion(time_s) for body in self.bodies])
        return world_from_body[self.body_of_block] @ self._body_from_block

    def actors(self, time_s: float) -> list[Actor]:
        return [body.actor(time_s) for body in (self.ego, *self.bodies) if body.actor_id]
