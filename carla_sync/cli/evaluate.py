"""`carla-sync evaluate`."""

from pathlib import Path
from typing import Any

import click

from carla_sync.cli.options import matching_from, matching_options
from carla_sync.cli.printing import progress_bar, warn
from carla_sync.files.output import new_folder
from carla_sync.files.text import printable, table


@click.command()
@click.argument("source", type=Path)
@click.argument("predictions", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--camera", metavar="NAME", help="The semantic camera, if there are several.")
@click.option("--json", "as_json", is_flag=True, help="Print scores.json.")
@matching_options
def evaluate(source: Path, predictions: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Score predicted class images against the recorded ones.

    SOURCE is a bag or an unpacked folder. PREDICTIONS holds images of class ids, named as `unpack`
    names frames with the same options, such as 000012.png.
    """
    from carla_sync import evaluation
    from carla_sync.dataset.sources.opening import open_frames

    with (
        new_folder(output) as draft,
        open_frames(source, matching_from(options)) as frames,
        progress_bar("Evaluating", 1) as show,
    ):
        scores = evaluation.evaluate(frames, predictions, draft, options["camera"], show)
    warn(frames.warnings)
    if as_json:
        click.echo(scores.json_text().rstrip())
        return
    click.echo(printable(f"{output}: {scores.frames:,} frames of {scores.stream}"))
    rows = [(name, f"{iou:.4f}") for name, iou in scores.iou.items() if iou is not None]
    click.echo(f"\n{table(rows, ('class', 'IoU'), figures=1)}\n")
    click.echo(f"mIoU {scores.miou:.4f}, pixel accuracy {scores.pixel_accuracy:.4f}")
    if scores.frames_without_prediction:
        click.echo(f"{scores.frames_without_prediction:,} frames have no prediction, and no score.")
