"""Connects to a server, and leaves it as it was found. No other module imports `carla`."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.releases import (
    RELEASES,
    Release,
    ReleaseTraits,
    is_between_releases,
    nearest_known,
    parse_release,
)
from carla_sync.simulation.carla.ticker import Ticker

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 4.0
_PING_TIMEOUT_S = 5.0
CLEANUP_TIMEOUT_S = 10.0
# A source build on Unreal 4 can report a bare commit. Its instance ids may not be actor ids.
_UNKNOWN_RELEASE = (0, 9, 15)


@dataclass
class CarlaConnection:
    """Holds a client, and the steps that restore the server when the run ends."""

    api: Any
    client: Any
    address: tuple[str, int]
    server_version: str
    client_version: str
    release: Release
    # Another client runs the world, and may load a map at any time.
    is_following: bool = False
    ticker: Ticker = field(default_factory=Ticker)
    _cleanups: list[tuple[Callable[[], object], bool]] = field(default_factory=list)

    @property
    def traits(self) -> ReleaseTraits:
        return RELEASES[self.release]

    def blueprints(self, world: Any) -> Any:
        """Returns the blueprint library. This is the first call to fail if the client and the
        server have different wire formats."""
        try:
            return world.get_blueprint_library()
        except ValueError as error:
            raise CarlaSyncError(
                f"The CARLA client {self.client_version} cannot read the blueprints of the server "
                f"{self.server_version} ({error}); install the client that was built with it."
            ) from None

    def destroy(self, actor_ids: Sequence[int]) -> None:
        """Destroys actors in reverse order. It uses a batch, which also removes actors that no
        snapshot has shown yet. An actor's own `destroy` does not."""
        if batch := [self.api.command.DestroyActor(i) for i in reversed(actor_ids)]:
            self.client.apply_batch_sync(batch, False)

    def repeat(self, step: Callable[[], object], pause_s: float) -> None:
        """Calls `step` again and again on a thread of its own, until the connection is closed."""
        done = threading.Event()

        def run() -> None:
            while not done.wait(pause_s):
                with suppress(RuntimeError):  # the tick loop reports a server that has stalled
                    step()

        thread = threading.Thread(target=run, name="carla-walkers", daemon=True)
        thread.start()
        self.on_close(thread.join, needs_server=False)
        self.on_close(done.set, needs_server=False)

    def on_close(self, step: Callable[[], object], *, needs_server: bool = True) -> None:
        self._cleanups.append((step, needs_server))

    def close(self) -> None:
        """Runs the clean-up steps in reverse order. One that fails does not stop the others."""
        self.ticker.close()
        alive = not self._cleanups or self._server_answers()
        while self._cleanups:
            step, needs_server = self._cleanups.pop()
            try:
                if alive or not needs_server:
                    step()
            except RuntimeError as error:
                log.warning(
                    "Could not undo all of this run's changes to the CARLA server: %s", error
                )
                alive = alive and self._server_answers()

    def _server_answers(self) -> bool:
        """Says whether the server still answers, so that each clean-up step need not time out on a
        dead one. It asks for the settings, since a server whose simulation hangs still tells its
        version."""
        if self.ticker.is_ticking:
            # It holds a lock that stopping the traffic manager and applying settings would wait on
            # for ever. The server may be well: the traffic manager's thread can miss its cue.
            log.warning(
                "A tick never ended, so the CARLA server was not restored to its earlier state; "
                "restart it."
            )
            return False
        self.client.set_timeout(_PING_TIMEOUT_S)
        try:
            self.client.get_world().get_settings()
        except RuntimeError:
            log.warning(
                "The CARLA server does not answer. The other client may be loading its next map, "
                "which also removes our sensors."
                if self.is_following
                else "The CARLA server does not answer, so it was not restored to its earlier "
                "state; restart it."
            )
            return False
        self.client.set_timeout(CLEANUP_TIMEOUT_S)
        return True


def connect(host: str, port: int) -> CarlaConnection:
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
    client_version = client.get_client_version()
    release = agreed_release(server_version, client_version, f"{host}:{port}")
    return CarlaConnection(carla, client, (host, port), server_version, client_version, release)


def agreed_release(server_version: str, client_version: str, address: str) -> Release:
    """Returns the known release to treat the server as, and warns wherever that is a guess."""
    server, own = parse_release(server_version), parse_release(client_version)
    # Releases disagree on the wire format, and the client would go on to crash the process.
    if server and own and server != own:
        raise CarlaSyncError(
            f"The CARLA server at {address} is {server_version} but the client is "
            f"{client_version}; install the client {server_version}."
        )
    if server_version != client_version:
        log.warning(
            "Cannot tell whether CARLA server %s suits client %s.", server_version, client_version
        )
    release = nearest_known(server or own or _UNKNOWN_RELEASE)
    if release != server or is_between_releases(server_version):
        log.warning(
            "CARLA %s is not a release that carla_sync knows, so it is treated as %d.%d.%d. Check "
            "the server with `carla-sync smoke-test`.",
            server_version,
            *release,
        )
    return release
