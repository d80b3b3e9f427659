"""Defines the `carla-sync campaign` command."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from carla_sync.cli.help import command
from carla_sync.cli.printing import progress_bar, warn
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.text import counted, printable, table
from carla_sync.runtime import install_command, stop_on_signals

if TYPE_CHECKING:
    from carla_sync.campaign.plan import Plan
    from carla_sync.recording.manifest import Manifest, RunEntry

_MAX_ROWS = 100


@command("carla-sync campaign campaign.yaml --dry-run", "carla-sync campaign campaign.yaml -o runs")
@click.argument("file", type=Path)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="DIR",
    help="Write to this folder, or resume the campaign that is in it.",
)
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Use the Dask scheduler at this address.  [default: start a local one]",
)
@click.option(
    "--python",
    metavar="PROGRAM",
    help="Record with this Python interpreter, which must have the CARLA client installed.  "
    "[default: the one that runs the Dask worker]",
)
@click.option(
    "--dry-run", is_flag=True, help="Check the file and list its runs, without recording."
)
@click.option("--json", "as_json", is_flag=True, help="Print campaign.json instead of the summary.")
def campaign(
    file: Path,
    output: Path | None,
    scheduler: str | None,
    python: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Record many scenarios on one or more CARLA servers.

    FILE is a campaign file, which lists the scenarios and the servers. Repeat the command to
    resume: finished runs are kept as they are.
    """
    from carla_sync.campaign.plan import Plan

    plan = Plan(file)
    warn(plan.warnings)
    if dry_run:
        runs = [{"name": run.name, "values": run.values} for run in plan.runs]
        click.echo(json.dumps({"runs": runs}, indent=2) if as_json else _listing(file, plan))
        if not find_spec("distributed"):
            raise _needs_dask("it is not installed")
        return
    if output is None:
        raise BadInputError("A campaign needs an output folder; give -o DIR, or --dry-run.")
    if python and not scheduler and not shutil.which(python):
        raise BadInputError(
            f"--python {python} is not a program; give the path of a Python interpreter."
        )
    try:
        from carla_sync.campaign.runner import run_campaign
    except ImportError as error:
        raise _needs_dask(str(error)) from None

    stop, total = stop_on_signals(), len(plan.runs)
    with progress_bar("Recording", total) as show:

        def report(finished: int, news: str) -> None:
            show(finished)
            with suppress(OSError):  # a closed terminal or pipe must not strand the runs
                print(f"[{finished}/{total}] {printable(news)}", file=sys.stderr, flush=True)

        manifest = run_campaign(
            plan, output, scheduler=scheduler, python=python, stop=stop, on_news=report
        )
    click.echo(manifest.json_text() if as_json else _summary(output, manifest), nl=not as_json)
    if left := sum(run.status != "complete" for run in manifest.runs):
        raise CarlaSyncError(
            f"{left:,} of {total:,} runs in {output} are unfinished; repeat the command to resume."
        )


def _needs_dask(cause: str) -> CarlaSyncError:
    return CarlaSyncError(
        f"Campaigns need dask ({cause}), which is our extra `campaign`; run "
        f"{install_command('campaign')}."
    )


def _listing(file: Path, plan: "Plan") -> str:
    rows = [
        (run.name, " ".join(f"{key}={value}" for key, value in run.values.items()))
        for run in plan.runs
    ]
    title = f"{file} is valid, and has {counted(len(rows), 'run')}."
    return f"{printable(title)} Nothing was recorded.\n\n{table(rows, ('run', 'values'))}"


def _summary(folder: Path, manifest: "Manifest") -> str:
    from carla_sync.recording.manifest import FILE_NAME

    runs = manifest.runs
    complete = sum(run.status == "complete" for run in runs)
    classes = sorted({name for run in runs if run.figures for name in run.figures.classes})
    shown = runs if len(runs) <= _MAX_ROWS else [run for run in runs if run.failures][:_MAX_ROWS]
    header = ["run", "status", "frames", "incomplete", "max gap ms", "failures", *classes]
    rows = [[run.name, run.status, *_totals([run], classes)] for run in shown]
    rows.append(["total", "", *_totals(runs, classes)])
    notes = ["Each class's column counts the distinct objects in the run."] if classes else []
    notes += [f"{run.name}: {run.failures[-1].reason}" for run in shown if run.status == "failed"]
    notes += [f"{server} was set aside: {why}" for server, why in manifest.set_aside.items()]
    if len(shown) < len(runs):
        notes.append(f"{len(runs) - len(shown):,} more runs are in {folder / FILE_NAME}.")
    parts = [
        printable(f"{folder}: {complete:,} of {len(runs):,} runs complete"),
        table(rows, header, figures=len(header) - 2),
        "\n".join(map(printable, notes)),
    ]
    return "\n\n".join(filter(None, parts))


def _totals(runs: Sequence["RunEntry"], classes: Sequence[str]) -> list[str]:
    finished = [run.figures for run in runs if run.figures]
    objects: Counter[str] = Counter()
    for figures in finished:
        objects.update(figures.classes)
    return [
        f"{sum(figures.frames for figures in finished):,}",
        f"{sum(figures.incomplete_frames for figures in finished):,}",
        f"{max((figures.max_gap_ms for figures in finished), default=0):.1f}",
        f"{sum(len(run.failures) for run in runs):,}",
        *(f"{objects[name]:,}" for name in classes),
    ]
