"""Reaching a server. This is the only module that imports `carla`."""

import logging
import re
from typing import Any, NamedTuple

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.labels import Release

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 4.0
# A source build reports a commit. Its instance ids cannot be assumed to be actor ids.
_UNKNOWN_RELEASE = (0, 9, 15)


class Connection(NamedTuple):
    api: Any
    client: Any
    address: tuple[str, int]
    server_version: str
    client_version: str
    release: Release


def connect(host: str, port: int) -> Connection:
    try:
        import carla
    except ImportError as error:
        raise CarlaSyncError(
            f"The CARLA client cannot be imported ({error}); install the version of your server, "
            "such as `pip install carla==0.9.16`, or choose the builtin simulator."
        ) from None
    try:
        client = carla.Client(host, port)
        client.set_timeout(_CONNECT_TIMEOUT_S)
        server_version = client.get_server_version()
    except RuntimeError:
        raise CarlaSyncError(
            f"No CARLA server answers at {host}:{port}; start one, give the right host and port, "
            "or choose the builtin simulator."
        ) from None
    # Releases disagree on the wire format, and the client would go on to crash the process.
    client_version = client.get_client_version()
    server, own = _release(server_version), _release(client_version)
    if server and own and server != own:
        raise CarlaSyncError(
            f"The CARLA server at {host}:{port} is {server_version} but the client is "
            f"{client_version}; install the client {server_version}."
        )
    if server_version != client_version and not (server and own):
        log.warning(
            "Cannot tell whether CARLA server %s suits client %s.", server_version, client_version
        )
    release = server or own or _UNKNOWN_RELEASE
    return Connection(carla, client, (host, port), server_version, client_version, release)


def _release(version: str) -> Release | None:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None
