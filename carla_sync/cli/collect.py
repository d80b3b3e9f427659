"""`carla-sync collect`."""

from pathlib import Path

import click

from carla_sync.cli.printing import progress_bar
from carla_sync.errors import CarlaSyncError
from carla_sync.runtime import stop_on_signals


@click.command()
@click.argument("rig_source", metavar="[RIG]", default="default")
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--simulator", type=click.Choice(["carla", "builtin"]), help="[default: carla]")
@click.option("--duration", metavar="S", help="Simulated seconds, in place of the rig's.")
@click.option("--seed", metavar="N", help="In place of the rig's.")
@click.option(
    "--interface",
    type=click.Choice(["standard", "ros_bridge"]),
    help="The topics and types to record, in place of the rig's.  [default: standard]",
)
@click.option("--host", default="localhost", show_default=True, help="The CARLA server.")
@click.option("--port", default=2000, show_default=True, type=click.IntRange(1, 65535))
def collect(
    rig_source: str,
    output: Path,
    simulator: str | None,
    duration: str | None,
    seed: str | None,
    interface: str | None,
    host: str,
    port: int,
) -> None:
    """Record a rig into a rosbag2 folder.

    RIG is a rig file, a shipped rig's name, or a recording's metadata.json, which repeats that
    run on the simulator that made it.
    """
    stop = stop_on_signals()
    from carla_sync import collect as pipeline
    from carla_sync.recording.summary import summarise
    from carla_sync.rig.loading import load_rig, recorded_simulator
    from carla_sync.simulation.backends import make_simulator

    rig = load_rig(rig_source, duration=duration, seed=seed, interface=interface)
    source = make_simulator(simulator or recorded_simulator(rig_source), host, port, stop)
    with progress_bar("Recording", rig.scenario.duration) as show:
        sidecar = pipeline.collect(rig, source, output, stop=stop, on_tick=show)
    click.echo(summarise(output, sidecar))
    if sidecar.status == "failed":
        raise CarlaSyncError(str(sidecar.reason))
