"""Defines the `carla-sync smoke-test` command."""

import tempfile
from pathlib import Path

import click

from carla_sync.cli.help import Command
from carla_sync.cli.options import server_options
from carla_sync.cli.printing import progress_bar
from carla_sync.errors import CarlaSyncError, Option
from carla_sync.files.text import printable, table
from carla_sync.runtime import stop_on_signals


@click.command(
    "smoke-test", cls=Command, examples=["carla-sync smoke-test --host localhost --port 2000"]
)
@server_options
@click.option(
    "--simulator",
    type=click.Choice(["carla", "builtin"]),
    default="carla",
    help="Test a CARLA server, or the built-in simulator.  [default: carla]",
)
@click.option("--duration", metavar="S", help="Record this many simulated seconds.  [default: 20]")
@click.option(
    "--take-over", is_flag=True, help="Remove the actors that other clients left on the server."
)
@click.option("--keep-map", is_flag=True, help="Do not change or reload the server's map.")
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="DIR",
    help="Keep the recording in this new folder.  [default: delete it]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def smoke_test(
    *,
    host: str,
    port: int,
    simulator: str,
    duration: str | None,
    take_over: bool,
    keep_map: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Check that carla_sync works with your CARLA server.

    It records a short drive, and checks the message counts, axes, depth, labels, boxes and walkers.
    Unless you give --keep-map, it loads another of the server's maps and leaves that loaded.
    """
    stop = stop_on_signals()
    from carla_sync.simulation.backends import make_simulator
    from carla_sync.simulation.carla.ownership import ServerInUseError
    from carla_sync.simulation.carla.simulator import CarlaSimulator
    from carla_sync.smoke_test.report import on_another_map, run_smoke_test, smoke_rig

    rig = smoke_rig(duration, take_over=take_over, reload=not keep_map)
    source = make_simulator(simulator, host, port, stop)
    if isinstance(source, CarlaSimulator) and not keep_map:
        rig = on_another_map(rig, source.other_maps())
    with (
        tempfile.TemporaryDirectory(prefix="carla_sync_") as scratch,
        progress_bar("Recording", rig.scenario.duration) as show,
    ):
        try:
            report = run_smoke_test(rig, source, output or Path(scratch), stop=stop, on_tick=show)
        except ServerInUseError as error:
            raise CarlaSyncError(error.sentence, Option("take_over")) from None
    if as_json:
        click.echo(report.json_text(), nl=False)
    else:
        for key, value in report.document().items():
            if key != "checks":
                click.echo(printable(f"{key}: {value}"))
        click.echo(f"\n{table((c.result, c.name, c.detail) for c in report.checks)}\n")
        click.echo(
            "Please post this report as an issue on carla_sync's repository, whether it passed or "
            "not."
        )
    if report.failed:
        raise CarlaSyncError(
            f"The smoke test failed at {', '.join(report.failed)}; send us the report."
        )
