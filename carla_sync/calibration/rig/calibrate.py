"""Runs each kind of calibration against one LiDAR. A sensor that fails does not stop the others."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ConfigDict, Field, SkipValidation, field_serializer

from carla_sync.alignment.pairing import only_topics
from carla_sync.bags.bag import Bag
from carla_sync.calibration.imu.calibrate import calibrate_imu
from carla_sync.calibration.lidar import calibrate_lidar
from carla_sync.calibration.results import ExtrinsicCalibration, recorded_transform
from carla_sync.calibration.rig.vehicle import VehicleCalibration, calibrate_vehicle
from carla_sync.calibration.scene import calibrate_scene
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, find_stream, one_stream
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.transforms.links import BODY_NAMES, stem
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.files.text import file_names
from carla_sync.geometry.transforms import Array
from carla_sync.results import Result
from carla_sync.runtime import Progress

SensorKind = Literal["vehicle", "camera", "lidar", "imu"]
_KINDS: dict[Role, SensorKind] = {Role.COLOUR: "camera", Role.LIDAR: "lidar", Role.IMU: "imu"}
_ROAD_SWEEPS = 30
_BY_ITSELF = " To start from a file, calibrate this sensor by itself."


class RigPart(Result):
    """One sensor against the reference LiDAR, or that against the vehicle."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: str
    kind: SensorKind
    topic: str
    frame_id: str
    # `found` had no recorded transform, and `kept` has none that is provably better.
    outcome: Literal["corrected", "found", "kept", "undetermined"] = "undetermined"
    file: str | None = None
    # Why there is no result, or else the result's warnings.
    warnings: SkipValidation[list[Note]] = []
    calibration: ExtrinsicCalibration | None = None
    # As the calibration's `sensor_from_lidar`.
    recorded: SkipValidation[Array | None] = Field(default=None, exclude=True)

    @field_serializer("warnings")
    def _sentences(self, warnings: list[Note]) -> list[str]:
        return [note.sentence for note in warnings]

    @field_serializer("calibration")
    def _as_its_file(self, calibration: ExtrinsicCalibration | None) -> object:
        return calibration and calibration.document()

    def settle(self, job: Callable[[], ExtrinsicCalibration]) -> None:
        try:
            self.calibration = found = job()
        except CarlaSyncError as error:
            options = tuple(option for option in error.options if option.name != "initial")
            hint = "" if options == error.options else _BY_ITSELF
            self.warnings = [Note("no-result", error.sentence + hint, options)]
            return
        self.file, self.warnings = f"{self.name}.yaml", found.warnings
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


def calibrate_rig(
    source: Path,
    *,
    lidar: str | None = None,
    matching: Matching | None = None,
    rectified: bool | None = None,
    deskewing: Deskewing | None = None,
    on_progress: Progress = lambda _: None,
) -> RigCalibration:
    """`lidar` is the reference. With `matching.topics`, only those sensors are calibrated."""
    matching, deskewing = matching or Matching(), deskewing or Deskewing()
    streams = _streams(source, matching)
    reference = one_stream(streams, Role.LIDAR, lidar or matching.reference)
    wanted = [find_stream(streams, name) for name in matching.topics]
    wanted = wanted or [stream for stream in streams if not stream.origin]
    sensors = [s for s in wanted if s.role in _KINDS and s.name != reference.name]

    def only(*others: Stream) -> Matching:
        if is_unpacked_folder(source):
            return matching
        return only_topics(streams, matching, [s.topic for s in (reference, *others)])

    with open_frames(source, only(), {Role.LIDAR: reference.name}) as frames:
        reference = frames.chosen[Role.LIDAR]
        follow = cache(partial(follow_lidar, frames, reference, deskewing))
        tree = frames.transform_buffer(reference.frame_id)
        is_named = stem(tree.ego) in BODY_NAMES or matching.base_frame
        body_frame = tree.ego if is_named else VehicleCalibration.DEFAULT_FRAME
        body = Stream("vehicle", reference.kind, frame_id=body_frame)
        names = file_names(stream.name for stream in (body, *sensors))
        parts = [
            RigPart(
                name=name, kind=_KINDS.get(s.role, "vehicle"), topic=s.topic, frame_id=s.frame_id
            )
            for name, s in zip(names, (body, *sensors), strict=True)
        ]
        for done, (part, stream) in enumerate(zip(parts, (body, *sensors), strict=True)):
            on_progress(done / len(parts))
            is_lidar = part.kind == "lidar"
            ends = (reference, stream) if is_lidar else (stream, reference)
            with suppress(BadInputError):  # its own calibration names the cause
                part.recorded = recorded_transform(tree, *ends)
            if stream is body:
                part.settle(partial(_vehicle, frames, reference, part, deskewing, follow))
                continue
            job: Callable[..., ExtrinsicCalibration]
            if is_lidar:
                job = partial(calibrate_lidar, lidar=stream.name, to=reference.name)
            elif part.kind == "imu":
                job = partial(calibrate_imu, imu=stream.name, lidar=reference.name)
            else:
                job = partial(calibrate_scene, camera=stream.name, lidar=reference.name)
                job = partial(job, rectified=rectified, follow=follow)
            part.settle(partial(job, source, matching=only(stream), deskewing=deskewing))
    return RigCalibration(
        source=str(source),
        lidar=str(reference),
        lidar_frame=reference.frame_id or reference.name,
        parts=parts,
    )


def _streams(source: Path, matching: Matching) -> list[Stream]:
    if is_unpacked_folder(source):
        with open_frames(source, matching) as frames:
            return list(frames.streams.values())
    with Bag(source) as bag:
        return list(Catalogue(bag).streams.values())


def _vehicle(
    frames: AlignedFrames,
    lidar: Stream,
    part: RigPart,
    deskewing: Deskewing,
    follow: Callable[[], Sequence[LidarTrajectory]],
) -> VehicleCalibration:
    """Recorded poses are not used: they reach the LiDAR through the very mount in question."""
    if lidar.frame_id == part.frame_id:
        raise BadInputError(f"The clouds of {lidar} are in the vehicle's frame already.")
    reader = SweepReader(frames, lidar, deskewing)
    chosen = spread(list(range(len(frames))), _ROAD_SWEEPS)
    sweeps = [reader.load(frames[index].captures[lidar.name]) for index in chosen]
    return calibrate_vehicle(follow(), sweeps, part.recorded, (part.frame_id, lidar.frame_id))
