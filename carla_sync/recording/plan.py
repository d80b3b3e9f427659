"""Defines the plan of a run, which tells the recorder what topics to expect, and the report of how
the run ended."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from carla_sync.messages import cdr, topics
from carla_sync.recording.sidecar import Compression, Outcome, RunFigures, RunSetup, SyncSummary
from carla_sync.sync.synchroniser import Limits, MatchedFrame, Synchroniser

# A run never gets further than this ahead of the slowest stage, on any topic.
MAX_LAG_NS = 300_000_000


class SkewedClock(BaseModel):
    """Models a simulated sensor's clock that has a known offset and drift."""

    since_ns: int
    offset_ns: int
    drift_ppm: float

    def stamp_ns(self, true_ns: int) -> int:
        return true_ns + self.offset_ns + round((true_ns - self.since_ns) * self.drift_ppm / 1e6)

    def true_ns(self, stamp_ns: int) -> int:
        counted_ns = stamp_ns - self.offset_ns - self.since_ns
        return self.since_ns + round(counted_ns / (1 + self.drift_ppm / 1e6))


class PlannedTopic(BaseModel):
    """Describes one topic that a run will record."""

    name: str
    type: str
    # The rate, the number of messages in the run and the size of the largest. Each is zero if it is
    # not known.
    rate_hz: float = 0
    planned: int = 0
    message_bytes: int = 0
    latched: bool = False
    # Without a stamp, a topic has a message on every tick, or one message on the first.
    is_stamped: bool = True
    may_be_colour: bool = True
    clock: SkewedClock | None = None

    def log_time_ns(self, stamp_ns: int) -> int:
        """Returns the bag's log time for a header stamp. It undoes any skew, because a real
        recorder does not share a sensor's clock error."""
        return self.clock.true_ns(stamp_ns) if self.clock else stamp_ns

    @property
    def is_large(self) -> bool:
        return self.type in (cdr.IMAGE, cdr.POINT_CLOUD)


class SyncPlan(BaseModel):
    """Says which topics are synchronised by timestamp, and with what threshold and time offsets."""

    # This is empty until a live recording has found a reference topic.
    reference: str
    others: list[str]
    optional: list[str]
    threshold_ns: int
    offsets_ns: dict[str, int] = {}
    limits: Limits = Limits()

    @staticmethod
    def of(summary: SyncSummary) -> "SyncPlan":
        return SyncPlan(
            reference=summary.reference,
            others=list(summary.streams),
            optional=summary.optional,
            threshold_ns=summary.threshold_ns,
            offsets_ns=summary.offsets_ns,
        )

    @property
    def streams(self) -> list[str]:
        return [self.reference, *self.others]

    def gaps_ns(self, frame: MatchedFrame) -> dict[str, int]:
        """Returns the absolute time difference between the reference and each matched stream, after
        applying the offsets."""
        reference_ns = frame.reference_stamp_ns + self.offsets_ns.get(self.reference, 0)
        return {
            stream: abs(stamp_ns + self.offsets_ns.get(stream, 0) - reference_ns)
            for stream, stamp_ns in frame.stamps_ns.items()
        }

    def synchroniser(self) -> Synchroniser:
        return Synchroniser(
            self.streams,
            self.reference,
            self.threshold_ns,
            optional=self.optional,
            offsets_ns=self.offsets_ns,
            limits=self.limits,
        )


class LiveRequest(NamedTuple):
    """Holds the user's choice of live topics, and of how to synchronise them. Each is named by its
    topic or by its sensor."""

    topics: Sequence[str] = ()
    reference: str | None = None
    optional: Sequence[str] = ()
    # Topics to store and not match.
    extra: re.Pattern[str] | None = None
    offsets_ns: Mapping[str, int] = {}
    threshold_ns: int = 50_000_000

    @property
    def names(self) -> list[str]:
        given = [*self.topics, self.reference, *self.optional, *self.offsets_ns]
        return list(dict.fromkeys(filter(None, given)))


class StoragePlan(BaseModel):
    """Says which messages are stored, and how the bag is compressed and split."""

    keep: Literal["all", "frames"] = "all"
    compression: Compression = "zstd"
    split_bytes: int | None = None
    split_ns: int | None = None


class RunPlan(BaseModel):
    """Describes a run before it starts: its topics, how they are synchronised and stored, and its
    setup."""

    topics: list[PlannedTopic]
    sync: SyncPlan
    storage: StoragePlan
    about: RunSetup
    # The simulated time before the first tick.
    start_ns: int = 0

    @property
    def ego(self) -> str:
        return self.about.rig.get("scenario", {}).get("ego", topics.EGO_FRAME)

    @property
    def movable_frames(self) -> set[str]:
        """Returns the frame ids of the cameras that can be moved during a run, whose transforms are
        on /tf."""
        parents = {one["attach_to"] for one in self.about.rig.get("pseudo_sensors", ())}
        sensors = self.about.sensors
        return {sensors[name].frame_id for name in sensors.keys() & (parents - {"ego", "world"})}


class RunReport(BaseModel):
    """Describes how a run ended, and how many messages were sent on each topic."""

    status: Outcome
    reason: str | None = None
    sent: dict[str, int] = {}
    # The number of messages that were due but could not be made, for each topic and reason.
    left_out: dict[str, dict[str, int]] = {}
    # Extra keys for each topic's entry in the sidecar.
    remarks: dict[str, dict[str, int]] = {}
    about: RunFigures = RunFigures()

    def failed(self, reason: str) -> "RunReport":
        """Returns this report marked as failed. A report that has already failed keeps its first
        reason."""
        if self.status == "failed":
            return self
        return self.model_copy(update={"status": "failed", "reason": reason})
