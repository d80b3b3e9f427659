"""Detects the ego's collisions, and the lane markings that it crosses."""

from typing import NamedTuple

import numpy as np

from carla_sync.geometry.handedness import carla_matrix
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.simulation.builtin.bicycle_model import MASS_KG
from carla_sync.simulation.builtin.roads import RING, markings_at
from carla_sync.simulation.builtin.world import Body, World, velocity
from carla_sync.simulation.protocol import RawCollision, RawLaneInvasion


class Contact(NamedTuple):
    body: Body
    # From the ego's centre to the body's nearest point, in the ego's axes.
    towards_m: Array


def contacts(world: World, time_s: float) -> dict[int, Contact]:
    """Returns the bodies that overlap the ego's box, by their index in `world.bodies`."""
    centre, half_m = world.ego.box
    ego_from_world = inverse(carla_matrix(world.ego.motion(time_s)) @ carla_matrix(centre))
    ego_from_blocks = ego_from_world @ world.world_from_blocks(time_s)
    turns, centres_m = ego_from_blocks[:, :3, :3], ego_from_blocks[:, :3, 3]
    ego_in_blocks_m = -np.einsum("nij,ni->nj", turns, centres_m)
    # Upright boxes are apart exactly if a face of one of them separates them.
    reach_m = np.einsum("nij,nj->ni", abs(turns), world.half_size_m) + half_m
    apart = (abs(centres_m) >= reach_m).any(axis=1)
    apart |= (abs(ego_in_blocks_m) >= half_m @ abs(turns) + world.half_size_m).any(axis=1)
    found = {}
    for block in np.flatnonzero(~apart & ~world.is_ego_block):
        index, size_m = int(world.body_of_block[block]), world.half_size_m[block]
        nearest_m = centres_m[block] + turns[block] @ ego_in_blocks_m[block].clip(-size_m, size_m)
        found[index] = Contact(world.bodies[index], nearest_m * (1, 1, 0))
    return found


def collisions(world: World, before_s: float, time_s: float) -> list[RawCollision]:
    """Returns the ego's collisions that began between two times, each with the impulse that would
    stop the two bodies from moving towards each other."""
    now = contacts(world, time_s)
    began = sorted(now.keys() - contacts(world, before_s).keys()) if now else []
    return [_collision(world, now[index], time_s) for index in began]


def _collision(world: World, contact: Contact, time_s: float) -> RawCollision:
    body, towards_m = contact
    normal = carla_matrix(world.ego.motion(time_s))[:3, :3] @ towards_m
    normal /= max(float(np.linalg.norm(normal)), 1e-9)
    closing_m_s = np.subtract(velocity(world.ego.motion, time_s), velocity(body.motion, time_s))
    x, y, z = (-MASS_KG * max(closing_m_s @ normal, 0) * normal).tolist()
    return RawCollision(body.actor_id, body.type_id, (x, y, z))


def lane_invasions(world: World, before_s: float, time_s: float) -> list[RawLaneInvasion]:
    """Returns the lane markings crossed between two times. As in CARLA, a marking counts when any
    corner of the ego's box crosses it."""
    _, before_m = RING.locate(world.ego.footprint(before_s))
    distances_m, now_m = RING.locate(world.ego.footprint(time_s))
    crossed = {
        right_m: marking
        for distance_m, start_m, end_m in zip(distances_m, before_m, now_m, strict=True)
        for right_m, marking in markings_at(distance_m).items()
        if (start_m < right_m) != (end_m < right_m)
    }
    return [RawLaneInvasion(tuple(crossed.values()))] if crossed else []
