"""Implements the `Simulator` protocol with a CARLA server."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.model import Scenario
from carla_sync.rig.schedule import exact
from carla_sync.simulation.carla import conversions, settings, traffic_manager, walkers, weather
from carla_sync.simulation.carla.actors import Spawner, find_vehicle
from carla_sync.simulation.carla.connection import CarlaConnection, connect
from carla_sync.simulation.carla.conversions import Motion
from carla_sync.simulation.carla.driving import CommandSender
from carla_sync.simulation.carla.pacing import FramePacer
from carla_sync.simulation.carla.physics import vehicle_physics
from carla_sync.simulation.carla.sensors import attach_sensors, typed_attributes
from carla_sync.simulation.carla.traffic_lights import LightReader
from carla_sync.simulation.protocol import (
    Actor,
    AutopilotCommand,
    Control,
    DriveCommand,
    LateEvent,
    RawFix,
    RunStopped,
    SensorRequest,
    Tick,
    VehiclePhysics,
    Weather,
    WorldInfo,
)
from carla_sync.simulation.sensors import SENSOR_MODELS

log = logging.getLogger(__name__)

# Two, since most rigs alternate between a tick with images to write and one without.
_TICKS_AHEAD = 2
# Between two ticks the client's threads need the GIL four times, and by default each waits 5 ms.
_SWITCH_INTERVAL_S = 0.0005
# A large map blocks the server while it loads the tiles around a new hero. The leaderboard allows
# itself this long to load a map, and to set up a route and its agent without ticking.
_SETUP_TIMEOUT_S = 300.0
# The ego's motion is kept for this many ticks, for the events that come late.
_REMEMBERED_TICKS = 200


class CarlaSimulator:
    def __init__(self, host: str, port: int, stop: threading.Event) -> None:
        self._host, self._port = host, port
        self._stop = stop
        self._is_connected = False
        # These ticks were started ahead. While there are any, only the connection's ticker calls
        # the server.
        self._ahead: deque[Future[Tick]] = deque()
        self._has_failed = self._is_on_autopilot = False
        self._route_m: Sequence[tuple[float, float]] = ()
        self._weather_to_set: deque[Any] = deque()
        # The values that were set, each with the last frame before them.
        self._weather_changes: deque[tuple[int, dict[str, float] | None]] = deque()

    def other_maps(self) -> list[str]:
        """Lists the server's maps, apart from the one that is loaded."""
        client = connect(self._host, self._port).client
        with self._explained("while listing its maps"):
            client.set_timeout(Scenario().timeout_s)
            loaded = settings.short_name(client.get_world().get_map().name)
            return [name for name in settings.map_names(client) if name != loaded]

    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        if scenario.top_speed is not None:
            raise BadInputError(
                "top_speed is for the built-in simulator's car. A CARLA vehicle has its own "
                "physics, so leave it out."
            )
        traffic_manager.require_none_running()
        connection: CarlaConnection = connect(self._host, self._port)
        self._connection, self._is_connected = connection, True
        restore = partial(sys.setswitchinterval, sys.getswitchinterval())
        connection.on_close(restore, needs_server=False)
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._timing = scenario.timing
        self._sensors = {sensor.id: sensor for sensor in sensors}
        api = connection.api
        with self._explained("while setting up"):
            connection.client.set_timeout(scenario.timeout_s)
            if scenario.timing == "follow":
                traffic, timeout_s = self._join(scenario)
            else:
                traffic, timeout_s = self._populate(scenario)
            world = self._world = self._ego.get_world()
            town = world.get_map()
            if settings.is_large(town):
                log.warning(
                    "CARLA lists few of a large map's parked cars, or none, so the rest get no "
                    "ground-truth box. Cars that a client spawns, as the leaderboard does, all get "
                    "one."
                )
            origin, probe = (town.transform_to_geolocation(api.Location(y=y_m)) for y_m in (0, 100))
            parked = conversions.map_objects(world, api, connection.release)
            self._shapes = conversions.ShapeReader(world, connection.release)
            self._roads = conversions.RoadHeights(api, town)
            self._driver = CommandSender(connection, self._ego)
            self._lights = LightReader(world)
            self._pacer = FramePacer(
                connection, self._ego, scenario, sensors, self._stop, self._lights.states
            )
            self._actors = attach_sensors(connection, self._ego, sensors, self._pacer.on_data)
            step_s = world.get_settings().fixed_delta_seconds
            warm_up = self._pacer.warm_up(timeout_s)
            connection.client.set_timeout(scenario.timeout_s)
            motions = (conversions.motion(snapshot, self._ego.id) for snapshot in warm_up)
            self._track = tuple(filter(None, motions))
            box, weather_in_force = self._ego.bounding_box, weather.in_force(world)
        return WorldInfo(
            simulator="carla",
            release=connection.release,
            start_frame=warm_up[-1].frame,
            start_s=warm_up[-1].timestamp.elapsed_seconds,
            step_s=exact(step_s) if step_s else None,
            ego_id=self._ego.id,
            geo_origin=RawFix(origin.latitude, origin.longitude, origin.altitude),
            gnss_mirrored=probe.latitude > origin.latitude,
            attributes={s.id: typed_attributes(s, self._actors[s.id].attributes) for s in sensors},
            parked=parked,
            opendrive=town.to_opendrive(),
            ego_box=(conversions.pose(box), conversions.vector(box.extent)),
            route_m=self._route_m,
            map_name=town.name,
            ego_physics=self._ego_physics,
            scenery=self._scenery,
            about={
                "carla_version": connection.server_version,
                "carla_client_version": connection.client_version,
                "map": settings.short_name(town.name),
                "weather": weather_in_force,
                "ego_vehicle": self._ego.type_id,
                **traffic,
            },
        )

    def tick(self) -> Tick:
        if not self._ahead:
            return self._next_tick()
        with self._explained("during a tick"):
            tick = self._connection.ticker.result(self._ahead[0])
        self._ahead.popleft()
        return tick

    def work_ahead(self, ticks_left: int) -> None:
        """Queues the next few ticks on a background thread, so that the server simulates while the
        last tick is recorded. Each tick still waits for the sensor data of the one before."""
        while self._timing == "fixed" and len(self._ahead) < min(_TICKS_AHEAD, ticks_left):
            self._ahead.append(self._connection.ticker.submit(self._tick_ahead))

    def drive(self, command: DriveCommand) -> None:
        wants_autopilot = isinstance(command, AutopilotCommand)
        if wants_autopilot and self._timing == "follow":
            raise BadInputError(
                "With scenario.timing follow, only the other client can switch the autopilot."
            )
        with self._explained("to take a drive command"):
            if wants_autopilot != self._is_on_autopilot:
                self._spawner.set_autopilot(self._ego, wants_autopilot)
                self._is_on_autopilot = wants_autopilot
            if not isinstance(command, AutopilotCommand):
                self._driver.apply(command)

    def place_ego(self, pose: CarlaPose) -> None:
        with self._explained("to move the ego vehicle"):
            self._driver.place(self._ego, pose)

    def mount_sensor(self, sensor_id: str, mount: CarlaPose) -> None:
        with self._explained(f"to move {sensor_id}"):
            self._driver.place(self._actors[sensor_id], mount)

    def set_weather(self, asked: Weather) -> None:
        if self._timing == "follow":
            raise BadInputError(
                "With scenario.timing follow, set the weather in the client that ticks the server."
            )
        self._weather_to_set.append(weather.parameters(self._connection, asked))

    def close(self) -> None:
        for begun in [future for future in reversed(self._ahead) if not future.cancel()]:
            with suppress(Exception):  # nobody asked for this tick
                self._connection.ticker.result(begun)
        self._ahead.clear()
        if self._is_connected:
            self._connection.close()

    def _ego_physics(self) -> VehiclePhysics:
        with self._explained("to give the ego vehicle's physics"):
            return vehicle_physics(self._ego, self._connection.traits)

    def _scenery(self, tags: Collection[str]) -> list[Actor]:
        connection = self._connection
        with self._explained("to list the map's scenery"):
            return conversions.map_objects(self._world, connection.api, connection.release, tags)

    def _join(self, scenario: Scenario) -> tuple[dict[str, Any], float]:
        """Waits for the vehicle of the CARLA client that we follow, and makes it the ego. Returns
        traffic counts of None, since we spawn no traffic, and the timeout to use during the
        warm-up."""
        connection, timeout_s = self._connection, max(scenario.timeout_s, _SETUP_TIMEOUT_S)
        connection.is_following = True
        self._ego = find_vehicle(connection.client, scenario, timeout_s, self._stop)
        connection.client.set_timeout(timeout_s)
        casts_rays = any(s.type.sees_scene and not s.type.is_camera for s in self._sensors.values())
        if casts_rays and connection.traits.has_intangible_walkers:
            walkers.keep_others_tangible(connection, self._ego.get_world())
        return dict.fromkeys(("traffic_density", "vehicles", "walkers")), timeout_s

    def _populate(self, scenario: Scenario) -> tuple[dict[str, Any], float]:
        """Sets up the world and spawns its actors. Returns the traffic counts, and the timeout that
        holds until the warm-up is over."""
        world = settings.take_over_world(self._connection, scenario)
        if settings.is_large(world.get_map()):
            timeout_s = max(scenario.timeout_s, _SETUP_TIMEOUT_S)
            scenario = scenario.model_copy(update={"timeout_s": timeout_s})
            self._connection.client.set_timeout(timeout_s)
        spawner = self._spawner = Spawner(self._connection, world, scenario)
        self._ego = spawner.spawn_ego()
        traffic = spawner.start_traffic(self._ego)
        self._route_m = spawner.route_m
        return traffic, scenario.timeout_s

    def _tick_ahead(self) -> Tick:
        """Runs the next tick on the background thread. Raises RunStopped if an earlier tick has
        failed, since this one would only wait for the same timeout."""
        if self._has_failed:
            raise RunStopped("an earlier tick failed")
        try:
            return self._next_tick()
        except Exception:
            self._has_failed = True
            raise

    def _next_tick(self) -> Tick:
        """Advances to the server's next frame, and returns it as a self-contained `Tick`, which can
        be read later without calling the server."""
        with self._explained("during a tick"):
            self._change_weather()
            (snapshot, control, light_states), data = self._pacer.next_frame()
            ego = conversions.motion(snapshot, self._ego.id)
            shapes, lights = self._shapes.read(snapshot), self._lights.read(light_states)
        if ego is None and self._timing == "follow":
            raise RunStopped("the followed vehicle was removed")
        if ego is None:
            raise CarlaSyncError(
                f"CARLA removed the ego vehicle at frame {snapshot.frame}, as it does when one is "
                "stuck or leaves the map; try another seed."
            )
        self._track = (*self._track[-_REMEMBERED_TICKS:], ego)
        new_weather = None
        while self._weather_changes and self._weather_changes[0][0] < snapshot.frame:
            _, new_weather = self._weather_changes.popleft()
        return Tick(
            frame=snapshot.frame,
            elapsed_s=ego.elapsed_s,
            ego_pose=ego.pose,
            ego_velocity_m_s=ego.velocity_m_s,
            ego_angular_deg_s=ego.angular_deg_s,
            control=Control(*(getattr(control, name) for name in Control._fields)),
            actors=partial(conversions.actors, snapshot, shapes, self._roads),
            measure=partial(self._measure, data, snapshot.frame, self._track),
            new_weather=new_weather,
            traffic_lights=lights,
            actor_list=partial(self._shapes.actor_list, snapshot),
        )

    def _change_weather(self) -> None:
        while self._weather_to_set:
            weather.apply(self._world, self._weather_to_set.popleft())
            frame = self._world.get_snapshot().frame
            self._weather_changes.append((frame, weather.in_force(self._world)))

    def _measure(
        self, data: dict[str, Any], frame: int, track: Sequence[Motion], sensor_id: str
    ) -> Any:
        sensor, found = self._sensors[sensor_id], data[sensor_id]
        model = SENSOR_MODELS[sensor.type]
        if found is None:
            return None
        if sensor.type.is_event:
            return [
                model.from_client(event)
                if event.frame == frame
                else _late(model.from_client(event), event.timestamp, track)
                for event in found
            ]
        force_m_s2 = partial(conversions.specific_force_m_s2, track[-3:], sensor.mount)
        return model.with_true_force(model.from_client(found), force_m_s2)

    @contextmanager
    def _explained(self, when: str) -> Iterator[None]:
        """Turns the client's RuntimeError into an error that names the server and what to do."""
        try:
            yield
        except RuntimeError as error:
            advice = "check its log and restart it"
            if self._is_connected and self._connection.is_following:
                advice = "the other client may be loading a map, and if not, check the server's log"
            raise CarlaSyncError(
                f"The CARLA server at {self._host}:{self._port} failed {when} ({error}); {advice}."
            ) from None


def _late(event: Any, elapsed_s: float, track: Sequence[Motion]) -> LateEvent:
    then = min(track, key=lambda motion: abs(motion.elapsed_s - elapsed_s))
    return LateEvent(elapsed_s, then.pose, event)
