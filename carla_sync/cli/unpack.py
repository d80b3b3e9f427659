"""`carla-sync unpack`."""

from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import click

from carla_sync.cli.progress import progress_bar
from carla_sync.errors import BadInputError

# Stamps plus an offset must stay within 64 bits.
_MAX_NS = 4_500_000_000 * 10**9


@click.command()
@click.argument("bag_path", metavar="BAG", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--reference", metavar="TOPIC", help="Sets the frames.  [default: the LiDAR]")
@click.option(
    "--topic",
    "topics",
    multiple=True,
    metavar="TOPIC",
    help="Image, cloud, IMU, GNSS or odometry.  [default: every image and cloud]",
)
@click.option("--optional", multiple=True, metavar="TOPIC", help="A frame may lack this topic.")
@click.option("--threshold-ms", metavar="N", help="The largest gap that matches.  [default: 50]")
@click.option(
    "--offset",
    "offsets",
    multiple=True,
    metavar="TOPIC=SECONDS",
    help="Added to the topic's stamps for matching. 0 turns its clock check off.",
)
@click.option(
    "--receive-time", multiple=True, metavar="TOPIC", help="Use receive time, not its stamps."
)
@click.option(
    "--sweep-instant",
    type=click.Choice(["start", "middle", "end"]),
    help="Match clouds on this instant, from their point times.  [default: the stamp]",
)
@click.option("--start", metavar="S", default="0", help="Seconds from the reference's start.")
@click.option("--end", metavar="S", help="Seconds from the reference's start, not included.")
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Each N-th frame.")
@click.option(
    "--image-format", type=click.Choice(["png", "jpeg"]), default="png", show_default=True
)
@click.option("--cloud-format", type=click.Choice(["pcd", "npy"]), default="pcd", show_default=True)
@click.option(
    "--encoding",
    "encodings",
    multiple=True,
    metavar="TOPIC=NAME",
    help="In place of the encoding that the images declare.",
)
def unpack(bag_path: Path, output: Path, **options: Any) -> None:
    """Write a bag's time-matched images and clouds as files.

    BAG is a ROS 1 .bag, a rosbag2 folder, or a bare .mcap or .db3. Options that take a TOPIC can
    be repeated, except --reference.
    """
    from carla_sync.bags.files import require_new_folder
    from carla_sync.bags.reading.bag import Bag
    from carla_sync.datasets import unpacking
    from carla_sync.datasets.bag_frames import BagFrames
    from carla_sync.datasets.selection import Matching
    from carla_sync.datasets.text import printable

    threshold, end = options["threshold_ms"], options["end"]
    matching = Matching(
        reference=options["reference"],
        topics=options["topics"],
        optional=options["optional"],
        threshold_ns=None if threshold is None else _as_ns("--threshold-ms", threshold, 10**6),
        offsets_ns={
            topic: _as_ns("--offset", seconds, 10**9, signed=True)
            for topic, seconds in _by_topic("--offset", options["offsets"]).items()
        },
        receive_time=options["receive_time"],
        encodings=_by_topic("--encoding", options["encodings"]),
        sweep_instant=options["sweep_instant"],
        start_ns=_as_ns("--start", options["start"], 10**9),
        end_ns=None if end is None else _as_ns("--end", end, 10**9),
        every=options["every"],
    )
    if matching.end_ns is not None and matching.end_ns <= matching.start_ns:
        raise BadInputError("The time window is empty; make --end larger than --start.")
    formats = unpacking.Formats(options["image_format"] == "jpeg", options["cloud_format"] == "npy")
    require_new_folder(output)
    with progress_bar("Reading", 1) as show:
        bag = Bag(bag_path, show)
    with bag, progress_bar("Unpacking", 1) as show:
        summary = unpacking.unpack(BagFrames(bag, matching), output, formats, show)
    click.echo("\n".join(map(printable, _lines(output, summary))))


def _by_topic(option: str, entries: Sequence[str]) -> dict[str, str]:
    found = {}
    for entry in entries:
        topic, _, value = entry.rpartition("=")
        if not topic or not value or topic in found:
            raise BadInputError(f"{option} takes TOPIC=VALUE, once for a topic; got {entry!r}.")
        found[topic] = value
    return found


def _as_ns(option: str, text: str, unit_ns: int, *, signed: bool = False) -> int:
    """By decimal arithmetic, since a float cannot hold a boot clock's offset to the nanosecond."""
    try:
        if (-_MAX_NS if signed else 0) <= (value_ns := Decimal(text) * unit_ns) <= _MAX_NS:
            return round(value_ns)
    except (InvalidOperation, ArithmeticError):
        pass
    raise BadInputError(f"{option} takes a number{'' if signed else ', 0 or more'}; got {text!r}.")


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
