"""Holds one open bag or folder, with the readers that its frames share."""

from contextlib import suppress
from functools import cached_property

from carla_sync.dataset.cameras.projection import (
    ProjectionOptions,
    Projector,
    lidar_of,
)
from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.road_map import road_map_of
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.maps.vector_map import VectorMap


class Source:
    """Holds one open bag or folder, with its projector, ground truth and map. Each of those is
    created on first use, so that missing data fails only the calls that need it."""

    def __init__(self, frames: AlignedFrames, options: ProjectionOptions) -> None:
        self.frames, self.options = frames, options
        self.cameras = [name for name, s in frames.streams.items() if s.is_camera]

    @cached_property
    def projector(self) -> Projector:
        return Projector(self.frames, self.options)

    @cached_property
    def truth(self) -> GroundTruth:
        return GroundTruth(self.frames)

    @cached_property
    def road_map(self) -> VectorMap | None:
        return road_map_of(self.frames, self.tree)

    @cached_property
    def lidar(self) -> Stream:
        return lidar_of(self.frames)

    @cached_property
    def has_lidar(self) -> bool:
        with suppress(BadInputError):
            return bool(self.lidar)
        return False

    @cached_property
    def lidar_goes_with_reference(self) -> bool:
        """Says whether there is a LiDAR, and it and the reference are both on the vehicle or both
        fixed in the world."""
        frames = self.frames
        reference = frames.streams[frames.reference]
        return self.has_lidar and frames.is_fixed(self.lidar) == frames.is_fixed(reference)

    @cached_property
    def camera_mounts(self) -> Projector:
        """Returns a projector that gives the cameras' transforms, even with no LiDAR."""
        if self.has_lidar:
            return self.projector
        return Projector(self.frames, self.options, has_lidar=False)

    @cached_property
    def sweeps(self) -> SweepReader:
        return SweepReader(self.frames, self.lidar, self.options.deskewing)

    @cached_property
    def sweeps_with_poses(self) -> SweepReader:
        """Returns a reader of the LiDAR's sweeps that also checks the vehicle's poses against them,
        even if no sweep needs de-skewing."""
        return SweepReader(self.frames, self.lidar, self.options.deskewing, uses_poses=True)

    @cached_property
    def tree(self) -> TransformBuffer:
        frames = self.frames
        sensor = self.lidar if self.lidar_goes_with_reference else frames.streams[frames.reference]
        reader = SweepReader(frames, sensor, Deskewing(enabled=False), uses_poses=True)
        with suppress(BadInputError):  # cameras help to tell which way is up, where they can
            self.projector.level()
        reader.level(world=True)
        return reader.tree
