"""`calibrate board`, from a source to its files and its report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.calibration import results
from carla_sync.calibration.board import BoardResult, calibrate_board
from carla_sync.calibration.board_fit import scale_between
from carla_sync.calibration.held_out import Comparison, compare
from carla_sync.calibration.pattern import Pattern
from carla_sync.calibration.results import CAMERA_FRAME, Output, Overlay, Report, plain
from carla_sync.calibration.sources import is_mounted, open_pair
from carla_sync.calibration.views import Ledger, View, choose_views
from carla_sync.dataset.extrinsics import Extrinsics, read_extrinsics
from carla_sync.dataset.frames import AlignedFrame, Stream
from carla_sync.dataset.intrinsics import read_intrinsics
from carla_sync.dataset.projection import lens_of
from carla_sync.dataset.source import source_warnings
from carla_sync.dataset.sweeps import Deskewing, load_sweep
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse, transform_points

_DEPTH_GAIN = 6
_GOOD_CENTRE_ERROR_M = 0.03
# A fit absorbs small errors that all views share, so a smaller gain does not fault the start.
_LEAST_GAIN_M = 0.002
_MIN_TILT_DEG = 10
_SCALE_TOLERANCE = 0.02
_MORE_VIEWS = "add views with the board tilted in other directions, and held like a diamond"


@dataclass(frozen=True)
class Options:
    camera: str | None = None
    lidar: str | None = None
    intrinsics: Path | None = None
    initial: Path | None = None
    plate_size_m: Array | None = None
    # How many sweeps of a still board are stacked.
    sweeps: int = 5


def run(
    source: Path,
    output: Output,
    pattern: Pattern,
    options: Options,
    show: Callable[[float], None],
) -> Report:
    ledger = Ledger()
    initial = read_extrinsics(options.initial).camera_from_lidar if options.initial else None
    with open_pair(source, options.camera, options.lidar) as (frames, camera, lidar):
        ledger.warnings += source_warnings(frames)
        lens, camera_from_optical = lens_of(_with_intrinsics(camera, options.intrinsics))
        tree = TransformBuffer(frames.static_transforms, [], lidar.frame_id)

        def sweep_m(frame: AlignedFrame) -> Array:
            return load_sweep(frame.captures[lidar.name], tree, Deskewing(enabled=False)).xyz

        def stacked_m(view: View) -> Array:
            return np.vstack([sweep_m(frame) for frame in view.still[: options.sweeps]])

        paired = [frame for frame in frames if {camera.name, lidar.name} <= frame.captures.keys()]
        views = choose_views(paired, camera.name, pattern, ledger, show, must_be_still=True)
        result = calibrate_board(views, stacked_m, lens, pattern, options.plate_size_m, ledger)
        ledger.warnings += _warnings(result, pattern, options.plate_size_m)

        start = results.start_name(options.initial)
        if initial is None and is_mounted(tree, camera, lidar):
            initial = tree.mount(camera.frame_id, lidar.frame_id, 0)
        before = result.closed_form if initial is None else camera_from_optical @ initial
        comparison = None if initial is None else _against(result, before)

        after = result.fit.camera_from_lidar
        found = Extrinsics(
            inverse(camera_from_optical) @ after,
            camera.frame_id or camera.name,
            lidar.frame_id,
        )
        deviations = results.deviation_entries(result.uncertainty)
        figures = _figures(result, comparison and results.comparison_entries(comparison, start))
        figures |= ledger.entries()

        def overlay(view: View) -> Overlay:
            image, points_m = view.frame.captures[camera.name].load(), sweep_m(view.frame)
            seen = (lens.in_view(transform_points(pose, points_m)) for pose in (before, after))
            return Overlay(view.name, *(results.cloud_picture(image, s, _DEPTH_GAIN) for s in seen))

        output.write(found.as_yaml(deviations, figures), map(overlay, result.views))
    lines = [*_lines(result, found, output), *ledger.lines()]
    if comparison:
        lines.append(results.verdict(comparison, start, "cm", scale=100))
    return Report(lines, ledger.warnings)


def _with_intrinsics(camera: Stream, file: Path | None) -> Stream:
    if file:
        return replace(camera, intrinsics=read_intrinsics(file))
    if camera.intrinsics is None:
        raise BadInputError(
            f"{camera.topic or camera.name} has no intrinsics; make them with `carla-sync "
            "calibrate camera`, and give that file with --intrinsics."
        )
    return camera


def _warnings(result: BoardResult, pattern: Pattern, given_size_m: Array | None) -> Iterator[str]:
    normals = np.array([pair.camera_from_board[:3, 2] for pair in result.pairs])
    if (normals @ normals.T).min() > np.cos(np.radians(_MIN_TILT_DEG)):
        yield (
            "The boards are all nearly parallel, so their planes do not determine the shift along "
            "them, and only their outlines can; add views tilted left, right, up and down."
        )
    scale, deviation = scale_between(result.pairs, result.fit)
    if abs(scale - 1) > max(_SCALE_TOLERANCE, 3 * deviation):
        yield (
            f"The LiDAR's distances suggest squares of {pattern.square_m * scale:.4f} m, not "
            f"{pattern.square_m:g}; measure the print again, and check the focal length."
        )
    if result.held_out_m.mean() > _GOOD_CENTRE_ERROR_M:
        yield (
            f"Held-out boards are {100 * result.held_out_m.mean():.1f} cm off, which is poor; "
            "check --square and the intrinsics, and hold the board like a diamond."
        )
    if given_size_m is not None and abs(result.plate_size_m / given_size_m - 1).max() > 0.08:
        width_m, height_m = result.plate_size_m
        yield (f"The LiDAR sees a plate of {width_m:.2f} x {height_m:.2f} m; check --board-size.")
    yield from results.undetermined_warnings(result.uncertainty, CAMERA_FRAME, _MORE_VIEWS)


def _against(result: BoardResult, camera_from_lidar: Array) -> Comparison:
    start = result.fit._replace(camera_from_lidar=camera_from_lidar)
    found = compare(np.array([start.centre_error_m(p) for p in result.pairs]), result.held_out_m)
    return found._replace(improved=found.improved and found.before - found.after > _LEAST_GAIN_M)


def _figures(result: BoardResult, start: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "undetermined": results.undetermined_entries(result.uncertainty),
        "held_out_centre_error_m": plain(result.held_out_m.mean()),
        "start": start,
        "plate_size_m": plain(result.plate_size_m, 3),
        "plate_offset_m": plain(result.fit.plate_offset_m, 3),
        "views": {
            pair.name: {
                "centre_error_m": plain(result.fit.centre_error_m(pair), 4),
                "held_out_centre_error_m": plain(held_out_m, 4),
                "normal_error_deg": plain(result.fit.normal_error_deg(pair), 2),
            }
            for pair, held_out_m in zip(result.pairs, result.held_out_m, strict=True)
        },
    }


def _lines(result: BoardResult, found: Extrinsics, output: Output) -> Iterator[str]:
    yield (
        f"{output.path}: {found.lidar_frame or 'the LiDAR'} to {found.camera_frame}, "
        f"{len(result.pairs)} views"
    )
    yield ""
    yield from results.transform_lines(
        found.camera_from_lidar, result.uncertainty, CAMERA_FRAME, "The LiDAR"
    )
    yield f"Held-out board centres: {100 * result.held_out_m.mean():.2f} cm apart on average"
    yield "Plate, as the LiDAR sees it: {:.3f} x {:.3f} m".format(*result.plate_size_m)
    yield ""
    width = max(len(name) for name in ("view", *(pair.name for pair in result.pairs)))
    yield f"{'view':<{width}}  centre cm  held out  normal deg"
    for pair, held_out_m in zip(result.pairs, result.held_out_m, strict=True):
        centres = f"{100 * result.fit.centre_error_m(pair):9.2f}  {100 * held_out_m:8.2f}"
        yield f"{pair.name:<{width}}  {centres}  {result.fit.normal_error_deg(pair):10.2f}"
    yield ""
    yield f"Overlays: {output.overlays}"
