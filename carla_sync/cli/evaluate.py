"""Defines the `carla-sync evaluate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import matching_from, matching_options, output_folder
from carla_sync.cli.printing import progress_bar, warn
from carla_sync.errors import BadInputError
from carla_sync.files.output import new_folder
from carla_sync.files.text import counted, printable, table

if TYPE_CHECKING:
    from carla_sync.evaluation.class_images import Scores
    from carla_sync.evaluation.detections import DetectionScores

# Each metric has a title, and a heading for each threshold that gets a column.
_METRICS = {
    "nuscenes": ("nuScenes, by centre distance", {t: f"{t} m" for t in ("0.5", "1", "2", "4")}),
    "coco": ("COCO, at IoU 0.5 to 0.95", {"0.5": "AP50", "0.75": "AP75"}),
}


@command(
    "carla-sync evaluate run1 --detections /detections -o scores",
    "carla-sync evaluate frames predictions -o class_scores",
)
@click.argument("source", type=Path)
@click.argument("predictions", type=Path, required=False)
@output_folder
@click.option(
    "--detections", metavar="TOPIC", help="Score this Detection3DArray or Detection2DArray topic."
)
@click.option(
    "--truth",
    metavar="TOPIC",
    help="Read the ground-truth boxes from this topic.  [default: the recording's own]",
)
@click.option(
    "--camera",
    metavar="NAME",
    help="Score this camera, given by its id or topic.  [default: the only one]",
)
@click.option("--json", "as_json", is_flag=True, help="Print scores.json instead of the summary.")
@matching_options
def evaluate(
    source: Path, predictions: Path | None, output: Path, as_json: bool, **options: Any
) -> None:
    """Score detections or segmentation against the ground truth.

    With --detections, SOURCE is a bag that holds your detector's topic. 3D boxes are scored with
    nuScenes' average precision, and 2D boxes with COCO's.

    Otherwise SOURCE is a bag or an unpacked folder, and PREDICTIONS is a folder of images of class
    ids. Name each as `unpack` names its frame with the same options, such as 000012.png.
    """
    if (predictions is None) == (options["detections"] is None):
        raise BadInputError(
            "Give either a folder of predicted class images, or --detections with a topic."
        )
    scores: Scores | DetectionScores
    if predictions is None:
        scores = _score_detections(source, output, options)
        summary = _detection_summary(scores, output)
    else:
        scores = _score_class_images(source, predictions, output, options)
        summary = _class_summary(scores, output)
    click.echo(scores.json_text().rstrip() if as_json else "\n".join(summary))


def _score_detections(source: Path, output: Path, options: dict[str, Any]) -> "DetectionScores":
    from carla_sync.evaluation.answers import DetectionTopics
    from carla_sync.evaluation.detections import evaluate_detections

    topics = DetectionTopics(options["detections"], options["truth"], options["camera"])
    with new_folder(output) as draft, progress_bar("Evaluating", 1) as show:
        scores, warnings = evaluate_detections(source, topics, draft, matching_from(options), show)
    warn(warnings)
    return scores


def _score_class_images(
    source: Path, predictions: Path, output: Path, options: dict[str, Any]
) -> "Scores":
    from carla_sync.dataset.sources.opening import open_frames
    from carla_sync.evaluation import class_images

    if options["truth"] is not None:
        raise BadInputError(
            "--truth is for --detections only; to choose the ground-truth segmentation images, use "
            "--camera."
        )
    with (
        new_folder(output) as draft,
        open_frames(source, matching_from(options)) as frames,
        progress_bar("Evaluating", 1) as show,
    ):
        scores = class_images.evaluate(frames, predictions, draft, options["camera"], show)
    warn(frames.warnings)
    return scores


def _detection_summary(scores: "DetectionScores", output: Path) -> list[str]:
    metric, columns = _METRICS[scores.metric]
    rows = [
        (
            name,
            f"{scores.objects[name]:,}",
            f"{scores.detections.get(name, 0):,}",
            *(f"{value:.4f}" for value in (ap, *map(scores.ap_by_threshold[name].get, columns))),
        )
        for name, ap in scores.ap.items()
    ]
    header = "class", "objects", "detections", "AP", *columns.values()
    lines = [
        printable(
            f"{output}: {scores.topic} in {counted(scores.frames, 'frame')} of {scores.reference}"
        ),
        f"\n{table(rows, header, figures=len(header) - 1)}\n",
        f"mAP {scores.mean_ap:.4f} ({metric})",
    ]
    if scores.worst_frames:
        lines.append(printable(f"Pictures of the worst frames are in {output / 'worst'}."))
    return lines


def _class_summary(scores: "Scores", output: Path) -> list[str]:
    rows = [(name, f"{iou:.4f}") for name, iou in scores.iou.items() if iou is not None]
    lines = [
        printable(f"{output}: {counted(scores.frames, 'frame')} of {scores.stream}"),
        f"\n{table(rows, ('class', 'IoU'), figures=1)}\n",
        f"mIoU {scores.miou:.4f}, pixel accuracy {scores.pixel_accuracy:.4f}",
    ]
    if scores.frames_without_prediction:
        lines.append(
            f"Skipped {counted(scores.frames_without_prediction, 'frame')} with no prediction."
        )
    return lines
