"""`carla-sync recover`."""

from pathlib import Path

import click

from carla_sync.files.text import printable


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
def recover(folder: Path) -> None:
    """Make a killed or cut-off recording playable.

    It also makes a bag from Jazzy's `ros2 bag record` playable on Humble.
    """
    from carla_sync.recording import recovery
    from carla_sync.recording.summary import summarise

    result = recovery.recover(folder)
    if result.sidecar is not None:
        click.echo(f"{summarise(folder, result.sidecar)}\n")
    end_s = max(file.end_ns for file in result.files) / 1e9
    for note in result.notes or ["Every data file was already whole."]:
        click.echo(printable(note))
    click.echo(f"The data ends at {end_s:.3f} s, and the bag plays on Humble and Jazzy.")
