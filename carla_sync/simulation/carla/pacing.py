"""Gathers each frame's snapshot and sensor data, on a server that we tick or one that we do not."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.model import Scenario
from carla_sync.rig.schedule import exact, run_seconds
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.protocol import RunStopped, SensorRequest

log = logging.getLogger(__name__)

_SNAPSHOTS = ""
_BACKLOG_BYTES = 512 << 20
_SLIP_TICKS = 2
# An accelerometer's reading needs the two ticks before it.
_SETTLING_TICKS = 2
# A camera's first image is slow, and where images are mislabelled we must not tick past it. A
# sensor's stream may connect only after the first tick.
_FIRST_REPORT_GRACE_S = (3.0, 3.0)
_CONNECT_GRACE_S = 0.25
_RENDER_GRACE_S = 0.25
_STOP_CHECK_S = 0.1
# No tick follows the last one to bring its late events, so it waits this long for them.
_LAST_EVENTS_GRACE_S = 0.5
# CARLA's time is a sum of float32 steps.
_TIME_SLACK_S = 0.005


class WorldState(NamedTuple):
    """Holds one frame's snapshot, with the ego's controls and the states of the traffic lights."""

    snapshot: Any
    control: Any
    # The keys are the lights' ids. Snapshots do not show the states, so they are read at the tick.
    light_states: dict[int, str]


class FrameQueues:
    """Buffers what the client's callbacks deliver, by stream (a sensor or the world's snapshots)
    and CARLA frame number. Each stream keeps only its newest `limit` items, so a server that runs
    ahead of us loses frames instead of filling the memory."""

    def __init__(self, limit: int, stop: threading.Event) -> None:
        self._queues: defaultdict[str, deque[tuple[int, Any]]] = defaultdict(
            lambda: deque(maxlen=limit)
        )
        self._first: dict[str, int] = {}
        self._latest: dict[str, tuple[int, ...]] = {}
        self._changed = threading.Condition()
        self._stop = stop

    def put(self, stream: str, frame: int, item: Any) -> None:
        with self._changed:
            self._queues[stream].append((frame, item))
            if frame > self.newest_frame(stream):
                self._latest[stream] = (*self.latest_frames(stream)[-1:], frame)
            self._first.setdefault(stream, frame)
            self._changed.notify_all()

    def first_frame(self, stream: str) -> int | None:
        return self._first.get(stream)

    def latest_frames(self, stream: str) -> tuple[int, ...]:
        """Returns the numbers of up to two of a stream's newest frames, the newest last."""
        return self._latest.get(stream, ())

    def newest_frame(self, stream: str) -> int:
        return max(self.latest_frames(stream), default=-1)

    def wait(self, stream: str, frame: int, timeout_s: float) -> bool:
        """Waits for a stream to reach a frame, and returns False on a timeout."""
        deadline_s = time.monotonic() + timeout_s
        with self._changed:
            while not self._stop.is_set():
                if self.newest_frame(stream) >= frame:
                    return True
                left_s = deadline_s - time.monotonic()
                if left_s <= 0:
                    return False
                self._changed.wait(min(left_s, _STOP_CHECK_S))
        raise RunStopped("it was stopped on request")

    def take(self, stream: str, frame: int) -> Any:
        """Removes and returns the item of this frame, or returns None. Older items are dropped."""
        with self._changed:
            queue = self._queues[stream]
            while queue and queue[0][0] < frame:
                queue.popleft()
            return queue.popleft()[1] if queue and queue[0][0] == frame else None

    def take_next(self, stream: str) -> Any:
        """Removes and returns the oldest item. If the queue is full it skips to the newest, since
        one long gap spoils fewer LiDAR sweeps than many short ones."""
        with self._changed:
            queue = self._queues[stream]
            return self.take(stream, queue[-1 if len(queue) == queue.maxlen else 0][0])


class FramePacer:
    """Ticks the server, or waits for its ticks if we are not the one to tick it, and returns each
    frame once all its sensor data has arrived."""

    def __init__(
        self,
        connection: CarlaConnection,
        ego: Any,
        scenario: Scenario,
        sensors: Sequence[SensorRequest],
        stop: threading.Event,
        light_states: Callable[[], dict[int, str]],
    ) -> None:
        self._light_states = light_states
        self._connection = connection
        self._world = ego.get_world()
        self._ego = ego
        self._scenario = scenario
        self._we_tick = scenario.timing == "fixed"
        self._mislabels = connection.traits.mislabels_late_images
        if self._mislabels and not self._we_tick and any(s.type.is_camera for s in sensors):
            log.warning(
                "CARLA %s can label an image with a later frame number than its own; set "
                "scenario.timing to fixed, or use CARLA 0.9.16.",
                connection.server_version,
            )
        # Ticks between a sensor's reports, or 0 if it reports on every one.
        self._periods = {
            sensor.id: exact(sensor.attributes["sensor_tick"]) * exact(scenario.tick_hz)
            for sensor in sensors
            if not sensor.type.is_event
        }
        self._longest_period = max(self._periods.values(), default=0)
        self._events: dict[str, deque[Any]] = {s.id: deque() for s in sensors if s.type.is_event}
        self._dvs_cameras = [
            s.id for s in sensors if s.type.is_event and s.attributes.get("sensor_tick") == 0
        ]
        # The warm-up's last frame, and the simulator's time at the end of the run.
        self._start_frame, self._end_s = 0, math.inf
        self._stop = stop
        self._timeout_s = scenario.timeout_s
        tick_bytes = sum(
            4 * s.attributes.get("image_size_x", 0) * s.attributes.get("image_size_y", 0)
            for s in sensors
        )
        backlog = min(_BACKLOG_BYTES // (tick_bytes + 1), 200)
        self._queues = FrameQueues(max(backlog, int(self._longest_period) + 4 * _SLIP_TICKS), stop)
        self._pending: deque[WorldState] = deque()
        self._frame = -1
        self._warm = False
        self._has_ego = True

    def on_data(self, sensor_id: str, data: Any) -> None:
        if sensor_id in self._events:
            self._events[sensor_id].append(data)
            self._queues.put(sensor_id, data.frame, None)
        else:
            self._queues.put(sensor_id, data.frame, data)

    def warm_up(self, timeout_s: float) -> list[Any]:
        """Runs the warm-up ticks and returns the last snapshots. Call it after `listen` has been
        called on the sensors.

        A fixed number of ticks keeps a run repeatable. Extra ticks are run only if a sensor, which
        connects in the background, has not reported by then.
        """
        if self._events or not self._we_tick:
            callback = self._world.on_tick(self._on_tick)
            remove = partial(self._world.remove_on_tick, callback)
            self._connection.on_close(remove, needs_server=False)
        self._timeout_s = timeout_s
        snapshots: deque[Any] = deque(maxlen=_SETTLING_TICKS)
        graces_s = chain(_FIRST_REPORT_GRACE_S, repeat(_CONNECT_GRACE_S))
        for _ in range(self._scenario.warmup_ticks):
            snapshots.append(self._warm_up_tick(next(graces_s)))
        # A camera's timer runs whether or not we listen, so we may have missed its first image.
        for _ in range(math.ceil(self._longest_period)):
            if not all(map(self._has_settled, self._periods)):
                snapshots.append(self._warm_up_tick(0))
        deadline_s = time.monotonic() + timeout_s
        while late := [name for name in self._periods if not self._has_settled(name)]:
            if time.monotonic() > deadline_s and self._queues.first_frame(late[0]) is None:
                raise self._silent(late[0], self._frame)
            snapshots.append(self._warm_up_tick(_CONNECT_GRACE_S))
        self._warm, self._timeout_s = True, self._scenario.timeout_s
        self._start_frame = self._frame
        run_s = float(run_seconds(self._scenario)) - _TIME_SLACK_S
        self._end_s = snapshots[-1].timestamp.elapsed_seconds + run_s
        return list(snapshots)

    def next_frame(self) -> tuple[WorldState, dict[str, Any]]:
        if self._we_tick:
            # Nothing tells on which tick a camera with `sensor_tick` will report. So a frame is
            # held back, and the server ticked on, until each has sent it or a later one.
            while not self._pending or self._may_still_report(self._pending[0].snapshot.frame):
                self._pending.append(self._advance())
            state = self._pending.popleft()
        else:
            state = self._advance()
        frame = state.snapshot.frame
        data = {sensor_id: self._queues.take(sensor_id, frame) for sensor_id in self._periods}
        return state, data | self._take_events(state.snapshot)

    def _on_tick(self, snapshot: Any) -> None:
        self._queues.put(_SNAPSHOTS, snapshot.frame, self._state(snapshot))

    def _state(self, snapshot: Any) -> WorldState:
        return WorldState(snapshot, self._ego.get_control(), self._light_states())

    def _take_events(self, snapshot: Any) -> dict[str, list[Any]]:
        """Returns the collision, lane-invasion and DVS events up to this snapshot's frame,
        including earlier ones that came late.

        The client finds lane invasions in a callback that runs before ours. Other events have
        streams of their own, and nothing tells whether one is still on its way.
        """
        if not self._events:
            return {}
        self._queues.wait(_SNAPSHOTS, snapshot.frame, self._timeout_s)
        # A DVS camera reports after the snapshot. One that has just done so most likely will again.
        for sensor_id in self._dvs_cameras:
            if self._queues.newest_frame(sensor_id) == snapshot.frame - 1:
                self._queues.wait(sensor_id, snapshot.frame, _RENDER_GRACE_S)
        if snapshot.timestamp.elapsed_seconds >= self._end_s:
            self._stop.wait(_LAST_EVENTS_GRACE_S)
        taken: dict[str, list[Any]] = {sensor_id: [] for sensor_id in self._events}
        for sensor_id, events in self._events.items():
            while events and events[0].frame <= snapshot.frame:
                if (event := events.popleft()).frame > self._start_frame:
                    taken[sensor_id].append(event)
        return taken

    def _warm_up_tick(self, grace_s: float) -> Any:
        snapshot = self._advance().snapshot
        deadline_s = time.monotonic() + (grace_s if self._we_tick else 0)
        for sensor_id in self._periods:
            self._queues.wait(sensor_id, 0, deadline_s - time.monotonic())
            self._queues.take(sensor_id, self._frame)
        return snapshot

    def _has_settled(self, sensor_id: str) -> bool:
        first = self._queues.first_frame(sensor_id)
        return first is not None and self._frame >= first + _SETTLING_TICKS

    def _may_still_report(self, frame: int) -> bool:
        return self._has_ego and any(self._queues.newest_frame(s) < frame for s in self._periods)

    def _advance(self) -> WorldState:
        """Moves to the next frame, and waits for every connected sensor that must have reported."""
        state = self._tick() if self._we_tick else self._next_snapshot()
        self._frame = state.snapshot.frame
        self._has_ego = state.snapshot.has_actor(self._ego.id)
        for sensor_id, period in self._periods.items():
            if not self._has_ego or self._queues.first_frame(sensor_id) is None:
                continue
            if period and self._we_tick:
                self._await_paced(sensor_id, period)
            else:
                self._await(sensor_id, self._frame)
        return state

    def _tick(self) -> WorldState:
        frame = self._connection.ticker.tick(self._connection.client, self._world, self._timeout_s)
        state = self._state(self._world.get_snapshot())
        if self._warm and not frame == state.snapshot.frame == self._frame + 1:
            raise CarlaSyncError(
                f"Another client ticked the CARLA server at frame {frame}; stop it, or set "
                "scenario.timing to follow."
            )
        return state

    def _next_snapshot(self) -> WorldState:
        timeout_s = self._timeout_s
        if not self._queues.wait(_SNAPSHOTS, self._frame + 1, timeout_s):
            raise CarlaSyncError(
                f"The CARLA world did not tick for {timeout_s:g} s; check the server and any "
                "client that ticks it, or raise scenario.timeout_s."
            )
        state: WorldState = self._queues.take_next(_SNAPSHOTS)
        return state

    def _await_paced(self, sensor_id: str, period: Fraction) -> None:
        latest = self._queues.latest_frames(sensor_id)
        newest = latest[-1]
        # The mean rate holds, so the report after one that slipped comes early.
        earliest = min(frame + int(n * period) for n, frame in enumerate(reversed(latest), 1))
        if self._frame >= newest + math.ceil(period) + _SLIP_TICKS:
            self._await(sensor_id, newest + 1)
        elif self._mislabels and self._frame >= earliest:
            self._queues.wait(sensor_id, self._frame, _RENDER_GRACE_S)

    def _await(self, sensor_id: str, frame: int) -> None:
        if not self._queues.wait(sensor_id, frame, self._timeout_s):
            raise self._silent(sensor_id, frame)

    def _silent(self, sensor_id: str, frame: int) -> CarlaSyncError:
        return CarlaSyncError(
            f"Sensor {sensor_id} sent nothing for frame {frame} within "
            f"{self._timeout_s:g} s; check the CARLA server, or raise scenario.timeout_s."
        )
