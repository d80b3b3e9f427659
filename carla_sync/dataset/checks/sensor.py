"""Defines the sensor that the checks examine and correct."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.checks.findings import Finding
from carla_sync.dataset.lidars.sweeps import Deskewing, load_sweep
from carla_sync.dataset.sources.frames import AlignedFrames, Capture, Item
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array


class Use(Enum):
    """Names what a command needs from a sensor, such as its points or its poses. This decides which
    checks are run on the sensor."""

    # A camera's model.
    INTRINSICS = auto()
    # A LiDAR's points.
    SWEEPS = auto()
    # The poses of the vehicle that carries a LiDAR.
    POSES = auto()
    # A LiDAR's point times, to de-skew it.
    POINT_TIMES = auto()
    # A camera's extrinsics on tf.
    MOUNT = auto()
    # A frame of the vehicle that has z up.
    LEVEL_VEHICLE = auto()
    # A world that has z up.
    LEVEL_WORLD = auto()
    # These findings are only reported by `inspect`. The readers either resolve them message by
    # message, or refuse the one look-up that they would spoil.
    CONVENTIONS = auto()


@dataclass(eq=False)
class Sensor:
    """Holds one camera or LiDAR that is being checked, with the checks' findings and
    corrections."""

    frames: AlignedFrames
    stream: Stream
    # The user's options at first. A check fills in what it finds out.
    deskewing: Deskewing
    rectified: bool | None
    # A camera has the LiDAR that it is used with, and may have x forward in its frame, not z.
    lidar: "Sensor | None" = None
    has_x_forward: bool = False
    # A LiDAR has a transform to each camera's optical frame. The flag says if tf gave any.
    camera_mounts: list[Array] = field(default_factory=list)
    has_cameras_on_tf: bool = False
    # The findings of each check that has run.
    findings: dict["Check", list[Finding]] = field(default_factory=dict)

    @staticmethod
    def of(
        frames: AlignedFrames,
        stream: Stream,
        deskewing: Deskewing = Deskewing(),  # noqa: B008
        rectified: bool | None = None,
    ) -> "Sensor":
        """Returns the cached sensor for this stream and these options, so no check runs twice."""
        new = Sensor(frames, stream, deskewing, rectified)
        return frames.checked.setdefault((stream.name, deskewing, rectified), new)

    @property
    def topic(self) -> str:
        return str(self.stream)

    @property
    def tree(self) -> TransformBuffer:
        return self.frames.transform_buffer(self.stream.frame_id)

    def trusts(self, code: str) -> bool:
        """Says whether the user has turned off the check with this code."""
        return code in self.tree.choice.trust

    @cached_property
    def sweeps(self) -> list[Capture]:
        """Lists a LiDAR's clouds that are stamped and have its usual `frame_id`. Other sensors have
        none."""
        if self.stream.role is not Role.LIDAR:
            return []
        captures = self.frames.captures(self.stream.name)
        return [c for c in captures if c.stamp_ns != 0 and c.frame_id == self.stream.frame_id]

    def points(self, capture: Capture, frame_id: str | None = None) -> Array:
        """Returns a cloud's N x 3 points without de-skewing, or an empty array if it cannot be
        read."""
        with suppress(BadInputError):  # the job reports this when the frame's turn comes
            return load_sweep(capture, self.tree, Deskewing(enabled=False), frame_id).xyz
        return np.zeros((0, 3), np.float32)


def samples(items: Sequence[Item], count: int) -> list[Item]:
    """Returns up to `count` items, evenly spaced, and away from the ends if there are enough."""
    places = ((np.arange(count) + 0.5) * len(items) / count).astype(int)
    return [items[place] for place in np.unique(places)] if len(items) else []


# A check either corrects its sensor and yields a warning, or yields an error that names the option
# that decides. It yields nothing for good data, and reads only a few messages.
Check = Callable[[Sensor], Iterable[Finding]]
