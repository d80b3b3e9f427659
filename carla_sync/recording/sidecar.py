"""Defines, reads and writes a recording's sidecar, metadata.json, which says what was recorded, how
the run ended and what became of every message."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from carla_sync.errors import BadInputError
from carla_sync.files.output import replace_text
from carla_sync.geometry.transforms import Array
from carla_sync.results import Account, SparseResult
from carla_sync.sync.statistics import StreamStatistics

FILE_NAME = "metadata.json"
FORMAT_VERSION = 1

# These are the reasons why a message is not in the bag, in addition to those that the bridge gives.
NOT_IN_A_FRAME = "not_in_a_complete_frame"
ENDED_EARLY = "run_ended_early"
NEVER_ARRIVED = "never_arrived"
PAUSED = "paused"
NOT_STORED = "not_stored"
CUT_OFF = "cut_off"

DATA_FILES = ("data_*.mcap", "data_*.db3")
_EGO_MARGIN_M = 0.1

Outcome = Literal["complete", "interrupted", "failed"]
Compression = Literal["zstd", "none"]


class _NotASidecarError(BadInputError):
    """Reports a metadata.json that is unreadable, or that another tool wrote."""


class _Section(SparseResult):
    """Holds one section of the sidecar, and keeps any key that a user has added."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class RecordedSensor(_Section):
    """Describes one simulated sensor as it was recorded."""

    type: str
    topic: str
    frame_id: str
    # The mount is on the ego, or else a pose in the world. Both are in CARLA's axes.
    attach_to: Literal["ego", "world"] = "ego"
    mount: dict[str, float]
    rate_hz: float
    attributes: dict[str, Any]
    applied_by_carla_sync: list[str]
    other_attributes: dict[str, Any]
    # The true values behind the rig's `distortion`, `clock`, `angle_noise_deg` and `beam_errors`.
    flaws: dict[str, Any] = {}


class LabelRow(_Section):
    """Maps one of CARLA's semantic tags to its name and class id."""

    tag: int
    name: str
    class_id: int


class EgoBox(_Section):
    """Holds the ego vehicle's bounding box, aligned with the axes of its frame."""

    centre_m: tuple[float, float, float]
    size_m: tuple[float, float, float]

    def holds(self, points_ego: Array) -> Array:
        """Returns a mask of the N x 3 points that lie on the ego vehicle. The vehicle's bounding
        box is raised so that it holds no road points, and widened to allow for mirrors and range
        noise."""
        offsets_m = points_ego - np.add(self.centre_m, (0, 0, _EGO_MARGIN_M))
        half_m = np.divide(self.size_m, 2) + np.multiply(_EGO_MARGIN_M, (1, 1, 0))
        return np.asarray((abs(offsets_m) <= half_m).all(axis=1))

    def reach_m(self, place_ego: Array) -> float:
        """Returns an upper bound on the distance from a position in the ego frame to any point on
        the vehicle."""
        furthest_m = abs(place_ego - self.centre_m) + np.divide(self.size_m, 2) + _EGO_MARGIN_M
        return float(np.linalg.norm(furthest_m))


class RunSetup(_Section):
    """Holds what is known about a run before its first message. A recording of live topics has no
    simulator, and none of the other fields."""

    scenario_id: str | None = None
    seed: int | None = None
    simulator: str | None
    carla_version: str | None = None
    carla_client_version: str | None = None
    map: str | None = None
    weather: dict[str, float] | None = None
    ego_vehicle: str | None = None
    ego_box: EgoBox | None = None
    traffic_density: float | None = None
    vehicles: int | None = None
    walkers: int | None = None
    sensors: dict[str, RecordedSensor] = {}
    # The resolved rig, as a rig file would hold it.
    rig: dict[str, Any] = {}
    labels: dict[int, str] = {}
    label_table: list[LabelRow] = []

    @field_validator("rig")
    @classmethod
    def _has_a_tick_rate(cls, rig: dict[str, Any]) -> dict[str, Any]:
        match rig:
            case {"scenario": {"tick_hz": int(tick_hz) | float(tick_hz)}} if tick_hz > 0:
                return rig
        raise ValueError("it needs a scenario.tick_hz")


class WallTime(_Section):
    """Holds the wall-clock seconds that a run spent on the simulator, on writing and on
    converting."""

    simulator: float
    writing: float
    converting: float

    @property
    def total(self) -> float:
        return self.simulator + self.writing + self.converting


class StreamGap(_Section):
    """Describes one gap in a live topic's messages."""

    after_stamp_ns: int
    missing: int
    # The stream never came back.
    to_the_end: bool = False


class Pause(_Section):
    """Holds the log times at which a pause began and ended. The end is None if recording never
    resumed."""

    after_ns: int
    until_ns: int | None


class SkippedTopic(_Section):
    """Describes a live topic that was seen but not recorded, with the reason."""

    type: str
    reason: Literal[
        "not_selected", "compressed_copy", "type_not_installed", "second_type", "invalid_name"
    ]


class WeatherChange(_Section):
    stamp_ns: int
    weather: dict[str, float]


class RunFigures(_Section):
    """Holds the statistics that are known once a run has ended."""

    recording_duration_sec: float | None = None
    wall_time_sec: WallTime | None = None
    # By sensor id. Each type of sensor has its own figures.
    measured: dict[str, dict[str, Any]] = {}
    repaired_boxes: int = 0
    underground_actors: int = 0
    # Indices into scenario.route, of the places that CARLA's autopilot did not pass.
    route_places_missed: list[int] = []
    weather_changes: list[WeatherChange] = []
    pauses: list[Pause] = []
    # The remaining fields apply only to live topics.
    use_sim_time: bool | None = None
    gaps: dict[str, list[StreamGap]] = {}
    missing_topics: list[str] = []
    skipped_topics: dict[str, SkippedTopic] = {}


class TopicAccount(Account, SparseResult):
    """Counts one topic's expected and written messages, and those left out for each reason."""

    model_config = ConfigDict(extra="allow")

    total: NonNegativeInt = Field(validation_alias="expected", serialization_alias="expected")
    kept: NonNegativeInt = Field(validation_alias="written", serialization_alias="written")
    type: str
    # How many of the messages that never arrived were estimated from the rate, and are not known
    # for certain.
    estimated: NonNegativeInt = 0
    # Images and clouds that were written though their data is empty or too short.
    malformed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _adds_up(self) -> "TopicAccount":
        """Checks that the counts add up, except in an open recording, whose entries hold only the
        expected count."""
        if (self.kept or self.left_out) and self.total != self.kept + sum(self.left_out.values()):
            raise ValueError("the count `expected` is not the sum of `written` and `left_out`")
        return self

    def settled(self, written: int, left_out: Mapping[str, int], rest: str) -> "TopicAccount":
        """Returns a copy with the final counts. Expected messages that are in neither `written` nor
        `left_out` count as left out, with `rest` as the reason."""
        unexplained = max(self.total - written - sum(left_out.values()), 0)
        account = Account.of(written, {**left_out, rest: left_out.get(rest, 0) + unexplained})
        return self.model_copy(update=dict(account))


class SyncSummary(_Section):
    """Holds a recording's synchronisation settings, and statistics on its synchronised frames."""

    reference: str
    threshold_ms: float = Field(ge=0)
    optional: list[str]
    offsets_ns: dict[str, int] = {}
    frames: int
    incomplete_frames: int
    # All but the reference.
    streams: dict[str, StreamStatistics]

    @property
    def threshold_ns(self) -> int:
        return round(self.threshold_ms * 1e6)

    @property
    def max_gap_ms(self) -> float:
        return max((stream.max_ms or 0.0 for stream in self.streams.values()), default=0.0)


class _Heading(_Section):
    format_version: int
    status: Literal[Outcome, "recording", "recovered"]
    reason: str | None
    recorder_version: str
    compression: Compression
    # The writer that made the files. Older recordings do not say, and are all MCAP.
    storage: str | None = None


# The file lists the last base's keys first.
class Sidecar(RunFigures, RunSetup, _Heading):
    """Holds the contents of a recording's metadata.json."""

    topics: dict[str, TopicAccount]
    sync: SyncSummary

    @property
    def is_simulated(self) -> bool:
        return self.simulator is not None

    def duration_s(self, span_ns: int) -> float:
        """Returns the duration of a run that could not report its own, from the time span of its
        messages. A simulated run starts one tick before its first message."""
        first_tick_s = 1 / self.rig["scenario"]["tick_hz"] if self.rig else 0
        return round(span_ns / 1e9 + first_tick_s, 6)


def write_sidecar(folder: Path, sidecar: Sidecar) -> None:
    replace_text(folder / FILE_NAME, sidecar.json_text())


def read_sidecar(folder: Path) -> Sidecar:
    path = folder / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _NotASidecarError(
            f"{path} cannot be read as a carla_sync recording's metadata ({error})."
        ) from None
    refusal = BadInputError if "recorder_version" in document else _NotASidecarError
    if version != FORMAT_VERSION:
        raise refusal(f"{path} has format version {version}; upgrade carla_sync to read it.")
    try:
        return Sidecar.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        fault = f"has a wrong {key!r} ({first['msg'].removeprefix('Value error, ')})"
        if first["type"] == "missing":
            fault = f"lacks the key {key!r}"
        raise refusal(f"{path} {fault}; restore it, or move it out of the folder.") from None


def find_sidecar(bag_path: Path) -> Sidecar | None:
    """Returns the sidecar of a recording, given its folder or one of its files. Returns None for
    another tool's bag, even if that has a metadata.json. Raises an error if the sidecar is ours but
    invalid."""
    if not (bag_path.is_dir() or any(map(bag_path.match, (*DATA_FILES, "metadata.yaml")))):
        return None
    try:
        return read_sidecar(bag_path if bag_path.is_dir() else bag_path.parent)
    except _NotASidecarError:
        return None
