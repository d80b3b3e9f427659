"""What the stages tell each other about a run: the plan before it, and the report after."""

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
    """A simulated sensor's clock that is off by a known amount."""

    since_ns: int
    offset_ns: int
    drift_ppm: float

    def stamp_ns(self, true_ns: int) -> int:
        return true_ns + self.offset_ns + round((true_ns - self.since_ns) * self.drift_ppm / 1e6)

    def true_ns(self, stamp_ns: int) -> int:
        counted_ns = stamp_ns - self.offset_ns - self.since_ns
        return self.since_ns + round(counted_ns / (1 + self.drift_ppm / 1e6))


class PlannedTopic(BaseModel):
    name: str
    type: str
    # Zero where nothing is planned: the rate, a run's messages, and the most that one takes.
    rate_hz: float = 0
    planned: int = 0
    message_bytes: int = 0
    latched: bool = False
    # Without a stamp, a topic has a message on every tick, or one message on the first.
    is_stamped: bool = True
    may_be_colour: bool = True
    clock: SkewedClock | None = None

    def log_time_ns(self, stamp_ns: int) -> int:
        """The bag's own clock stays true, as a real recorder's does."""
        return self.clock.true_ns(stamp_ns) if self.clock else stamp_ns

    @property
    def is_bulky(self) -> bool:
        return self.type in (cdr.IMAGE, cdr.POINT_CLOUD)


class SyncPlan(BaseModel):
    # Empty while live topics have none.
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
        """From the reference to each stream that matched, with the offsets, in absolute value."""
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
    """What a user wants of live topics. Each goes by its topic, or by its sensor's name."""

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
    keep: Literal["all", "frames"] = "all"
    compression: Compression = "zstd"
    split_bytes: int | None = None
    split_ns: int | None = None


class RunPlan(BaseModel):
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
        """The frames of the cameras that have a control, whose mounts are on /tf."""
        parents = {one["attach_to"] for one in self.about.rig.get("pseudo_sensors", ())}
        sensors = self.about.sensors
        return {sensors[name].frame_id for name in sensors.keys() & (parents - {"ego", "world"})}


class RunReport(BaseModel):
    status: Outcome
    reason: str | None = None
    sent: dict[str, int] = {}
    # By topic and reason: messages that were due and could not be made.
    left_out: dict[str, dict[str, int]] = {}
    # By topic: further keys of its entry in the sidecar.
    remarks: dict[str, dict[str, int]] = {}
    about: RunFigures = RunFigures()

    def failed(self, reason: str) -> "RunReport":
        """This report as a failure. The first cause stands."""
        if self.status == "failed":
            return self
        return self.model_copy(update={"status": "failed", "reason": reason})
