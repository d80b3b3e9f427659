"""`carla-sync rewrite`."""

from pathlib import Path

import click

from carla_sync.cli.options import offsets_from
from carla_sync.cli.printing import progress_bar, warn, worded
from carla_sync.files.text import printable, table


@click.command()
@click.argument("source", metavar="BAG", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="NEW", help="A new folder.")
@click.option(
    "--extrinsics",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="A camera's, an IMU's, a LiDAR's, a radar's or the vehicle's, for /tf_static.",
)
@click.option("--intrinsics", multiple=True, type=Path, metavar="FILE", help="For camera_info.")
@click.option(
    "--beams", multiple=True, type=Path, metavar="FILE", help="Offsets for a LiDAR's rings."
)
@click.option(
    "--offset", "offsets", multiple=True, metavar="TOPIC=SECONDS", help="Added to its stamps."
)
def rewrite(
    source: Path,
    output: Path,
    extrinsics: tuple[Path, ...],
    intrinsics: tuple[Path, ...],
    beams: tuple[Path, ...],
    offsets: tuple[str, ...],
) -> None:
    """Copy a bag with corrected calibration and stamps.

    BAG is any bag that `inspect` reads. The copy is a rosbag2 folder that Humble and Jazzy play,
    and all else in it is unchanged. Each option can be repeated.
    """
    from carla_sync.rewrite import copying

    corrections = copying.Corrections(extrinsics, intrinsics, offsets_from(offsets), beams)
    with progress_bar("Rewriting", 1) as show:
        done = copying.rewrite(source, output, corrections, show)
    click.echo(printable(f"{output}: {done.written.total():,} messages"))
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
    click.echo(f"\n{table(rows, header, figures=4)}\n" if rows else "None of them was changed.")
    for verb, links in (("Changed", done.links.changed), ("Added", done.links.added)):
        for parent, child in links:
            click.echo(printable(f"{verb} the link {parent} -> {child}."))
    for note in done.notes:
        click.echo(worded(note))
    warn(done.warnings)
