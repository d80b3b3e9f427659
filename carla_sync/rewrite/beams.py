"""Adds the offsets of `calibrate beams` to the points of a LiDAR's clouds."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.catalogue import Catalogue, Role, one_stream, streams_named
from carla_sync.dataset.lidars.rings import MOST_RINGS, coordinates, numbers_its_rings, ring_numbers
from carla_sync.dataset.lidars.sweeps import valid_indices
from carla_sync.errors import BadInputError
from carla_sync.files.config import read_document
from carla_sync.files.text import counted
from carla_sync.geometry.beams import with_beam_offsets
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Payload
from carla_sync.messages.clouds import stored_points

# A larger offset than these is taken for a mistake of units.
_LIMITS = {"elevation_offset_deg": 5.0, "range_offset_m": 1.0}


class BeamOffsets(NamedTuple):
    """Holds one file's elevation and range offset for each ring of a LiDAR."""

    path: Path
    elevation_deg: Array
    range_m: Array

    @property
    def checksum(self) -> int:
        return zlib.crc32(np.append(self.elevation_deg, self.range_m).astype("<f8").tobytes())

    def applied_to(self, data: bytes) -> bytes | None:
        """Returns a PointCloud2 with corrected x, y and z, or None if its rings are not known."""
        copy = bytearray(data)
        points = stored_points(Payload(cdr.POINT_CLOUD, "cdr", memoryview(copy)).message())
        cloud, fields = points.reshape(-1), points.dtype.names or ()
        if not all(axis in fields and points.dtype[axis].kind == "f" for axis in "xyz"):
            return None
        if not len(indices := valid_indices(np.array([cloud[axis] for axis in "xyz"]))):
            return data
        if (rings := ring_numbers(points, indices)) is None:
            return None
        spare = len(self.range_m) - 1 - rings.max()
        if spare and not numbers_its_rings(points):
            return None
        if spare < 0:
            raise BadInputError(
                f"{self.path} has offsets for {counted(len(self.range_m), 'ring')}, but a cloud "
                f"has a ring {rings.max()}; give the file of this LiDAR, or add zeros for the "
                "last rings."
            )
        xyz = coordinates(cloud, indices)
        xyz = with_beam_offsets(xyz, self.elevation_deg[rings], self.range_m[rings])
        for axis, values in zip("xyz", xyz.T, strict=True):
            points[axis][np.unravel_index(indices, points.shape)] = values
        return bytes(copy)


def read_beam_offsets(catalogue: Catalogue, paths: Sequence[Path]) -> dict[str, BeamOffsets]:
    """Reads the files that `calibrate beams` wrote, and returns their offsets by LiDAR topic. A
    file that names no LiDAR is for the bag's only one."""
    found: dict[str, BeamOffsets] = {}
    for path in paths:
        content, lidars = read_document(path).content, catalogue.of_role(Role.LIDAR)
        try:
            offsets = np.array([content[key] for key in _LIMITS], float)
        except (KeyError, TypeError, ValueError, OverflowError):
            offsets = np.zeros(0)
        is_table = offsets.ndim == 2 and 0 < offsets.shape[1] <= MOST_RINGS
        if not is_table or not (abs(offsets.T) <= list(_LIMITS.values())).all():
            raise BadInputError(
                f"{path} needs {' and '.join(_LIMITS)} as lists with a number for each ring, of at "
                "most 5 degrees and 1 m; write it with `carla-sync calibrate beams`."
            )
        name, frame_id = str(content.get("lidar") or ""), content.get("lidar_frame")
        named = streams_named(lidars, name) or [s for s in lidars if s.frame_id == frame_id]
        try:
            lidar = one_stream(named or lidars, Role.LIDAR)
        except BadInputError:
            raise BadInputError(
                f"Cannot tell which LiDAR {path} is for; set its key lidar to one of: "
                f"{', '.join(map(str, lidars)) or 'none, as the bag has none'}."
            ) from None
        if frame_id and not named:
            raise BadInputError(
                f"{path} is for {name or frame_id}, which the bag does not have; set its key "
                f"lidar to {lidar} if that is the same LiDAR."
            )
        if catalogue.bag.topics[lidar.topic].type != cdr.POINT_CLOUD:
            raise BadInputError(
                f"{lidar} is not a PointCloud2, so its points cannot be moved; record the driver's "
                "clouds."
            )
        if lidar.topic in found:
            raise BadInputError(
                f"{found[lidar.topic].path} and {path} are both for {lidar}; give one."
            )
        found[lidar.topic] = BeamOffsets(path, *offsets)
    return found
