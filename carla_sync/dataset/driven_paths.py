"""Finds where each bag's vehicle drove, and how much the bags' paths overlap."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from carla_sync.bags.bag import Bag
from carla_sync.dataset.catalogue import Catalogue
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import FolderFrames, is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.streams import Role, candidates
from carla_sync.dataset.transforms.links import stem
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.motion import decode_sample
from carla_sync.recording.sidecar import Sidecar

# The next lane, and the oncoming one, show the same street.
NEAR_M = 5.0
# Frames that stay put from one run to the next. `odom` starts wherever the vehicle does.
_FIXED_WORLDS = ("map", "world", "utm", "earth")
# A longer step is a jump of the poses, and nothing was driven in between.
_LONGEST_STEP_M = 100.0
_EARTH_RADIUS_M = 6_371_000.0


class DrivenPath(NamedTuple):
    """Holds the positions that a vehicle drove through, and names the world that they are in."""

    # Paths can be compared only if this is equal.
    world: str
    # N x 3, in the order of driving.
    xyz_m: Array


def simulated_world(sidecar: Sidecar) -> str:
    """Returns a name for the map of a simulated run. For the built-in simulator it includes the
    seed, since each seed generates a different street."""
    town = (sidecar.map or "").rpartition("/")[2].removesuffix("_Opt")
    return json.dumps([sidecar.simulator, town, sidecar.simulator == "builtin" and sidecar.seed])


def read_path(source: Path) -> DrivenPath | None:
    """Reads the path that a source's vehicle drove, or returns None if its positions cannot be
    compared with another recording's. Read errors are reported later, when the source is used."""
    with suppress(CarlaSyncError, DecodeError, OSError):
        if is_unpacked_folder(source):
            frames = FolderFrames(source)
            receivers = [name for name, s in frames.streams.items() if s.role is Role.GNSS]
            fixes = [c.load() for name in receivers[:1] for c in frames.captures(name)]
            return _by_gnss(fixes, frames.sidecar) or _by_poses(frames)
        with Bag(source) as bag:
            catalogue = Catalogue(bag)
            topics = [stream.topic for stream in catalogue.of_role(Role.GNSS)]
            values = [decode_sample(m) for topic in topics[:1] for m in bag.messages(topic)]
            if found := _by_gnss(values, catalogue.sidecar):
                return found
            streams = catalogue.streams.values()
            for sensor in candidates(streams, Role.LIDAR) or candidates(streams, Role.COLOUR):
                return _by_poses(BagFrames(catalogue, Matching(sensor.topic, [sensor.topic])))
    return None


def _by_gnss(
    fixes: Sequence[Array] | Sequence[dict[str, float]], sidecar: Sidecar | None
) -> DrivenPath | None:
    """Makes a path from real GNSS fixes. Altitude is left out, since its error is far larger than a
    street's width."""
    rows = [(fix["latitude_deg"], fix["longitude_deg"]) for fix in fixes if fix["status"] >= 0]
    angles = np.radians(np.array(rows, float).reshape(-1, 2))
    angles = angles[np.isfinite(angles).all(axis=1) & angles.any(axis=1)]
    if not len(angles) or (sidecar and sidecar.is_simulated):
        return None
    latitude, longitude = angles.T
    level = np.cos(latitude)
    rays = np.column_stack([level * np.cos(longitude), level * np.sin(longitude), np.sin(latitude)])
    return DrivenPath("GNSS", rays * _EARTH_RADIUS_M)


def _by_poses(frames: AlignedFrames) -> DrivenPath | None:
    track = frames.transform_buffer(frames.streams[frames.reference].frame_id).track
    if track and frames.sidecar and frames.sidecar.is_simulated:
        return DrivenPath(simulated_world(frames.sidecar), track.xyz_xyzw[:, :3])
    if track and stem(track.parent) in _FIXED_WORLDS:
        return DrivenPath(track.parent, track.xyz_xyzw[:, :3])
    return None


class PathOverlap:
    """Measures how much paths overlap, on a grid of 1 m cells. A bag is identified by its index in
    `paths`."""

    def __init__(self, paths: Sequence[DrivenPath | None]) -> None:
        worlds = sorted({path.world for path in paths if path})
        own = [np.empty((0, 4))] * len(paths)
        starts = np.full((len(paths), 4), np.nan)
        for number, path in enumerate(paths):
            if path:
                # A fourth coordinate keeps the worlds apart.
                apart_m = 2 * NEAR_M * worlds.index(path.world)
                own[number] = np.insert(_cells(path.xyz_m), 3, apart_m, axis=1)
                starts[number] = *path.xyz_m[0], apart_m
        cells, columns = np.unique(np.vstack(own), axis=0, return_inverse=True)
        lengths = [len(found) for found in own]
        places = np.repeat(np.arange(len(paths)), lengths), columns.ravel()
        # These matrices say, for each bag and cell, whether the bag was in the cell or near it.
        self._was_in = sparse.csr_matrix((np.ones(sum(lengths)), places), (len(paths), len(cells)))
        pairs = KDTree(cells).query_pairs(NEAR_M, output_type="ndarray")
        near = sparse.csr_matrix((np.ones(len(pairs)), tuple(pairs.T)), (len(cells),) * 2)
        self._was_near = (self._was_in @ (near + near.T + sparse.eye(len(cells)))).sign()
        shares = (self._was_in @ self._was_near.T).toarray() / np.maximum(lengths, 1)[:, None]
        # For each pair of bags, this is the share of the shorter path that is near the other.
        self.shares: Array = np.maximum(shares, shares.T)
        self.start_together: Array = np.linalg.norm(starts[:, None] - starts, axis=2) <= NEAR_M

    def share_near(self, bags: Collection[int], others: Collection[int]) -> float:
        """Returns the share of these bags' paths that lies near the path of any of the others."""
        visits, is_near = (
            np.asarray(matrix[list(rows)].sum(axis=0)).ravel()
            for matrix, rows in ((self._was_in, bags), (self._was_near, others))
        )
        return float(visits[is_near > 0].sum() / max(visits.sum(), 1))


def _cells(xyz_m: Array) -> Array:
    """Returns the 1 m cells that a path passes through. The path is interpolated, since a GNSS
    receiver gives a position only every few metres."""
    steps_m = np.linalg.norm(np.diff(xyz_m, axis=0), axis=1)
    counts = np.where(steps_m < _LONGEST_STEP_M, np.ceil(steps_m), 1).clip(min=1)
    knots = np.append(0, counts.cumsum())
    filled = [np.interp(np.arange(knots[-1] + 1), knots, axis) for axis in xyz_m.T]
    return np.unique(np.column_stack(filled).round() + 0.0, axis=0)
