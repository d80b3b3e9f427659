"""Defines the `carla-sync recover` command."""

from pathlib import Path

import click

from carla_sync.cli.help import command
from carla_sync.files.text import printable


@command("carla-sync recover run1")
@click.argument("folder", metavar="DIR", type=Path)
def recover(folder: Path) -> None:
    """Repair a recording that was killed or cut off.

    DIR is a rosbag2 folder, which is repaired in place. This also makes a bag from Jazzy's `ros2
    bag record` playable on Humble.
    """
    from carla_sync.recording import recovery
    from carla_sync.recording.summary import summarise

    result = recovery.recover(folder)
    if result.sidecar is not None:
        click.echo(f"{summarise(folder, result.sidecar)}\n")
    end_s = max(file.end_ns for file in result.files) / 1e9
    for note in result.notes or ["No .mcap or .db3 file needed repair."]:
        click.echo(printable(note))
    click.echo(f"The data ends at {end_s:.3f} s, and the bag plays on Humble and Jazzy.")
