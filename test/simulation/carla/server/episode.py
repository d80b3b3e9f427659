"""The simulated world: its actors, its clock, and what one tick sends."""

import itertools
import math
import struct
import threading
import time
from fractions import Fraction
from typing import NamedTuple

import msgpack
import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.sensors import Renderer
from carla_sync.simulation.builtin.world import Body, Cuboid, World, standing
from simulation.carla.server import blueprints
from simulation.carla.server.actors import Actor
from simulation.carla.server.sensors import STREAM_INDEX, Sensor

SNAPSHOT_STREAM = 1
# Beyond the 16 bits of an instance image, as on a server that has run for long.
_FIRST_ACTOR_ID = (1 << 16) + 1000
_FIRST_FRAME = 52_301
_VARIABLE_STEPS_S = (0.031, 0.052, 0.044, 0.027, 0.049)
_MAP_CHANGED = 1
_COLLISION_INDEX = 0
_MAPS_OWN = ("spectator", "traffic.stop", "static.prop.mesh")
_LAYERS_LOAD_IN_TICKS = 6
_SPECK = [Cuboid((0, 0, -1), (0.01, 0.01, 0.01), "Car", (0, 0, 0))]


class Settings(NamedTuple):
    synchronous: bool = False
    no_rendering: bool = False
    fixed_delta: list = [False]
    substepping: bool = True
    max_substep_s: float = 0.01
    max_substeps: int = 10
    max_culling_m: float = 0.0
    deterministic_ragdolls: bool = False
    tile_stream_m: float = 3000.0
    actor_active_m: float = 2000.0
    spectator_as_ego: bool = True


class Refused(Exception):
    """Reaches the client as a RuntimeError."""


class Episode:
    def __init__(self, profile, quirks, town, streams):
        self.profile, self.quirks, self.town = profile, quirks, town
        self._streams = streams
        self._ids = itertools.count(_FIRST_ACTOR_ID)
        self.settings = Settings()
        self.frame = _FIRST_FRAME
        self.id = 0
        # Every actor that there ever was.
        self.history = []
        self.restart()

    def restart(self):
        self.id += 1
        self.time_s = 0.0
        self.actors = {}
        self.sensors = {}
        # Actors from the start, and in no snapshot here, to spare the traffic manager.
        own = (Actor(next(self._ids), [0, n, []], {}, CarlaPose(), None) for n in _MAPS_OWN)
        self.maps_own = {actor.id: actor for actor in own}
        self.lights = {}
        for light in self.town.lights:
            actor = Actor(next(self._ids), [0, "traffic.traffic_light", []], {}, light.pose, None)
            actor.light, self.lights[actor.id] = light, actor
        self.maps_own |= self.lights
        # The ids of a rig's sensors, which no batch spawns.
        self.attached = set()
        # Since the first of those was spawned, and the time of each.
        self.ticks = 0
        self.times_s = {}
        # The collisions that are still to be sent, by the tick that sends them.
        self._held = {}
        self._flags = _MAP_CHANGED
        # The environment objects, by name. There are none until the map's layers have loaded.
        self.registered = []
        self._layers_frame = self.frame + _LAYERS_LOAD_IN_TICKS

    def register_objects(self):
        """As CARLA does when a layer has loaded: whatever is there, spawned vehicles too."""
        vehicles = [a for a in self.actors.values() if a.name.startswith("vehicle.")]
        self.registered = [("BP_Parked_C_3_SM_0", car) for car in self.town.parked]
        self.registered += [(f"BP_Car_C_{vehicle.id}", vehicle.body()) for vehicle in vehicles]
        meshes = [a for a in self.actors.values() if a.blocks and a.name == "static.prop.mesh"]
        self.registered += [(f"StaticMeshActor_{mesh.id}_SM_0", mesh.body()) for mesh in meshes]

    def is_dormant(self, actor):
        is_traffic = actor.name.startswith("vehicle.") and actor.attributes["role_name"] != "hero"
        return (is_traffic or actor.light) and self.ticks < self.quirks.dormant_until

    def spawn(self, description, pose, parent_id=None):
        if parent_id is not None and parent_id not in self.actors:
            raise Refused("unable to attach actor: parent actor not found")
        attributes = blueprints.values(self.profile, description)
        actor = Actor(next(self._ids), description, attributes, pose, self.actors.get(parent_id))
        for other in self.actors.values():
            near = math.dist(other.motion(self.time_s)[:2], pose[:2]) < 0.5
            if actor.blocks and other.blocks and near:
                raise Refused("Spawn failed because of collision at spawn position")
        if actor.name.startswith("vehicle."):
            routes = (r for r in self.town.routes if math.dist(r(0)[:2], pose[:2]) < 0.01)
            actor.route = next(routes, None)
            time.sleep(self.quirks.tiles_load_s if attributes["role_name"] == "hero" else 0)
        if actor.name in STREAM_INDEX:
            self.sensors[actor.id] = Sensor(actor, self.profile, self.quirks, self.town.replayed)
        self.actors[actor.id] = actor
        self.history.append(actor)
        return actor

    def find(self, actor_id):
        if actor_id not in self.actors:
            raise Refused(f"actor {actor_id} not found")
        return self.actors[actor_id]

    def destroy(self, actor_id):
        del self.actors[self.find(actor_id).id]
        self.sensors.pop(actor_id, None)

    def advance(self):
        """The first half of a tick, which ends with the snapshot."""
        self.frame += 1
        if self.frame == self._layers_frame:
            self.register_objects()
        is_fixed, *fixed_s = self.settings.fixed_delta
        step_s = fixed_s[0] if is_fixed else _VARIABLE_STEPS_S[self.frame % len(_VARIABLE_STEPS_S)]
        self._step_s = float(np.float32(step_s))
        self.time_s += self._step_s
        self.ticks += bool(self.attached & self.actors.keys())
        self.times_s.setdefault(self.ticks, self.time_s)
        if self.ticks in self.quirks.collides_at:
            self._collide()
        for held in self._held.pop(self.ticks, ()):
            self._streams.send(*held)
        header = struct.pack("<Qdf3iI", self.id, time.time(), self._step_s, 0, 0, 0, self._flags)
        self._flags = 0
        listed = (self.lights | self.actors).values()
        states = b"".join(a.state(self.time_s, self.is_dormant(a)) for a in listed)
        self._send(SNAPSHOT_STREAM, self.profile.snapshot_index, CarlaPose(), header + states)

    def measure(self):
        """The second half. A sensor idles until a client listens."""
        instants = {}
        for sensor_id, sensor in self.sensors.items():
            if not (self._streams.is_heard(sensor_id) and sensor.reports(self.ticks, self.time_s)):
                continue
            sensor.actor.reported_at.append(self.ticks)
            carrier = sensor.actor.parent
            view = (carrier, sensor.type.is_camera)
            if view not in instants:
                instants[view] = self._instant(*view)
            payload = sensor.payload(instants[view], self.ticks, self.time_s)
            if payload is None:  # a DVS camera that saw no change
                continue
            index = STREAM_INDEX[sensor.type]
            # The server waits for a DVS camera's image, so that one is never mislabelled.
            if sensor.type.is_camera and not sensor.type.is_event and self.quirks.image_delay_s:
                late = (sensor_id, index, self.frame, payload)
                threading.Timer(self.quirks.image_delay_s, self._send_late, late).start()
            else:
                self._send(sensor_id, index, (carrier or sensor.actor).motion(self.time_s), payload)

    def _collide(self):
        """Physics reports it, so it goes out before the snapshot."""
        pole = Actor(0, [0, "static.pole", []], {}, CarlaPose(), None)
        for sensor in (a for a in self.actors.values() if a.name == "sensor.other.collision"):
            both = [one.wire(self.profile, self.quirks, b"") for one in (sensor.parent, pole)]
            event = msgpack.packb([*both, [-900.0, 200.0, 0.0]])
            held = self._held.setdefault(self.ticks + self.quirks.collisions_late_by, [])
            held.append((sensor.id, _COLLISION_INDEX, self.frame, self.time_s, CarlaPose(), event))

    def _instant(self, carrier, for_camera):
        seen = (a for a in self.actors.values() if a.blocks and (for_camera or a.stops_rays))
        others = [actor.body() for actor in seen if actor is not carrier]
        # A sensor with no parent is placed from the world's origin, by a carrier that no ray meets.
        own = carrier.body() if carrier else Body(_SPECK, standing(CarlaPose()))
        world = World(own, [*self.town.scenery, *self.town.parked, *others])
        return Renderer(world, Fraction(self.time_s), Fraction(self._step_s), seed=0)

    def _send(self, stream_id, index, pose, payload):
        if self.ticks not in self.quirks.loses:
            self._streams.send(stream_id, index, self.frame, self.time_s, pose, payload)

    def _send_late(self, stream_id, index, frame, payload):
        frame = self.frame if self.profile.mislabels_late_images else frame
        self._streams.send(stream_id, index, frame, self.time_s + 0.1, CarlaPose(x=99), payload)
