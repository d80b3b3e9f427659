"""A run's actors: the ego, its sensors, and traffic and walkers spawned by the seed."""

import logging
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.config import suggestion
from carla_sync.rig.attributes import ATTRIBUTES, AttributeValue
from carla_sync.rig.model import Scenario
from carla_sync.simulation.carla import conversions, traffic_manager
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.carla.pacing import FrameQueues
from carla_sync.simulation.protocol import RunStopped, SensorRequest

log = logging.getLogger(__name__)

# The first that the server has: 0.10 renamed the Lincoln.
_USUAL_EGOS = ("vehicle.lincoln.mkz_2017", "vehicle.lincoln.mkz", "vehicle.tesla.model3")
# A walker's origin is mid-body, and the navigation mesh lies on the ground.
_WALKER_LIFT_M = 1.0
_TICK_WAIT_S = 0.5


def find_vehicle(client: Any, scenario: Scenario, stop: threading.Event) -> Any:
    """The other client may not have started yet, and may load a map before it spawns anything."""
    deadline_s = time.monotonic() + scenario.timeout_s
    roles: dict[str, Any] | None = None
    while time.monotonic() < deadline_s:
        if stop.is_set():
            raise RunStopped("it was stopped on request")
        world = client.get_world()
        with suppress(RuntimeError):  # no tick yet, or the map has just changed
            world.wait_for_tick(_TICK_WAIT_S)
            vehicles = world.get_actors().filter("vehicle.*")
            roles = {vehicle.attributes.get("role_name", ""): vehicle for vehicle in vehicles}
            if scenario.role_name in roles:
                return roles[scenario.role_name]
    if roles is None:
        raise CarlaSyncError(
            f"Nothing ticked the CARLA world for {scenario.timeout_s:g} s; start the client that "
            "you want to follow, or set scenario.timing to fixed."
        )
    raise CarlaSyncError(
        f"No vehicle took the role name {scenario.role_name} within {scenario.timeout_s:g} s "
        f"(found: {', '.join(sorted(roles)) or 'none'}); set scenario.role_name."
    )


class Spawner:
    def __init__(self, connection: CarlaConnection, world: Any, scenario: Scenario) -> None:
        self._connection = connection
        self._api, self._client = connection.api, connection.client
        self._world = world
        self._scenario = scenario
        self._library = world.get_blueprint_library()
        self._random = random.Random(scenario.seed)
        self._places = list(world.get_map().get_spawn_points())
        self._random.shuffle(self._places)
        self._free_places = list(self._places)
        self._spawned: list[int] = []
        # A batch also removes actors that no snapshot has shown yet, which `destroy` does not.
        connection.on_close(
            lambda: self._run([self._api.command.DestroyActor(i) for i in self._spawned[::-1]])
        )

    def spawn_ego(self) -> Any:
        blueprint = self._ego_blueprint()
        blueprint.set_attribute("role_name", self._scenario.role_name)
        for index, place in enumerate(self._places):
            # `try_spawn_actor` would take a server's silence for a taken place.
            if spawned := self._spawn([(blueprint, place)]):
                del self._free_places[index]
                return self._world.get_actor(spawned[0])
        raise CarlaSyncError(
            f"The map has no free spawn point for {blueprint.id}; try another map."
        )

    def start_traffic(self, ego: Any) -> dict[str, float]:
        """Returns what was really spawned."""
        scenario = self._scenario
        blueprints = self._blueprints("vehicle.*")
        wanted = round(scenario.traffic_density * len(self._places))
        vehicles = self._spawn(
            [
                (self._random_blueprint(blueprints, "autopilot"), place)
                for place in self._free_places[:wanted]
            ]
        )
        driven = [ego.id, *vehicles] if scenario.autopilot else vehicles
        if driven:
            traffic_manager.start_autopilot(self._connection, driven, scenario)
        return {
            "traffic_density": round(len(vehicles) / len(self._places), 4),
            "vehicles": len(vehicles),
            "walkers": self._start_walkers() if scenario.walkers else 0,
        }

    def _start_walkers(self) -> int:
        world, wanted = self._world, self._scenario.walkers
        world.set_pedestrians_seed(self._scenario.seed)
        blueprints = self._blueprints("walker.pedestrian.*")
        places = [world.get_random_location_from_navigation() for _ in range(wanted)]
        lift = self._api.Location(z=_WALKER_LIFT_M)
        walkers = self._spawn(
            [
                (self._random_blueprint(blueprints, "walker"), self._api.Transform(place + lift))
                for place in places
                if place is not None and blueprints
            ]
        )
        if len(walkers) < wanted:
            log.warning("The map had room for %d of %d walkers.", len(walkers), wanted)
        if not walkers:
            return 0
        walker_ai = self._library.find("controller.ai.walker")
        controllers = self._spawn(
            [(walker_ai, self._api.Transform(), walker) for walker in walkers]
        )
        # A controller needs its walker's place, which comes with the next snapshot.
        traffic_manager.pass_a_frame(self._connection, world, self._scenario)
        for controller in world.get_actors(controllers):
            controller.start()
            self._connection.on_close(controller.stop)
            if (goal := world.get_random_location_from_navigation()) is not None:
                controller.go_to_location(goal)
            controller.set_max_speed(self._random.uniform(1.0, 1.8))
        if self._connection.release >= (0, 9, 15):
            # There `start` turns both off, and LiDAR and radar rays pass through the walker.
            for walker in world.get_actors(walkers):
                walker.set_collisions(True)
                walker.set_simulate_physics(True)
        if self._scenario.timing != "fixed":
            self._keep_walking()
        return len(walkers)

    def _keep_walking(self) -> None:
        """The client moves walkers only inside `tick` and `wait_for_tick`."""
        done = threading.Event()

        def walk() -> None:
            while not done.is_set():
                with suppress(RuntimeError):  # the tick loop reports a server that has stalled
                    self._world.wait_for_tick(_TICK_WAIT_S)

        thread = threading.Thread(target=walk, name="carla-walkers", daemon=True)
        thread.start()
        self._connection.on_close(thread.join, needs_server=False)
        self._connection.on_close(done.set, needs_server=False)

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

    def _random_blueprint(self, blueprints: list[Any], role_name: str) -> Any:
        blueprint = self._library.find(self._random.choice(blueprints).id)
        blueprint.set_attribute("role_name", role_name)
        if blueprint.has_attribute("color"):
            colours = blueprint.get_attribute("color").recommended_values
            blueprint.set_attribute("color", self._random.choice(colours))
        return blueprint

    def _spawn(self, orders: list[tuple[Any, ...]]) -> list[int]:
        """An order fails if its place is taken, which only thins the traffic."""
        responses = self._run([self._api.command.SpawnActor(*order) for order in orders])
        actor_ids = [response.actor_id for response in responses if not response.error]
        self._spawned += actor_ids
        return actor_ids

    def _run(self, commands: list[Any]) -> Any:
        return self._client.apply_batch_sync(commands, False) if commands else []


def attach_sensors(
    connection: CarlaConnection, ego: Any, requests: Sequence[SensorRequest], queues: FrameQueues
) -> dict[str, dict[str, AttributeValue]]:
    """Returns each sensor's attributes as the server reports them."""
    api, world = connection.api, ego.get_world()
    library = world.get_blueprint_library()
    blueprints = [
        _sensor_blueprint(library, request, connection.server_version) for request in requests
    ]
    actors: list[Any] = []
    connection.on_close(
        lambda: connection.client.apply_batch_sync(
            [api.command.DestroyActor(actor.id) for actor in actors], False
        )
    )
    reported = {}
    for request, blueprint in zip(requests, blueprints, strict=True):
        actor = world.spawn_actor(
            blueprint, conversions.transform(api, request.mount), attach_to=ego
        )
        actors.append(actor)
        actor.listen(lambda data, name=request.id: queues.put(name, data.frame, data))
        connection.on_close(actor.stop, needs_server=False)
        reported[request.id] = _typed(request, actor.attributes)
    return reported


def _sensor_blueprint(library: Any, request: SensorRequest, version: str) -> Any:
    try:
        blueprint = library.find(request.type.value)
    except IndexError:
        raise BadInputError(
            f"CARLA {version} has no {request.type.value}; remove {request.id} from the rig."
        ) from None
    for name, value in request.attributes.items():
        attribute = ATTRIBUTES[request.type][name]
        if blueprint.has_attribute(name):
            blueprint.set_attribute(name, str(value).lower())
        elif value != attribute.default and not attribute.ours:
            raise BadInputError(
                f"CARLA {version} has no attribute {name} on {request.type.value}; remove it from "
                f"{request.id}."
            )
    return blueprint


def _typed(request: SensorRequest, texts: dict[str, str]) -> dict[str, AttributeValue]:
    typed: dict[str, AttributeValue] = dict(sorted(texts.items()))
    for name in texts.keys() & ATTRIBUTES[request.type].keys():
        with suppress(ValueError):  # a value that we would refuse is still worth recording
            typed[name] = ATTRIBUTES[request.type][name].read(texts[name])
    return typed
