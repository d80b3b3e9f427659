"""The steps that leave a server as it was found."""

import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

_PING_TIMEOUT_S = 5.0
STEP_TIMEOUT_S = 10.0


class Undo:
    def __init__(self, client: Any, is_stuck: Callable[[Any], bool]) -> None:
        self._client = client
        self._is_stuck = is_stuck
        self._steps: list[tuple[Callable[[], object], bool]] = []

    def add(self, step: Callable[[], object], *, needs_server: bool = True) -> None:
        self._steps.append((step, needs_server))

    def run(self) -> None:
        """Last step first. One that fails does not stop the others."""
        alive = not self._steps or self._server_answers()
        while self._steps:
            step, needs_server = self._steps.pop()
            try:
                if alive or not needs_server:
                    step()
            except RuntimeError as error:
                log.warning("Could not restore the CARLA server in full: %s", error)
                alive = alive and self._server_answers()

    def _server_answers(self) -> bool:
        """Without this, each step would wait out its own timeout on a dead server. It asks for the
        settings, since a server whose simulation hangs still tells its version."""
        if self._is_stuck(self._client):
            log.warning("A tick never ended, so the CARLA server was not restored; restart it.")
            return False
        self._client.set_timeout(_PING_TIMEOUT_S)
        try:
            self._client.get_world().get_settings()
        except RuntimeError:
            log.warning("The CARLA server does not answer, so it was not restored; restart it.")
            return False
        self._client.set_timeout(STEP_TIMEOUT_S)
        return True
