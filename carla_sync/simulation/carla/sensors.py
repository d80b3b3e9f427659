"""Spawns the rig's sensors as CARLA actors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.rig.attributes import ATTRIBUTES, CAMERA_LOOK, AttributeValue
from carla_sync.simulation.carla import conversions
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.carla.ownership import OUR_ROLE
from carla_sync.simulation.protocol import SensorRequest

_MANUAL_EXPOSURE = {"shutter_speed", "iso", "fstop"}


def attach_sensors(
    connection: CarlaConnection,
    ego: Any,
    requests: Sequence[SensorRequest],
    on_data: Callable[[str, Any], None],
) -> dict[str, Any]:
    """Spawns each sensor, sends its data to `on_data`, and returns the actors by sensor id."""
    api, world = connection.api, ego.get_world()
    library = connection.blueprints(world)
    blueprints = [_blueprint(connection, library, request) for request in requests]
    actors: list[Any] = []
    connection.on_close(lambda: connection.destroy([actor.id for actor in actors]))
    for request, blueprint in zip(requests, blueprints, strict=True):
        actor = world.spawn_actor(
            blueprint,
            conversions.transform(api, request.mount),
            attach_to=None if request.is_fixed else ego,
        )
        actors.append(actor)
        actor.listen(partial(on_data, request.id))
        connection.on_close(actor.stop, needs_server=False)
    return {request.id: actor for request, actor in zip(requests, actors, strict=True)}


def _blueprint(connection: CarlaConnection, library: Any, request: SensorRequest) -> Any:
    version = connection.server_version
    try:
        blueprint = library.find(request.type.value)
    except IndexError:
        raise BadInputError(
            f"CARLA {version} has no {request.type.value}; remove {request.id} from the rig."
        ) from None
    blueprint.set_attribute("role_name", OUR_ROLE)
    servers_own: set[str] = set()
    if connection.traits.has_own_camera_look:
        is_manual = request.attributes.get("exposure_mode") == "manual"
        servers_own = CAMERA_LOOK - _MANUAL_EXPOSURE if is_manual else CAMERA_LOOK
    for name, value in request.attributes.items():
        attribute = ATTRIBUTES[request.type][name]
        is_default = value == attribute.default and name not in request.always_set
        if is_default and name in servers_own:
            continue
        if blueprint.has_attribute(name):
            blueprint.set_attribute(name, value if isinstance(value, str) else str(value).lower())
        elif not (is_default or attribute.ours):
            raise BadInputError(
                f"CARLA {version} has no attribute {name} on {request.type.value}; remove it from "
                f"{request.id}."
            )
    return blueprint


def typed_attributes(request: SensorRequest, texts: dict[str, str]) -> dict[str, AttributeValue]:
    """Converts the attributes that the server reports as text to numbers and booleans."""
    typed: dict[str, AttributeValue] = dict(sorted(texts.items()))
    for name in texts.keys() & ATTRIBUTES[request.type].keys():
        with suppress(ValueError):  # a value that we would refuse is still worth recording
            typed[name] = ATTRIBUTES[request.type][name].read(texts[name])
    return typed
