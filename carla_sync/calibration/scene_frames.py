"""One camera's frames for `calibrate scene`, under any estimate of its mount and delay."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from carla_sync.alignment import edges
from carla_sync.alignment.agreement import COARSE_DEG, FINE_DEG, STRIPS, Sighting
from carla_sync.alignment.corrections import MAX_DELAY_S
from carla_sync.alignment.cues import LEAST_CUES, find_cues
from carla_sync.alignment.shots import edges_near, load_shot
from carla_sync.calibration import results
from carla_sync.calibration.results import Overlay
from carla_sync.calibration.scene import FOLDS, Estimate, Look, SceneResult
from carla_sync.calibration.sources import is_mounted
from carla_sync.dataset.extrinsics import Extrinsics
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Stream
from carla_sync.dataset.projection import Projector, Viewing
from carla_sync.dataset.sweeps import INTENSITY_FIELDS, time_ns_of
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points


class SceneFrames:
    def __init__(
        self, frames: AlignedFrames, camera: Stream, lidar: Stream, initial: Extrinsics | None
    ) -> None:
        self.camera, self._frames, self._lidar = camera, frames, lidar
        if lidar.name != frames.reference:
            raise BadInputError(
                f"The folder's frames follow {frames.reference}; unpack the bag again with "
                f"--reference {lidar.topic or lidar.name}."
            )
        tree = TransformBuffer(frames.static_transforms, frames.poses, lidar.frame_id)
        if not initial and not is_mounted(tree, camera, lidar):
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
        shot = load_shot(self._projector, frame, self.camera.name)
        sweep = self._projector.sweep(frame)
        pose, intensity = self.pose(frame, self.start), sweep.field(*INTENSITY_FIELDS)
        cues = find_cues(sweep.xyz, intensity, self._lens, pose)
        if len(cues.xyz) < LEAST_CUES:
            return None
        sighting = Sighting(cues, shot.picture, self._lens, pose, (COARSE_DEG, FINE_DEG))
        return Look(sighting, partial(self.pose, frame), shot.rates)

    def pose(self, frame: AlignedFrame, estimate: Estimate) -> Array:
        motion = self._motion(frame, estimate.delay_s)
        return estimate.camera_from_lidar @ (np.eye(4) if motion is None else motion)

    def gaps_px(self, frames: Sequence[AlignedFrame], result: SceneResult) -> Array:
        """`overlay`'s score at the start, and under the estimates that did not see each edge."""
        lens, gaps_px = self._lens, []
        for frame in frames:
            shot = load_shot(self._projector, frame, self.camera.name)
            found = edges_near(self._projector.sweep(frame), [shot.view])
            distances = edges.edge_distances(edges.image_edges(shot.picture, lens))
            seen = lens.in_view(transform_points(self.pose(frame, self.start), found.xyz))
            folds = (seen.pixels[:, 0] * STRIPS / lens.width).astype(int) % FOLDS
            for fold, model in enumerate(result.without_fold):
                part = edges.DepthEdges(*(column[seen.indices[folds == fold]] for column in found))
                poses = (self.pose(frame, estimate) for estimate in (result.start, model))
                gaps_px.append([edges.edge_gaps_px(part, distances, lens, pose) for pose in poses])
        sides = map(np.concatenate, zip(*gaps_px, strict=True))
        return np.array([side.mean() if len(side) else np.nan for side in sides])

    def overlay(self, frame: AlignedFrame, estimate: Estimate) -> Overlay:
        image = self._projector.image(frame, self.camera.name)
        xyz = self._projector.sweep(frame).xyz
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
