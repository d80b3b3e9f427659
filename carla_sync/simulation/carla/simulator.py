"""A CARLA server behind the `Simulator` protocol."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.labels import tag_names
from carla_sync.rig.model import Scenario
from carla_sync.rig.schedule import exact
from carla_sync.simulation.carla import conversions, settings, traffic_manager
from carla_sync.simulation.carla.actors import Spawner, attach_sensors, find_vehicle
from carla_sync.simulation.carla.connection import CarlaConnection, connect
from carla_sync.simulation.carla.pacing import Pacer
from carla_sync.simulation.protocol import (
    Actor,
    Control,
    RawFix,
    RunStopped,
    SensorRequest,
    Tick,
    WorldInfo,
)
from carla_sync.simulation.sensors import SENSOR_MODELS


class CarlaSimulator:
    def __init__(self, host: str, port: int, stop: threading.Event) -> None:
        self._host, self._port = host, port
        self._stop = stop
        self._connection: CarlaConnection | None = None

    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        traffic_manager.require_none_running()
        connection = self._connection = connect(self._host, self._port)
        api, client = connection.api, connection.client
        self._follows = scenario.timing == "follow"
        self._models = {sensor.id: SENSOR_MODELS[sensor.type] for sensor in sensors}
        tags = tag_names(connection.release)
        with self._explained("while setting up"):
            client.set_timeout(scenario.timeout_s)
            if self._follows:
                self._ego = find_vehicle(client, scenario, self._stop)
                world = self._ego.get_world()
                traffic: dict[str, Any] = dict.fromkeys(("traffic_density", "vehicles", "walkers"))
            else:
                world = settings.take_over_world(connection, scenario)
                spawner = Spawner(connection, world, scenario)
                self._ego = spawner.spawn_ego()
                traffic = spawner.start_traffic(self._ego)
            town = world.get_map()
            origin, probe = (town.transform_to_geolocation(api.Location(y=y_m)) for y_m in (0, 100))
            parked = conversions.parked_vehicles(world, api, tags)
            self._actors = conversions.ActorReader(world, tags)
            self._pacer = Pacer(connection, self._ego, scenario, sensors, self._stop)
            attributes = attach_sensors(connection, self._ego, sensors, self._pacer.queues)
            if scenario.timing != "fixed":
                callback = world.on_tick(self._pacer.on_tick)
                connection.on_close(lambda: world.remove_on_tick(callback), needs_server=False)
            step_s = world.get_settings().fixed_delta_seconds
            last = self._pacer.warm_up()
            weather = settings.weather_in_force(
                world, connection, None if self._follows else scenario.weather
            )
        return WorldInfo(
            simulator="carla",
            release=connection.release,
            start_frame=last.frame,
            start_s=last.timestamp.elapsed_seconds,
            step_s=exact(step_s) if step_s else None,
            ego_id=self._ego.id,
            geo_origin=RawFix(origin.latitude, origin.longitude, origin.altitude),
            gnss_mirrored=probe.latitude > origin.latitude,
            attributes=attributes,
            parked=parked,
            about={
                "carla_version": connection.server_version,
                "carla_client_version": connection.client_version,
                "map": settings.short_name(town.name),
                "weather": weather,
                "ego_vehicle": self._ego.type_id,
                **traffic,
            },
        )

    def tick(self) -> Tick:
        with self._explained("during a tick"):
            (snapshot, control), data = self._pacer.next_frame()
        ego = snapshot.find(self._ego.id)
        if ego is None and self._follows:
            raise RunStopped("the followed vehicle was removed")
        if ego is None:
            raise CarlaSyncError(
                f"CARLA removed the ego vehicle at frame {snapshot.frame}, as it does when one is "
                "stuck or leaves the map; try another seed."
            )

        def actors() -> list[Actor]:
            with self._explained("while listing its actors"):
                return self._actors.read(snapshot)

        def measure(sensor_id: str) -> Any:
            found = data[sensor_id]
            return None if found is None else self._models[sensor_id].from_client(found)

        return Tick(
            frame=snapshot.frame,
            elapsed_s=snapshot.timestamp.elapsed_seconds,
            ego_pose=conversions.pose(ego.get_transform()),
            ego_velocity_m_s=conversions.vector(ego.get_velocity()),
            ego_angular_deg_s=conversions.vector(ego.get_angular_velocity()),
            control=Control(control.throttle, control.brake, control.steer, control.gear),
            actors=actors,
            measure=measure,
        )

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    @contextmanager
    def _explained(self, when: str) -> Iterator[None]:
        """The client reports every failure as a RuntimeError."""
        try:
            yield
        except RuntimeError as error:
            raise CarlaSyncError(
                f"The CARLA server at {self._host}:{self._port} failed {when} ({error}); check its "
                "log and restart it."
            ) from None
