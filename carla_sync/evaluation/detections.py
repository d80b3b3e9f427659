"""Scores a detector's recorded topic against the ground truth, and draws its worst frames."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.dataset.catalogue import Catalogue
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.evaluation.answers import Answers, AskedFrame, DetectionTopics
from carla_sync.evaluation.average_precision import COCO, NUSCENES, UNMATCHED, Metric
from carla_sync.evaluation.class_images import FILE_NAME
from carla_sync.evaluation.pictures import Outcome, draw_from_above, draw_on_image
from carla_sync.evaluation.scenes import Labels, Scenes
from carla_sync.files.output import require_finished, write_new
from carla_sync.files.text import counted
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.results import Account, Result
from carla_sync.rig.labels import BOX_CLASSES
from carla_sync.runtime import Progress

_PICTURES = 10


class WorstFrame(Result):
    """Describes one of the frames with the most missed objects and false detections."""

    # This path is relative to the output folder.
    picture: str
    stamp_ns: int
    is_answered: bool
    missed: int
    false_detections: int


class DetectionScores(Result):
    """Holds the detection scores that are written to scores.json."""

    format_version: int = 1
    # `nuscenes` or `coco`.
    metric: str
    topic: str
    truth: str
    # The topic whose messages are the frames.
    reference: str
    mean_ap: float
    # By class, for those that the ground truth has.
    ap: dict[str, float]
    # By class, and then by the distance in metres or the IoU.
    ap_by_threshold: dict[str, dict[str, float]]
    # The boxes that were scored, by class, and the others by reason.
    objects: dict[str, int]
    objects_left_out: dict[str, int]
    detections: dict[str, int]
    detections_left_out: dict[str, int]
    # These count the scored frames. In a frame with no answer, every object is a miss.
    frames: int
    frames_without_answer: int
    frames_left_out: dict[str, int]
    answers: Account
    # This is the confidence threshold with the best F1. The worst frames are judged at it.
    score_threshold: float
    worst_frames: list[WorstFrame]


class _Tally(NamedTuple):
    """Holds one frame's number of ground-truth objects, and for each detection its class, its score
    and whether it matched an object at each threshold."""

    frame: AskedFrame
    object_count: int
    classes: Array
    scores: Array
    is_hit: Array


def evaluate_detections(
    source: Path,
    topics: DetectionTopics,
    folder: Path,
    matching: Matching | None = None,
    on_progress: Progress = lambda _: None,
) -> tuple[DetectionScores, list[Note]]:
    """Scores a detector's recorded messages against the ground truth, writes the results to an
    empty folder, and returns the scores and any warnings."""
    if source.is_dir():
        require_finished(source)
    if is_unpacked_folder(source):
        raise BadInputError(
            f"{source} is an unpacked folder, which has no detections; give its bag."
        )
    matching = matching or Matching()
    with Bag(source) as bag:
        answers = Answers(Catalogue(bag), topics, matching)
        evaluation = _Evaluation(answers, Scenes(answers, matching))
        for done, frame in enumerate(answers.frames, 1):
            evaluation.add(frame)
            on_progress(done / len(answers.frames))
        scores = evaluation.finish(folder)
        damage = [Note("damaged", f"{loss}.") for loss in bag.losses]
    write_new(folder / FILE_NAME, scores.json_text().encode())
    return scores, [*damage, *_warnings(scores)]


class _Evaluation:
    def __init__(self, answers: Answers, scenes: Scenes) -> None:
        self._answers, self._scenes = answers, scenes
        self._metric = NUSCENES if answers.is_3d else COCO
        self._tallies: list[_Tally] = []
        self._objects, self._objects_left_out = Counter[str](), Counter[str]()
        self._detections, self._detections_left_out = Counter[str](), Counter[str]()

    def add(self, frame: AskedFrame) -> None:
        try:
            objects, detections = self._scenes.read(frame)
        except NoPose:
            self._answers.leave_out(frame, "no_pose")
            return
        self._answers.keep(frame)
        detections, found = _match(self._metric, objects, detections)
        for labels, kept, left_out in (
            (objects, self._objects, self._objects_left_out),
            (detections, self._detections, self._detections_left_out),
        ):
            kept.update(labels.classes[labels.reasons == ""].tolist())
            left_out.update(filter(None, labels.reasons.tolist()))
        counts, object_count = detections.reasons == "", int((objects.reasons == "").sum())
        classes, scores = detections.classes[counts], detections.scores[counts]
        is_hit = found[:, counts] != UNMATCHED
        self._tallies.append(_Tally(frame, object_count, classes, scores, is_hit))

    def finish(self, folder: Path) -> DetectionScores:
        answers, metric, tallies = self._answers, self._metric, self._tallies
        self._require_common_classes()
        classes = np.concatenate([tally.classes for tally in tallies])
        scores = np.concatenate([tally.scores for tally in tallies])
        is_hit = np.hstack([tally.is_hit for tally in tallies])
        aps = {
            name: metric.average_precisions(scores[own := classes == name], is_hit[:, own], count)
            for name, count in sorted(self._objects.items())
        }
        thresholds = [f"{threshold:g}" for threshold in metric.thresholds]
        least_score = _best_f1_score(scores, is_hit[metric.usual], self._objects.total())
        return DetectionScores(
            metric=metric.name,
            topic=answers.detections.name,
            truth=answers.truth.name,
            reference=answers.reference.name,
            mean_ap=float(np.mean(list(aps.values()))),
            ap={name: float(np.mean(own)) for name, own in aps.items()},
            ap_by_threshold={n: dict(zip(thresholds, own, strict=True)) for n, own in aps.items()},
            objects=dict(sorted(self._objects.items())),
            objects_left_out=self._objects_left_out,
            detections=dict(sorted(self._detections.items())),
            detections_left_out=self._detections_left_out,
            frames=len(tallies),
            frames_without_answer=sum(tally.frame.answer is None for tally in tallies),
            frames_left_out=answers.frames_left_out,
            answers=answers.account(),
            score_threshold=least_score,
            worst_frames=list(self._draw_worst(folder, least_score)),
        )

    def _require_common_classes(self) -> None:
        answers = self._answers
        if not self._tallies:
            raise BadInputError(
                f"None of the frames of {answers.reference.name} can be scored "
                f"({_counted(answers.frames_left_out)}); choose frames that have ground truth and "
                "poses."
            )
        if not self._objects:
            left_out = f" ({_counted(self._objects_left_out)})" if self._objects_left_out else ""
            raise BadInputError(
                f"{answers.truth.name} has no object to find in these frames{left_out}; record a "
                "run with traffic in view."
            )
        known = dict.fromkeys([*BOX_CLASSES.values(), *self._objects])
        if self._detections and known.keys().isdisjoint(self._detections):
            raise BadInputError(
                f"{answers.detections.name} has classes such as {min(self._detections)!r}, and "
                f"none of the ground truth's; set each class_id to one of {', '.join(known)}."
            )

    def _draw_worst(self, folder: Path, least_score: float) -> Iterator[WorstFrame]:
        def errors(tally: _Tally) -> tuple[int, int]:
            is_hit = tally.is_hit[self._metric.usual, tally.scores >= least_score]
            return tally.object_count - int(is_hit.sum()), int((~is_hit).sum())

        faulty = [tally for tally in self._tallies if any(errors(tally))]
        worst = sorted(faulty, key=lambda tally: -sum(errors(tally)))[:_PICTURES]
        for rank, tally in enumerate(worst, 1):
            frame, (missed, false) = tally.frame, errors(tally)
            found = (
                f"{counted(false, 'false positive')}, counting scores of {least_score:.3g} or more"
            )
            title = f"At {frame.stamp_ns / 1e9:.3f} s: {missed} missed, "
            title += "as the frame got no detection message" if frame.answer is None else found
            name = f"worst/{rank:02d}.png"
            write_new(folder / name, encode_png(self._picture(frame, least_score, title)))
            yield WorstFrame(
                picture=name,
                stamp_ns=frame.stamp_ns,
                is_answered=frame.answer is not None,
                missed=missed,
                false_detections=false,
            )

    def _picture(self, frame: AskedFrame, least_score: float, title: str) -> Array:
        scenes, time_ns = self._scenes, frame.time_ns
        objects, detections = scenes.read(frame)
        detections, found = _match(self._metric, objects, detections)
        shown = (detections.reasons == "") & (detections.scores >= least_score)
        found = found[self._metric.usual, shown]
        is_found = np.isin(np.arange(len(objects.classes)), found)
        outcome = Outcome(objects, is_found, detections.where(shown), found != UNMATCHED)
        if not self._answers.is_3d:
            return draw_on_image(outcome, scenes.image(frame), title)
        clouds = scenes.lidar_points(time_ns)
        return draw_from_above(outcome, scenes.level_from_vehicle(time_ns), clouds, title)


def _match(metric: Metric, objects: Labels, detections: Labels) -> tuple[Labels, Array]:
    """Matches a frame's detections to its objects. Returns the detections, with any beyond the
    benchmark's limit left out, and the matched object's index for each threshold and detection."""
    found = np.full((len(metric.thresholds), len(detections.classes)), UNMATCHED)
    is_surplus = np.zeros(len(detections.classes), bool)
    for name in set(detections.classes.tolist()):
        own, true = (
            np.flatnonzero((labels.classes == name) & (labels.reasons == ""))
            for labels in (detections, objects)
        )
        if metric.most_detections:
            is_surplus[own[metric.rank(detections.scores[own])[metric.most_detections :]]] = True
            own = own[~is_surplus[own]]
        among = metric.match(detections.boxes[own], detections.scores[own], objects.boxes[true])
        found[:, own] = np.append(true, UNMATCHED)[among]
    return detections.leaving_out(is_surplus, "too_many"), found


def _best_f1_score(scores: Array, is_hit: Array, object_count: int) -> float:
    """Returns the confidence threshold with the best F1. Detectors send many unlikely boxes to
    raise their AP, and those would hide the real errors in a picture."""
    levels, level_of = np.unique(-scores, return_inverse=True)
    if not len(levels):
        return 0.0
    hits, taken = (np.bincount(level_of, weights).cumsum() for weights in (is_hit, None))
    return float(-levels[(hits / (taken + object_count)).argmax()])


def _warnings(scores: DetectionScores) -> Iterator[Note]:
    if scores.frames_without_answer:
        sentence = (
            f"{scores.frames_without_answer:,} of the {scores.frames:,} frames of "
            f"{scores.reference} got no detection message, so their objects count as missed. "
            f"Launch with wait_for:={scores.topic}, or, if your node takes its stamps from another "
            "sensor, make that sensor the reference topic."
        )
        yield Note("unanswered", sentence, (Option("reference"),))
    if unused := _only(scores.answers.left_out, ("no_frame", "duplicate_stamp")):
        sentence = f"Some messages of {scores.topic} were not scored: {_counted(unused)}."
        yield Note("answers-left-out", sentence)
    if unused := _only(scores.frames_left_out, ("no_ground_truth", "no_pose")):
        yield Note("frames-left-out", f"Some frames were not scored: {_counted(unused)}.")
    if absent := [name for name in scores.detections if name not in scores.ap]:
        sentence = (
            f"The ground truth has no {' or '.join(absent)}, so those detections are not in the "
            "mAP."
        )
        yield Note("absent-classes", sentence)


def _only(counts: dict[str, int], reasons: Sequence[str]) -> dict[str, int]:
    return {reason: counts[reason] for reason in reasons if reason in counts}


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} as {reason}" for reason, count in counts.items())
