"""A sensor as the checks see it: what they examine, and what they have corrected."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.checks.findings import Finding
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.transforms.buffer import TransformBuffer


class Use(Enum):
    """What a job needs from a sensor. This decides which checks apply to it."""

    # A camera's model.
    INTRINSICS = auto()
    # A LiDAR's points.
    SWEEPS = auto()
    # These findings are only reported by `inspect`. The readers either resolve them message by
    # message, or refuse the one look-up that they would spoil.
    CONVENTIONS = auto()


@dataclass(eq=False)
class Sensor:
    frames: AlignedFrames
    stream: Stream
    # The user's options at first. A check fills in what it finds out.
    deskewing: Deskewing
    rectified: bool | None
    # The findings of each check that has run.
    findings: dict["Check", list[Finding]] = field(default_factory=dict)

    @staticmethod
    def of(
        frames: AlignedFrames,
        stream: Stream,
        deskewing: Deskewing = Deskewing(),  # noqa: B008
        rectified: bool | None = None,
    ) -> "Sensor":
        """Gives the same object for the same options, so that no check runs twice."""
        new = Sensor(frames, stream, deskewing, rectified)
        return frames.checked.setdefault((stream.name, deskewing, rectified), new)

    @property
    def topic(self) -> str:
        return str(self.stream)

    @property
    def tree(self) -> TransformBuffer:
        return self.frames.transform_buffer(self.stream.frame_id)


# A check either corrects its sensor and yields a warning, or yields an error that names the option
# that decides. It yields nothing for good data, and reads only a few messages.
Check = Callable[[Sensor], Iterable[Finding]]
