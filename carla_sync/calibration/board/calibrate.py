"""Implements `calibrate board`: reads the source, solves for the transform and builds the
result."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np

from carla_sync.calibration.board.fit import scale_between
from carla_sync.calibration.board.solve import SCALE_OPTIONS, BoardSolution, solve
from carla_sync.calibration.checkerboard import Checkerboard, are_parallel
from carla_sync.calibration.results import (
    CAMERA_FRAME,
    Baseline,
    BeforeAfter,
    ExtrinsicCalibration,
    Rounded,
    cloud_picture,
    recorded_transform,
    rounded,
    start_name,
    undetermined_notes,
)
from carla_sync.calibration.views import BoardView, LeftOutFrames, choose_views
from carla_sync.dataset.cameras.model import camera_model_of, mount_in_file, needs_like_tf
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.checks.checklist import apply_checks
from carla_sync.dataset.checks.sensor import Sensor, Use
from carla_sync.dataset.formats.extrinsics import read_start
from carla_sync.dataset.formats.intrinsics_files import read_intrinsics
from carla_sync.dataset.lidars.sweeps import Deskewing, load_sweep
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.results import Result
from carla_sync.runtime import Progress

_DEPTH_GAIN = 6
_GOOD_CENTRE_ERROR_M = 0.03
# A fit absorbs small errors that all views share, so a smaller gain does not fault the start.
_LEAST_GAIN_M = 0.002
_SCALE_TOLERANCE = 0.02
_MORE_VIEWS = (
    "add views with the board tilted in other directions, and turned 45 degrees so that a corner "
    "points up"
)


class BoardError(Result):
    """Holds the difference between the camera's and the LiDAR's pose of one board."""

    centre_error_m: Annotated[float, rounded(4)]
    # The error under a transform fitted without this view.
    held_out_centre_error_m: Annotated[float, rounded(4)]
    normal_error_deg: Annotated[float, rounded(2)]


class BoardCalibration(LeftOutFrames, ExtrinsicCalibration):
    held_out_centre_error_m: Rounded
    # The initial transform, whose error is in metres between the boards' centres.
    start: Baseline | None
    # The size of the board's backing plate as the LiDAR sees it, along the pattern's rows and
    # columns.
    plate_size_m: Annotated[list[float], rounded(3)]
    # The plate's middle in the pattern's frame.
    plate_offset_m: Annotated[list[float], rounded(3)]
    views: dict[str, BoardError]


def calibrate_board(
    source: Path,
    pattern: Checkerboard,
    *,
    camera: str | None = None,
    lidar: str | None = None,
    intrinsics: Path | None = None,
    initial: Path | None = None,
    plate_size_m: Array | None = None,
    max_sweeps: int = 5,
    matching: Matching | None = None,
    rectified: bool | None = None,
    on_progress: Progress = lambda _: None,
) -> BoardCalibration:
    """Finds the transform from a LiDAR to a camera, from views of a checkerboard. The result is
    compared with `initial`, but does not depend on it. Up to `max_sweeps` sweeps of a still board
    are stacked."""
    file = read_start(initial)
    with open_frames(source, matching, {Role.COLOUR: camera, Role.LIDAR: lidar}) as frames:
        images, clouds = frames.chosen[Role.COLOUR], frames.chosen[Role.LIDAR]
        calibrated = _with_intrinsics(frames, images, intrinsics)
        model, camera_from_optical = camera_model_of(calibrated, rectified)
        if not intrinsics:
            frames.warnings += apply_checks(
                Sensor.of(frames, images, rectified=rectified), Use.INTRINSICS
            )
        start = mount_in_file(file, calibrated, rectified) if file else None
        tree = TransformBuffer(frames.static_transforms, [], clouds.frame_id)
        paired = [frame for frame in frames if {images.name, clouds.name} <= frame.captures.keys()]

        def sweep_m(number: int) -> Array:
            capture = paired[number].captures[clouds.name]
            return load_sweep(capture, tree, Deskewing(enabled=False)).xyz

        def stacked_m(view: BoardView) -> Array:
            return np.vstack([sweep_m(number) for number in view.still[:max_sweeps]])

        views, ledger, warnings = choose_views(
            paired, images.name, pattern, on_progress, must_be_still=True
        )
        solved = solve(views, stacked_m, model, pattern, plate_size_m, ledger)
        start = recorded_transform(tree, images, clouds) if start is None else start
        before = solved.closed_form if start is None else camera_from_optical @ start
        fit, overlays = solved.fit, []
        for pair in solved.pairs:
            frame, points_m = paired[pair.number], sweep_m(pair.number)
            image = frame.captures[images.name].load()
            pictures = (
                cloud_picture(image, model.in_view(transform_points(pose, points_m)), _DEPTH_GAIN)
                for pose in (before, fit.camera_from_lidar)
            )
            overlays.append(BeforeAfter.of(frame.name, *pictures))
    at_start = fit._replace(camera_from_lidar=before)
    before_m = np.array([at_start.centre_error_m(pair) for pair in solved.pairs])
    baseline = Baseline.of(start_name(initial), before_m, solved.held_out_m, _LEAST_GAIN_M)
    return BoardCalibration(
        sensor_frame=images.frame_id or images.name,
        lidar_frame=clouds.frame_id,
        sensor_from_lidar=inverse(camera_from_optical) @ fit.camera_from_lidar,
        is_like_tf=needs_like_tf(calibrated, rectified),
        uncertainty=solved.uncertainty,
        held_out_centre_error_m=solved.held_out_m.mean(),
        start=None if start is None else baseline,
        plate_size_m=solved.plate_size_m.tolist(),
        plate_offset_m=fit.plate_offset_m.tolist(),
        views={
            paired[pair.number].name: BoardError(
                centre_error_m=fit.centre_error_m(pair),
                held_out_centre_error_m=held_out_m,
                normal_error_deg=fit.normal_error_deg(pair),
            )
            for pair, held_out_m in zip(solved.pairs, solved.held_out_m, strict=True)
        },
        left_out=ledger.beside(pair.number for pair in solved.pairs),
        warnings=[*frames.warnings, *warnings, *_warnings(solved, pattern, plate_size_m)],
        overlays=overlays,
    )


def _with_intrinsics(frames: AlignedFrames, camera: Stream, file: Path | None) -> Stream:
    if file:
        size = None
        with suppress(BadInputError):
            height, width = frames.captures(camera.name)[0].load().shape[:2]
            size = width, height
        return replace(camera, intrinsics=read_intrinsics(file, camera.name, size))
    if camera.intrinsics is None:
        raise BadInputError(
            f"{camera} has no intrinsics; make them with `carla-sync calibrate camera`, and give "
            "that file.",
            Option("intrinsics"),
        )
    return camera


def _warnings(
    solved: BoardSolution, pattern: Checkerboard, given_m: Array | None
) -> Iterator[Note]:
    if are_parallel(np.array([pair.camera_from_board[:3, 2] for pair in solved.pairs])):
        yield Note(
            "parallel-boards",
            "The boards are all nearly parallel, so their planes do not determine the translation "
            "along them; add views tilted left, right, up and down.",
        )
    scale, deviation = scale_between(solved.pairs, solved.fit)
    if abs(scale - 1) > max(_SCALE_TOLERANCE, 3 * deviation):
        yield Note(
            "square-size",
            f"The LiDAR's distances suggest squares of {pattern.square_m * scale:.4f} m, not "
            f"{pattern.square_m:g}; measure the print again, and check the focal length.",
        )
    if solved.held_out_m.mean() > _GOOD_CENTRE_ERROR_M:
        yield Note(
            "large-error",
            "In held-out views, the camera and the LiDAR disagree on the board's centre by "
            f"{100 * solved.held_out_m.mean():.1f} cm, which is poor; check the size of a square "
            "and the intrinsics, and hold the board with a corner pointing up.",
            SCALE_OPTIONS,
        )
    if given_m is not None and abs(solved.plate_size_m / given_m - 1).max() > 0.08:
        seen = "The LiDAR sees a plate of {:.2f} x {:.2f} m; check the board size that you gave."
        yield Note("plate-size", seen.format(*solved.plate_size_m), (Option("board_size"),))
    yield from undetermined_notes(solved.uncertainty, CAMERA_FRAME, _MORE_VIEWS)
