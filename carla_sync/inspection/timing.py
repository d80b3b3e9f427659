"""Measures one topic's rate, jitter, gaps and latency, and finds problems in its stamps."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from carla_sync.bags.bag import Topic
from carla_sync.dataset.catalogue import SENSOR_KINDS, Catalogue
from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.streams import NO_SENSOR
from carla_sync.errors import Option
from carla_sync.inspection.report import Percentiles, TopicReport
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sidecar
from carla_sync.sync import clocks
from carla_sync.sync.clocks import Times, Timing, is_unset, stamp_fault
from carla_sync.sync.gaps import find_gaps
from carla_sync.sync.jumps import find_jumps

_MIN_FOR_GAPS = 5


class TopicTiming:
    """Measures a topic's timing from its stamps, or its receive times if those are unusable."""

    def __init__(self, catalogue: Catalogue, topic: Topic) -> None:
        self.topic = topic
        self.name = topic.name
        # Only a sensor promises a steady rate and one clock; /tf or a log has many publishers.
        self.is_sensor = topic.stamps_ns is not None and (
            topic.kind in (*SENSOR_KINDS, Kind.PACKETS, Kind.VIDEO)
            or topic.type == "sensor_msgs/msg/LaserScan"
        )
        self._stream = catalogue.streams.get(topic.name)
        self.is_sensor &= not (self._stream and self._stream.origin in NO_SENSOR)
        self.fault = None if topic.stamps_ns is None else stamp_fault(topic.timing)
        self.is_stamped = topic.stamps_ns is not None and self.fault is None
        stamps_ns = clocks.as_times(topic.timing.stamps_ns if self.is_stamped else topic.arrival_ns)
        self._kept = ~is_unset(stamps_ns) if self.is_stamped else np.ones(len(topic), bool)
        self.stamps_ns, self.arrival_ns = stamps_ns[self._kept], topic.arrival_ns[self._kept]
        self.jumps = find_jumps(self.timing) if self.is_sensor else []
        self.pieces = self._cut(jump.at for jump in self.jumps)
        self.longest = max(self.pieces, key=lambda piece: len(piece.stamps_ns))
        self.period_ns = clocks.period_ns(self.longest.stamps_ns)
        # Nothing is due while the recorder is paused.
        resumed = _first_after_pauses(catalogue, topic.receive_ns[self._kept])
        self._unbroken = self._cut([*resumed, *(jump.at for jump in self.jumps)])
        self._steps_ns = np.concatenate([np.diff(_without_strays(p)) for p in self._unbroken])
        is_simulated = catalogue.is_simulated
        self._gaps = np.zeros(0, np.int64) if is_simulated else self._inferred_gaps()
        self.missing = int(self._gaps.sum())
        # A live recorder also counts losses that leave no gap, such as those before the first
        # message or after the last. Its counts are of the whole folder, and not of one file.
        self._missing_at_end = 0
        if is_simulated or catalogue.bag.path.is_dir():
            self.missing = max(self.missing, _known_missing(catalogue, topic))
            listed = catalogue.sidecar.gaps.get(topic.name, ()) if catalogue.sidecar else ()
            self._missing_at_end = sum(gap.missing for gap in listed if gap.to_the_end)

    @property
    def timing(self) -> Timing:
        return Timing(self.stamps_ns, self.arrival_ns)

    @property
    def jitter_ns(self) -> int:
        return clocks.jitter_ns(self.longest.stamps_ns, self.period_ns) if self.period_ns else 0

    def report(self) -> TopicReport:
        stamps_ns, steps, latency = self.stamps_ns, self._steps_ns, None
        if self.is_stamped and len(stamps_ns):
            latency = Percentiles.of((self.topic.receive_ns[self._kept] - stamps_ns) / 1e6)
        if self.name.endswith("/tf_static"):  # its messages are sent once, and have no rate
            steps = steps[:0]
        due = len(steps) + int(self._gaps.sum())
        report = TopicReport(
            type=self.topic.type,
            count=len(self.topic),
            time_source="header" if self.is_stamped else "receive",
            first_stamp_ns=int(stamps_ns[0]) if len(stamps_ns) else None,
            last_stamp_ns=int(stamps_ns[-1]) if len(stamps_ns) else None,
            rate_hz=float(f"{due * 1e9 / steps.sum(dtype=float):.6g}") if len(steps) else None,
            jitter_ms=round(self.jitter_ns / 1e6, 3) if len(steps) > 1 else None,
            missing=self.missing,
            longest_step_ms=round(int(steps.max()) / 1e6, 3) if len(steps) else None,
            latency_ms=latency,
        )
        if self._stream and self._stream.origin:
            report.origin, report.made_from = self._stream.origin, self._stream.made_from
        return report

    def findings(self, bag_start_ns: int) -> Iterator[Finding]:
        if not self.is_sensor:
            return
        if self.fault:
            fix = "correct the driver, or unpack by receive time"
            message = f"{self.fault.cause.capitalize()}; {fix}."
            option = Option("receive_time", self.name)
            yield error(self.fault.code, self.name, message, option, count=len(self.topic))
        elif zeros := int((~self._kept).sum()):
            message = (
                f"{zeros:,} of {len(self.topic):,} header stamps are zero; unpack skips these "
                "messages, and other tools may need them filtered out."
            )
            yield warning("zero-stamps", self.name, message, count=zeros)
        if self.jumps:
            at, step_ns = self.jumps[0]
            at_s = (int(self.arrival_ns[at]) - bag_start_ns) / 1e9
            more = f", the first of {len(self.jumps):,} jumps" if len(self.jumps) > 1 else ""
            message = (
                f"The stamps jump {'forward' if step_ns > 0 else 'back'} by "
                f"{abs(step_ns) / 1e9:,.3f} s, {at_s:,.1f} s into the bag{more}. Let the clock "
                "settle before recording, and do not loop or reset the source; unpack never pairs "
                "messages from opposite sides of a jump back."
            )
            figures = {"count": len(self.jumps), "step_s": step_ns / 1e9, "at_s": round(at_s, 3)}
            yield error("time-jump", self.name, message, **figures)
        if self.missing:
            message = f"{self.missing:,} of {len(self.topic) + self.missing:,} messages are missing"
            causes = "the sensor's connection, the publisher's QoS and the recorder's disk speed"
            message += f"; check {causes}." if self.missing > self._missing_at_end else "."
            if self._missing_at_end:
                message += (
                    " The topic fell silent before the recording ended, which accounts for "
                    f"{self._missing_at_end:,} of them. That is harmless if you stopped its driver."
                )
            yield warning("gaps", self.name, message, count=self.missing)

    def _cut(self, starts: Iterable[int]) -> list[Timing]:
        edges = pairwise([0, *sorted(set(starts)), len(self.stamps_ns)])
        return [Timing(self.stamps_ns[a:b], self.arrival_ns[a:b]) for a, b in edges]

    def _inferred_gaps(self) -> Times:
        is_measurable = len(self.topic) >= _MIN_FOR_GAPS and len(self._steps_ns) > 1
        if not (self.is_sensor and self.is_stamped and is_measurable):
            return np.zeros(0, np.int64)
        if len(self.topic.frame_ids) > 1:
            return np.zeros(0, np.int64)  # several sensors, each at its own phase
        _, gaps, has_rate = find_gaps(self._steps_ns)
        if not has_rate:
            return np.zeros(0, np.int64)
        # A message with a bad stamp leaves a hole in the stamps, but is not missing.
        unplaced = len(self.topic) - sum(
            len(_without_strays(piece, np.sort)) for piece in self._unbroken
        )
        return np.append(gaps, -min(unplaced, gaps.sum()))


def _without_strays(piece: Timing, arrange: Callable[[Times], Times] = np.unique) -> Times:
    """Returns a topic's stamps in order, without outliers that lie far outside the period in which
    it was recorded."""
    stamps_ns = clocks.as_times(piece.stamps_ns)
    if len(stamps_ns) < _MIN_FOR_GAPS:
        return arrange(stamps_ns)
    low, middle, high = np.quantile(stamps_ns, [0.25, 0.5, 0.75])
    reach = 10.0 * max(high - low, np.ptp(clocks.as_times(piece.receive_ns)))
    return arrange(stamps_ns[abs(stamps_ns - middle) <= reach + clocks.SAME_CLOCK_NS])


def _first_after_pauses(catalogue: Catalogue, receive_ns: Times) -> Iterator[int]:
    for pause in catalogue.sidecar.pauses if catalogue.sidecar else ():
        is_after = receive_ns > pause.after_ns
        yield from (np.flatnonzero(~is_after[:-1] & is_after[1:]) + 1).tolist()


def _known_missing(catalogue: Catalogue, topic: Topic) -> int:
    """Returns the number of a topic's messages that the recording's metadata.json shows to be lost.
    Gaps in the stamps cannot show this, because a sensor whose period is not a whole number of
    simulator ticks has uneven gaps anyway."""
    account = catalogue.sidecar.topics.get(topic.name) if catalogue.sidecar else None
    if account is None:
        return 0
    by_choice = (sidecar.NOT_IN_A_FRAME, sidecar.ENDED_EARLY, sidecar.CUT_OFF, sidecar.PAUSED)
    lost = sum(count for reason, count in account.left_out.items() if reason not in by_choice)
    return lost + (max(account.kept - len(topic), 0) if catalogue.bag.path.is_dir() else 0)
