"""Models a world of boxes on flat ground, in CARLA's axes. Every pose is a function of time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.handedness import CarlaPose, carla_matrix
from carla_sync.geometry.transforms import Array, rigid
from carla_sync.rig.labels import BOX_CLASSES
from carla_sync.simulation.protocol import Actor, ListedActor, Vector

Motion = Callable[[float], CarlaPose]
Colour = tuple[int, int, int]

EGO_ID = 1
DIFFERENCE_S = 0.002
# Like CARLA's, a box is a little larger than the shape that it holds.
_BOX_MARGIN_M = 0.03


class Cuboid(NamedTuple):
    """Describes one block of a body: a box whose axes are the body's."""

    centre_m: Vector
    half_size_m: Vector
    tag: str
    colour_bgr: Colour
    # N x 3 colours of 3 x N points in the block's frame, in place of the plain colour.
    print_bgr: Callable[[Array], Array] | None = None
    # A lamp's colour at a time, in place of the plain colour.
    glow_bgr: Callable[[float], Colour] | None = None


EGO_SHAPE = (
    Cuboid((0, 0, 0.47), (2.2, 0.9, 0.47), "Car", (150, 150, 150)),
    Cuboid((-0.25, 0, 1.2), (1.15, 0.78, 0.26), "Car", (95, 75, 60)),
)


@dataclass(frozen=True)
class Body:
    """Describes a rigid object, which is made of blocks and moves as one."""

    blocks: Sequence[Cuboid]
    motion: Motion
    # It is 0 for scenery.
    actor_id: int = 0
    is_parked: bool = False

    @cached_property
    def box(self) -> tuple[CarlaPose, Vector]:
        centres, halves = (np.array([block[i] for block in self.blocks]) for i in (0, 1))
        low, high = (centres - halves).min(axis=0), (centres + halves).max(axis=0)
        x, y, z = (high - low) / 2 + (_BOX_MARGIN_M, _BOX_MARGIN_M, 0)
        return CarlaPose(*((low + high) / 2).tolist()), (float(x), float(y), float(z + 0.001))

    @property
    def type_id(self) -> str:
        """Returns the body's type, named like a CARLA blueprint id."""
        tag = self.blocks[0].tag
        if tag == "Pedestrians":
            return "walker.pedestrian"
        return f"{'vehicle' if tag in BOX_CLASSES else 'static'}.{tag.lower()}"

    def footprint(self, time_s: float) -> Array:
        """Returns the four corners of its box on the ground, in order, as x + yj."""
        pose, (centre, (half_x, half_y, _)) = self.motion(time_s), self.box
        corners = np.array([1, 1, -1, -1]) * half_x + np.array([1j, -1j, -1j, 1j]) * half_y
        turned: Array = (complex(centre.x, centre.y) + corners) * np.exp(1j * np.radians(pose.yaw))
        return complex(pose.x, pose.y) + turned

    def actor(self, time_s: float) -> Actor:
        before, after = self.motion(time_s - DIFFERENCE_S), self.motion(time_s + DIFFERENCE_S)
        yaw_deg_s = math.remainder(after.yaw - before.yaw, 360) / (2 * DIFFERENCE_S)
        return Actor(
            self.actor_id,
            self.blocks[0].tag,
            self.motion(time_s),
            _velocity_between(before, after),
            *self.box,
            self.is_parked,
            angular_deg_s=(0.0, 0.0, yaw_deg_s),
        )


def standing(pose: CarlaPose) -> Motion:
    return lambda _time_s: pose


def velocity(motion: Motion, time_s: float) -> Vector:
    return _velocity_between(motion(time_s - DIFFERENCE_S), motion(time_s + DIFFERENCE_S))


def _velocity_between(before: CarlaPose, after: CarlaPose) -> Vector:
    x, y, z = ((b - a) / (2 * DIFFERENCE_S) for a, b in zip(before[:3], after[:3], strict=True))
    return x, y, z


class World:
    """Holds the ego and all other bodies, with their blocks in flat arrays for ray casting."""

    def __init__(self, ego: Body | Motion, bodies: Sequence[Body]) -> None:
        self.ego = ego if isinstance(ego, Body) else Body(EGO_SHAPE, ego, EGO_ID)
        self.bodies = bodies
        self.all_bodies = everyone = [*bodies, self.ego]
        self.blocks = [block for body in everyone for block in body.blocks]
        self.body_of_block = np.repeat(range(len(everyone)), [len(b.blocks) for b in everyone])
        self.is_ego_block = self.body_of_block == len(bodies)
        self.half_size_m = np.array([block.half_size_m for block in self.blocks]).reshape(-1, 3)
        offsets = [rigid(np.eye(3), block.centre_m) for block in self.blocks]
        self._body_from_block = np.array(offsets).reshape(-1, 4, 4)

    def world_from_blocks(self, time_s: float) -> Array:
        world_from_body = carla_matrix([body.motion(time_s) for body in self.all_bodies])
        return world_from_body[self.body_of_block] @ self._body_from_block

    def scenery(self, tags: Collection[str]) -> list[Actor]:
        """Returns each of the world's boxes that has one of these semantic tags as an `Actor`,
        posed at the box's centre."""
        centres_m = self.world_from_blocks(0.0)[:, :3, 3].tolist()
        return [
            Actor(
                0,
                block.tag,
                CarlaPose(*centre_m, *self.all_bodies[body].motion(0.0)[3:]),
                (0.0, 0.0, 0.0),
                CarlaPose(),
                block.half_size_m,
            )
            for block, centre_m, body in zip(
                self.blocks, centres_m, self.body_of_block, strict=True
            )
            if block.tag in tags
        ]

    def actor_list(self, ego_role: str) -> list[ListedActor]:
        others = [ListedActor(b.actor_id, 0, b.type_id, "") for b in self.bodies if b.actor_id]
        return [ListedActor(self.ego.actor_id, 0, self.ego.type_id, ego_role), *others]

    def actors(self, time_s: float) -> list[Actor]:
        return [body.actor(time_s) for body in (self.ego, *self.bodies) if body.actor_id]
