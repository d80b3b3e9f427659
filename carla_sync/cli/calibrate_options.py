"""Defines the options that the `carla-sync calibrate` commands share, and runs a calibration."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from carla_sync.cli.options import (
    matching_from,
)
from carla_sync.cli.printing import progress_bar, warn
from carla_sync.files.text import printable

if TYPE_CHECKING:
    from carla_sync.calibration.results import Calibration

_Result = TypeVar("_Result", bound="Calibration")
_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def source_and_output(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the parameters that every calibration takes: `source`, `output` and `as_json`."""
    for add in (
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
        click.option(
            "-o",
            "--output",
            required=True,
            type=Path,
            metavar="FILE",
            help="Write the result to this new file.",
        ),
        click.argument("source", type=Path),
    ):
        command = add(command)
    return command


def sensor_option(name: str) -> _Decorator:
    sensor = {"lidar": "LiDAR", "imu": "IMU"}.get(name, name)
    return click.option(
        f"--{name}",
        metavar="NAME",
        help=f"Use this {sensor}, given by its id or topic.  [default: the only one]",
    )


def initial_option(means: str) -> _Decorator:
    return click.option("--initial", type=Path, metavar="FILE", help=f"{means}  [default: from tf]")


def run_calibration(
    activity: str,
    job: Callable[..., _Result],
    lines: Callable[[_Result], Iterable[str]],
    options: dict[str, Any],
    *settings: str,
) -> _Result:
    """Runs a calibration, writes its file and prints its summary. `settings` lists the keys of
    `options` to pass to `job` as keyword arguments."""
    from carla_sync.calibration.results import (
        overlays_folder,
        require_new_output,
        write_calibration,
    )

    output, matching = options["output"], matching_from(options)
    require_new_output(output)
    with progress_bar(activity, 1) as show:
        chosen = {name: options[name] for name in settings}
        result = job(options["source"], matching=matching, on_progress=show, **chosen)
    write_calibration(output, result)
    if options["as_json"]:
        click.echo(result.json_text(), nl=False)
    else:
        title, *body = lines(result)
        pictures = f"Pictures from before and after are in {overlays_folder(output)}."
        summary = f"{output}: {title}", "", *body, pictures
        click.echo("\n".join(map(printable, summary)))
    warn(result.warnings)
    return result


def number_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
