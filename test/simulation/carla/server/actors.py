"""A spawned actor, and its two forms on the wire."""

import math
import struct

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import Body, Cuboid, standing, velocity
from simulation.carla.server import blueprints
from simulation.carla.server.sockets import packed_pose

_GREY = (128, 128, 128)
CAR = [Cuboid((0.1, 0, 0.8), (2.2, 0.9, 0.7), "Car", _GREY)]
_BICYCLE = [
    Cuboid((0, 0, 0.5), (0.8, 0.1, 0.45), "Bicycle", _GREY),
    Cuboid((0, 0, 1.3), (0.2, 0.25, 0.35), "Rider", _GREY),
]
# CARLA's box is the trunk's capsule, which leaves out the arms and the stride.
CAPSULE_M = (0.18, 0.18, 0.9)
_WALKER = [
    Cuboid((0, 0, 0), CAPSULE_M, "Pedestrians", _GREY),
    Cuboid((0, 0, 0.2), (0.06, 0.32, 0.3), "Pedestrians", _GREY),
    Cuboid((0, 0, -0.6), (0.4, 0.1, 0.25), "Pedestrians", _GREY),
]
WHEELBASE_M = 2.5
_FULL_LOCK_RAD = math.radians(70)

# CARLA's numbers for what the town holds: from 0.9.14 on, and before.
TAGS = {
    "Roads": (1, 7), "Sidewalks": (2, 8), "Buildings": (3, 1), "Poles": (6, 5),
    "TrafficSigns": (8, 12), "Vegetation": (9, 9), "Terrain": (10, 22), "Sky": (11, 13),
    "Pedestrians": (12, 4), "Rider": (13, 4), "Car": (14, 10), "Bicycle": (19, 10),
    "RoadLines": (24, 6), "TrafficLight": (7, 18),
}  # fmt: skip


def tag_number(name, profile):
    return TAGS[name][profile.old_tags]


def wire_pose(pose):
    return [[float(v) for v in part] for part in (pose[:3], (pose.pitch, pose.yaw, pose.roll))]


def read_pose(wire):
    (x, y, z), (pitch, yaw, roll) = wire
    return CarlaPose(x, y, z, roll, pitch, yaw)


def wire_box(pose, extent_m):
    location, rotation = wire_pose(pose)
    return [location, list(extent_m), rotation, 0]


class Actor:
    def __init__(self, actor_id, description, attributes, pose, parent):
        self.id = actor_id
        self.description = description
        self.name = description[1]
        self.attributes = attributes
        self.spawned_at = pose
        self.parent = parent
        self.motion = standing(pose)
        self.route = None
        self.stops_rays = True
        self.on_autopilot = False
        self.lights = 0
        # By the tick that it acted on: the last control that came before it, as on the wire.
        self.controls = {}
        self.reported_at = []
        # Of a DVS camera, what each report held.
        self.events = []
        # Of a traffic light, its entry in the town.
        self.light = None
        self.blocks = []
        if self.name.startswith("vehicle."):
            self.blocks = _BICYCLE if self.name == blueprints.BICYCLE else CAR
        elif self.name.startswith("walker."):
            self.blocks = _WALKER
        elif "/static/car/" in attributes.get("mesh_path", ""):  # the folder gives a mesh its tag
            sizes_m = np.array([(0.1, 0, 0.8), (2.2, 0.9, 0.7)]) * attributes["scale"]
            self.blocks = [Cuboid(*map(tuple, sizes_m.tolist()), "Car", _GREY)]

    def body(self):
        return Body(self.blocks, self.motion, self.id)

    def steer(self, from_s, speed_m_s, right_rad):
        """From now on along a circle, whose yaw grows to the right as CARLA's does."""
        start, rate_rad_s = self.motion(from_s), speed_m_s * math.tan(right_rad) / WHEELBASE_M

        def motion(time_s):
            half_rad = rate_rad_s * (time_s - from_s) / 2
            chord_m = speed_m_s * (time_s - from_s) * np.sinc(half_rad / math.pi)
            step = chord_m * np.exp(1j * (math.radians(start.yaw) + half_rad))
            yaw = start.yaw + math.degrees(2 * half_rad)
            return CarlaPose(start.x + step.real, start.y + step.imag, yaw=yaw)

        self.motion = motion

    def press(self, from_s, throttle, steer, *_rest):
        if not self.on_autopilot:
            self.steer(from_s, 10 * throttle, steer * _FULL_LOCK_RAD)

    def drive(self, from_s):
        self.on_autopilot = True
        if self.route:
            self.motion = lambda time_s: self.route(max(time_s - from_s, 0))

    def box(self, quirks):
        if self.light:
            return wire_box(*self.light.trigger_volume)
        if not self.blocks:
            return wire_box(CarlaPose(), (0.0, 0.0, 0.0))
        if self.blocks is _WALKER:
            return wire_box(CarlaPose(), CAPSULE_M)
        centre, extent_m = self.body().box
        if "mesh_path" in self.attributes:
            # CARLA's fallback for other actors undoes the scale of the offset alone, and gives
            # the actor's rotation in the world.
            offset_m = np.divide(centre[:3], self.attributes["scale"])
            return wire_box(CarlaPose(*offset_m, *self.spawned_at[3:]), extent_m)
        if quirks.flat_two_wheelers and self.blocks is _BICYCLE:
            return wire_box(CarlaPose(y=1.5), (extent_m[0], 0.0, extent_m[2]))
        return wire_box(centre, extent_m)

    def wire(self, profile, quirks, token):
        tags = bytes(sorted({tag_number(block.tag, profile) for block in self.blocks}))
        parent_id = self.parent.id if self.parent else 0
        token = token if self.name.startswith("sensor.") else b""
        return [self.id, parent_id, self.description, self.box(quirks), tags, token]

    def state(self, time_s, dormant):
        """119 bytes of a snapshot."""
        velocity_m_s = velocity(self.motion, time_s)
        turn_deg = self.motion(time_s + 0.001).yaw - self.motion(time_s - 0.001).yaw
        turn_deg_s = ((turn_deg + 180) % 360 - 180) / 0.002
        own = b""
        if self.name.startswith("vehicle."):
            moves = bool(np.any(velocity_m_s))
            own = struct.pack("<3f3?if", 0.5 * moves, turn_deg_s / 100, 0, 0, 0, 0, moves, 30)
        if self.light:  # the sign's id, four times, the pole's index, frozen or not, and the state
            own = struct.pack("<32s4fI?B", b"9", 10, 3, 2, 0, 0, False, self.light.state(time_s))
        return b"".join(
            [
                struct.pack("<IB", self.id, 2 if dormant else 1),
                packed_pose(self.motion(time_s)),
                struct.pack("<9f54s", *velocity_m_s, 0, 0, turn_deg_s, 0, 0, 0, own),
            ]
        )
