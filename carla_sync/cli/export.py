"""`carla-sync export`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from carla_sync.cli.options import (
    matching_from,
    matching_options,
    projection_from,
    projection_options,
)
from carla_sync.cli.printing import progress_bar, worded
from carla_sync.errors import BadInputError
from carla_sync.files.text import printable, table

if TYPE_CHECKING:
    from carla_sync.export.exporter import Exporter, ExportSummary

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
@projection_options
@matching_options
def export(
    bags: tuple[Path, ...], layout: str, output: Path, as_json: bool, **options: Any
) -> None:
    """Write bags as a nuScenes, KITTI or bird's-eye dataset.

    Each BAG is one scene, and a campaign's folder stands for its runs. The options from
    --reference on are those of `unpack`.
    """
    from carla_sync.export import exporter
    from carla_sync.export.split import scenes_of

    _refuse_foreign_options(layout)
    if not 0 <= options["val_share"] < 1:
        raise BadInputError(f"--val-share is from 0 to below 1; got {options['val_share']:g}.")
    scenes, options["val_share"] = scenes_of(bags, options["val_share"])
    make_exporter = _exporter(layout, options)
    with progress_bar("Exporting", 1) as show:
        matching = matching_from(options)
        summary = exporter.export(scenes, output, matching, make_exporter, show, worded)
    click.echo(summary.json_text().rstrip() if as_json else "\n".join(_lines(output, summary)))


def _refuse_foreign_options(layout: str) -> None:
    context = click.get_current_context()
    foreign = _CAMERA_OPTIONS if layout == "bev" else _GRID_OPTIONS
    for option in (option for option in context.command.params if option.name in foreign):
        if context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise BadInputError(f"{option.opts[0]} means nothing to {layout}; leave it out.")


def _exporter(layout: str, options: dict[str, Any]) -> Callable[[Path], "Exporter"]:
    from carla_sync.export.bev import BevExporter, BevGrid
    from carla_sync.export.kitti import KittiExporter
    from carla_sync.export.nuscenes.scenes import NuscenesExporter

    projection, share = projection_from(options), options["val_share"]
    if layout == "bev":
        grid = BevGrid(*(options[name] for name in _GRID_OPTIONS))
        return partial(BevExporter, grid=grid, deskewing=projection.deskewing)
    if layout == "kitti":
        return partial(KittiExporter, projection=projection, validation_share=share)
    matching = matching_from(options)
    return partial(
        NuscenesExporter, projection=projection, matching=matching, validation_share=share
    )


def _lines(folder: Path, summary: "ExportSummary") -> Iterator[str]:
    total = sum(bag.samples for bag in summary.bags)
    layout = f"{summary.format} {summary.version or ''}".rstrip()
    yield printable(f"{folder}: {total:,} samples as {layout}")
    for bag in summary.bags:
        accounts = bag.topics | ({"boxes": bag.boxes} if bag.boxes.total else {})
        rows = [
            (name, f"{a.kept:,}", ", ".join(f"{n:,} {reason}" for reason, n in a.left_out.items()))
            for name, a in accounts.items()
        ]
        yield from ("", table(rows, (bag.bag, "exported", "left out")), "")
        yield from (*bag.notes, *(f"Warning: {warning}" for warning in bag.warnings))
