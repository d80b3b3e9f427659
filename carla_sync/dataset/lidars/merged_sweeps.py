"""Merges several sweeps of a LiDAR into one denser cloud, as nuScenes detectors expect."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.recording.sidecar import EgoBox


@dataclass(frozen=True, eq=False)
class MergedSweeps:
    """Holds the points of several sweeps, those of the newest first."""

    # N x 3 float32, in the LiDAR's frame at the newest sweep's time.
    xyz: Array
    # For each point, how much older its sweep is than the newest.
    age_s: Array
    _sweeps: list[Sweep]

    def field(self, *names: str) -> Array | None:
        """Returns one value for each merged point, from the first of the named fields that each
        cloud has, as in `field("intensity", "i")`. Returns None if a cloud has none of them."""
        parts = [part for sweep in self._sweeps if (part := sweep.field(*names)) is not None]
        return np.concatenate(parts) if len(parts) == len(self._sweeps) else None


def merge_sweeps(
    newest: Sweep, earlier: Iterable[Sweep], reader: SweepReader, ego_box: EgoBox | None
) -> MergedSweeps:
    """Transforms earlier sweeps into the coordinates of the newest one, and joins them all.
    `earlier` goes back in time, and is read until the clock jumps or a pose is missing. Earlier
    points inside `ego_box`, the vehicle's own body, are dropped."""
    tree, sweeps = reader.tree, [newest]
    newest_ns = newest.time_ns or 0
    for sweep in earlier:
        time_ns = sweep.time_ns or 0
        if time_ns > (sweeps[-1].time_ns or 0):
            break
        try:
            now, then = tree.world_from(reader.frame_id, [newest_ns, time_ns])
            ego_from_lidar = tree.mount(tree.ego, reader.frame_id, time_ns)
        except NoPose:
            break
        xyz, indices = sweep.xyz, sweep.indices
        if ego_box:  # the vehicle's own body would leave a trail behind it
            is_other = ~ego_box.holds(transform_points(ego_from_lidar, xyz))
            xyz, indices = xyz[is_other], indices[is_other]
        moved = transform_points(inverse(now) @ then, xyz)
        sweeps.append(replace(sweep, xyz=moved, indices=indices))
    ages_s = np.array([(newest_ns - (sweep.time_ns or 0)) / 1e9 for sweep in sweeps], np.float32)
    return MergedSweeps(
        np.concatenate([sweep.xyz for sweep in sweeps]),
        np.repeat(ages_s, [len(sweep.xyz) for sweep in sweeps]),
        sweeps,
    )
