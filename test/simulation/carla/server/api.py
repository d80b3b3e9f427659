"""The remote calls that the official client makes during a run."""

from collections import Counter
from pathlib import PurePosixPath

import numpy as np

from carla_sync.geometry.handedness import CarlaPose, carla_matrix
from carla_sync.simulation.builtin.world import standing
from simulation.carla.server import blueprints, town
from simulation.carla.server.actors import (
    CAPSULE_M,
    WHEELBASE_M,
    read_pose,
    tag_number,
    wire_box,
    wire_pose,
)
from simulation.carla.server.episode import SNAPSHOT_STREAM, Refused, Settings

MAPS = tuple(town.PAVEMENTS_Y_M)
_DAYLIGHT = (10.0, 0.0, 0.0, 5.0, 170.0, 30.0, 1.0, 50.0, 0.5, 0.0, 1.0, 0.25, 0.125, 0.0)
_TRANSFORM = 6
_SPAWN, _DESTROY, _CONTROL, _ACKERMANN, _WALK, _AUTOPILOT, _LIGHTS = 0, 1, 2, 3, 7, 16, 18


class Api:
    """One method per remote call, under CARLA's name for it."""

    def __init__(self, episode, streams, cue):
        self._episode, self._streams = episode, streams
        self.tick_cue = cue
        self.map = MAPS[0]
        self.weather = _DAYLIGHT
        self.traffic_managers = 0
        # By actor id, how often the traffic manager or the walker AI steered it.
        self.steered = Counter()
        # So that tick numbers do not depend on the machine's load, the world stands still from a
        # sensor's spawning until the client next asks for the settings and these streams connect.
        self.attaching = False
        self.subscribing = []

    def version(self):
        return self._episode.profile.version

    def get_episode_info(self):
        return [self._episode.id, self.get_sensor_token(SNAPSHOT_STREAM)]

    def get_sensor_token(self, stream_id):
        if stream_id in self._episode.attached:
            self.subscribing.append(stream_id)
        return [self._streams.token(stream_id)]

    def get_episode_settings(self):
        self.attaching = False
        return self._episode.settings

    def set_episode_settings(self, settings):
        self._episode.settings = Settings(*settings)
        return self._episode.frame

    def get_available_maps(self):
        names = [n.replace("05", "05_Opt") for n in MAPS] if self._episode.profile.is_1_0 else MAPS
        return [f"/Game/Carla/Maps/{name}" for name in names]

    def load_new_episode(self, name, reset_settings, _layers):
        self.map = name.rpartition("/")[2] or self.map
        self.weather = _DAYLIGHT
        if reset_settings:
            self._episode.settings = Settings()
        self._episode.restart()

    def get_map_info(self):
        return [f"Carla/Maps/{self.map}", [wire_pose(r(0)) for r in self._episode.town.routes]]

    def get_map_data(self):
        return town.opendrive()

    def get_required_files(self, folder):
        return [f"Carla/Maps/Nav/{self.map}.bin"] if folder == "Nav" else []

    def request_file(self, path):
        name = PurePosixPath(path).stem.replace("05_Opt", "05")
        return town.navigation_mesh(town.PAVEMENTS_Y_M[name])

    def get_weather_parameters(self):
        return self.weather if self._episode.profile.has_weather else [0.0] * len(self.weather)

    def set_weather_parameters(self, weather):
        if self._episode.profile.has_weather:
            self.weather = tuple(weather)

    def get_environment_objects(self, tag):
        episode, listed = self._episode, []
        if tag != tag_number("Car", episode.profile):
            return []
        for name, car in episode.registered:
            pose, (centre, (x_m, y_m, z_m)) = car.motion(0), car.box
            meshes = [(centre[:3], (x_m, y_m, z_m))]
            if episode.quirks.parked_cars_in_parts:  # glass, a mirrored body and two wheels
                meshes = [(centre[:3], (0.8 * x_m, 0.8 * y_m, z_m)), (centre[:3], (x_m, -y_m, z_m))]
                meshes += [((x, 0.8, 0.33), (0.33, 0.1, 0.33)) for x in (-1.4, 1.4)]
            for offset_m, extent_m in meshes:
                place = (carla_matrix(pose) @ [*offset_m, 1])[:3] - episode.town.local_origin_m
                box = wire_box(CarlaPose(*place, *pose[3:]), extent_m)
                listed.append([wire_pose(pose), box, (1 << 63) + len(listed), name, tag])
        return listed

    def get_actor_definitions(self):
        only, offered = self._episode.town.vehicle, blueprints.definitions(self._episode.profile)
        return [d for d in offered if only in (None, d[1]) or not d[1].startswith("vehicle.")]

    def spawn_actor(self, description, transform):
        return self.spawn_actor_with_parent(description, transform, None)

    def spawn_actor_with_parent(self, description, transform, parent_id, *_attachment):
        self.attaching = True
        sensor = self._episode.spawn(description, read_pose(transform), parent_id)
        self._episode.attached.add(sensor.id)
        return self._wire(sensor)

    def get_spectator(self):
        return self._wire(next(iter(self._episode.maps_own.values())))

    def destroy_actor(self, actor_id):
        self._episode.destroy(actor_id)
        return True

    def get_actors_by_id(self, actor_ids):
        actors = self._episode.maps_own | self._episode.actors
        return [self._wire(actors[i]) for i in actor_ids if i in actors]

    def get_physics_control(self, actor_id):
        """Only the wheels' places mean anything. They are in the world, in centimetres."""
        placed = carla_matrix(self._episode.find(actor_id).motion(self._episode.time_s))
        places_m = [placed @ (x, y, 0.3, 1) for x in (WHEELBASE_M, 0) for y in (-0.8, 0.8)]
        wheels = [[*[1.0] * 9, (100 * place[:3]).tolist()] for place in places_m]
        return [[], *[1.0] * 5, True, 1.0, 1.0, 1.0, [], 1.0, 1.0, [0.0] * 3, [], wheels, False]

    def get_actor_bounding_box(self, actor_id):
        episode = self._episode
        actor = (episode.lights | episode.actors).get(actor_id)
        if actor is None or episode.is_dormant(actor):
            return wire_box(CarlaPose(), (0.0, 0.0, 0.0))
        return actor.box(episode.quirks)

    def get_light_boxes(self, actor_id):
        episode = self._episode
        actor = episode.lights[actor_id]
        if actor.light.heads is None or episode.is_dormant(actor):
            raise Refused("Responding error from function get_light_boxes")
        origin_m = episode.town.local_origin_m
        return [
            wire_box(CarlaPose(*np.subtract(pose[:3], origin_m), *pose[3:]), extent_m)
            for pose, extent_m in actor.light.heads
        ]

    def set_actor_collisions(self, actor_id, enabled):
        self._episode.find(actor_id).stops_rays = enabled

    def apply_batch(self, commands, _then_tick):
        responses = []
        for ((index, fields),) in commands:
            try:
                responses.append([[1, self._command(index, *fields)]])
            except Refused as refusal:
                responses.append([[0, [str(refusal)]]])
        return responses

    def is_traffic_manager_running(self, _port):
        return False

    def add_traffic_manager_running(self, _address):
        self.traffic_managers += 1
        return True

    def destroy_traffic_manager(self, _port):
        self.traffic_managers -= 1
        return True

    def query_lights_state(self, _client):
        return []

    def get_vehicle_light_states(self):
        return [[a.id, a.lights] for a in self._episode.actors.values() if "vehicle" in a.name]

    def _accept(self, *_arguments):
        """The scene has no physics, and its traffic lights follow the clock."""

    reset_all_traffic_lights = set_actor_simulate_physics = _accept

    def _command(self, index, *fields):
        episode = self._episode
        if index == _SPAWN:
            description, transform, parent = fields[:3]
            return episode.spawn(description, read_pose(transform), *parent[1:]).id
        actor = episode.find(fields[0])
        if index == _DESTROY:
            episode.destroy(actor.id)
        elif index == _TRANSFORM and actor.id in episode.sensors:
            episode.sensors[actor.id].move_to(read_pose(fields[1]))
        elif index == _TRANSFORM:
            actor.motion = standing(read_pose(fields[1]))
        elif index == _AUTOPILOT and not fields[1]:
            actor.on_autopilot = False
        elif index == _AUTOPILOT:
            actor.drive(episode.time_s)
        elif index == _WALK:
            feet = read_pose(fields[1])
            actor.motion = standing(feet._replace(z=feet.z + CAPSULE_M[2]))
        elif index == _LIGHTS:
            actor.lights = fields[1]
        elif index == _CONTROL:
            actor.press(episode.time_s, *fields[1])
        elif index == _ACKERMANN:
            right_rad, _, speed_m_s, *_ = fields[1]
            actor.steer(episode.time_s, speed_m_s, right_rad)
        if index in (_CONTROL, _ACKERMANN):
            actor.controls[episode.ticks + 1] = fields[1]
        self.steered[actor.id] += index in (_CONTROL, _WALK)
        return actor.id

    def _wire(self, actor):
        episode = self._episode
        return actor.wire(episode.profile, episode.quirks, self._streams.token(actor.id))
