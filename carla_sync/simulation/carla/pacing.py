"""Gathers each frame's snapshot and sensor data, on a server that we tick or one that we do not."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.model import Scenario
from carla_sync.simulation.carla.inbox import Inbox
from carla_sync.simulation.protocol import SensorRequest

_SNAPSHOTS = ""
_BACKLOG_BYTES = 512 << 20
_SLIP_TICKS = 2
# On 0.9.15 an image that is still rendering when the next tick starts can get the wrong frame.
_RENDER_GRACE_S = 0.25


class State(NamedTuple):
    snapshot: Any
    control: Any


class Pacer:
    def __init__(
        self,
        world: Any,
        ego: Any,
        scenario: Scenario,
        sensors: Sequence[SensorRequest],
        stop: threading.Event,
    ) -> None:
        self._world = world
        self._ego = ego
        self._scenario = scenario
        self._we_tick = scenario.timing == "fixed"
        # Ticks between a sensor's reports, or 0 if it reports on every one.
        self._periods = {
            sensor.id: math.ceil(sensor.attributes["sensor_tick"] * scenario.tick_hz - 1e-6)
            for sensor in sensors
        }
        tick_bytes = sum(
            4 * s.attributes.get("image_size_x", 0) * s.attributes.get("image_size_y", 0)
            for s in sensors
        )
        backlog = min(_BACKLOG_BYTES // (tick_bytes + 1), 200)
        self.inbox = Inbox(max(backlog, max(self._periods.values()) + 4 * _SLIP_TICKS), stop)
        self._pending: deque[State] = deque()
        self._frame = self._start_frame = -1

    def on_tick(self, snapshot: Any) -> None:
        """The callback for a server that we do not tick."""
        self.inbox.put(_SNAPSHOTS, snapshot.frame, State(snapshot, self._ego.get_control()))

    def warm_up(self) -> Any:
        """Returns the last snapshot. Sensors connect in the background, so the first ticks may
        bring nothing; a fixed number of ticks keeps a run repeatable all the same."""
        scenario = self._scenario
        for _ in range(scenario.warmup_ticks):
            snapshot = self._advance().snapshot
            for sensor_id, period in self._periods.items():
                if self._we_tick and not period:
                    self.inbox.wait(
                        sensor_id, self._frame, scenario.timeout_s / scenario.warmup_ticks
                    )
                self.inbox.take(sensor_id, self._frame)
        self._start_frame = self._frame
        return snapshot

    def next_frame(self) -> tuple[State, dict[str, Any]]:
        if self._we_tick:
            while not self._pending or self._may_still_report(self._pending[0].snapshot.frame):
                self._pending.append(self._advance())
                for sensor_id, period in self._periods.items():
                    if not period:
                        self._await(sensor_id, self._frame)
            state = self._pending.popleft()
        else:
            state = self._advance()
            for sensor_id in self._periods:
                self._await(sensor_id, self._frame)
        frame = state.snapshot.frame
        return state, {sensor_id: self.inbox.take(sensor_id, frame) for sensor_id in self._periods}

    def _may_still_report(self, frame: int) -> bool:
        """Nothing tells on which tick a camera with `sensor_tick` will report. So a frame is held
        back, and the server ticked on, until each such camera has sent it or a later one."""
        for sensor_id, period in self._periods.items():
            newest = max(self.inbox.newest_frame(sensor_id), self._start_frame)
            if newest >= frame:
                continue
            if self._frame >= newest + period + _SLIP_TICKS:
                self._await(sensor_id, newest + 1)
            elif self._frame < newest + period or not self.inbox.wait(
                sensor_id, newest + 1, _RENDER_GRACE_S
            ):
                return True
        return False

    def _advance(self) -> State:
        timeout_s = self._scenario.timeout_s
        if self._we_tick:
            frame = self._world.tick(timeout_s)
            state = State(self._world.get_snapshot(), self._ego.get_control())
            if self._start_frame >= 0 and not frame == state.snapshot.frame == self._frame + 1:
                raise CarlaSyncError(
                    f"Another client ticked the CARLA server at frame {frame}; stop it, or set "
                    "scenario.timing to follow."
                )
        elif self.inbox.wait(_SNAPSHOTS, self._frame + 1, timeout_s):
            state = self.inbox.take_next(_SNAPSHOTS)
        else:
            raise CarlaSyncError(
                f"The CARLA world did not tick for {timeout_s:g} s; check the server and the "
                "client that ticks it, or raise scenario.timeout_s."
            )
        self._frame = state.snapshot.frame
        return state

    def _await(self, sensor_id: str, frame: int) -> None:
        if not self.inbox.wait(sensor_id, frame, self._scenario.timeout_s):
            raise CarlaSyncError(
                f"Sensor {sensor_id} sent nothing for frame {frame} within "
                f"{self._scenario.timeout_s:g} s; check the CARLA server, or raise "
                "scenario.timeout_s."
            )
