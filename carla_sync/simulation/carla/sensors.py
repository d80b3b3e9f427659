"""Putting a rig's sensors on a vehicle."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.rig.attributes import TABLES, Value
from carla_sync.simulation.carla import readings
from carla_sync.simulation.carla.connection import Connection
from carla_sync.simulation.carla.inbox import Inbox
from carla_sync.simulation.carla.undo import Undo
from carla_sync.simulation.protocol import SensorRequest


def attach_sensors(
    connection: Connection, ego: Any, requests: Sequence[SensorRequest], inbox: Inbox, undo: Undo
) -> dict[str, dict[str, Value]]:
    """Returns each sensor's attributes as the server reports them."""
    api, world = connection.api, ego.get_world()
    library = world.get_blueprint_library()
    blueprints = [_blueprint(library, request, connection.server_version) for request in requests]
    actors: list[Any] = []
    undo.add(
        lambda: connection.client.apply_batch_sync(
            [api.command.DestroyActor(actor.id) for actor in actors], False
        )
    )
    reported = {}
    for request, blueprint in zip(requests, blueprints, strict=True):
        actor = world.spawn_actor(blueprint, readings.transform(api, request.mount), attach_to=ego)
        actors.append(actor)
        actor.listen(lambda data, name=request.id: inbox.put(name, data.frame, data))
        undo.add(actor.stop, needs_server=False)
        reported[request.id] = _typed(request, actor.attributes)
    return reported


def _blueprint(library: Any, request: SensorRequest, version: str) -> Any:
    try:
        blueprint = library.find(request.type.value)
    except IndexError:
        raise BadInputError(
            f"CARLA {version} has no {request.type.value}; remove {request.id} from the rig."
        ) from None
    for name, value in request.attributes.items():
        attribute = TABLES[request.type][name]
        if blueprint.has_attribute(name):
            blueprint.set_attribute(name, str(value).lower())
        elif value != attribute.default and not attribute.ours:
            raise BadInputError(
                f"CARLA {version} has no attribute {name} on {request.type.value}; remove it from "
                f"{request.id}."
            )
    return blueprint


def _typed(request: SensorRequest, texts: dict[str, str]) -> dict[str, Value]:
    typed: dict[str, Value] = dict(sorted(texts.items()))
    for name in texts.keys() & TABLES[request.type].keys():
        with suppress(ValueError):  # a value that we would refuse is still worth recording
            typed[name] = TABLES[request.type][name].read(texts[name])
    return typed
