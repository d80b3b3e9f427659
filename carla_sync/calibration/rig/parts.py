"""Defines the result of `calibrate rig`, which rig.json holds."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import ConfigDict, Field, SkipValidation, field_serializer

from carla_sync.calibration.results import ExtrinsicCalibration
from carla_sync.errors import CarlaSyncError, Note
from carla_sync.geometry.transforms import Array
from carla_sync.results import Result

SensorKind = Literal["vehicle", "camera", "lidar", "imu", "radar"]
_BY_ITSELF = " To give an initial transform in a file, calibrate this sensor by itself."


class RigPart(Result):
    """Holds the calibration of one sensor against the reference LiDAR, or of that LiDAR against the
    vehicle."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: str
    kind: SensorKind
    topic: str
    frame_id: str
    # `found` had no recorded transform, and `kept` has none that is provably better.
    outcome: Literal["corrected", "found", "kept", "undetermined"] = "undetermined"
    file: str | None = None
    # The parts that it was solved together with, as they share a frame, a view or a clock.
    solved_with: list[str] = []
    # False if its frame is also that of a sensor that is elsewhere, so that tf cannot hold it.
    fits_on_tf: bool = True
    # Why there is no result, or else the result's warnings.
    warnings: SkipValidation[list[Note]] = []
    calibration: ExtrinsicCalibration | None = None
    # The transform on tf, in the direction of the calibration's `sensor_from_lidar`.
    recorded: SkipValidation[Array | None] = Field(default=None, exclude=True)

    @field_serializer("warnings")
    def _sentences(self, warnings: list[Note]) -> list[str]:
        return [note.sentence for note in warnings]

    @field_serializer("calibration")
    def _as_its_file(self, calibration: ExtrinsicCalibration | None) -> object:
        return calibration and calibration.document()

    def settle(self, job: Callable[[], ExtrinsicCalibration]) -> None:
        """Runs a calibration and records its result, or the reason why there is none."""
        try:
            found = job()
        except CarlaSyncError as error:
            options = tuple(option for option in error.options if option.name != "initial")
            hint = "" if options == error.options else _BY_ITSELF
            self.warnings = [Note("no-result", error.sentence + hint, options)]
            return
        self.file = f"{self.name}.yaml"
        self.take(found)

    def take(self, found: ExtrinsicCalibration) -> None:
        """Stores a sensor's calibration, and sets `outcome`: `kept` or `corrected` for a recorded
        transform, and `found` if none was recorded."""
        self.calibration, self.warnings = found, found.warnings
        if "rotation" in found.uncertainty.unknown:
            return
        if self.recorded is None:
            self.outcome = "found"
        else:
            is_kept = np.allclose(found.sensor_from_lidar, self.recorded, atol=1e-9)
            self.outcome = "kept" if is_kept else "corrected"


class RigCalibration(Result):
    source: str
    lidar: str
    lidar_frame: str
    parts: list[RigPart]
