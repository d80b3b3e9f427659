"""`carla-sync unpack`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from carla_sync.cli.options import (
    deskewing_from,
    matching_from,
    matching_options,
    point_time_options,
)
from carla_sync.cli.printing import progress_bar


@click.command()
@click.argument("bag_path", metavar="BAG", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@matching_options
@click.option(
    "--image-format", type=click.Choice(["png", "jpeg"]), default="png", show_default=True
)
@click.option("--cloud-format", type=click.Choice(["pcd", "npy"]), default="pcd", show_default=True)
@click.option(
    "--deskew", is_flag=True, help="Move each cloud's points to the instant of its stamp."
)
@point_time_options
def unpack(bag_path: Path, output: Path, **options: Any) -> None:
    """Write a bag's time-matched images and clouds as files.

    BAG is a ROS 1 .bag, a rosbag2 folder, or a bare .mcap or .db3. Options that take a TOPIC can
    be repeated, except --reference.
    """
    from carla_sync.bags.bag import Bag
    from carla_sync.dataset import unpack as unpacking
    from carla_sync.dataset.bag_frames import BagFrames
    from carla_sync.dataset.unpack import Deskewer
    from carla_sync.files.output import require_new_folder
    from carla_sync.files.text import printable

    matching, deskewing = matching_from(options), deskewing_from(options)
    formats = unpacking.Formats(options["image_format"] == "jpeg", options["cloud_format"] == "npy")
    require_new_folder(output)
    with progress_bar("Reading", 1) as show:
        bag = Bag(bag_path, show)
    with bag, progress_bar("Unpacking", 1) as show:
        frames = BagFrames(bag, matching)
        deskewer = Deskewer(frames, deskewing) if deskewing.enabled else None
        summary = unpacking.unpack(frames, output, formats, show, deskewer)
    click.echo("\n".join(map(printable, _lines(output, summary))))


def _lines(folder: Path, summary: dict[str, Any]) -> Iterator[str]:
    streams = summary["streams"]
    yield (
        f"{folder}: {summary['frames']:,} frames, within {summary['threshold_ms']:g} ms of "
        f"{streams[summary['reference']]['topic']}"
    )
    yield ""
    width = max(len(stream["topic"]) for stream in streams.values())
    yield f"{'topic':<{width}}  messages  exported  gap ms: min    mean  median     p99     max"
    for stream in streams.values():
        gaps = "".join("" if gap is None else f"{gap:8.2f}" for gap in stream["gaps"].values())
        counts = f"{stream['messages']:>8}  {stream['exported']:>8}"
        yield f"{stream['topic']:<{width}}  {counts}     {gaps}".rstrip()
    yield ""
    for stream in streams.values():
        if reasons := ", ".join(f"{n:,} {reason}" for reason, n in stream["left_out"].items()):
            yield f"Left out of {stream['topic']}: {reasons}"
    yield from summary["notes"]
    yield from (f"Warning: {warning}" for warning in summary["warnings"])
    yield "A small gap between stamps does not prove that two sensors captured together."
