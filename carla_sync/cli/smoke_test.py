"""`carla-sync smoke-test`."""

import tempfile
from pathlib import Path

import click

from carla_sync.cli.printing import progress_bar
from carla_sync.errors import CarlaSyncError
from carla_sync.files.text import printable, table
from carla_sync.runtime import stop_on_signals


@click.command("smoke-test")
@click.option("--host", default="localhost", show_default=True, help="The CARLA server.")
@click.option("--port", default=2000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--simulator", type=click.Choice(["carla", "builtin"]), default="carla")
@click.option("--duration", metavar="S", help="Simulated seconds.  [default: 20]")
@click.option("-o", "--output", type=Path, metavar="DIR", help="Keep the recording here.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def smoke_test(
    host: str, port: int, simulator: str, duration: str | None, output: Path | None, as_json: bool
) -> None:
    """Check counts, axes and LiDAR against depth on a CARLA server.

    Like any run, it reloads the server's map, which removes other clients' actors.
    """
    stop = stop_on_signals()
    from carla_sync.simulation.backends import make_simulator
    from carla_sync.smoke_test.report import run_smoke_test, smoke_rig

    rig, source = smoke_rig(duration), make_simulator(simulator, host, port, stop)
    with (
        tempfile.TemporaryDirectory(prefix="carla_sync_") as scratch,
        progress_bar("Recording", rig.scenario.duration) as show,
    ):
        report = run_smoke_test(rig, source, output or Path(scratch), stop=stop, on_tick=show)
    if as_json:
        click.echo(report.json_text(), nl=False)
    else:
        for key, value in report.document().items():
            if key != "checks":
                click.echo(printable(f"{key}: {value}"))
        click.echo(f"\n{table((c.result, c.name, c.detail) for c in report.checks)}\n")
        click.echo("Please post this report as an issue on our repository, passed or not.")
    if report.failed:
        raise CarlaSyncError(
            f"The smoke test failed at {', '.join(report.failed)}; send us the report."
        )
