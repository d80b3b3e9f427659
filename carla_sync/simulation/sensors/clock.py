"""Adds the offset, drift and jitter of a sensor's `clock` key to its timestamps."""

import numpy as np

from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.recording.plan import SkewedClock
from carla_sync.rig.model import Clock, Rig
from carla_sync.simulation.protocol import WorldInfo

_MAX_SIGMAS = 5


def skewed_clock(clock: Clock, world: WorldInfo) -> SkewedClock:
    """Returns a clock's offset and drift, without its jitter. Drift counts from the warm-up's
    end."""
    return SkewedClock(
        since_ns=round(world.start_s * 1e9),
        offset_ns=round(clock.offset_ms * 1e6),
        drift_ppm=clock.drift_ppm,
    )


def widest_disagreement_ns(rig: Rig) -> int:
    """Returns the largest difference that the sensors' clocks can give two stamps of one tick."""
    errors_ms = [0.0]
    for clock in (sensor.clock for sensor in rig.sensors if sensor.clock):
        errors_ms += [
            clock.offset_ms + drift_ms + side * _MAX_SIGMAS * clock.jitter_ms
            for drift_ms in (0, clock.drift_ppm * rig.scenario.duration / 1e3)
            for side in (-1, 1)
        ]
    return round((max(errors_ms) - min(errors_ms)) * 1e6)


class SensorClock:
    def __init__(self, clock: Clock, world: WorldInfo, noise: np.random.Generator) -> None:
        self._skewed = skewed_clock(clock, world)
        self._jitter_ns = clock.jitter_ms * 1e6
        self._noise = noise
        self._true_ns = self._stamp_ns = 0

    def restamped(self, message: Message) -> Message:
        """Returns the message with a stamp from this sensor's clock. The messages of one tick share
        a stamp, and stamps always increase, whatever the jitter."""
        if message.stamp_ns != self._true_ns:
            self._true_ns = message.stamp_ns
            sigmas = np.clip(self._noise.standard_normal(), -_MAX_SIGMAS, _MAX_SIGMAS)
            stamp_ns = self._skewed.stamp_ns(self._true_ns) + round(self._jitter_ns * sigmas)
            self._stamp_ns = max(stamp_ns, self._stamp_ns + 1)
        return Message(message.topic, self._stamp_ns, cdr.with_stamp(message.data, self._stamp_ns))
