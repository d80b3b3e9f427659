"""Defines the output of `inspect --json`. Keys that do not apply are absent; unknowns are null."""

from typing import Literal

import numpy as np
from pydantic import Field

from carla_sync.alignment.drift import MountCheck
from carla_sync.dataset.catalogue import Origin, Role
from carla_sync.dataset.checks.findings import Finding
from carla_sync.geometry.transforms import Array
from carla_sync.results import Result, SparseResult
from carla_sync.sync.statistics import Gaps


class Percentiles(Result):
    min: float
    median: float
    p99: float
    max: float

    @staticmethod
    def of(values: Array) -> "Percentiles":
        low, median, p99, high = np.percentile(values, [0, 50, 99, 100]).round(3).tolist()
        return Percentiles(min=low, median=median, p99=p99, max=high)


class ValueRange(Result):
    """Holds the range and mean of a field's finite values, and the share that is finite."""

    min: int | float | None
    mean: float | None
    max: int | float | None
    finite_share: float | None


class PointCounts(Result):
    min: int
    mean: float
    max: int


class TopicReport(SparseResult):
    """Holds one topic's timing and, for a sensor, the statistics of its data."""

    type: str
    count: int
    time_source: Literal["header", "receive"]
    first_stamp_ns: int | None
    last_stamp_ns: int | None
    rate_hz: float | None
    jitter_ms: float | None
    missing: int
    longest_step_ms: float | None
    latency_ms: Percentiles | None
    # These apply to an image or cloud topic that is not a sensor's main stream.
    origin: Origin | None = None
    made_from: tuple[str, ...] = ()
    # These apply to a sensor with usable stamps.
    drift_ppm: float | None = None
    gap_to_reference: Gaps | None = None
    # These apply to a sensor whose messages were decoded.
    role: Role | None = Field(default=None, exclude=True)
    examined: int = 0
    values: dict[str, ValueRange] = {}
    class_shares: dict[str, float] = {}
    # These apply to a camera.
    encoding: str | None = None
    width: int | None = None
    height: int | None = None
    # These apply to a LiDAR or radar.
    points: PointCounts | None = None
    no_return_share: float | None = None
    range_m: Percentiles | None = None
    # These apply to a LiDAR.
    channels: int | None = None
    sweep_deg: int | None = None
    point_times: str | None = None


class ComparedMeasure(Result):
    measure: str
    this: str | int | float | None
    other: str | int | float | None
    differs: bool


class ComparedSensors(Result):
    """Compares one sensor across two bags. A topic is None if its bag lacks the sensor."""

    topic: str | None
    other_topic: str | None
    measures: list[ComparedMeasure]


class BagReport(SparseResult):
    """Holds everything that `inspect` found in one bag."""

    bag: str
    duration_s: float
    messages: int
    reference: str | None
    suggested_threshold_ms: int | None
    # This is true if the suggested threshold would match frames that the current one loses.
    needs_threshold: bool = Field(default=False, exclude=True)
    topics: dict[str, TopicReport]
    # Each camera's calibration check is stored under its image topic.
    mounts: dict[str, MountCheck]
    findings: list[Finding]
    # This is the report of the bag given with --against, and it holds the comparison.
    against: "BagReport | None" = None
    comparison: list[ComparedSensors] = []

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)
