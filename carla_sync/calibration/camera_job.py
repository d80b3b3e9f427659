"""`calibrate camera`, from a source to its files and its report."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.calibration import results
from carla_sync.calibration.camera import PARAMETERS, CameraResult, calibrate_camera, view_error_px
from carla_sync.calibration.held_out import Comparison, compare
from carla_sync.calibration.pattern import Pattern, as_grey
from carla_sync.calibration.results import Output, Overlay, Report, plain
from carla_sync.calibration.sources import open_camera
from carla_sync.calibration.views import Ledger, choose_views
from carla_sync.dataset.frames import Stream
from carla_sync.dataset.intrinsics import Intrinsics
from carla_sync.dataset.projection import lens_of
from carla_sync.errors import BadInputError
from carla_sync.files.config import yaml_text

_RECORDED = "the recorded intrinsics"


def run(
    source: Path,
    output: Output,
    pattern: Pattern,
    *,
    camera: str | None,
    model: str | None,
    show: Callable[[float], None],
) -> Report:
    ledger = Ledger()
    with open_camera(source, camera) as (frames, stream, warnings):
        ledger.warnings += warnings
        views = choose_views(frames, stream.name, pattern, ledger, show, must_be_still=False)
        result = calibrate_camera(views, pattern, model, ledger)
        comparison = _against_recorded(result, stream, pattern)
        figures = _figures(result, comparison, ledger)
        lens = result.fit.lens
        projection = np.column_stack([lens.k, np.zeros(3)])
        info = Intrinsics(
            lens.width, lens.height, lens.k, lens.model, lens.d, np.eye(3), projection
        )
        text = info.as_yaml(stream.name) + yaml_text(figures)
        output.write(text, _overlays(result, stream.name, pattern))
    lines = [*_lines(result, output), *ledger.lines()]
    if comparison:
        lines.append(results.verdict(comparison, _RECORDED, "px"))
    return Report(lines, ledger.warnings)


def _against_recorded(result: CameraResult, stream: Stream, pattern: Pattern) -> Comparison | None:
    try:
        lens = lens_of(stream)[0]
    except BadInputError:  # absent or unusable intrinsics are a reason to be calibrating
        return None
    before_px = np.array([view_error_px(lens, pattern, view) for view in result.views])
    both = np.isfinite(before_px + result.held_out_px)
    return compare(before_px[both], result.held_out_px[both]) if both.any() else None


def _figures(result: CameraResult, comparison: Comparison | None, ledger: Ledger) -> dict[str, Any]:
    errors = zip(result.views, result.fit.rms_px, result.held_out_px, strict=True)
    return {
        "standard_deviations": dict(zip(PARAMETERS, plain(result.deviations[:4]), strict=True))
        | {"distortion_coefficients": plain(result.deviations[4:])},
        "undetermined": list(result.undetermined),
        "rms_px": plain(result.rms_px),
        "held_out_rms_px": plain(result.held_out_rms_px),
        "coverage": plain(result.coverage, 3),
        "start": comparison and results.comparison_entries(comparison, _RECORDED),
        "views": {
            view.name: {"rms_px": plain(fitted, 3), "held_out_rms_px": plain(held_out, 3)}
            for view, fitted, held_out in errors
        },
        **ledger.entries(),
    }


def _lines(result: CameraResult, output: Output) -> Iterator[str]:
    lens = result.fit.lens
    yield f"{output.path}: {lens.model}, {lens.width}x{lens.height}, {len(result.views)} views"
    yield ""
    for name, value, spread in zip(
        PARAMETERS, result.fit.parameters, result.deviations, strict=False
    ):
        is_known = name not in result.undetermined
        yield f"{name} {value:.2f} {f'+/- {spread:.2f} px' if is_known else '(undetermined)'}"
    yield f"RMS error: {result.rms_px:.3f} px; on held-out views, {result.held_out_rms_px:.3f} px"
    yield ""
    width = max(len(name) for name in ("view", *(view.name for view in result.views)))
    yield f"{'view':<{width}}  RMS px  held out"
    for view, fitted, held in zip(result.views, result.fit.rms_px, result.held_out_px, strict=True):
        yield f"{view.name:<{width}}  {fitted:6.3f}  {held:8.3f}"
    yield ""
    yield f"Overlays: {output.overlays}"


def _overlays(result: CameraResult, camera: str, pattern: Pattern) -> Iterator[Overlay]:
    """The corners as found, and the same picture undistorted, where their rows are straight."""
    lens = result.fit.lens
    rows, columns = np.indices((lens.height, lens.width), np.float32)
    rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(lens.k).T
    sources_px = lens.project(rays).astype(np.float32)
    sources_px[np.hypot(rays[..., 0], rays[..., 1]) > lens.max_slope] = -1
    for view in result.views:
        before = cv2.cvtColor(as_grey(view.frame.captures[camera].load()), cv2.COLOR_GRAY2BGR)
        corners_px = view.corners_px.astype(np.float32)[:, None]
        cv2.drawChessboardCorners(before, (pattern.columns, pattern.rows), corners_px, True)
        after = cv2.remap(before, sources_px[..., 0], sources_px[..., 1], cv2.INTER_LINEAR)
        yield Overlay(view.name, before, after)
