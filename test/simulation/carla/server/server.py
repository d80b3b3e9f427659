"""The server: its sockets, and the thread that runs the world."""

import threading
import time
import traceback

from simulation.carla.server import town
from simulation.carla.server.api import Api
from simulation.carla.server.episode import SNAPSHOT_STREAM, Episode, Refused
from simulation.carla.server.profiles import PROFILES, Quirks
from simulation.carla.server.sockets import Listener, Streams, serve_rpc

_FREE_RUNNING_PAUSE_S = 0.04
_SUBSCRIBE_LIMIT_S = 20


class Server:
    def __init__(self, profile=PROFILES["0.9.16"], quirks=None, scene=None, port=0):
        self._streams = Streams()
        self.episode = Episode(profile, quirks or Quirks(), scene or town.street(), self._streams)
        self.api = Api(self.episode, self._streams, self.cue)
        # Hold it to look at the episode or change it between ticks.
        self.lock = threading.Condition()
        # Faults of the server itself, such as a call that it does not know.
        self.errors = []
        self._cues = 0
        self._hangs = False
        self._closed = threading.Event()
        # By tick, when the server began and ended its work.
        self.busy_s = {}
        lag_s = self.episode.quirks.unanswered_calls_lag_s
        self._listener = Listener(port, lambda connection: serve_rpc(connection, self.call, lag_s))
        self.port = self._listener.port
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._thread.join()

    def close(self):
        self._closed.set()
        self._listener.close()
        self._streams.close()

    @property
    def has_clients(self):
        return self._streams.is_heard(SNAPSHOT_STREAM)

    def cue(self):
        """Let a synchronous world take one step, and return that step's frame."""
        with self.lock:
            self._cues += self.episode.settings.synchronous
            self.lock.notify_all()
            return self.episode.frame + max(self._cues, 1)

    def step(self, timeout_s=1):
        """Like a client's `tick`. Cues never pile up, so a caller sees every tick."""
        with self.lock:
            if not self._cues:
                self.cue()
            self.lock.wait_for(lambda: not self._cues, timeout_s)

    def wait_for_tick(self, tick, timeout_s=60):
        with self.lock:
            if not self.lock.wait_for(lambda: self.episode.ticks >= tick, timeout_s):
                raise TimeoutError(f"the world stopped at tick {self.episode.ticks}")

    def _run(self):
        while not self._closed.is_set():
            with self.lock:
                cued = self.lock.wait_for(
                    lambda: self._cues and not self._is_held(), _FREE_RUNNING_PAUSE_S
                )
                if self._is_held() or (self.episode.settings.synchronous and not cued):
                    continue
                self._cues -= bool(cued)
                try:
                    self._tick()
                except Exception:
                    self.errors.append(traceback.format_exc())
                self.lock.notify_all()

    def _is_held(self):
        return self._hangs or self.api.attaching

    def _tick(self):
        episode = self.episode
        deadline_s = time.monotonic() + _SUBSCRIBE_LIMIT_S
        while self.api.subscribing and time.monotonic() < deadline_s:
            if self._streams.is_heard(self.api.subscribing[-1]):
                self.api.subscribing.pop()
            else:
                time.sleep(0.002)
        self.api.subscribing.clear()
        began_s = time.monotonic()
        episode.advance()
        if episode.ticks == episode.quirks.hangs_at:
            self._hangs = True
            return
        if episode.ticks == episode.quirks.dies_at:
            self.close()
        time.sleep(max(began_s + episode.quirks.tick_s - time.monotonic(), 0))
        episode.measure()
        # The count stands still once the sensors are gone.
        self.busy_s.setdefault(episode.ticks, (began_s, time.monotonic()))

    def call(self, method, arguments):
        with self.lock:
            if self._hangs and method != "version":  # CARLA answers that one on another thread
                return None
            if method == "load_new_episode" and self.episode.quirks.crashes_on_load:
                return self.close()
            try:
                value = getattr(self.api, method)(*arguments)
            except Refused as refusal:
                return [[0, [str(refusal)]]]
            except Exception:
                self.errors.append(traceback.format_exc())
                return [[0, [f"the test server failed in {method}"]]]
        if method == "apply_batch":  # each command has its own outcome, and the batch has none
            return value
        return [[False]] if value is None else [[1, value]]
