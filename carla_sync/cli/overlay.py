"""Defines the `carla-sync overlay` command."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import (
    matching_from,
    matching_options,
    output_folder,
    projection_from,
    projection_options,
)
from carla_sync.cli.printing import flags, progress_bar, worded
from carla_sync.errors import CarlaSyncError, Option
from carla_sync.files.text import counted, printable, table
from carla_sync.runtime import loading_modules

if TYPE_CHECKING:
    from carla_sync.alignment.overlay_report import AlignmentReport


@command("carla-sync overlay run1 -o overlays")
@click.argument("source", type=Path)
@output_folder
@click.option(
    "--save-points",
    is_flag=True,
    help="Also write each point's pixel position (u, v), depth and index.",
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Measure how well the LiDAR points line up with the images, and say whether the "
    "calibration is right.  [default: on]",
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print alignment.json instead of the summary."
)
@projection_options
@matching_options
def overlay(
    source: Path, output: Path, save_points: bool, check: bool, as_json: bool, **options: Any
) -> None:
    """Draw LiDAR points on the images and check the calibration.

    SOURCE is a bag or an unpacked folder. If the points do not line up, the report says whether the
    extrinsics or the timestamps are the more likely cause.
    """
    with loading_modules():
        import cv2

        from carla_sync.alignment.overlay import write_overlays
        from carla_sync.alignment.pairing import for_drawing, open_pairs
        from carla_sync.dataset.cameras.projection import Projector, lidar_of
        from carla_sync.dataset.lidars.odometry import follow_lidar, supply_poses

    cv2.setNumThreads(1)  # each frame has a thread already, and OpenCV's own would only spin
    matching, projection = matching_from(options), projection_from(options)
    matching = for_drawing(matching, projection.cameras)
    with progress_bar("Drawing", 1) as show, open_pairs(source, matching) as frames:
        lidar = lidar_of(frames)
        follow = partial(follow_lidar, frames, lidar, projection.deskewing, is_whole=True)
        supply_poses(frames, lidar, follow)
        projector = Projector(frames, projection)
        report = write_overlays(
            frames, projector, output, save_points=save_points, check=check, on_progress=show
        )
    if as_json:
        click.echo(report.json_text(), nl=False)
    else:
        pictures = sum(len(camera.frames) for camera in report.cameras.values())
        drawn = f"{counted(pictures, 'picture')}, not checked"
        outcome = f"{report.verdict}\n\n{_scores(report)}" if check else drawn
        click.echo(f"{printable(str(output))}: {outcome}")
        click.echo("\n".join(map(printable, _remarks(report))))
    if not any(camera.has_points for camera in report.cameras.values()):
        raise CarlaSyncError(
            f"No LiDAR point lands in any image of {source}; check that the transform runs from "
            "the LiDAR to the camera's optical frame."
        )


def _scores(report: "AlignmentReport") -> str:
    rows = []
    for name, camera in report.cameras.items():
        deviation_px = camera.stability.deviation_px if camera.stability else None
        figures_px = camera.score_px, camera.still.score_px, camera.moving.score_px, deviation_px
        cells = ("-" if px is None else f"{px:.2f}" for px in figures_px)
        verdict = camera.verdict if camera.checked else "not checked"
        rows.append((name, verdict, len(camera.frames), *cells))
    header = "camera", "verdict", "frames", "score px", "still", "moving", "std dev"
    legend = (
        "The score is the gap between LiDAR and image edges, so lower is better.\n"
        "The still and moving columns give it separately for a standing and a moving vehicle."
    )
    return f"{table(rows, header, figures=5)}\n\n{legend}"


def _remarks(report: "AlignmentReport") -> Iterator[str]:
    for name, camera in report.cameras.items():
        if camera.checked:
            yield f"{name}: {camera.reason}"
        if offset_s := camera.suggested_offset_s:
            (flag,) = flags(Option("offsets_ns", {camera.topic: round(offset_s * 1e9)}))
            yield f"{name}: to correct the timestamps, add {flag} to commands that read the bag."
        if (objects := camera.moving_objects) and objects.over_limit:
            yield (
                f"{name}: the LiDAR points of a moving object miss it in the image by over "
                f"{objects.limit_px:g} px in {objects.over_limit:,} of {objects.sightings:,} "
                "cases. The object's own motion can cause that, even with a correct calibration."
            )
        if reasons := ", ".join(f"{n:,} {reason}" for reason, n in camera.left_out.items()):
            yield f"Left out of {name}: {reasons}"
    for topic, account in (report.matching or {}).items():
        if lost := account.left_out.get("incomplete_frame"):
            yield f"Left out of {topic}: {lost:,} incomplete_frame"
    yield from map(worded, report.notes)
    yield from (f"Warning: {worded(warning)}" for warning in report.warnings)
