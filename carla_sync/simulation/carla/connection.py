"""Reaching a server, and leaving it as it was found. No other module imports `carla`."""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.labels import Release
from carla_sync.simulation.carla.ticker import Ticker

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 4.0
_PING_TIMEOUT_S = 5.0
CLEANUP_TIMEOUT_S = 10.0
# A source build reports a commit. Its instance ids cannot be assumed to be actor ids.
_UNKNOWN_RELEASE = (0, 9, 15)


@dataclass
class CarlaConnection:
    api: Any
    client: Any
    address: tuple[str, int]
    server_version: str
    client_version: str
    release: Release
    ticker: Ticker = field(default_factory=Ticker)
    _cleanups: list[tuple[Callable[[], object], bool]] = field(default_factory=list)

    @property
    def is_ue5(self) -> bool:
        return self.release >= (0, 10, 0)

    def destroy(self, actor_ids: Sequence[int]) -> None:
        """Last first. A batch also removes actors that no snapshot has shown yet, which an actor's
        own `destroy` does not."""
        if orders := [self.api.command.DestroyActor(i) for i in reversed(actor_ids)]:
            self.client.apply_batch_sync(orders, False)

    def repeat(self, step: Callable[[], object], pause_s: float) -> None:
        """On a thread of its own, until the connection is closed."""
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
        """Last step first. One that fails does not stop the others."""
        self.ticker.close()
        alive = not self._cleanups or self._server_answers()
        while self._cleanups:
            step, needs_server = self._cleanups.pop()
            try:
                if alive or not needs_server:
                    step()
            except RuntimeError as error:
                log.warning("Could not restore the CARLA server in full: %s", error)
                alive = alive and self._server_answers()

    def _server_answers(self) -> bool:
        """Without this, each step would wait out its own timeout on a dead server. It asks for the
        settings, since a server whose simulation hangs still tells its version."""
        if self.ticker.is_ticking:
            # It holds a lock that stopping the traffic manager and applying settings would wait on
            # for ever. The server may be well: the traffic manager's thread can miss its cue.
            log.warning("A tick never ended, so the CARLA server was not restored; restart it.")
            return False
        self.client.set_timeout(_PING_TIMEOUT_S)
        try:
            self.client.get_world().get_settings()
        except RuntimeError:
            log.warning("The CARLA server does not answer, so it was not restored; restart it.")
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
    return CarlaConnection(carla, client, (host, port), server_version, client_version, release)


def _release(version: str) -> Release | None:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None
