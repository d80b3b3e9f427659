"""`carla-sync overlay`."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from carla_sync.cli.options import matching_from, matching_options, viewing_from, viewing_options
from carla_sync.cli.printing import progress_bar
from carla_sync.errors import CarlaSyncError


@click.command()
@click.argument("source", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--save-points", is_flag=True, help="Also write u, v, depth and index of each point.")
@click.option("--json", "as_json", is_flag=True, help="Print alignment.json.")
@viewing_options
@matching_options
def overlay(source: Path, output: Path, save_points: bool, as_json: bool, **options: Any) -> None:
    """Draw the LiDAR on each image, score the fit and name the likelier cause of a bad one.

    SOURCE is a bag or an unpacked folder. The options from --reference on are those of `unpack`,
    and apply to a bag.
    """
    from carla_sync.alignment.overlays import write_overlays
    from carla_sync.alignment.scores import has_points
    from carla_sync.dataset.projection import Projector
    from carla_sync.dataset.source import open_frames, refuse_matching_a_folder
    from carla_sync.files.output import require_new_folder
    from carla_sync.files.text import printable

    matching, viewing = matching_from(options), viewing_from(options)
    require_new_folder(output)
    refuse_matching_a_folder(source, matching)
    with progress_bar("Drawing", 1) as show, open_frames(source, matching) as frames:
        projector = Projector(frames, viewing)
        report = write_overlays(
            frames, projector, output, save_points=save_points, on_progress=show
        )
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n".join(map(printable, _lines(output, report))))
    if not any(has_points(camera["frames"]) for camera in report["cameras"].values()):
        raise CarlaSyncError(
            f"No LiDAR point lands in any image of {source}; check that the transform runs from "
            "the LiDAR to the camera's optical frame."
        )


def _lines(folder: Path, report: dict[str, Any]) -> Iterator[str]:
    cameras = report["cameras"]
    width = max(map(len, ["camera", *cameras]))
    yield f"{folder}: {report['verdict']}"
    yield ""
    yield f"{'camera':<{width}}  frames  score px   still  moving  deviation  verdict"
    for name, entry in cameras.items():
        parts = (entry, entry["still"], entry["moving"])
        figures = [
            *(part["score_px"] for part in parts),
            (entry["stability"] or {}).get("deviation_px"),
        ]
        score, still, moving, deviation = ("-" if px is None else f"{px:.2f}" for px in figures)
        yield (
            f"{name:<{width}}  {len(entry['frames']):>6}  {score:>8}  {still:>6}  {moving:>6}  "
            f"{deviation:>9}  {entry['verdict']}"
        )
    yield ""
    for name, entry in cameras.items():
        yield f"{name}: {entry['reason']}"
        if offset_s := entry.get("suggested_offset_s"):
            offset = shlex.quote(f"{entry['topic']}={offset_s:g}")
            yield f"{name}: to correct the time, give --offset {offset} with the bag."
        if (objects := entry["moving_objects"]) and objects["sightings"]:
            yield (
                f"{name}: {objects['over_limit']:,} of {objects['sightings']:,} sightings of "
                f"moving objects are off by more than {objects['limit_px']:g} px."
            )
        if reasons := ", ".join(f"{n:,} {reason}" for reason, n in entry["left_out"].items()):
            yield f"Left out of {name}: {reasons}"
    for topic, account in (report["matching"] or {}).items():
        lost = account["left_out"].get("incomplete_frame")
        yield from [f"Left out of {topic}: {lost:,} incomplete_frame"] if lost else []
    yield from report["notes"]
    yield from (f"Warning: {warning}" for warning in report["warnings"])
