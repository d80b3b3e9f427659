"""`calibrate scene`, from a source to its files and its report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.calibration import results
from carla_sync.calibration.results import Output, Overlay, Report, plain
from carla_sync.calibration.scene import (
    FOLDS,
    LEAST_FRAMES,
    REACH_DEG,
    Estimate,
    Look,
    SceneResult,
    refine,
)
from carla_sync.calibration.sources import open_pair
from carla_sync.datasets.extrinsics import Extrinsics, read_extrinsics
from carla_sync.datasets.frame_tree import FrameTree
from carla_sync.datasets.frames import AlignedFrame, AlignedFrames, Stream
from carla_sync.datasets.projection import Projector, Viewing, lens_of
from carla_sync.datasets.sweeps import time_ns_of
from carla_sync.datasets.working import source_warnings
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.quality import edges
from carla_sync.quality.agreement import COARSE_DEG, FINE_DEG, STRIPS, Sighting
from carla_sync.quality.corrections import MAX_DELAY_S
from carla_sync.quality.cues import INTENSITY_FIELDS, LEAST_CUES, find_cues
from carla_sync.quality.shots import edges_near, load_shot

_CAMERA = "the camera's optical frame"
_OVERLAYS = 6


@dataclass(frozen=True)
class Options:
    camera: str | None = None
    lidar: str | None = None
    initial: Path | None = None
    frames: int = 24


def run(
    source: Path, output: Output, options: Options, show: Callable[[float], None] = lambda _: None
) -> Report:
    initial = read_extrinsics(options.initial) if options.initial else None
    with open_pair(source, options.camera, options.lidar) as (frames, camera, lidar):
        pairs = _Pairs(frames, camera, lidar, initial)
        chosen = pairs.choose(options.frames)
        used = []
        for done, frame in enumerate(chosen):
            if look := pairs.look(frame):
                used.append((frame, look))
            show((done + 1) / len(chosen))
        result = _refined([look for _, look in used], pairs)

        start = str(options.initial or "the recorded transform")
        gaps_px = pairs.gaps_px([frame for frame, _ in used], result.without_fold)
        optical_from_lidar = inverse(lens_of(camera)[1]) @ result.estimate.camera_from_lidar
        found = Extrinsics(optical_from_lidar, *(s.frame_id or s.name for s in (camera, lidar)))
        offset_s = None
        if result.delay_deviation_s is not None:
            offset_s = result.estimate.delay_s + (camera.offset_ns - lidar.offset_ns) / 1e9
        warnings = [*source_warnings(frames), *pairs.warnings(), *_warnings(result)]
        figures = _figures(result, offset_s, gaps_px, start)
        figures |= {"frames": [frame.name for frame, _ in used], "warnings": warnings}
        shown = used[:: -(-len(used) // _OVERLAYS)]
        overlays = (pairs.overlay(frame, result.estimate) for frame, _ in shown)
        output.write(found.as_yaml(_deviations(result), figures), overlays)
    lines = [
        f"{output.path}: {found.lidar_frame} to {found.camera_frame}, {len(used)} of "
        f"{len(frames)} frames",
        "",
        *results.transform_lines(optical_from_lidar, result.uncertainty, _CAMERA, "The LiDAR"),
        *_lines(result, offset_s, gaps_px, start),
        "",
        f"Overlays: {output.overlays}",
    ]
    return Report(lines, warnings)


class _Pairs:
    """One camera's frames, under any estimate."""

    def __init__(
        self, frames: AlignedFrames, camera: Stream, lidar: Stream, initial: Extrinsics | None
    ) -> None:
        self.camera, self._frames, self._lidar = camera, frames, lidar
        if lidar.name != frames.reference:
            raise BadInputError(
                f"The folder's frames follow {frames.reference}; unpack the bag again with "
                f"--reference {lidar.topic or lidar.name}."
            )
        tree = FrameTree(frames.static_transforms, frames.poses, lidar.frame_id)
        is_mounted = camera.frame_id != lidar.frame_id and tree.connects(
            camera.frame_id, lidar.frame_id
        )
        if not initial and not is_mounted:
            raise BadInputError(
                f"No transform links {camera.topic or camera.name} to the LiDAR; give a rough "
                "camera_from_lidar with --initial FILE."
            )
        given = [replace(initial, camera_frame=camera.name)] if initial else []
        self._projector = Projector(frames, Viewing([camera.name], given))
        self._lens = self._projector.lens(camera.name)
        first_ns = time_ns_of(frames[0].captures[lidar.name]) or 0
        try:
            self.start = Estimate(self._projector.mount(camera.name, first_ns), 0.0)
        except NoPose:
            raise BadInputError(
                f"{camera.topic} has no fixed mount on tf; give one with --initial FILE."
            ) from None

    def choose(self, count: int) -> list[AlignedFrame]:
        """Spread over the source, where poses cover any delay if there are poses at all."""
        paired = [frame for frame in self._frames if self.camera.name in frame.captures]
        spread = np.linspace(0, len(paired) - 1, min(4 * count, len(paired))).round().astype(int)
        paired = [paired[index] for index in spread]
        covered = [
            frame
            for frame in paired
            if all(self._motion(frame, s) is not None for s in (-MAX_DELAY_S, 0, MAX_DELAY_S))
        ]
        usable = covered if 2 * len(covered) > len(paired) else paired
        places = np.linspace(0, len(usable) - 1, min(count, len(usable))).round().astype(int)
        return [usable[index] for index in places]

    def look(self, frame: AlignedFrame) -> Look | None:
        shot, sweep = (
            load_shot(self._projector, frame, self.camera.name),
            self._projector.sweep(frame),
        )
        pose, intensity = self.pose(frame, self.start), sweep.field(*INTENSITY_FIELDS)
        cues = find_cues(sweep.xyz, intensity, self._lens, pose)
        if len(cues.xyz) < LEAST_CUES:
            return None
        sighting = Sighting(cues, shot.picture, self._lens, pose, (COARSE_DEG, FINE_DEG))
        return Look(sighting, partial(self.pose, frame), shot.rates)

    def pose(self, frame: AlignedFrame, estimate: Estimate) -> Array:
        motion = self._motion(frame, estimate.delay_s)
        return estimate.camera_from_lidar @ (np.eye(4) if motion is None else motion)

    def gaps_px(self, frames: Sequence[AlignedFrame], without_fold: Sequence[Estimate]) -> Array:
        """`overlay`'s score at the start, and under the estimates that did not see each edge."""
        lens, gaps_px = self._lens, []
        for frame in frames:
            shot = load_shot(self._projector, frame, self.camera.name)
            found = edges_near(self._projector.sweep(frame), [shot.view])
            distances = edges.edge_distances(edges.image_edges(shot.picture, lens))
            seen = lens.in_view(transform_points(self.pose(frame, self.start), found.xyz))
            folds = (seen.pixels[:, 0] * STRIPS / lens.width).astype(int) % FOLDS
            for fold, model in enumerate(without_fold):
                part = edges.DepthEdges(*(column[seen.indices[folds == fold]] for column in found))
                poses = (self.pose(frame, estimate) for estimate in (self.start, model))
                gaps_px.append([edges.edge_gaps_px(part, distances, lens, pose) for pose in poses])
        sides = map(np.concatenate, zip(*gaps_px, strict=True))
        return np.array([side.mean() if len(side) else np.nan for side in sides])

    def overlay(self, frame: AlignedFrame, estimate: Estimate) -> Overlay:
        image, xyz = (
            self._projector.image(frame, self.camera.name),
            self._projector.sweep(frame).xyz,
        )
        moved = (transform_points(self.pose(frame, one), xyz) for one in (self.start, estimate))
        pictures = (results.cloud_picture(image, self._lens.in_view(points)) for points in moved)
        return Overlay(frame.name, *pictures)

    def warnings(self) -> Iterator[str]:
        if not self._projector.tree.track:
            yield "The source has no poses, so the vehicle is taken to stand still in each frame."

    def _motion(self, frame: AlignedFrame, delay_s: float) -> Array | None:
        """The LiDAR at the exposure from the LiDAR at its sweep. None where that is unknown."""
        sweep_ns, image_ns = (
            time_ns_of(frame.captures[s.name]) for s in (self._lidar, self.camera)
        )
        if sweep_ns is not None and image_ns is not None:
            with suppress(NoPose):
                times_ns = [sweep_ns, image_ns + round(delay_s * 1e9)]
                at_sweep, at_image = self._projector.tree.world_from(self._lidar.frame_id, times_ns)
                return inverse(at_image) @ at_sweep
        return None


def _refined(looks: Sequence[Look], pairs: _Pairs) -> SceneResult:
    name = pairs.camera.topic or pairs.camera.name
    if not looks:
        raise CarlaSyncError(
            f"The LiDAR sees almost no edges in the view of {name}; check that the start leads "
            "from the LiDAR to the optical frame, and record poles, cars or markings."
        )
    result = refine(looks, pairs.start.camera_from_lidar)
    if not result.beats_chance:
        raise CarlaSyncError(
            f"The LiDAR's edges meet those of {name} no better than by chance; start within "
            f"{REACH_DEG:g} degrees, as `carla-sync overlay` shows, or give more frames."
        )
    return result


def _warnings(result: SceneResult) -> Iterator[str]:
    weak = results.undetermined_warnings(result.uncertainty, _CAMERA, "add varied, nearby scenes")
    yield from (line for line in weak if result.tested_translation or "rotation" in line)
    if not result.stands_out:
        yield (
            "The best fit barely stands out, and is chance unless the start was within "
            f"{REACH_DEG:g} degrees; look at the overlays, or give more frames."
        )
    if not result.tested_translation:
        yield f"The translation is undetermined and kept as given; it takes {LEAST_FRAMES} frames."
    if result.delay_deviation_s is None:
        yield "The time offset is undetermined; it takes poses, and a drive with turns or stops."


def _deviations(result: SceneResult) -> dict[str, Any]:
    entries = results.deviation_entries(result.uncertainty)
    if not result.tested_translation:
        entries["translation_m"] = [None] * 3
    return entries | {"time_offset_s": result.delay_deviation_s and plain(result.delay_deviation_s)}


def _figures(
    result: SceneResult, offset_s: float | None, gaps_px: Array, start: str
) -> dict[str, Any]:
    return {
        "time_offset_s": offset_s and plain(offset_s),
        "undetermined": results.undetermined_entries(result.uncertainty),
        "translation_refined": result.moved_translation,
        "held_out_edge_gap_px": plain(gaps_px[1], 3),
        "held_out_agreement": plain(result.held_out_score, 2),
        "start": {
            "source": start,
            "error": plain(gaps_px[0], 3),
            "agreement": plain(result.start_score, 2),
            "improved": result.improved,
        },
    }


def _lines(
    result: SceneResult, offset_s: float | None, gaps_px: Array, start: str
) -> Iterator[str]:
    if offset_s is not None and result.delay_deviation_s is not None:
        deviation_ms = 1e3 * result.delay_deviation_s
        yield f"Add to the camera's stamps: {1e3 * offset_s:.1f} +/- {deviation_ms:.1f} ms"
    yield "Held-out depth edges miss the image's by {1:.2f} px, and at the start by {0:.2f}".format(
        *gaps_px
    )
    scores = f"held-out agreement {result.held_out_score:.1f} against {result.start_score:.1f}"
    if not result.improved:
        yield f"The search found nothing better than {start} ({scores}), so the file keeps that."
    else:
        kept = "" if result.moved_translation else " Its translation is kept."
        yield f"This improves on {start} ({scores}).{kept}"
