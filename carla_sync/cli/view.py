"""`carla-sync view`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from carla_sync.cli.options import (
    matching_from,
    matching_options,
    projection_from,
    projection_options,
)
from carla_sync.cli.printing import progress_bar, warn
from carla_sync.errors import BadInputError
from carla_sync.files.output import require_new_file
from carla_sync.files.text import printable
from carla_sync.runtime import loading_modules


@click.command()
@click.argument("source", type=Path)
@click.option("--save", type=Path, metavar="FILE.rrd", help="Write a file to open in Rerun later.")
@click.option("--video", type=Path, metavar="FILE.mp4", help="Write an H.264 video.")
@click.option("--points", is_flag=True, help="Also draw the LiDAR's points on the colour images.")
@projection_options
@matching_options
def view(source: Path, save: Path | None, video: Path | None, points: bool, **options: Any) -> None:
    """Show the cameras, clouds and boxes in Rerun, or write them as a video.

    SOURCE is a bag or an unpacked folder. With --save or --video, no window opens. Rerun needs the
    extra `view`, and a video the extra `video`.
    """
    if save and video:
        raise BadInputError("Give either --save or --video, and run the command again for both.")
    for path, suffix in ((save, ".rrd"), (video, ".mp4")):
        if path and path.suffix.lower() != suffix:
            raise BadInputError(f"{path} would be an {suffix} file; end its name in {suffix}.")
        if path:
            require_new_file(path)
    with loading_modules():
        from carla_sync.dataset.sources.opening import open_frames
        from carla_sync.viewing.snapshots import Snapshots, for_viewing

        if video:
            from carla_sync.viewing.video import write_video
        else:
            from carla_sync.viewing.rerun_output import rerun_viewer, save_for_rerun

    matching, projection = matching_from(options), projection_from(options)
    with progress_bar("Reading", 1) as show:
        frames = open_frames(source, for_viewing(matching, projection.cameras), on_progress=show)
    # The viewer's window stays open, after the source is closed, until the user closes it.
    with ExitStack() as window:
        with frames, progress_bar("Drawing", 1) as show:
            snapshots = Snapshots(frames, projection, with_points=points)
            if video:
                write_video(snapshots, video, show)
            elif save:
                save_for_rerun(snapshots, save, show)
            else:
                window.enter_context(rerun_viewer(snapshots, show))
        shown = ", ".join((*snapshots.cameras, *snapshots.clouds))
        click.echo(printable(f"{video or save or source}: {snapshots.count:,} frames of {shown}"))
        warn(snapshots.warnings)
