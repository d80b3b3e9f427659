"""Compares the sensors' clocks to find offsets, drift and the gaps between paired stamps."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.matching import cancelling_offset_ns
from carla_sync.errors import Option
from carla_sync.inspection.timing import TopicTiming
from carla_sync.messages.kinds import Kind
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS, ClockDrift, Times
from carla_sync.sync.jumps import epochs
from carla_sync.sync.synchroniser import NO_MATCH, match

# A stamp before 2001 counts from a boot, or from the start of a simulation.
_FIRST_DATE_NS = 10**18
# A real clock drifts less than this from the recorder's. More means simulated time.
_MAX_DRIFT_PPB = 500_000
# Sensors this close in rate were meant to run together; free-running ones slip faster.
_MAX_SLIP_PPB = 20_000
_FEWEST_PAIRS = 3


class ClockComparison:
    """Measures each sensor's clock against the other sensors' and the recorder's."""

    def __init__(self, sensors: Sequence[TopicTiming]) -> None:
        """Takes sensors that have usable stamps, with the reference first."""
        self.sensors = sensors
        self.reference = sensors[0]
        # These two are measured against the recorder's clock.
        self.leads_ns = {s.name: clocks.offset_ns(s.timing) for s in sensors}
        self.drifts = {s.name: clocks.drift(s.longest) for s in sensors}
        self.anchor = self._steadiest(self._trusted())
        self.slips = {s.name: self._slip(s) for s in sensors}

    def findings(self) -> Iterator[Finding]:
        anchor, lead_ns = self.anchor, self.leads_ns[self.anchor.name]
        for sensor in self.sensors:
            offset_ns = clocks.offset_ns(sensor.timing, anchor.timing)
            if abs(offset_ns) > SAME_CLOCK_NS:
                yield self._offset_finding(sensor, offset_ns)
            elif clocks.is_tai_shift(lead_ns):
                message = (
                    f"Its clock is {_side(lead_ns)} the recorder's: the 37 s between TAI and UTC. "
                    "Sensors that share this clock can still be synchronised with each other; set "
                    "the driver's PTP offset before using them with anything else."
                )
                figures = {"offset_s": round(lead_ns / 1e9, 6), "cause": "tai-utc"}
                yield warning("clock-offset", sensor.name, message, **figures)
            if drift := self._drift_finding(sensor):
                yield drift

    def pair_gaps_ns(self, sensor: TopicTiming) -> Times:
        """Returns the sensor's nearest stamp minus the reference's, for each reference message. The
        result is empty if the two are on different clocks."""
        if abs(clocks.offset_ns(sensor.timing, self.reference.timing)) > SAME_CLOCK_NS:
            return np.zeros(0, np.int64)
        both = {"reference": self.reference, "sensor": sensor}
        gaps = []
        for cuts in epochs({key: topic.timing for key, topic in both.items()}):
            stamps_ns = {key: topic.stamps_ns[cuts[key]] for key, topic in both.items()}
            chosen = match(stamps_ns, "reference", SAME_CLOCK_NS)
            found = chosen["sensor"] != NO_MATCH
            reference_ns, sensor_ns = (stamps_ns[key][chosen[key][found]] for key in both)
            gaps.append(sensor_ns - reference_ns)
        return np.concatenate(gaps)

    def late_cameras(self, threshold_ns: int) -> Iterator[Finding]:
        """Reports the cameras whose stamps are so early or late that most messages of the reference
        topic have no image within the threshold."""
        for sensor in self.sensors[1:]:
            if sensor.topic.kind not in (Kind.IMAGE, Kind.VIDEO):
                continue
            gaps_ns = self.pair_gaps_ns(sensor)
            missed_ns = gaps_ns[abs(gaps_ns) > threshold_ns]
            # A camera that is merely slower than the reference still pairs most of its own images.
            possible = min(len(gaps_ns), len(sensor.stamps_ns))
            if possible < _FEWEST_PAIRS or 2 * (len(gaps_ns) - len(missed_ns)) >= possible:
                continue
            gap_ns = round(int(np.sort(missed_ns)[len(missed_ns) // 2]), -5)
            message = (
                f"{len(missed_ns):,} of {len(gaps_ns):,} frames have no image from this camera "
                f"within {threshold_ns / 1e6:g} ms: the nearest is mostly stamped "
                f"{abs(gap_ns) / 1e6:g} ms {'after' if gap_ns > 0 else 'before'} "
                f"{self.reference.name}. If its driver stamps images on arrival, set it to stamp "
                "them at exposure, or give an offset to unpack or `carla-sync rewrite`; otherwise "
                "raise the threshold."
            )
            options = Option("offsets_ns"), Option("threshold_ns")
            figures = {"count": len(missed_ns), "offset_s": gap_ns / 1e9}
            yield error("unmatched", sensor.name, message, *options, **figures)

    def suggested_threshold_ms(self) -> int | None:
        """Returns a synchronisation threshold of half a period plus jitter. A sensor's nearest
        message is further from the reference's stamp than that only if a message was dropped."""
        reference = self.reference
        reaches_ns = [
            min(s.period_ns, reference.period_ns or s.period_ns) / 2 + 2 * s.jitter_ns
            for s in self.sensors[1:]
            if s.period_ns and s.topic.kind in (Kind.IMAGE, Kind.CLOUD)
        ]
        return math.ceil(round(max(reaches_ns) / 1e6, 2)) if reaches_ns else None

    def _slip(self, sensor: TopicTiming) -> tuple[Times, Times] | None:
        """Returns the gaps between a sensor's stamps and the nearest stamps of the sensor that it
        is compared with, if the gaps grow or shrink steadily, or else None. This finds drift that a
        comparison with receive times misses, as when the driver stamps messages on arrival."""
        anchor = self.anchor.longest
        if sensor is self.anchor or _is_drift(clocks.drift(sensor.longest, anchor)):
            return None
        gaps = clocks.pair_gaps_ns(sensor.longest.stamps_ns, anchor.stamps_ns)
        return gaps if gaps and _is_drift(clocks.fit_drift(*gaps), _MAX_SLIP_PPB) else None

    def _trusted(self) -> list[TopicTiming]:
        """Returns the sensors whose clock is taken to be right: those that agree with the
        recorder's clock, or if there are none, the largest group that agree with each other."""
        if near := [s for s in self.sensors if abs(self.leads_ns[s.name]) <= SAME_CLOCK_NS]:
            return near
        groups = [
            [s for s in self.sensors if abs(self.leads_ns[s.name] - lead_ns) <= SAME_CLOCK_NS]
            for lead_ns in sorted(self.leads_ns.values(), key=abs)
        ]
        return max(groups, key=len)

    def _steadiest(self, sensors: list[TopicTiming]) -> TopicTiming:
        """Returns a sensor that does not drift, or else the one with the median drift."""
        measured = [(s, drift) for s in sensors if (drift := self.drifts[s.name])]
        if steady := [s for s, drift in measured if not drift.is_significant]:
            return steady[0]
        if not measured:
            return sensors[0]
        middle = np.median([drift.parts_per_billion for _, drift in measured])
        return min(measured, key=lambda pair: round(abs(pair[1].parts_per_billion - middle)))[0]

    def _offset_finding(self, sensor: TopicTiming, offset_ns: int) -> Finding:
        cause, text = "unsynchronised", "it is not synchronised with them"
        if clocks.is_tai_shift(offset_ns):
            cause, text = "tai-utc", "the 37 s between TAI and UTC, from the driver's PTP offset"
        elif np.median(sensor.stamps_ns) < _FIRST_DATE_NS < np.median(self.anchor.stamps_ns):
            cause, text = "boot-clock", "it counts from boot"
        elif np.median(self.anchor.stamps_ns) < _FIRST_DATE_NS < np.median(sensor.stamps_ns):
            text = "its stamps are dates, while theirs count from a boot or a simulation's start"
        fit = self.drifts[sensor.name]
        message = (
            f"Its clock is {_side(offset_ns)} the other sensors': {text}. Give all the drivers "
            "one time source, or give an offset to unpack or `carla-sync rewrite`. The offset is "
            "measured by receive time, so it also includes any difference in transport delay."
        )
        figures = {"cause": cause, "residual_ms": fit and round(fit.residual_ns / 1e6, 3)}
        offset_s = round(offset_ns / 1e9, 6)
        option = Option("offsets_ns", {sensor.name: cancelling_offset_ns(offset_ns)})
        return error("clock-offset", sensor.name, message, option, offset_s=offset_s, **figures)

    def _drift_finding(self, sensor: TopicTiming) -> Finding | None:
        drift, against = clocks.drift(sensor.longest, self.anchor.longest), self.anchor.name
        if slip := self.slips[sensor.name]:
            drift, against = (
                clocks.fit_drift(*slip),
                f"{against}, judged by the stamp differences of paired messages",
            )
        elif len(self.sensors) == 1 and _is_drift(self.drifts[sensor.name], _MAX_DRIFT_PPB):
            drift, against = self.drifts[sensor.name], "the recorder's clock"
        if drift is None or not drift.is_significant:
            return None
        ppm, change_ms = drift.parts_per_billion / 1e3, (drift.end_ns - drift.start_ns) / 1e6
        message = (
            f"Its clock {'gains' if ppm > 0 else 'loses'} {abs(ppm):,.2f} ppm against {against}: "
            f"{abs(change_ms):,.1f} ms over the bag. Discipline the sensors with PTP or PPS, or "
            "unpack short windows, each with its own offset."
        )
        figures = {
            "change_ms": round(change_ms, 3),
            "residual_ms": round(drift.residual_ns / 1e6, 3),
        }
        return warning(
            "clock-drift", sensor.name, message, Option("offsets_ns"), ppm=ppm, **figures
        )


def _is_drift(drift: ClockDrift | None, limit_ppb: float = math.inf) -> bool:
    return drift is not None and drift.is_significant and abs(drift.parts_per_billion) <= limit_ppb


def _side(offset_ns: int) -> str:
    return f"{abs(offset_ns) / 1e9:,.3f} s {'ahead of' if offset_ns > 0 else 'behind'}"
