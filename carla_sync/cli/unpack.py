"""Defines the `carla-sync unpack` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import (
    deskewing_from,
    matching_from,
    matching_options,
    output_folder,
    point_time_options,
)
from carla_sync.cli.printing import progress_bar, worded
from carla_sync.errors import Note, Option
from carla_sync.files.output import new_folder
from carla_sync.files.text import counted, printable, table
from carla_sync.runtime import loading_modules

if TYPE_CHECKING:
    from carla_sync.dataset.sources.bag_frames import BagFrames
    from carla_sync.dataset.sources.folder_summary import FolderSummary


@command(
    "carla-sync unpack run1 -o frames",
    "carla-sync unpack run1 -o sample --every 5 --image-format jpeg",
)
@click.argument("bag_path", metavar="BAG", type=Path)
@output_folder
@matching_options
@click.option(
    "--image-format",
    type=click.Choice(["png", "jpeg"]),
    default="png",
    show_default=True,
    help="Write colour images in this format.",
)
@click.option(
    "--cloud-format",
    type=click.Choice(["pcd", "npy"]),
    default="pcd",
    show_default=True,
    help="Write point clouds in this format.",
)
@click.option(
    "--deskew",
    is_flag=True,
    help="Correct each sweep for the vehicle's motion, to the instant of its header stamp.",
)
@point_time_options
def unpack(bag_path: Path, output: Path, **options: Any) -> None:
    """Write a bag's time-matched images and point clouds as files.

    BAG is a ROS 1 .bag, a rosbag2 folder, or a bare .mcap or .db3. You can shorten a TOPIC to any
    part of its name that no other topic has.
    """
    with loading_modules():
        from carla_sync.bags.bag import Bag
        from carla_sync.dataset import unpack as unpacking
        from carla_sync.dataset.sources.bag_frames import BagFrames
        from carla_sync.messages.cdr import typestore

        typestore()

    matching, deskewing = matching_from(options), deskewing_from(options)
    formats = unpacking.FileFormats(
        options["image_format"] == "jpeg", options["cloud_format"] == "npy"
    )
    with new_folder(output, Option("every"), Option("image_format", "jpeg")) as draft:
        with progress_bar("Reading", 1) as show:
            bag = Bag(bag_path, show, matching.window)
        with bag, progress_bar("Unpacking", 1) as show:
            frames = BagFrames(bag, matching)
            summary = unpacking.unpack(frames, draft, formats, deskewing, show)
    click.echo("\n".join(_lines(output, summary)))
    for note in [*frames.notes, *([] if matching.topics else _unused_samples(frames))]:
        click.echo(worded(note))
    for note in frames.warnings:
        click.echo(f"Warning: {worded(note)}")


def _unused_samples(frames: "BagFrames") -> Iterator[Note]:
    """Names the bag's IMU, GNSS and odometry topics that were not unpacked."""
    from carla_sync.dataset.streams import Role

    used = {stream.topic for stream in frames.streams.values()}
    for role in (Role.IMU, Role.GNSS, Role.ODOMETRY):
        for stream in frames.catalogue.of_role(role):
            if stream.topic not in used:
                sentence = f"{stream} is unpacked only if you name it."
                yield Note("not-named", sentence, (Option("optional", stream.topic),))


def _lines(folder: Path, summary: "FolderSummary") -> Iterator[str]:
    streams = summary.streams.values()
    yield printable(
        f"{folder}: {counted(summary.frames, 'frame')}, within {summary.threshold_ms:g} ms of "
        f"{summary.streams[summary.reference].topic}"
    )
    rows = (
        (s.topic, s.total, s.kept, *("" if ms is None else f"{ms:.2f}" for _, ms in s.gaps))
        for s in streams
    )
    header = ("topic", "messages", "exported", "gap ms: min", "mean", "median", "p99", "max")
    yield f"\n{table(rows, header, figures=7)}\n"
    for stream in streams:
        if reasons := ", ".join(f"{n:,} {reason}" for reason, n in stream.left_out.items()):
            yield printable(f"Left out of {stream.topic}: {reasons}")
