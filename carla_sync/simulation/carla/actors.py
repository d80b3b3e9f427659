"""Spawns the ego, and the traffic and walkers that the seed chooses, or finds another client's
vehicle to record."""

import logging
import math
import random
import threading
import time
from contextlib import suppress
from typing import Any

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.config import suggestion
from carla_sync.rig.model import Scenario, SpawnPose
from carla_sync.simulation.carla import conversions, ownership, settings, traffic_manager, walkers
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.protocol import RunStopped

log = logging.getLogger(__name__)

# The default ego is the first of these that the server has, since 0.10 renamed the Lincoln.
_USUAL_EGOS = ("vehicle.lincoln.mkz_2017", "vehicle.lincoln.mkz", "vehicle.tesla.model3")
# A walker's origin is mid-body, and the navigation mesh lies on the ground.
_WALKER_LIFT_M = 1.0
_TICK_WAIT_S = 0.5
_RETRY_S = 0.01
# A vehicle that touches the road cannot be spawned.
_VEHICLE_LIFT_M = 0.5
_OFF_ROAD_M = 10.0
# A large map has thousands of spawn points, so traffic uses only this many, as in an ordinary town.
_MOST_PLACES = 400
# A large map loads its tiles around vehicles whose role holds one of these.
_HERO_ROLES = ("hero", "ego_vehicle")


def find_vehicle(client: Any, scenario: Scenario, timeout_s: float, stop: threading.Event) -> Any:
    """Waits for another client to spawn the vehicle that we are to record, and returns it. That
    client may not have started yet, and the server answers nothing while it loads a map."""
    began_s, has_warned = time.monotonic(), False
    roles: dict[str, Any] | None = None
    while (waited_s := time.monotonic() - began_s) < timeout_s:
        if stop.wait(_RETRY_S):
            raise RunStopped("it was stopped on request")
        if waited_s > scenario.timeout_s and not has_warned:
            has_warned = True
            log.warning(
                "Still waiting, for up to %g s, for another client to tick a world that has a "
                "vehicle with the role name %s (found: %s).",
                timeout_s,
                scenario.role_name,
                ", ".join(sorted(roles or ())) or "none",
            )
        with suppress(RuntimeError):  # no tick yet, or a map is loading
            world = client.get_world()
            world.wait_for_tick(_TICK_WAIT_S)
            vehicles = world.get_actors().filter("vehicle.*")
            roles = {vehicle.attributes.get("role_name", ""): vehicle for vehicle in vehicles}
            if scenario.role_name in roles:
                return roles[scenario.role_name]
    if roles is None:
        raise CarlaSyncError(
            f"Nothing ticked the CARLA world for {timeout_s:g} s; start the other CARLA client, "
            "whose vehicle you want to record, or set scenario.timing to fixed."
        )
    raise CarlaSyncError(
        f"No vehicle took the role name {scenario.role_name} within {timeout_s:g} s "
        f"(found: {', '.join(sorted(roles)) or 'none'}); set scenario.role_name."
    )


class Spawner:
    """Spawns a scenario's actors, and removes them when the connection closes."""

    def __init__(self, connection: CarlaConnection, world: Any, scenario: Scenario) -> None:
        self._connection = connection
        self._api, self._client = connection.api, connection.client
        self._world = world
        self._scenario = scenario
        self._library = connection.blueprints(world)
        self._random = random.Random(scenario.seed)
        self._town = world.get_map()
        self._is_large = settings.is_large(self._town)
        self._places = list(self._town.get_spawn_points())
        self._random.shuffle(self._places)
        self._spawned: list[int] = []
        self._manager: Any = None
        # The places that the ego's autopilot was given.
        self.route_m: list[tuple[float, float]] = []
        connection.on_close(lambda: connection.destroy(self._spawned))

    def spawn_ego(self) -> Any:
        scenario, blueprint = self._scenario, self._ego_blueprint()
        needs_hero = self._is_large and self._connection.traits.tiles_large_maps
        if needs_hero and not any(role in scenario.role_name for role in _HERO_ROLES):
            raise BadInputError(
                "On a large map, CARLA loads no ground under a vehicle with the role name "
                f"{scenario.role_name}; put hero in scenario.role_name."
            )
        blueprint.set_attribute("role_name", scenario.role_name)
        marker = self._library.find("sensor.other.gnss")
        marker.set_attribute("role_name", ownership.marker_role(self._connection))
        asked = scenario.spawn_point
        for place in self._places if asked is None else [self._spawn_point(asked)]:
            # `try_spawn_actor` would take a server's silence for a taken place.
            if spawned := self._spawn([(blueprint, place)]):
                self._spawn([(marker, self._api.Transform(), spawned[0])])
                self._ego_place = place
                return self._world.get_actor(spawned[0])
        if asked is not None:
            raise BadInputError(
                f"There is no room for {blueprint.id} at scenario.spawn_point; choose another."
            )
        raise CarlaSyncError(
            f"The map has no free spawn point for {blueprint.id}; try another map."
        )

    def start_traffic(self, ego: Any) -> dict[str, float]:
        """Spawns the traffic and the walkers, and starts the autopilot. Returns the counts and the
        traffic density that were really reached."""
        scenario, route = self._scenario, self._route()
        blueprints, places = self._blueprints("vehicle.*"), self._traffic_places()
        wanted = round(scenario.traffic_density * len(places))
        free = [place for place in places if place != self._ego_place]
        vehicles = self._spawn([(self._random_blueprint(blueprints), p) for p in free[:wanted]])
        if driven := [ego.id, *vehicles] if scenario.autopilot else vehicles:
            actors = list(self._world.get_actors(driven))
            self._manager = traffic_manager.start_autopilot(self._connection, actors, scenario)
            if scenario.autopilot:
                self._direct(self._manager, ego, route)
        return {
            "traffic_density": round(len(vehicles) / max(len(places), 1), 4),
            "vehicles": len(vehicles),
            "walkers": self._start_walkers() if scenario.walkers else 0,
        }

    def set_autopilot(self, ego: Any, is_on: bool) -> None:
        """Switches the traffic manager's autopilot on or off for an ego that otherwise takes drive
        commands."""
        if self._manager is None:
            self._manager = traffic_manager.start_autopilot(self._connection, [], self._scenario)
        if is_on:
            self._direct(self._manager, ego, self._route())
        order = self._api.command.SetAutopilot(ego.id, is_on, self._manager.get_port())
        self._client.apply_batch_sync([order], False)

    def _spawn_point(self, asked: int | SpawnPose) -> Any:
        if isinstance(asked, SpawnPose):
            place = conversions.transform(self._api, asked.pose)
            road_m = self._town.get_waypoint(place.location).transform.location.z
            place.location.z = max(asked.z, road_m + _VEHICLE_LIFT_M)
            return place
        if asked >= len(self._places):
            raise BadInputError(
                f"The map has spawn points 0 to {len(self._places) - 1}, not {asked}; change "
                "scenario.spawn_point."
            )
        return self._town.get_spawn_points()[asked]

    def _traffic_places(self) -> list[Any]:
        if not self._is_large:
            return self._places
        distances_m = [place.location.distance(self._ego_place.location) for place in self._places]
        reach_m = max(sorted(distances_m)[:_MOST_PLACES], default=0)
        return [p for p, d in zip(self._places, distances_m, strict=True) if d <= reach_m]

    def _route(self) -> list[Any]:
        """Returns the scenario's route with each point moved to the centre of its lane. The traffic
        manager would circle for ever around a point that is off the lanes."""
        route = []
        for x_m, y_m in self._scenario.route:
            place = self._town.get_waypoint(self._api.Location(x_m, y_m)).transform.location
            if (off_m := math.dist((x_m, y_m), (place.x, place.y))) > _OFF_ROAD_M:
                raise BadInputError(
                    f"[{x_m:g}, {y_m:g}] in scenario.route is {off_m:.0f} m from the nearest lane; "
                    "give points on the road in CARLA's axes, where y is the opposite of ROS's."
                )
            route.append(place)
        return route

    def _direct(self, manager: Any, ego: Any, route: list[Any]) -> None:
        if route:
            # A lane change would discard the waypoints that lead to the next place.
            manager.auto_lane_change(ego, False)
            manager.set_path(ego, route)
            self.route_m = [(place.x, place.y) for place in route]
        if (speed_m_s := self._scenario.target_speed) is None:
            return
        if not self._connection.traits.has_autopilot_speed:
            raise BadInputError(
                f"The autopilot of CARLA {self._connection.server_version} takes no speed; remove "
                "scenario.target_speed, or use 0.9.14 or later."
            )
        manager.set_desired_speed(ego, speed_m_s * 3.6)

    def _start_walkers(self) -> int:
        world, wanted = self._world, self._scenario.walkers
        world.set_pedestrians_seed(self._scenario.seed)
        blueprints = self._blueprints("walker.pedestrian.*")
        places = [world.get_random_location_from_navigation() for _ in range(wanted)]
        lift = self._api.Location(z=_WALKER_LIFT_M)
        spawned = self._spawn(
            [
                (self._random_blueprint(blueprints), self._api.Transform(place + lift))
                for place in places
                if place is not None and blueprints
            ]
        )
        if len(spawned) < wanted:
            log.warning("The map had room for %d of %d walkers.", len(spawned), wanted)
        if not spawned:
            return 0
        walker_ai = self._library.find("controller.ai.walker")
        walker_ai.set_attribute("role_name", ownership.OUR_ROLE)
        controllers = self._spawn([(walker_ai, self._api.Transform(), i) for i in spawned])
        # A controller needs its walker's place, which comes with the next snapshot.
        traffic_manager.pass_a_frame(self._connection, world, self._scenario)
        for controller in world.get_actors(controllers):
            controller.start()
            self._connection.on_close(controller.stop)
            if (goal := world.get_random_location_from_navigation()) is not None:
                controller.go_to_location(goal)
            controller.set_max_speed(self._random.uniform(1.0, 1.8))
        if self._connection.traits.has_intangible_walkers:
            for walker in world.get_actors(spawned):
                walker.set_collisions(True)
                walker.set_simulate_physics(True)
        if self._scenario.timing != "fixed":
            walkers.keep_walking(self._connection, world)
        return len(spawned)

    def _ego_blueprint(self) -> Any:
        vehicles = {blueprint.id: blueprint for blueprint in self._blueprints("vehicle.*")}
        asked = self._scenario.vehicle
        for name in [asked] if asked else [*_USUAL_EGOS, *vehicles]:
            if name in vehicles:
                return vehicles[name]
        hint = suggestion(str(asked), vehicles)
        raise BadInputError(f"The CARLA server has no {asked} for scenario.vehicle; {hint}")

    def _blueprints(self, pattern: str) -> list[Any]:
        return sorted(self._library.filter(pattern), key=lambda blueprint: str(blueprint.id))

    def _random_blueprint(self, blueprints: list[Any]) -> Any:
        blueprint = self._library.find(self._random.choice(blueprints).id)
        blueprint.set_attribute("role_name", ownership.OUR_ROLE)
        if blueprint.has_attribute("color"):
            colours = blueprint.get_attribute("color").recommended_values
            blueprint.set_attribute("color", self._random.choice(colours))
        return blueprint

    def _spawn(self, orders: list[tuple[Any, ...]]) -> list[int]:
        """Spawns actors in one batch, and returns their ids. One whose position is occupied is left
        out, which only thins the traffic."""
        commands = [self._api.command.SpawnActor(*order) for order in orders]
        responses = self._client.apply_batch_sync(commands, False) if commands else []
        actor_ids = [response.actor_id for response in responses if not response.error]
        self._spawned += actor_ids
        return actor_ids
