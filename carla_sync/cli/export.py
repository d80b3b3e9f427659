"""`carla-sync export`."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from carla_sync.cli.options import matching_from, matching_options, viewing_from, viewing_options
from carla_sync.cli.printing import progress_bar
from carla_sync.errors import BadInputError

if TYPE_CHECKING:
    from carla_sync.export.job import Exporter

_GRID_OPTIONS = ("range_m", "pixels_per_m", "split_m", "max_points")
_CAMERA_OPTIONS = ("cameras", "extrinsics", "rectified", "val_share")


@click.command()
@click.argument("bags", metavar="BAG...", nargs=-1, required=True, type=Path)
@click.option("--format", "layout", required=True, type=click.Choice(["nuscenes", "kitti", "bev"]))
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--json", "as_json", is_flag=True, help="Print export.json.")
@click.option(
    "--val-share",
    default=0.2,
    show_default=True,
    help="The last scenes or frames that are held out for validation.",
)
@click.option("--bev-range", "range_m", default=32.0, show_default=True, help="Metres each way.")
@click.option("--bev-pixels-per-metre", "pixels_per_m", default=4.0, show_default=True)
@click.option("--bev-split", "split_m", default=0.2, show_default=True, help="A height in metres.")
@click.option("--bev-max-points", "max_points", default=5, show_default=True, help="Fill a cell.")
@viewing_options
@matching_options
def export(
    bags: tuple[Path, ...], layout: str, output: Path, as_json: bool, **options: Any
) -> None:
    """Write bags as a nuScenes, KITTI or bird's-eye dataset.

    Each BAG is one scene, and a campaign's folder stands for its runs. The options from
    --reference on are those of `unpack`.
    """
    from carla_sync.export import job
    from carla_sync.export.split import scenes_of
    from carla_sync.files.output import require_new_folder
    from carla_sync.files.text import printable

    _refuse_foreign_options(layout)
    if not 0 <= options["val_share"] < 1:
        raise BadInputError(f"--val-share is from 0 to below 1; got {options['val_share']:g}.")
    scenes, options["val_share"] = scenes_of(bags, options["val_share"])
    make_exporter = _exporter(layout, options)
    require_new_folder(output)
    with progress_bar("Exporting", 1) as show:
        report = job.export(scenes, output, matching_from(options), make_exporter, show)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n".join(map(printable, _lines(output, report))))


def _refuse_foreign_options(layout: str) -> None:
    context = click.get_current_context()
    foreign = _CAMERA_OPTIONS if layout == "bev" else _GRID_OPTIONS
    for option in (option for option in context.command.params if option.name in foreign):
        if context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise BadInputError(f"{option.opts[0]} means nothing to {layout}; leave it out.")


def _exporter(layout: str, options: dict[str, Any]) -> Callable[[Path], "Exporter"]:
    from carla_sync.export.bev import BevExporter, Grid
    from carla_sync.export.kitti import KittiExporter
    from carla_sync.export.nuscenes.exporter import NuscenesExporter

    viewing, share = viewing_from(options), options["val_share"]
    if layout == "bev":
        grid = Grid(*(options[name] for name in _GRID_OPTIONS))
        return partial(BevExporter, grid=grid, deskewing=viewing.deskewing)
    if layout == "kitti":
        return partial(KittiExporter, viewing=viewing, validation_share=share)
    matching = matching_from(options)
    return partial(NuscenesExporter, viewing=viewing, matching=matching, validation_share=share)


def _lines(folder: Path, report: dict[str, Any]) -> Iterator[str]:
    total = sum(bag["samples"] for bag in report["bags"])
    version = f" {report['version']}" if "version" in report else ""
    yield f"{folder}: {total:,} samples as {report['format']}{version}"
    for bag in report["bags"]:
        accounts = bag["topics"] | ({"boxes": bag["boxes"]} if any(bag["boxes"].values()) else {})
        width = max(map(len, [bag["bag"], *accounts]))
        yield from ("", f"{bag['bag']:<{width}}  exported  left out")
        for name, account in accounts.items():
            reasons = ", ".join(f"{n:,} {reason}" for reason, n in account["left_out"].items())
            yield f"{name:<{width}}  {account['exported']:>8,}  {reasons}".rstrip()
        yield from ("", *bag["notes"], *(f"Warning: {warning}" for warning in bag["warnings"]))
