"""Writes a source's overlays, and alignment.json."""

import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from carla_sync.alignment import moving_objects, scores
from carla_sync.alignment.corrections import Evidence
from carla_sync.alignment.drawing import draw_points
from carla_sync.alignment.edges import reach_px
from carla_sync.alignment.mix_ups import find_mix_up
from carla_sync.alignment.shots import Shot, edges_near, load_shot, telling_frames
from carla_sync.alignment.verdicts import EXTRINSICS, UNDETERMINED, Verdict, judge
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.images import holds_photos
from carla_sync.dataset.projection import Projector
from carla_sync.dataset.source import source_warnings
from carla_sync.dataset.sweeps import Sweep, SweepTally, time_ns_of
from carla_sync.errors import BadInputError, Option
from carla_sync.files.output import write_new, writing
from carla_sync.geometry.trajectories import NoPose
from carla_sync.process import Progress, in_order

FILE_NAME = "alignment.json"
FORMAT_VERSION = 1
_JUDGED_FRAMES = 24


class _Drawn(NamedTuple):
    camera: str
    row: scores.Row
    evidence: Evidence | None


@dataclass
class _Camera:
    rows: list[scores.Row] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    offsets: list[moving_objects.Offset] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    uncompensated: Counter[str] = field(default_factory=Counter)


def write_overlays(
    frames: AlignedFrames,
    projector: Projector,
    folder: Path,
    *,
    save_points: bool = False,
    on_progress: Progress = lambda _: None,
) -> dict[str, Any]:
    """Returns the content of alignment.json, which is written last."""
    run = _Run(frames, projector, folder, save_points)
    with writing(folder, Option("start_ns"), Option("end_ns")):
        for drawn in in_order(run.jobs(on_progress)):
            run.keep(drawn)
        report = run.report()
        write_new(folder / FILE_NAME, json.dumps(report, indent=2, allow_nan=False).encode())
    return report


class _Run:
    def __init__(
        self, frames: AlignedFrames, projector: Projector, folder: Path, save_points: bool
    ) -> None:
        self._frames, self._projector = frames, projector
        self._folder, self._save_points = folder, save_points
        truth = GroundTruth(frames.bag) if isinstance(frames, BagFrames) else None
        self._truth = truth if truth and truth.exists else None
        self._cameras = {name: _Camera() for name in projector.cameras}
        self._sweeps = SweepTally()
        # By stream, the first.
        self._problems: dict[str, str] = {}
        speeds_m_s = self._speeds_m_s()
        self._knows_motion = bool(speeds_m_s)
        candidates = speeds_m_s or dict.fromkeys(range(len(frames)), 0.0)
        self._judged = telling_frames(candidates, _JUDGED_FRAMES)

    def jobs(self, on_progress: Progress) -> Iterator[Callable[[], list[_Drawn]]]:
        for index, frame in enumerate(self._frames):
            on_progress(index / len(self._frames))
            try:
                sweep = self._projector.sweep(frame)
            except BadInputError as error:
                self._problems.setdefault(self._projector.lidar.name, str(error))
                for camera in self._cameras.values():
                    camera.left_out["unusable_cloud"] += 1
                self._account(index, ())
                continue
            self._sweeps.add(sweep)
            shots = dict(self._load_shots(frame))
            self._account(index, (self._projector.lidar.name, *shots))
            self._measure_objects(frame, sweep, shots)
            yield partial(self._draw, frame.name, sweep, shots, index in self._judged)

    def keep(self, drawn: list[_Drawn]) -> None:
        for name, row, evidence in drawn:
            self._cameras[name].rows.append(row)
            self._cameras[name].evidence += [evidence] if evidence else []

    def report(self) -> dict[str, Any]:
        cameras, frames = self._cameras, self._frames
        if not any(camera.rows for camera in cameras.values()):
            causes = " ".join(self._problems.values()) or "No frame has an image."
            raise BadInputError(f"No overlay was drawn. {causes}")
        self._sweeps.require_points(self._projector.lidar.name)
        entries = {name: self._entry(name, camera) for name, camera in cameras.items()}
        # Classes and depth lack many outlines, so such images have a say only on their own.
        photos = [name for name, s in self._projector.cameras.items() if holds_photos(s)]
        notes = [*self._projector.notes, *self._sweeps.notes(self._projector.lidar.name)]
        notes += [
            f"{name}: motion was not compensated in {count:,} frames, as {cause}."
            for name, camera in cameras.items()
            for cause, count in camera.uncompensated.items()
            if self._projector.tree.track
        ]
        return {
            "format_version": FORMAT_VERSION,
            **scores.overall({name: entries[name] for name in photos or entries}),
            "motion_compensated": not any(camera.uncompensated for camera in cameras.values()),
            "lidar": self._projector.lidar.name,
            "frames": len(frames),
            "notes": notes,
            "warnings": [*source_warnings(frames), *self._problems.values()],
            "matching": self._matching(),
            "cameras": entries,
        }

    def _account(self, index: int, drawn: Collection[str]) -> None:
        if isinstance(self._frames, BagFrames):
            self._frames.account(index, drawn, self._problems)

    def _matching(self) -> dict[str, Any] | None:
        if not isinstance(self._frames, BagFrames):
            return None
        accounts = self._frames.alignment.accounts()
        used = self._projector.lidar, *self._projector.cameras.values()
        return {stream.topic: accounts[stream.topic] for stream in used}

    def _speeds_m_s(self) -> dict[int, float]:
        speeds, lidar, tree = {}, self._projector.lidar, self._projector.tree
        for index, frame in enumerate(self._frames if tree.track else ()):
            if (time_ns := time_ns_of(frame.captures[lidar.name])) is not None:
                with suppress(NoPose):
                    speeds[index] = float(np.linalg.norm(tree.rates(lidar.frame_id, time_ns)[0]))
        return speeds

    def _load_shots(self, frame: AlignedFrame) -> Iterator[tuple[str, Shot]]:
        for name, camera in self._cameras.items():
            if name not in frame.captures:
                camera.left_out["no_image"] += 1
                continue
            try:
                shot = load_shot(self._projector, frame, name)
            except BadInputError as error:
                camera.left_out["unusable_image"] += 1
                self._problems.setdefault(name, str(error))
            except NoPose as error:
                camera.left_out["no_mount"] += 1
                self._problems.setdefault(name, f"{name} has no mount in {frame.name}: {error}.")
            else:
                camera.uncompensated.update(filter(None, [shot.view.uncompensated]))
                yield name, shot

    def _measure_objects(self, frame: AlignedFrame, sweep: Sweep, shots: dict[str, Shot]) -> None:
        if not self._truth or sweep.time_ns is None:
            return
        with suppress(NoPose):
            (pose,) = self._projector.tree.world_from(self._projector.lidar.frame_id, sweep.time_ns)
            boxes = self._truth.boxes(sweep.time_ns)
            hits = moving_objects.moving_hits(sweep, boxes, pose) if boxes else []
            for name, shot in shots.items():
                seen = self._truth.seen_in(frame.captures[name])
                offsets = moving_objects.object_offsets(hits, shot.view, shot.exposure_s or 0, seen)
                self._cameras[name].offsets += offsets

    def _draw(self, frame: str, sweep: Sweep, shots: dict[str, Shot], judged: bool) -> list[_Drawn]:
        found, drawn = edges_near(sweep, [shot.view for shot in shots.values()]), []
        for name, shot in shots.items():
            gaps_px, evidence = shot.examine(found)
            seen = shot.view.project(sweep)
            draw_points(shot.picture, seen)
            picture = cv2.imencode(".png", shot.picture)[1]
            write_new(self._folder / "overlays" / name / f"{frame}.png", picture.data)
            if self._save_points:
                np.save(file := io.BytesIO(), np.column_stack(seen))
                write_new(self._folder / "points" / name / f"{frame}.npy", file.getbuffer())
            is_evidence = judged and not (self._knows_motion and shot.view.uncompensated)
            row = scores.row(frame, shot, len(seen.indices), gaps_px)
            drawn.append(_Drawn(name, row, evidence if is_evidence else None))
        return drawn

    def _entry(self, name: str, camera: _Camera) -> dict[str, Any]:
        lens = self._projector.lens(name)
        verdict = judge(camera.evidence, lens, knows_motion=self._knows_motion)
        if verdict.verdict == UNDETERMINED and camera.rows:
            judged = [self._frames[index] for index in sorted(self._judged)]
            verdict = find_mix_up(self._projector, judged, name) or verdict
        if verdict.verdict == UNDETERMINED and camera.rows and not scores.has_points(camera.rows):
            reason = (
                "No LiDAR point lands in the image; the transform is wrong, or the views differ."
            )
            verdict = Verdict(EXTRINSICS, reason, {})
        stream, figures = self._projector.cameras[name], dict(verdict.figures)
        if late_ms := figures.get("camera_late_ms"):
            figures["suggested_offset_s"] = round(stream.offset_ns / 1e9 - late_ms / 1e3, 4)
        return {
            "topic": stream.topic,
            "verdict": verdict.verdict,
            "reason": verdict.reason,
            **figures,
            **scores.summarise(camera.rows),
            "reach_px": round(reach_px(lens), 1),
            "moving_objects": self._truth and moving_objects.summarise_offsets(camera.offsets),
            "left_out": dict(camera.left_out),
            "frames": camera.rows,
        }
