"""Ticks the server from a thread that can be abandoned if the server never answers.

The CARLA client's own timeout would abort the process (see `traffic_manager`), so the caller that
waits for this thread enforces the timeout instead.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

NEVER_S = 1e6
# Lets the client's own timeout, which says more, come first.
_MARGIN_S = 1.0
_DEADLINE_CHECK_S = 0.1

Value = TypeVar("Value")


class Ticker:
    """Runs the server's ticks on one background thread, so that the caller can time out if a tick
    hangs."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        # An executor's thread would keep the process alive.
        self._thread = threading.Thread(target=self._run, name="carla-tick", daemon=True)
        self._deadline_s = math.inf
        self._timeout_s = 0.0
        self._is_given_up = False

    @property
    def is_ticking(self) -> bool:
        return self._deadline_s < math.inf

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        """Queues a job for the ticking thread, and returns its future. The job can then tick
        directly. Handing each tick from one thread to another would leave the server idle in
        between."""
        if self._thread.ident is None:
            self._thread.start()
        future: Future[Value] = Future()
        self._jobs.put((job, future))
        return future

    def result(self, future: Future[Value]) -> Value:
        while not future.done():
            self._is_given_up |= time.monotonic() > self._deadline_s
            self._require_answer()
            wait([future], _DEADLINE_CHECK_S)
        return future.result()

    def tick(self, client: Any, world: Any, timeout_s: float) -> int:
        """Calls `world.tick` on the ticking thread, from any thread, and returns the frame
        number."""
        self._require_answer()
        if threading.current_thread() is not self._thread:
            return self.result(self.submit(partial(self.tick, client, world, timeout_s)))
        self._timeout_s, self._deadline_s = timeout_s, time.monotonic() + timeout_s + _MARGIN_S
        client.set_timeout(NEVER_S)
        try:
            frame: int = world.tick(timeout_s)
        finally:
            client.set_timeout(timeout_s)
            self._deadline_s = math.inf
        self._require_answer()  # a job must not go on amid the clean-up
        return frame

    def close(self) -> None:
        self._jobs.put(None)
        while self._thread.is_alive() and time.monotonic() < self._deadline_s:
            self._thread.join(_DEADLINE_CHECK_S)

    def _require_answer(self) -> None:
        if self._is_given_up:
            raise RuntimeError(f"no answer within {self._timeout_s:g} s")

    def _run(self) -> None:
        for job, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
