"""`carla-sync calibrate`."""

import click


@click.group()
def calibrate() -> None:
    """Find a camera's intrinsics, or the transform between two sensors."""
