"""Defines the `carla-sync collect` command."""

from pathlib import Path

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import output_folder, server_options
from carla_sync.cli.printing import progress_bar
from carla_sync.errors import CarlaSyncError
from carla_sync.runtime import stop_on_signals


@command(
    "carla-sync collect --simulator builtin --duration 5 -o run1",
    "carla-sync collect nuscenes --host localhost --port 2000 -o run2",
)
@click.argument("rig_source", metavar="[RIG]", default="default")
@output_folder
@click.option(
    "--simulator",
    type=click.Choice(["carla", "builtin"]),
    help="Use a CARLA server, or the built-in simulator, which needs none.  [default: carla]",
)
@click.option(
    "--duration", metavar="S", help="Record this many simulated seconds.  [default: the rig's]"
)
@click.option("--seed", metavar="N", help="Use this random seed.  [default: the rig's]")
@click.option(
    "--interface",
    type=click.Choice(["standard", "ros_bridge"]),
    help="Record the standard topics and types, or those of CARLA's ros-bridge.  [default: "
    "the rig's, or else standard]",
)
@server_options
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
    """Record a simulated drive as a rosbag2 folder.

    RIG is a rig file or the name of a shipped rig, and is `default` if left out. Give a recording's
    metadata.json instead to repeat that run on the simulator that made it.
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
