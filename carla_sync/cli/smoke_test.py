"""`carla-sync smoke-test`."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from carla_sync.cli.printing import progress_bar
from carla_sync.errors import CarlaSyncError
from carla_sync.process import stop_on_signals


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
    from carla_sync.files.text import printable
    from carla_sync.simulation.backends import make_simulator
    from carla_sync.smoke_test import job
    from carla_sync.smoke_test.checks import FAILED
    from carla_sync.smoke_test.rig import smoke_rig

    rig, source = smoke_rig(duration), make_simulator(simulator, host, port, stop)
    with (
        tempfile.TemporaryDirectory(prefix="carla_sync_") as scratch,
        progress_bar("Recording", rig.scenario.duration) as show,
    ):
        report = job.smoke_test(rig, source, output or Path(scratch), stop=stop, on_tick=show)
    text = "\n".join(map(printable, _lines(report)))
    click.echo(json.dumps(report, indent=2) if as_json else text)
    if failed := [check["name"] for check in report["checks"] if check["result"] == FAILED]:
        raise CarlaSyncError(f"The smoke test failed at {', '.join(failed)}; send us the report.")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield from (f"{key}: {value}" for key, value in report.items() if key != "checks")
    yield ""
    width = max(len(check["name"]) for check in report["checks"])
    for check in report["checks"]:
        yield f"{check['result']:<8}  {check['name']:<{width}}  {check['detail']}"
    yield from ("", "Please post this report as an issue on our repository, passed or not.")
