"""Loads a cloud as a sweep: its valid points, de-skewed to one instant."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from carla_sync.dataset.matching_options import require_choice
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.files.text import counted
from carla_sync.geometry.trajectories import NoPose, deskew
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages.point_times import (
    SHARE_OF_SWEEP,
    TIME_UNITS,
    UnusablePointTimes,
    point_times,
)

INTENSITY_FIELDS = ("intensity", "reflectivity", "signal", "i")
# Even a cloud in UTM stays below this. Some drivers mark a miss with the largest float.
_OFF_EARTH_M = 1e8
# A simulated sweep that needs no point times.
_ONE_INSTANT = "one-instant"


@dataclass(frozen=True)
class Deskewing:
    """Holds the options for de-skewing. Those left as None are worked out from the point times."""

    enabled: bool = True
    # `seconds`, `milliseconds`, `microseconds` or `nanoseconds`.
    unit: str | None = None
    # `start`, `middle` or `end` of the sweep.
    stamp_marks: str | None = None
    # `stamp`, `start` or `end`: the instant that the clouds are already de-skewed to.
    deskewed_to: str | None = None

    def __post_init__(self) -> None:
        require_choice("unit", self.unit, TIME_UNITS)
        require_choice("stamp_marks", self.stamp_marks, SHARE_OF_SWEEP)
        require_choice("deskewed_to", self.deskewed_to, ("stamp", "start", "end"))


@dataclass(frozen=True, eq=False)
class Sweep:
    """Holds the valid points of a cloud. A point is invalid if it is at the origin, is not a
    number, or is absurdly far away."""

    # These are N x 3 float32, in the sensor's frame, or the vehicle's if the cloud was in a world
    # frame. They are at `time_ns` if de-skewed, and otherwise as measured.
    xyz: Array
    # This is each point's index in the flattened cloud.
    indices: Array
    # The whole cloud as recorded, flattened.
    cloud: Array
    # The stamp plus the stream's offset. None in a folder made by hand.
    time_ns: int | None
    # When each point was measured, from `time_ns`. None without usable point times.
    offsets_s: Array | None = None
    # The fields whose times de-skewed it. Empty if it was not de-skewed.
    deskewed_by: tuple[str, ...] = ()
    # These say how the point times were used, as a code and as a clause.
    outcome: str = "no-point-times"
    timing: str = "no point times, so its points are taken to be measured at one instant"
    # If the points were moved out of their message's own frame, this is the transform.
    sweep_from_cloud: Array | None = None

    @property
    def is_deskewed(self) -> bool:
        return bool(self.deskewed_by)

    def as_cloud(self) -> Array:
        """Returns the flattened cloud with this sweep's coordinates. Time fields that have been
        applied are renamed `measured_...`, so that nobody de-skews twice."""
        layout = self.cloud.dtype
        names = [f"measured_{n}" if n in self.deskewed_by else n for n in layout.names or ()]
        cloud = self.cloud.astype([(name, layout[i]) for i, name in enumerate(names)])
        xyz = self.xyz
        if self.sweep_from_cloud is not None:
            xyz = transform_points(inverse(self.sweep_from_cloud), xyz)
        for axis, values in zip("xyz", xyz.T, strict=True):
            cloud[axis][self.indices] = values
        return cloud

    def field(self, *names: str) -> Array | None:
        """Returns one value for each valid point, from the first of the named fields that the cloud
        has, or None if it has none of them."""
        field = first_field(self.cloud, names)
        return None if field is None else field[self.indices]


def first_field(cloud: Array, names: Sequence[str]) -> Array | None:
    """Returns the values of the first named field that a flattened cloud has, or None. A field with
    several values for each point does not count."""
    found = (cloud[name] for name in names if name in (cloud.dtype.names or ()))
    return next((field for field in found if field.ndim == 1), None)


def time_ns_of(capture: Capture) -> int | None:
    """Returns a capture's stamp plus its stream's time offset, or None if it has no stamp."""
    return None if capture.stamp_ns is None else capture.stamp_ns + capture.stream.offset_ns


def load_sweep(
    capture: Capture, tree: TransformBuffer, deskewing: Deskewing, frame_id: str | None = None
) -> Sweep:
    """Loads a cloud's valid points, and de-skews them if it can. They are returned in `frame_id`,
    or by default in the message's own frame."""
    own, time_ns = capture.frame_id, time_ns_of(capture)
    if frame_id is None or own == frame_id:
        return _deskewed(_valid_points(capture), capture, tree, deskewing)
    where = f"A cloud of {capture.stream} is in the frame {own}"
    if not tree.connects(own, frame_id):
        raise BadInputError(f"{where}, which no transform links to {frame_id}; record /tf_static.")
    try:
        moving = tree.mount(frame_id, own, time_ns or 0)
    except NoPose as error:
        raise BadInputError(f"{where}, and has no pose, as {error}.") from None
    if tree.is_world(own):
        timing = "in a world frame, so taken as already de-skewed"
        sweep = replace(_valid_points(capture, float), outcome="in-world", timing=timing)
    else:
        sweep = _deskewed(_valid_points(capture), capture, tree, deskewing)
    xyz = transform_points(moving, sweep.xyz).astype(np.float32)
    return replace(sweep, xyz=xyz, sweep_from_cloud=moving)


def valid_indices(xyz: Array) -> Array:
    """Returns the indices of the 3 x N points that are valid LiDAR returns."""
    with np.errstate(invalid="ignore"):
        return np.flatnonzero((abs(xyz) < _OFF_EARTH_M).all(axis=0) & xyz.any(axis=0))


def _valid_points(capture: Capture, precision: type = np.float32) -> Sweep:
    cloud, stream = capture.load().reshape(-1), capture.stream
    if not {"x", "y", "z"} <= set(cloud.dtype.names or ()):
        raise BadInputError(
            f"{capture.file or stream.topic} has no x, y and z fields; choose another cloud."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        xyz: Array = np.array([cloud[axis] for axis in "xyz"], precision)
    index = valid_indices(xyz)
    sweep = Sweep(xyz.take(index, axis=1).T, index, cloud, time_ns_of(capture))
    return replace(sweep, outcome=_ONE_INSTANT) if stream.is_simulated else sweep


def _deskewed(sweep: Sweep, capture: Capture, tree: TransformBuffer, deskewing: Deskewing) -> Sweep:
    cloud, index = sweep.cloud, sweep.indices

    def as_measured(outcome: str, cause: object) -> Sweep:
        return replace(sweep, outcome=outcome, timing=f"not de-skewed, as {cause}")

    if not deskewing.enabled:
        return as_measured("deskew-off", "asked")
    if capture.stamp_ns is None or sweep.time_ns is None:
        return as_measured("no-stamps", "it has no stamps")
    try:
        times = point_times(cloud, capture.stamp_ns, deskewing.unit, deskewing.stamp_marks)
    except UnusablePointTimes as error:
        return as_measured("unusable-point-times", error)
    if times is None or not len(index):
        return sweep
    # A point whose own time is not in the sweep stays where it was measured.
    offsets_s = times.offsets_s[index]
    offsets_s[~((offsets_s >= times.first_s - 1e-6) & (offsets_s <= times.last_s + 1e-6))] = 0
    timing, fields = f"de-skewed to its stamp; {times.describe()}", times.fields
    poses = partial(tree.world_from, capture.frame_id)
    try:
        if instant := deskewing.deskewed_to:
            at_s = {"start": times.first_s, "end": times.last_s}.get(instant, 0)
            still, timing = sweep.xyz, "already de-skewed"
            if at_s:
                still = deskew(still, np.full(len(index), at_s), sweep.time_ns, poses)
        else:
            still = deskew(sweep.xyz, offsets_s, sweep.time_ns, poses)
    except NoPose as error:
        return replace(as_measured("no-pose", error), offsets_s=offsets_s)
    return replace(
        sweep, xyz=still, offsets_s=offsets_s, deskewed_by=fields, outcome="deskewed", timing=timing
    )


class SweepTally:
    """Counts one LiDAR's valid points, and how many of its sweeps were de-skewed or why not, and
    reports them as notes."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        # Sweeps differ a little in length, and the first wording of each outcome stands for all.
        self._wording: dict[str, str] = {}
        self.valid_points = self.invalid_points = 0

    def add(self, sweep: Sweep) -> None:
        self._counts[sweep.outcome] += 1
        self._wording.setdefault(sweep.outcome, sweep.timing)
        self.valid_points += len(sweep.indices)
        self.invalid_points += len(sweep.cloud) - len(sweep.indices)

    def require_points(self, name: str) -> None:
        if self._counts and not self.valid_points:
            raise CarlaSyncError(
                f"The clouds of {name} are empty or hold no return; check the LiDAR's driver, or "
                "choose another cloud.",
                Option("reference"),
            )

    def timing_notes(self, name: str) -> list[Note]:
        return [
            Note(outcome, f"{name}, {count:,} of its clouds: {self._wording[outcome]}.")
            for outcome, count in self._counts.items()
            if outcome != _ONE_INSTANT
        ]

    def notes(self, name: str) -> list[Note]:
        misses = f"{name}: left out {counted(self.invalid_points, 'point')} with no return."
        return self.timing_notes(name) + (
            [Note("no-return", misses)] if self.invalid_points else []
        )
