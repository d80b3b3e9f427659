"""One frame's cloud in each of its images: loaded, then scored."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from carla_sync.alignment import edges
from carla_sync.alignment.corrections import Evidence
from carla_sync.dataset.frames import AlignedFrame
from carla_sync.dataset.images import as_bgr, holds_labels
from carla_sync.dataset.projection import Projector, View
from carla_sync.dataset.sweeps import Sweep, time_ns_of
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array

STILL_M_S, STILL_DEG_S = 0.3, 1.0


class Rates(NamedTuple):
    """A camera's, in its own axes."""

    velocity_m_s: Array
    angular_rad_s: Array

    @property
    def speed_m_s(self) -> float:
        return float(np.linalg.norm(self.velocity_m_s))

    @property
    def is_moving(self) -> bool:
        turn_deg_s = math.degrees(np.linalg.norm(self.angular_rad_s))
        return self.speed_m_s > STILL_M_S or turn_deg_s > STILL_DEG_S


@dataclass(frozen=True, eq=False)
class Shot:
    view: View
    # 8-bit BGR, and the shot's own to draw on.
    picture: Array
    # None where there are no poses.
    rates: Rates | None
    # From the sweep's time to the exposure. None where there are no stamps.
    exposure_s: float | None = None

    def examine(self, found: edges.DepthEdges) -> tuple[Array, Evidence]:
        """Each depth edge's gap in pixels, and what a verdict needs of this shot."""
        lens, camera_from_lidar = self.view.lens, self.view.camera_from_lidar
        outlines = edges.image_edges(self.picture, lens)
        rates = self.rates or Rates(np.zeros(3), np.zeros(3))
        seen = edges.edges_in_view(found, lens, camera_from_lidar)
        return (
            edges.edge_gaps_px(found, edges.edge_distances(outlines), lens, camera_from_lidar),
            Evidence(seen, np.packbits(outlines, axis=-1), *rates, rates.is_moving),
        )


def load_shot(projector: Projector, frame: AlignedFrame, camera: str) -> Shot:
    """Raises BadInputError for an image that cannot be used, and NoPose as `view` does."""
    capture, view = frame.captures[camera], projector.view(frame, camera)
    picture = as_bgr(projector.image(frame, camera), is_labels=holds_labels(capture.stream))
    sweep_ns, exposure_ns = time_ns_of(frame.captures[projector.lidar.name]), time_ns_of(capture)
    if sweep_ns is None or exposure_ns is None:
        return Shot(view, picture, None)
    rates = None
    with suppress(NoPose):
        mount = projector.mount(camera, exposure_ns)
        lidar_rates = projector.tree.rates(projector.lidar.frame_id, exposure_ns)
        velocity_m_s, angular_rad_s = (mount[:3, :3] @ rate for rate in lidar_rates)
        rates = Rates(velocity_m_s - np.cross(angular_rad_s, mount[:3, 3]), angular_rad_s)
    return Shot(view, picture, rates, (exposure_ns - sweep_ns) / 1e9)


def edges_near(sweep: Sweep, views: Sequence[View]) -> edges.DepthEdges:
    """One camera sees a fraction of a sweep, and the rest need not be searched."""
    near = np.zeros(len(sweep.xyz), bool)
    for lens, camera_from_lidar, _ in views:
        near[edges.near_view(sweep.xyz, lens, camera_from_lidar)] = True
    return edges.depth_edges(sweep.xyz[near])


def telling_frames(speeds_m_s: Mapping[int, float], count: int) -> set[int]:
    """Half spread over the drive and half over its speeds, which is what sets a wrong time apart
    from a wrong mount."""
    frames, speeds = np.array(list(speeds_m_s)), np.array(list(speeds_m_s.values()))
    if len(frames) <= count:
        return set(speeds_m_s)
    chosen = set(np.linspace(0, len(frames) - 1, count // 2).astype(int).tolist())
    for speed in np.linspace(speeds.min(), speeds.max(), count - len(chosen)):
        nearest = np.argsort(abs(speeds - speed), kind="stable")[:count].tolist()
        chosen.add(next(i for i in nearest if i not in chosen))
    return set(frames[list(chosen)].tolist())
