"""Implements the `Simulator` protocol with the built-in world."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from carla_sync.errors import BadInputError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.model import Scenario, SpawnPose
from carla_sync.rig.schedule import exact, reports_between
from carla_sync.simulation.builtin import autopilot, checkerboard, signals
from carla_sync.simulation.builtin.bicycle_model import BicycleModel, physics
from carla_sync.simulation.builtin.contacts import contacts
from carla_sync.simulation.builtin.opendrive import opendrive
from carla_sync.simulation.builtin.sensors import GEO_ORIGIN, Renderer
from carla_sync.simulation.builtin.street import Street, build_street, is_on_the_ring
from carla_sync.simulation.builtin.traffic import give_way
from carla_sync.simulation.builtin.world import EGO_ID, World, velocity
from carla_sync.simulation.protocol import (
    AutopilotCommand,
    DriveCommand,
    SensorRequest,
    Tick,
    TrafficLight,
    WorldInfo,
)

log = logging.getLogger(__name__)

_STREET = "builtin_street"
# The ros_bridge rig names this car, as ros-bridge does by default, so the user did not choose it.
_STOCK_VEHICLE = "vehicle.tesla.model3"


def ignored_keys(scenario: Scenario) -> list[str]:
    """Lists the keys that the scenario sets and that the built-in simulator cannot honour."""
    place, is_yard = scenario.spawn_point, scenario.map == checkerboard.MAP
    is_elsewhere = isinstance(place, SpawnPose) and not is_on_the_ring(place)
    ignored = {
        "map": scenario.map not in (None, _STREET, checkerboard.MAP),
        "weather": scenario.weather is not None,
        "vehicle": scenario.vehicle not in (None, _STOCK_VEHICLE),
        "route": bool(scenario.route),
        "spawn_point": is_elsewhere or (is_yard and place is not None),
        "target_speed": is_yard and scenario.target_speed is not None,
    }
    return [key for key, is_ignored in ignored.items() if is_ignored]


class BuiltinSimulator:
    def __init__(self, build: Callable[[Scenario], Street] = build_street) -> None:
        self._build = build

    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        if scenario.timing != "fixed":
            raise BadInputError(
                f"The built-in simulator has no {scenario.timing} timing; set scenario.timing to "
                "fixed, or use a CARLA server."
            )
        if ignored := ignored_keys(scenario):
            log.warning(
                "The built-in simulator ignores the scenario's %s: it has one model of ego "
                "vehicle, one ring road and no weather.",
                ", ".join(ignored),
            )
        is_yard = scenario.map == checkerboard.MAP
        street = (checkerboard.build_yard if is_yard else self._build)(scenario)
        self._world, self._has_lights = street.world, street.has_traffic_lights
        self._scenario = scenario
        self._sensors = {sensor.id: sensor for sensor in sensors}
        self._step_s = 1 / exact(scenario.tick_hz)
        self._ticks = 0
        self._car: BicycleModel | None = None
        return WorldInfo(
            simulator="builtin",
            release=(0, 9, 16),
            start_frame=scenario.warmup_ticks,
            start_s=float(scenario.warmup_ticks * self._step_s),
            step_s=self._step_s,
            ego_id=EGO_ID,
            geo_origin=GEO_ORIGIN,
            gnss_mirrored=False,
            attributes={sensor.id: sensor.attributes for sensor in sensors},
            about={
                "carla_version": None,
                "map": checkerboard.MAP if is_yard else _STREET,
                "weather": None,
                "traffic_density": street.traffic_density,
                "vehicles": street.vehicles,
                "walkers": street.walkers,
            },
            opendrive=None if is_yard else opendrive(GEO_ORIGIN),
            ego_box=self._world.ego.box,
            map_name=checkerboard.MAP if is_yard else _STREET,
            ego_physics=partial(physics, self._world.ego.type_id),
            scenery=self._world.scenery,
        )

    def drive(self, command: DriveCommand) -> None:
        start_s = float(self._ticks * self._step_s)
        if self._car is None:
            self.place_ego(self._world.ego.motion(start_s))
        assert self._car
        if isinstance(command, AutopilotCommand):
            command = autopilot.follow_ring(
                self._car(start_s),
                self._world.actors(start_s),
                self._traffic_lights(start_s),
                self._scenario.target_speed or autopilot.CRUISE_M_S,
            )
        touched = contacts(self._world, start_s).values()
        blocked = {float(np.sign(contact.towards_m[0])) for contact in touched}
        self._car.drive(command, start_s, float(self._step_s), blocked)

    def place_ego(self, pose: CarlaPose) -> None:
        """Puts the car at rest at a pose. The ground is flat, so only x, y and yaw count."""
        self._car = BicycleModel(pose, self._scenario.top_speed)
        self._world = World(self._car, self._world.bodies)

    def mount_sensor(self, sensor_id: str, mount: CarlaPose) -> None:
        self._sensors[sensor_id] = replace(self._sensors[sensor_id], mount=mount)

    def tick(self) -> Tick:
        start_s = float(self._ticks * self._step_s)
        give_way(self._world.bodies, self._world.ego, start_s, float(self._step_s))
        self._ticks += 1
        frame = self._scenario.warmup_ticks + self._ticks
        now_s, step_s = self._ticks * self._step_s, self._step_s
        time_s, warm_up_s = float(now_s), float(self._scenario.warmup_ticks * step_s)
        renderer = Renderer(self._world, now_s, step_s, self._scenario.seed, warm_up_s)

        def measure(sensor_id: str) -> object:
            sensor = self._sensors[sensor_id]
            period_s = exact(sensor.attributes.get("sensor_tick", 0)) or step_s
            due = reports_between(1 / period_s, now_s - step_s, now_s)
            return renderer.measure(sensor) if due else None

        return Tick(
            frame=frame,
            elapsed_s=float(frame * self._step_s),
            ego_pose=self._world.ego.motion(time_s),
            ego_velocity_m_s=velocity(self._world.ego.motion, time_s),
            ego_angular_deg_s=renderer.ego_angular_deg_s(),
            control=self._car.control if self._car else renderer.control(self._scenario.top_speed),
            actors=lambda: self._world.actors(time_s),
            measure=measure,
            traffic_lights=self._traffic_lights(time_s),
            actor_list=partial(self._world.actor_list, self._scenario.role_name),
        )

    def close(self) -> None:
        """Does nothing, since this simulator changes nothing outside the process."""

    def _traffic_lights(self, time_s: float) -> Sequence[TrafficLight]:
        return signals.traffic_lights(time_s) if self._has_lights else ()
