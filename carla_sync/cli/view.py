"""Defines the `carla-sync view` command."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import (
    matching_from,
    matching_options,
    projection_from,
    projection_options,
)
from carla_sync.cli.printing import progress_bar, warn
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.output import require_new_file
from carla_sync.files.text import counted, printable
from carla_sync.runtime import Progress, loading_modules

if TYPE_CHECKING:
    from carla_sync.dataset.matching_options import Matching

_LARGE_BAG_BYTES, _PREVIEW_NS = 10**9, 5 * 10**9


@command("carla-sync view run1", "carla-sync view run1 --points --video run1.mp4")
@click.argument("source", type=Path)
@click.option(
    "--save", type=Path, metavar="FILE.rrd", help="Write this file, to open in Rerun later."
)
@click.option("--video", type=Path, metavar="FILE.mp4", help="Write an H.264 video to this file.")
@click.option(
    "--points/--no-points",
    default=None,
    help="Draw the LiDAR's points on the colour images.  [default: on with --offset or "
    "--extrinsics, otherwise off]",
)
@projection_options
@matching_options
def view(
    source: Path, save: Path | None, video: Path | None, points: bool | None, **options: Any
) -> None:
    """Show the cameras, clouds and boxes in Rerun, or as a video.

    SOURCE is a bag or an unpacked folder. With --save or --video, no window opens. Rerun needs the
    package's `view` extra, and a video needs its `video` extra.
    """
    if save and video:
        raise BadInputError("Give either --save or --video. To get both, run the command twice.")
    for path, suffix in ((save, ".rrd"), (video, ".mp4")):
        if path and path.suffix.lower() != suffix:
            raise BadInputError(f"{path} has the wrong extension; end its name in {suffix}.")
        if path:
            require_new_file(path)
    with loading_modules():
        from carla_sync.alignment.pairing import open_pairs
        from carla_sync.viewing.snapshots import Snapshots, for_viewing

        if video:
            from carla_sync.viewing.video import write_video
        else:
            from carla_sync.viewing.rerun_output import rerun_viewer, save_for_rerun

    matching, projection = matching_from(options), projection_from(options)
    if points is None and not (matching.offsets_ns or projection.extrinsics):
        points = False
    opened: list[Snapshots] = []

    def sources(files: ExitStack, show: Progress) -> Iterator[Snapshots]:
        for part in (*([] if save or video else _preview(source, matching)), matching):
            try:
                usage = for_viewing(part, projection.cameras)
                frames = files.enter_context(open_pairs(source, usage, on_progress=show))
                opened.append(Snapshots(frames, projection, with_points=points))
            except CarlaSyncError:
                if part is matching:  # the full bag may have what its preview lacks
                    raise
            else:
                yield opened[-1]

    # The viewer's window stays open, after the source is closed, until the user closes it.
    with ExitStack() as window:
        with ExitStack() as files, progress_bar("Reading and drawing", 1) as show:
            if video:
                write_video(next(sources(files, show)), video, show)
            elif save:
                save_for_rerun(next(sources(files, show)), save, show)
            else:
                window.enter_context(rerun_viewer(sources(files, show), show))
        snapshots = opened[-1]
        shown = ", ".join((*snapshots.cameras, *snapshots.clouds))
        frames = counted(snapshots.count, "frame")
        click.echo(printable(f"{video or save or source}: {frames} of {shown}"))
        warn(snapshots.warnings)


def _preview(source: Path, matching: "Matching") -> Iterator["Matching"]:
    """For a large bag, yields a copy of the synchronisation settings that covers only the bag's
    first seconds, so that those frames can be shown while the rest is indexed. For any other source
    it yields nothing."""
    from carla_sync.bags.bag_files import list_parts

    paths: Sequence[Path] = ()
    with suppress(BadInputError):  # an unpacked folder needs no index
        paths = list_parts(source).paths
    # A file that is compressed as a whole would be read twice.
    size = sum(path.stat().st_size for path in paths if path.suffix != ".zstd")
    end_ns = matching.start_ns + _PREVIEW_NS
    if size > _LARGE_BAG_BYTES and (matching.end_ns is None or matching.end_ns > end_ns):
        yield replace(matching, end_ns=end_ns)
