"""`carla-sync campaign`."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import click

from carla_sync.cli.printing import progress_bar
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.process import stop_on_signals


@click.command()
@click.argument("file", type=Path)
@click.option("-o", "--output", type=Path, metavar="DIR", help="A new folder, or one to resume.")
@click.option("--scheduler", metavar="ADDRESS", help="A dask scheduler.  [default: a local one]")
@click.option("--python", metavar="PROGRAM", help="Has the CARLA client.  [default: the worker's]")
@click.option("--dry-run", is_flag=True, help="Check the file and list its runs.")
@click.option("--json", "as_json", is_flag=True, help="Print campaign.json.")
def campaign(
    file: Path,
    output: Path | None,
    scheduler: str | None,
    python: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Record a matrix of scenarios over many servers.

    Repeat the command to resume: finished runs are kept as they are.
    """
    from carla_sync.campaign.plan import Plan
    from carla_sync.campaign.table import summarise
    from carla_sync.files.text import printable

    plan = Plan(file)
    if dry_run:
        runs = [{"name": run.name, "values": run.values} for run in plan.runs]
        names = "\n".join(run.name for run in plan.runs)
        click.echo(json.dumps({"runs": runs}, indent=2) if as_json else names)
        return
    if output is None:
        raise BadInputError("A campaign needs a folder; give -o DIR, or --dry-run.")
    if python and not scheduler and not shutil.which(python):
        raise BadInputError(f"--python {python} is not a program; give the path of a Python.")
    try:
        from carla_sync.campaign.running import run_campaign
    except ImportError as error:
        raise CarlaSyncError(
            f"Campaigns need dask ({error}); install our extra `campaign`, or `pip install "
            "distributed`."
        ) from None

    stop, total = stop_on_signals(), len(plan.runs)
    with progress_bar("Recording", total) as show:

        def report(finished: int, news: str) -> None:
            show(finished)
            with suppress(OSError):  # a closed terminal or pipe must not strand the runs
                print(f"[{finished}/{total}] {printable(news)}", file=sys.stderr, flush=True)

        listing = run_campaign(
            plan, output, scheduler=scheduler, python=python, stop=stop, report=report
        )
    table = "\n".join(map(printable, summarise(output, listing)))
    click.echo(json.dumps(listing, indent=2) if as_json else table)
    if left := sum(run["status"] != "complete" for run in listing["runs"]):
        raise CarlaSyncError(
            f"{left:,} of {total:,} runs in {output} are unfinished; repeat the command to resume."
        )
