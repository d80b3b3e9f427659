"""Works out which cloud topics come from the same LiDAR, which from a camera, and which are
maps."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.dataset.roles import RING_FIELDS
from carla_sync.dataset.sensors.recorded import Origins, RecordedTopic, is_incomplete
from carla_sync.dataset.streams import Origin, Role
from carla_sync.dataset.transforms.bag_transforms import BagTransforms
from carla_sync.dataset.transforms.links import BODY_NAMES, WORLD_NAMES, LinkTree, is_vehicle, stem
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, frame_name
from carla_sync.messages.kinds import Kind
from carla_sync.messages.point_times import TIME_FIELDS

_PROCESSED = (
    r"filter\w*|crop\w*|downsampl\w*|sampled|voxel\w*|\w*ground|obstacles?|segment\w*|cluster\w*"
    r"|deskew\w*|undistort\w*|rectified|compensat\w*|corrected|registered|transformed|effected"
    r"|colou?r(ed|i[sz]ed)|throttled?|debug|sharp|flat|surf\w*|corner|sync"
)
_MERGED = r"concat\w*|merged?|fus(ed|ion)|combined"
_MAPS = r"\w*map|\w*maps|occupancy|occupied|esdf|tsdf|surround|cost|clearing|trajectory"
# Fewer points than this say nothing of a cloud's shape.
_LEAST_POINTS, _QUERIES = 50, 500
# One cloud holds another if this share of the other's points lie this near to its own.
_HELD_SHARE, _NEAR_M = 0.9, 0.1


class CloudGrouping:
    """Sorts a bag's cloud topics into each sensor's main topic, copies, merged clouds and maps."""

    def __init__(
        self, bag: Bag, clouds: Sequence[RecordedTopic], cameras: Sequence[RecordedTopic]
    ) -> None:
        self._bag, self._cameras = bag, cameras
        self._clouds = [cloud for cloud in clouds if cloud.stream.role is not Role.EVENTS]

    def origins(self) -> Origins:
        """Finds the cloud topics that are not the main topic of a LiDAR or radar."""
        found: Origins = {}
        for cloud in self._clouds:
            if self._is_map(cloud):
                found[cloud] = Origin.MAP, []
            elif self._is_from_a_camera(cloud):
                found[cloud] = Origin.CAMERA_CLOUD, cloud.nearest(self._cameras)[:1]
        mains: list[RecordedTopic] = []
        left = [cloud for cloud in self._clouds if cloud not in found]
        for cloud in sorted(left, key=self._rank) if len(left) > 1 else ():
            alike = cloud.nearest(main for main in mains if main.stream.role is cloud.stream.role)
            if alike and cloud.says(_MERGED) - alike[0].words and not cloud.says(_PROCESSED):
                found[cloud] = Origin.MERGED, alike
            elif sources := [main for main in alike if self._comes_from(cloud, main)]:
                if len(sources) > 1 and not (cloud.says(_PROCESSED) or self._is_in_world(cloud)):
                    found[cloud] = Origin.MERGED, sources
                else:  # a cloud that names no one LiDAR was made from all of them
                    best = cloud.closeness(sources[0])
                    found[cloud] = Origin.COPY, [s for s in sources if cloud.closeness(s) == best]
            else:
                mains.append(cloud)
        return found

    def _rank(self, cloud: RecordedTopic) -> tuple[object, ...]:
        """Returns a sort key that puts first the clouds most like a driver's raw output."""
        fields, same_frame = (
            _fields(cloud),
            (c for c in self._clouds if c.frame_id == cloud.frame_id),
        )
        return (
            cloud.first is None,
            self._is_in_world(cloud),
            _is_on_vehicle(cloud),
            bool(cloud.says(_PROCESSED)),
            is_incomplete(cloud, same_frame),
            bool(cloud.says(_MERGED)),
            fields.isdisjoint(TIME_FIELDS),
            -len(_xyz(cloud.first)),
            len(cloud.name),
        )

    def _comes_from(self, cloud: RecordedTopic, main: RecordedTopic) -> bool:
        """Says whether a cloud was made from `main`, a sensor's own output. Sharing a `frame_id` is
        not enough, since two LiDARs may both use their driver's default, or the vehicle's frame."""
        if self._is_in_world(cloud) and not self._is_in_world(main):
            return True
        if cloud.frame_id != main.frame_id and not _is_on_vehicle(cloud):
            return False
        is_processed = cloud.says(_PROCESSED) - main.words and not cloud.is_named_apart_from(main)
        if is_processed or _is_second_return(cloud, main):
            return True
        pair = cloud.with_same_stamp(main)
        if not pair or (main_from_cloud := self._mount(main, cloud)) is None:
            return False
        one, other = transform_points(main_from_cloud, _xyz(pair[0])), _xyz(pair[1])
        return _holds(one, other) or _holds(other, one)

    def _mount(self, target: RecordedTopic, source: RecordedTopic) -> Array | None:
        if target.frame_id == source.frame_id:
            return np.eye(4)
        with suppress(KeyError, BadInputError):
            return self._mounts.between(target.frame_id, source.frame_id, source.stamps_ns[:1])[0]
        return None

    @cached_property
    def _mounts(self) -> LinkTree:
        return LinkTree(BagTransforms(self._bag, self._clouds[0].name).static(), ())

    def _is_in_world(self, cloud: RecordedTopic) -> bool:
        return stem(cloud.frame_id) in WORLD_NAMES or cloud.frame_id in self._odometry_frames

    @cached_property
    def _odometry_frames(self) -> set[str]:
        """Returns the frames in which odometry gives poses, such as LOAM's `camera_init`."""
        frames = set()
        for topic in (t for t in self._bag.of_kind(Kind.SAMPLE) if t.type == cdr.ODOMETRY):
            with suppress(DecodeError):
                message = self._bag.read(topic.name, 0).message()
                if frame_name(message.child_frame_id):  # without one, some give the sensor's frame
                    frames.add(frame_name(message.header.frame_id))
        return {frame for frame in frames if frame and stem(frame) not in BODY_NAMES}

    def _is_map(self, cloud: RecordedTopic) -> bool:
        """Says whether a cloud is a map. Being in a world frame is not enough, since a LiDAR's
        sweeps may be given in one too."""
        if cloud.says(_MAPS) and _is_on_vehicle(cloud):
            return _is_on_a_grid(_xyz(cloud.first))
        if not self._is_in_world(cloud):
            return False
        first = _xyz(cloud.first)
        if cloud.says(_MAPS) and _fields(cloud).isdisjoint((*RING_FIELDS, *TIME_FIELDS)):
            steps_ns = np.diff(cloud.topic.arrival_ns)
            is_slow = not len(steps_ns) or np.median(steps_ns) > 4e8
            if is_slow or len(self._clouds) > 1 or cloud.says("costmap"):
                return True
        last = _xyz(cloud.values(len(cloud.topic) - 1))
        is_growing = len(last) > 1.5 * len(first) and _holds(last, first, 1e-3)
        return is_growing or _is_on_a_grid(first)

    def _is_from_a_camera(self, cloud: RecordedTopic) -> bool:
        """Says whether a cloud was made from a camera's images. Such a cloud has no rings or point
        times, and has the images' size or lies wholly in front of the camera."""
        fields, xyz = _fields(cloud), _xyz(cloud.first)
        if cloud.first is None or cloud.stream.role is not Role.LIDAR or not len(xyz):
            return False
        if not fields.isdisjoint((*RING_FIELDS, *TIME_FIELDS)):
            return False
        is_ahead = xyz.min(axis=0) > 0
        sizes = [c.stream.intrinsics.size for c in self._cameras if c.stream.intrinsics]
        frames = [camera.frame_id for camera in self._cameras]
        is_optical = "optical" in cloud.frame_id or cloud.frame_id in filter(None, frames)
        has_colour = not fields.isdisjoint(("rgb", "rgba")) and "intensity" not in fields
        return bool(
            cloud.first.shape[::-1] in sizes
            or (is_optical and is_ahead[2])
            or (has_colour and (is_ahead[0] or is_ahead[2]))
        )


def _is_on_vehicle(cloud: RecordedTopic) -> bool:
    """Says whether a cloud is given in the vehicle's frame."""
    return is_vehicle(cloud.frame_id)


def _is_second_return(cloud: RecordedTopic, main: RecordedTopic) -> bool:
    """Says whether a cloud is the second return of an Ouster LiDAR, whose driver adds a 2 to the
    topic and keeps the grid and the stamps."""
    if cloud.name != f"{main.name}2" or not (pair := cloud.with_same_stamp(main)):
        return False
    return pair[0].ndim == 2 and pair[0].shape == pair[1].shape


def _fields(cloud: RecordedTopic) -> set[str]:
    return set(() if cloud.first is None else cloud.first.dtype.names or ())


def _xyz(points: Array | None) -> Array:
    """Returns a cloud's valid points as N x 3."""
    if points is None or not points.size or not {"x", "y", "z"} <= set(points.dtype.names or ()):
        return np.zeros((0, 3))
    xyz = np.column_stack([points[axis].reshape(points.size, -1)[:, 0] for axis in "xyz"])
    with np.errstate(invalid="ignore"):
        return xyz[(abs(xyz) < 1e8).all(axis=1) & xyz.any(axis=1)].astype(float)


def _holds(whole: Array, part: Array, near_m: float = _NEAR_M) -> bool:
    from scipy.spatial import cKDTree

    if min(len(whole), len(part)) < _LEAST_POINTS:
        return False
    apart_m = cKDTree(whole).query(part[:: len(part) // _QUERIES + 1])[0]
    return bool(np.mean(apart_m < near_m) >= _HELD_SHARE)


def _is_on_a_grid(xyz: Array) -> bool:
    """Says whether the points are the centres of a map's cells, which lie whole cells apart."""
    if len(xyz) < _LEAST_POINTS:
        return False
    steps_m = np.concatenate([np.diff(np.unique(xyz[:, axis].round(3))) for axis in (0, 1)])
    if not len(steps_m) or (cell_m := steps_m.min()) < 0.015:
        return False
    cells = steps_m / cell_m
    return bool(np.mean(abs(cells - cells.round()) < 0.1) > 0.9)
