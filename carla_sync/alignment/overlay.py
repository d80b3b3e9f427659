"""Draws LiDAR points on the images of a bag or folder, and writes the scores to alignment.json."""

import io
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.camera_poses import Exposure, NoMount, exposure_of, picture_of
from carla_sync.alignment.drawing import (
    draw_depth_legend,
    draw_points,
    surroundings,
    visible_points,
)
from carla_sync.alignment.drift import check_worst_stretch
from carla_sync.alignment.image_edges import depth_edge_gaps_px, reach_px
from carla_sync.alignment.moving_objects import (
    MovingObjects,
    ObjectOffset,
    moving_hits,
    object_offsets,
)
from carla_sync.alignment.overlay_report import (
    AlignmentReport,
    CameraAlignment,
    FrameScore,
    HeldOutGaps,
    PartScore,
    Stability,
    in_camera_frame,
    score_px,
    worst_camera,
)
from carla_sync.alignment.score import Observation
from carla_sync.alignment.verdict import EXTRINSICS, UNDETERMINED, Judgement
from carla_sync.dataset.cameras.projection import Projector, View
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.lidars.sweeps import Sweep, SweepTally
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.output import new_folder, write_new
from carla_sync.files.text import counted
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.runtime import Progress, in_order

_NO_POINTS = Judgement(
    EXTRINSICS,
    "No LiDAR point lands in the image; the transform is wrong, or the two sensors' views do not "
    "overlap.",
)
_NOT_CHECKED = Judgement(UNDETERMINED, "The calibration was not checked, as asked.")
_LEFT_TO_COLOUR = Judgement(
    UNDETERMINED,
    "When there is a colour camera, other kinds of camera are checked only if you name them.",
)


@dataclass
class _CameraTally:
    scores: list[FrameScore] = field(default_factory=list)
    offsets: list[ObjectOffset] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    uncompensated: Counter[str] = field(default_factory=Counter)


def write_overlays(
    frames: AlignedFrames,
    projector: Projector,
    folder: Path,
    *,
    save_points: bool = False,
    check: bool = True,
    on_progress: Progress = lambda _: None,
) -> AlignmentReport:
    """Draws the LiDAR's points on every image, and writes the pictures and alignment.json. Without
    `check`, it neither scores nor judges them."""
    frames.use_only(projector.cameras, each_alone=True)
    with new_folder(folder, Option("every"), Option("start_ns"), Option("end_ns")) as draft:
        writer = _OverlayWriter(frames, projector, draft, save_points, check)
        for scores in in_order(writer.jobs(on_progress)):
            for name, score in scores.items():
                writer.cameras[name].scores.append(score)
        report = writer.report()
        write_new(draft / "alignment.json", report.json_text().encode())
    return report


class _OverlayWriter:
    def __init__(
        self,
        frames: AlignedFrames,
        projector: Projector,
        folder: Path,
        save_points: bool,
        check: bool,
    ) -> None:
        self._frames, self._projector, self._lidar = frames, projector, projector.lidar
        self._folder, self._save_points = folder, save_points
        self._truth = GroundTruth(frames)
        # Classes and depth lack many outlines, so such images have a say only on their own.
        colour = [name for name, s in projector.cameras.items() if s.role is Role.COLOUR]
        self._deciding = colour or list(projector.cameras)
        checked = projector.cameras if projector.are_cameras_named else self._deciding
        self._checked = set(checked if check else ())
        self.cameras = {name: _CameraTally() for name in projector.cameras}
        self._sweeps = SweepTally()
        # This holds the first problem of each stream.
        self._problems: dict[str, Note] = {}

    def jobs(self, on_progress: Progress) -> Iterator[Callable[[], dict[str, FrameScore]]]:
        for index, frame in enumerate(self._frames):
            on_progress(index / len(self._frames))
            try:
                sweep = self._projector.sweep(frame)
            except BadInputError as error:
                self._leave_out(self.cameras, "unusable_cloud", self._lidar.name, error)
                self._account(index, ())
                continue
            self._sweeps.add(sweep)
            exposures, pictures = {}, {}
            around = surroundings(self._frames, self._lidar.frame_id, sweep)
            for name, camera in self.cameras.items():
                if name not in frame.captures:
                    camera.left_out["no_image"] += 1
                    continue
                try:
                    exposure = exposure_of(self._projector, frame, name)
                    picture = picture_of(self._projector, frame, name)
                except BadInputError as error:
                    reason = "no_mount" if isinstance(error, NoMount) else "unusable_image"
                    self._leave_out([name], reason, name, error)
                    continue
                exposures[name], pictures[name] = exposure, picture
                camera.uncompensated.update(filter(None, [exposure.view().uncompensated]))
            yield partial(self._draw, frame.name, sweep, around, exposures, pictures)
            self._account(index, (self._lidar.name, *exposures))
            self._measure_objects(frame, sweep, exposures)

    def report(self) -> AlignmentReport:
        frames, streams = self._frames, self._projector.cameras
        if not any(camera.scores for camera in self.cameras.values()):
            causes = " ".join(note.sentence for note in self._problems.values())
            options = (option for note in self._problems.values() for option in note.options)
            sentence = f"No overlay was drawn. {causes or 'No frame has an image.'}"
            raise BadInputError(sentence, *options)
        self._sweeps.require_points(self._lidar.name)
        cameras = {name: self._alignment(name, tally) for name, tally in self.cameras.items()}
        deciding = {name: cameras[name] for name in self._deciding}
        worst = worst_camera(deciding)
        alike: dict[str, list[str]] = {}
        for name, tally in self.cameras.items():
            for cause, n in tally.uncompensated.items():
                alike.setdefault(f"{counted(n, 'frame')}, as {cause}", []).append(name)
        uncompensated = [
            Note("no-motion", f"{', '.join(names)}: motion was not compensated in {where}.")
            for where, names in alike.items()
        ]
        notes = [*frames.set_aside, *self._projector.notes, *self._sweeps.notes(self._lidar.name)]
        matching = None
        if isinstance(frames, BagFrames):
            accounts = frames.accounts()
            matching = {s.topic: accounts[s.topic] for s in (self._lidar, *streams.values())}
        return AlignmentReport(
            verdict=cameras[worst].verdict,
            reason=f"{worst}: {cameras[worst].reason}",
            score_px=score_px(score for camera in deciding.values() for score in camera.frames),
            motion_compensated=not uncompensated,
            lidar=self._lidar.name,
            frames=len(frames),
            notes=notes + uncompensated if self._projector.tree.track else notes,
            warnings=[*frames.warnings, *self._problems.values()],
            matching=matching,
            cameras=cameras,
        )

    def _leave_out(
        self, cameras: Collection[str], reason: str, stream: str, error: BadInputError
    ) -> None:
        self._problems.setdefault(stream, Note(reason, error.sentence, error.options))
        for name in cameras:
            self.cameras[name].left_out[reason] += 1

    def _account(self, index: int, drawn: Collection[str]) -> None:
        if isinstance(self._frames, BagFrames):
            self._frames.account(index, drawn, self._problems)

    def _measure_objects(
        self, frame: AlignedFrame, sweep: Sweep, exposures: dict[str, Exposure]
    ) -> None:
        if not self._checked or not self._truth.exists or sweep.time_ns is None:
            return
        with suppress(NoPose):
            (pose,) = self._projector.tree.world_from(self._lidar.frame_id, sweep.time_ns)
            boxes = self._truth.boxes(sweep.time_ns)
            hits = moving_hits(sweep, boxes, pose) if boxes else []
            for name, exposure in exposures.items():
                seen, after_s = self._truth.seen_in(frame.captures[name]), exposure.after_sweep_s
                offsets = object_offsets(hits, exposure.view(), after_s or 0, seen)
                self.cameras[name].offsets += offsets

    def _draw(
        self,
        frame: str,
        sweep: Sweep,
        around: Array,
        exposures: dict[str, Exposure],
        pictures: dict[str, Array],
    ) -> dict[str, FrameScore]:
        """Writes a frame's pictures. `around` holds the points that are not on the vehicle."""
        scores = {}
        # A simulated camera's class and depth images have the same view as its colour image.
        projected: dict[Hashable, tuple[InView, InView]] = {}
        for camera, exposure in exposures.items():
            view, picture = exposure.view(), pictures[camera]
            if (key := _key_of(view)) not in projected:
                projected[key] = view.project(sweep), visible_points(view, around)
            seen, visible = projected[key]
            gaps_px = np.zeros(0)
            if camera in self._checked:
                gaps_px = depth_edge_gaps_px(view, sweep.xyz, picture)
            draw_points(picture, visible)
            draw_depth_legend(picture)
            write_new(self._folder / "overlays" / camera / f"{frame}.png", encode_png(picture))
            if self._save_points:
                np.save(file := io.BytesIO(), np.column_stack(seen))
                write_new(self._folder / "points" / camera / f"{frame}.npy", file.getbuffer())
            velocity, after_s = exposure.velocity, exposure.after_sweep_s
            scores[camera] = FrameScore(
                frame=frame,
                score_px=gaps_px.mean() if len(gaps_px) else None,
                edges=len(gaps_px),
                points=len(seen.indices),
                image_after_sweep_ms=after_s and 1e3 * after_s,
                motion_compensated=not view.uncompensated,
                speed_m_s=velocity.speed_m_s if velocity else None,
                moving=velocity.is_moving if velocity else None,
            )
        return scores

    def _alignment(self, name: str, tally: _CameraTally) -> CameraAlignment:
        judgement = _LEFT_TO_COLOUR if self._checked else _NOT_CHECKED
        judged: dict[int, Observation] = {}
        if name in self._checked:
            camera = CameraFrames(self._frames, self._projector, name)
            judgement, judged = camera.judge(may_stop_early=True)
            judgement = check_worst_stretch(camera, judgement, judged)
        observations, scores = list(judged.values()), tally.scores
        if judgement.verdict == UNDETERMINED and scores and not any(s.points for s in scores):
            judgement = _NO_POINTS
        stream, found = self._projector.cameras[name], judgement.search
        has_objects = self._truth.exists and self._checked
        result = CameraAlignment(
            topic=stream.topic,
            checked=name in self._checked,
            verdict=judgement.verdict,
            reason=judgement.reason,
            score_px=score_px(scores),
            stability=Stability.of(scores),
            still=PartScore.of(scores, moving=False),
            moving=PartScore.of(scores, moving=True),
            reach_px=round(reach_px(self._projector.lens(name)), 1),
            moving_objects=MovingObjects.of(tally.offsets) if has_objects else None,
            left_out=tally.left_out,
            frames=scores,
        )
        if found:
            result.held_out_px = HeldOutGaps.of(observations, found)
        if found and judgement.verdict != UNDETERMINED:
            if late_ms := judgement.camera_late_ms:
                result.camera_late_ms = late_ms
                result.suggested_offset_s = round(stream.offset_ns / 1e9 - late_ms / 1e3, 4)
            if judgement.is_moved:
                mount = observations[0].exposure.mount
                result.turn_deg, result.shift_m = in_camera_frame(mount, judgement.correction)
        return result


def _key_of(view: View) -> Hashable:
    """Gives a value that is equal for two views only if they project every point alike."""
    lens = view.lens
    numbers = (array.tobytes() for array in (lens.k, lens.d, view.camera_from_lidar))
    return lens.width, lens.height, lens.model, *numbers
