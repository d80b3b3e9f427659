"""Defines the `carla-sync export` command."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from carla_sync.cli.help import command
from carla_sync.cli.options import (
    Number,
    count,
    matching_from,
    matching_options,
    output_folder,
    projection_from,
    projection_options,
)
from carla_sync.cli.printing import progress_bar, warn, worded
from carla_sync.errors import BadInputError
from carla_sync.files.text import counted, printable, table

if TYPE_CHECKING:
    from carla_sync.dataset.split import Split
    from carla_sync.export.exporter import BagSummary, Exporter, ExportSummary

_GRID_OPTIONS = ("range_m", "pixels_per_m", "split_m", "max_points")
_BOX_OPTIONS = ("min_visibility", "min_box_px")
_LENS_OPTIONS = ("extrinsics", "rectified")
_SWEEP_OPTIONS = ("deskew", "time_unit", "stamp_marks")
# These are the options that do not apply to each format.
_FOREIGN_OPTIONS: dict[str, tuple[str, ...]] = {
    "nuscenes": (*_GRID_OPTIONS, *_BOX_OPTIONS),
    "kitti": (*_GRID_OPTIONS, *_BOX_OPTIONS, "occupancy"),
    **dict.fromkeys(
        ("coco", "yolo"), (*_GRID_OPTIONS, *_LENS_OPTIONS, *_SWEEP_OPTIONS, "occupancy")
    ),
    "bev": (*_LENS_OPTIONS, *_BOX_OPTIONS, "cameras", "val_share", "occupancy"),
}


@command(
    "carla-sync export run1 --format kitti -o kitti",
    "carla-sync export run1 run2 --format nuscenes -o nuscenes",
)
@click.argument("bags", metavar="BAG...", nargs=-1, required=True, type=Path)
@click.option(
    "--format",
    "layout",
    required=True,
    type=click.Choice(list(_FOREIGN_OPTIONS)),
    help="Write the dataset in this format.",
)
@output_folder
@click.option("--json", "as_json", is_flag=True, help="Print export.json instead of the summary.")
@click.option(
    "--val-share",
    metavar="SHARE",
    default=0.2,
    show_default=True,
    help="Hold out this share of the drives for validation, from 0 to below 1. With only one "
    "drive, this share of its frames is held out from its end.",
)
@click.option(
    "--occupancy",
    is_flag=True,
    help="For nuScenes, also write Occ3D occupancy grids from labelled points.",
)
@click.option(
    "--min-visibility",
    type=Number(0, 1),
    default=0.0,
    metavar="SHARE",
    help="For COCO and YOLO, leave out objects of which less than this share is visible, "
    "from 0 to 1.  [default: 0]",
)
@click.option(
    "--min-box-px",
    type=count(0),
    default=0,
    metavar="N",
    help="For COCO and YOLO, leave out boxes that are narrower or shorter than this many "
    "pixels.  [default: 0]",
)
@click.option(
    "--bev-range",
    "range_m",
    metavar="METRES",
    default=32.0,
    show_default=True,
    help="For --format bev, extend the bird's-eye grid this many metres in each direction.",
)
@click.option(
    "--bev-pixels-per-metre",
    "pixels_per_m",
    metavar="N",
    default=4.0,
    show_default=True,
    help="For --format bev, use this many grid cells per metre.",
)
@click.option(
    "--bev-split",
    "split_m",
    type=Number(-1000, 1000),
    default=0.2,
    show_default=True,
    metavar="METRES",
    help="For --format bev, count the LiDAR points below and above this height, in metres, in two "
    "separate layers.",
)
@click.option(
    "--bev-max-points",
    "max_points",
    type=count(1),
    default=5,
    show_default=True,
    metavar="N",
    help="For --format bev, give a grid cell its maximum value of 1 at this many LiDAR points.",
)
@projection_options
@matching_options
def export(
    bags: tuple[Path, ...], layout: str, output: Path, as_json: bool, **options: Any
) -> None:
    """Write a nuScenes, KITTI, COCO, YOLO or bird's-eye dataset.

    Each BAG is a bag or an unpacked folder, and becomes one scene. Give a campaign's folder to
    export all of its finished runs.
    """
    from carla_sync.dataset.split import Split
    from carla_sync.export import exporter

    _refuse_foreign_options(layout)
    split = Split(bags, 0 if layout == "bev" else options["val_share"])
    make_exporter = _exporter(layout, split, options)
    with progress_bar("Exporting", 1) as show:
        usage = exporter.USAGES[layout]._replace(cameras=options["cameras"])
        matching = replace(matching_from(options), usage=usage)
        summary = exporter.export(split, output, matching, make_exporter, show, worded)
    click.echo(summary.json_text().rstrip() if as_json else "\n".join(_lines(output, summary)))
    warn(split.warnings)


def _refuse_foreign_options(layout: str) -> None:
    context = click.get_current_context()
    foreign = _FOREIGN_OPTIONS[layout]
    for option in (option for option in context.command.params if option.name in foreign):
        if context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise BadInputError(
                f"{option.opts[0]} does not apply to --format {layout}; leave it out."
            )


def _exporter(layout: str, split: "Split", options: dict[str, Any]) -> Callable[[Path], "Exporter"]:
    from carla_sync.export.bev import BevExporter, BevGrid
    from carla_sync.export.coco import CocoExporter
    from carla_sync.export.images import BoxFilter
    from carla_sync.export.kitti.samples import KittiExporter
    from carla_sync.export.nuscenes.dataset import NuscenesExporter
    from carla_sync.export.yolo import YoloExporter

    projection = projection_from(options)
    if layout == "bev":
        grid = BevGrid(*(options[name] for name in _GRID_OPTIONS))
        return partial(BevExporter, grid=grid, deskewing=projection.deskewing)
    if layout == "kitti":
        return partial(KittiExporter, projection=projection)
    if layout == "nuscenes":
        matching = matching_from(options)
        return partial(
            NuscenesExporter,
            projection=projection,
            matching=matching,
            split=split,
            occupancy=options["occupancy"],
        )
    box_filter = BoxFilter(*(options[name] for name in _BOX_OPTIONS))
    kind = CocoExporter if layout == "coco" else YoloExporter
    return partial(kind, cameras=projection.cameras, box_filter=box_filter)


def _lines(folder: Path, summary: "ExportSummary") -> Iterator[str]:
    total = sum(bag.samples for bag in summary.bags)
    layout = f"{summary.format} {summary.version or ''}".rstrip()
    yield printable(f"{folder}: {counted(total, 'sample')} as {layout}")
    splits = summary.splits
    if splits and summary.format == "nuscenes":
        yield (
            "A sample is a key frame, taken every half second. The messages in between are in "
            "nuScenes' sweeps folder."
        )
        yield f"Scenes: {splits['custom_train']:,} in train, {splits['custom_val']:,} in val"
    elif splits:
        training, validation = splits.get("train", 0), splits.get("val", 0)
        rest = total - training - validation
        neither = f", {rest:,} in neither" if rest else ""
        yield f"Samples: {training:,} in train, {validation:,} in val{neither}"
    bags = summary.bags
    title = bags[0].bag if len(bags) == 1 else f"{len(bags):,} bags"
    yield from ("", table(_account_rows(bags), (title, "exported", "left out")), "")
    yield from _said_once(bags, lambda bag: bag.notes)
    yield from (f"Warning: {line}" for line in _said_once(bags, lambda bag: bag.warnings))


def _account_rows(bags: "Sequence[BagSummary]") -> Iterator[tuple[str, str, str]]:
    """Yields each topic's exported and left-out counts, summed over all the bags."""
    kept, left_out = Counter[str](), defaultdict[str, Counter[str]](Counter)
    boxes = (("boxes", bag.boxes) for bag in bags if bag.boxes.total)
    for name, account in chain(*(bag.topics.items() for bag in bags), boxes):
        kept[name] += account.kept
        left_out[name].update(account.left_out)
    for name, reasons in left_out.items():
        yield name, f"{kept[name]:,}", ", ".join(f"{n:,} {why}" for why, n in reasons.items())


def _said_once(
    bags: "Sequence[BagSummary]", of: Callable[["BagSummary"], list[str]]
) -> Iterator[str]:
    """Yields the notes or warnings that `of` returns for each bag, with repeats removed. One that
    applies to only some bags starts with the first such bag's name and a count of the others."""
    names = defaultdict(list)
    for bag in bags:
        for sentence in dict.fromkeys(of(bag)):
            names[sentence].append(bag.bag)
    for sentence, (first, *others) in names.items():
        where = f"{first} and {len(others):,} more" if others else first
        yield sentence if len(others) + 1 == len(bags) else f"{printable(where)}: {sentence}"
