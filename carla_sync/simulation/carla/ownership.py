"""Works out who owns the actors on a server: the map, another client, or a killed run of ours."""

import hashlib
import secrets
import socket
from collections import Counter
from pathlib import Path
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.simulation.carla.connection import CarlaConnection

# All that we spawn has this role name, except the ego, whose role the rig sets. We recognise the
# ego by a marker actor that is attached to it.
OUR_ROLE = "carla_sync"
_MARKER = f"{OUR_ROLE} run"
_MAPS_OWN = ("spectator", "traffic.", "static.prop.mesh")
_IDS_TO_ASK_FOR = 50_000


class ServerInUseError(CarlaSyncError):
    """Is raised when a run would have to remove another client's actors."""


def marker_role(connection: CarlaConnection) -> str:
    """Returns a unique role name for the actor that marks the server as used by this run. The name
    is also bound to an abstract socket until the run ends or is killed, so that a later run can
    tell with `has_ended` whether the actors were left behind."""
    role = f"{_MARKER} {_socket_namespace()} {secrets.token_hex(8)}"
    connection.on_close(_hold(role).close, needs_server=False)
    return role


def actors_to_remove(connection: CarlaConnection, world: Any, *, take_over: bool) -> list[int]:
    """Returns the ids of all actors that clients have spawned, without changing or ticking the
    world. Raises ServerInUseError if some are another client's, unless `take_over` is set."""
    actors = _spawned_actors(world)
    if not take_over and (others := _of_other_clients(actors)):
        kinds = Counter(actor.type_id.partition(".")[0] for actor in others)
        listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        host, port = connection.address
        advice = "allow that with scenario.take_over"
        if any(_role(actor).startswith(_MARKER) for actor in others):
            advice = f"that client is a carla_sync run, so if you know that it has ended, {advice}"
        raise ServerInUseError(
            f"Another client has actors on the CARLA server at {host}:{port} ({listed}), and this "
            f"run would remove them; {advice}. You can also record that client's vehicle with "
            "scenario.timing follow, or use another server."
        )
    return sorted(actor.id for actor in actors)


def _spawned_actors(world: Any) -> list[Any]:
    """Lists the actors that are not part of the map. A synchronous world sends no snapshot until
    its client ticks, so we also ask by id. Ids count up from that of the map's spectator."""
    first = world.get_spectator().id
    asked = world.get_actors(list(range(first, first + _IDS_TO_ASK_FOR)))
    by_id = {actor.id: actor for actor in (*world.get_actors(), *asked)}
    return [actor for actor in by_id.values() if not actor.type_id.startswith(_MAPS_OWN)]


def _of_other_clients(actors: list[Any]) -> list[Any]:
    markers = [actor for actor in actors if _role(actor).startswith(_MARKER)]
    if not all(has_ended(_role(marker)) for marker in markers):
        return actors
    ours = {actor.id for marker in markers for actor in (marker, marker.parent) if actor}
    return [actor for actor in actors if actor.id not in ours and _role(actor) != OUR_ROLE]


def has_ended(marker: str) -> bool:
    """Says whether the carla_sync run that spawned an actor with the role name `marker` has
    certainly ended.

    The only proof is that the socket which the run bound to that name is free again. A world that
    does not tick proves nothing, because a live run may be paused or be waiting for a slow node.
    """
    if not marker.startswith(f"{_MARKER} {_socket_namespace()} "):
        return False
    try:
        _hold(marker).close()
    except OSError:
        return False
    return True


def _hold(name: str) -> socket.socket:
    """Binds an abstract socket to a name, which is freed when the process dies. The socket accepts
    no connection."""
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(f"\0{name}")
    except OSError:
        held.close()
        raise
    return held


def _socket_namespace() -> str:
    """Returns a name that only processes which see each other's abstract sockets share.

    The host name is not enough, since containers and cloned machines can have the same one.
    """
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = Path("/proc/self/ns/net").stat().st_ino
    except OSError:
        return secrets.token_hex(6)
    return hashlib.sha256(f"{socket.gethostname()} {boot_id} {network}".encode()).hexdigest()[:12]


def _role(actor: Any) -> str:
    return str(actor.attributes.get("role_name", ""))
