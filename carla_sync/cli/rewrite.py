"""Defines the `carla-sync rewrite` command."""

from pathlib import Path

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import offsets_from
from carla_sync.cli.printing import progress_bar, warn, worded
from carla_sync.files.text import counted, printable, table


@command(
    "carla-sync rewrite drive.bag -o fixed --extrinsics front.yaml",
    "carla-sync rewrite drive.bag -o shifted --offset /front/image_raw=-0.04",
)
@click.argument("source", metavar="BAG", type=Path)
@click.option(
    "-o", "--output", required=True, type=Path, metavar="NEW", help="Write to this new folder."
)
@click.option(
    "--extrinsics",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Write the transform in this calibration file to /tf_static. It may be for a camera, IMU, "
    "LiDAR, radar or the vehicle.",
)
@click.option(
    "--intrinsics",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Write the intrinsics in this file to the camera's camera_info topic.",
)
@click.option(
    "--beams",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Correct a LiDAR's points with this file from `calibrate beams`.",
)
@click.option(
    "--offset",
    "offsets",
    multiple=True,
    metavar="TOPIC=SECONDS",
    help="Add these seconds to a topic's timestamps.",
)
def rewrite(
    source: Path,
    output: Path,
    extrinsics: tuple[Path, ...],
    intrinsics: tuple[Path, ...],
    beams: tuple[Path, ...],
    offsets: tuple[str, ...],
) -> None:
    """Copy a bag with corrected calibration and timestamps.

    BAG is any bag that `inspect` reads. The copy is a rosbag2 folder that Humble and Jazzy play,
    and everything else in it is unchanged. Each correction can be given more than once.
    """
    from carla_sync.rewrite import copying

    corrections = copying.Corrections(extrinsics, intrinsics, offsets_from(offsets), beams)
    with progress_bar("Rewriting", 1) as show:
        done = copying.rewrite(source, output, corrections, show)
    click.echo(printable(f"{output}: {counted(done.written.total(), 'message')}"))
    rows = [
        (
            topic,
            f"{count:,}",
            f"{done.changed[topic]:,}",
            f"{done.added[topic]:,}",
            f"{done.offsets_ns.get(topic, 0) / 1e9:.6f}",
        )
        for topic, count in sorted(done.written.items())
        if done.changed[topic] or done.added[topic]
    ]
    header = ("topic", "messages", "changed", "added", "offset s")
    click.echo(f"\n{table(rows, header, figures=4)}\n" if rows else "No message was changed.")
    if done.added:
        click.echo("The added messages are camera_info or /tf_static that the source lacked.")
    for verb, links in (("Set", done.links.changed), ("Added", done.links.added)):
        for parent, child in links:
            click.echo(printable(f"{verb} the link {parent} -> {child}."))
    for note in done.notes:
        click.echo(worded(note))
    warn(done.warnings)
