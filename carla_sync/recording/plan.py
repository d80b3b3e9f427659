"""What the stages tell each other about a run: the plan before it, and the report after."""

from typing import Literal

from pydantic import BaseModel

from carla_sync.messages import cdr
from carla_sync.recording.sidecar import Compression, Outcome, RunFigures, RunSetup, SyncSummary
from carla_sync.sync.synchroniser import Limits, Synchroniser

# A run never gets further than this ahead of the slowest stage, on any topic.
MAX_LAG_NS = 300_000_000


class PlannedTopic(BaseModel):
    name: str
    type: str
    # Zero where nothing is planned: the rate, a run's messages, and the most that one takes.
    rate_hz: float = 0
    planned: int = 0
    message_bytes: int = 0
    latched: bool = False
    reliable: bool = True
    may_be_colour: bool = True

    @property
    def is_bulky(self) -> bool:
        return self.type in (cdr.IMAGE, cdr.POINT_CLOUD)


class SyncPlan(BaseModel):
    reference: str
    others: list[str]
    optional: list[str]
    threshold_ns: int
    limits: Limits = Limits()

    @staticmethod
    def of(summary: SyncSummary) -> "SyncPlan":
        return SyncPlan(
            reference=summary.reference,
            others=list(summary.streams),
            optional=summary.optional,
            threshold_ns=summary.threshold_ns,
        )

    @property
    def streams(self) -> list[str]:
        return [self.reference, *self.others]

    def synchroniser(self) -> Synchroniser:
        return Synchroniser(
            self.streams,
            self.reference,
            self.threshold_ns,
            optional=self.optional,
            limits=self.limits,
        )


class StoragePlan(BaseModel):
    keep: Literal["all", "frames"] = "all"
    compression: Compression = "zstd"
    split_bytes: int | None = None
    split_ns: int | None = None


class RunPlan(BaseModel):
    topics: list[PlannedTopic]
    sync: SyncPlan
    storage: StoragePlan
    on_simulated_time: bool = True
    about: RunSetup


class RunReport(BaseModel):
    status: Outcome
    reason: str | None = None
    sent: dict[str, int] = {}
    # By topic and reason: messages that were due and could not be made.
    left_out: dict[str, dict[str, int]] = {}
    about: RunFigures = RunFigures()

    def failed(self, reason: str) -> "RunReport":
        """This report as a failure. The first cause stands."""
        if self.status == "failed":
            return self
        return self.model_copy(update={"status": "failed", "reason": reason})
