"""Looks up transforms between frames, and the vehicle's pose, at any time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.dataset.transforms.links import (
    WORLD_NAMES,
    Link,
    LinkTree,
    PoseTrack,
    StaticTransform,
    TrackedLink,
    stem,
)
from carla_sync.dataset.transforms.vehicle import VehicleFinder, goes_down_tf
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.trajectories import NoPose, Trajectory
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw
from carla_sync.messages.topics import MAP_FRAME
from carla_sync.sync.clocks import Times

_RATE_STEP_NS = 10_000_000
# Times this close together are asked for to get the motion between them.
_ONE_MOTION_NS = 1_000_000_000


NO_POSES = "none"
AXES = ("x", "y", "z", "-x", "-y", "-z")
# The checks that the user can overrule with `trust`.
TRUSTABLE = (
    *("principal-point", "focal-length", "fixed-sensor", "no-heading", "wrong-poses"),
    *("tilted-lidar", "tilted-world"),
)


class FrameChoice(NamedTuple):
    """Holds the user's choices of tf frames, pose topic and axes, which `Matching` describes."""

    base: str | None = None
    world: str | None = None
    poses: str | None = None
    lidar_up: str | None = None
    camera_axes: str | None = None
    trust: frozenset[str] = frozenset()


class TransformBuffer:
    """Looks up transforms among the frames that connect to one sensor. Methods raise NoPose for a
    time that the poses do not cover, and BadInputError if a link that they need has two values."""

    def __init__(
        self,
        static: Sequence[StaticTransform],
        tracks: Sequence[PoseTrack],
        sensor: str,
        others: Collection[str] = (),
        choice: FrameChoice = FrameChoice(),  # noqa: B008
    ) -> None:
        """Builds the tf tree, and finds the frame of the vehicle that carries `sensor`. `others`
        are the frames of that vehicle's other sensors."""
        self._recorded = static, tracks, others
        self.choice, self._sensor = choice, sensor
        tracks = [track.with_vehicle_as_child() for track in tracks if len(track.stamps_ns)]
        self.links = LinkTree(static, (track for track in tracks if track.is_on_tf))
        finder = VehicleFinder(self.links, tracks, sensor, others, choice.base, choice.world)
        self.guessed, on_vehicle = finder.guessed, finder.frame_on_vehicle(others)
        self.unconnected_odometry = [
            link.track for link in finder.odometry if not self.connects(link.child, on_vehicle)
        ]
        # The recorded link that carries the vehicle.
        self.driven = driven = finder.vehicle_link(choice.base or on_vehicle)
        if driven and not driven.track.is_on_tf and not self.connects(driven.parent, driven.child):
            self.links.add(driven)
        self._require_connected(sensor)
        self.ego = choice.base or finder.ego_frame(on_vehicle, driven)
        # Where the sensor's data is seen from: the vehicle, if its own frame is the world's.
        self.viewpoint = sensor if on_vehicle == sensor else self.ego
        # What gives the vehicle's motion, if anything does.
        self.track: PoseTrack | None = None
        # Whether the sensor is fixed in the map. `ego` is then a frame on the road below it.
        self.is_fixed = False
        self._motion: Trajectory | None = None
        if choice.world and not (driven and driven.parent == choice.world):
            self.follow(self._track_in(choice.world))
        elif driven:
            self.follow(driven.track)

    def follow(self, track: PoseTrack) -> None:
        """Uses this track's poses as the vehicle's poses in the world."""
        self.track, self._motion = track, Trajectory(track.stamps_ns, track.xyz_xyzw)

    def replacing_poses(self, *new: PoseTrack) -> "TransformBuffer":
        """Returns a new buffer without the vehicle's present poses, and with any `new` ones."""
        static, tracks, others = self._recorded
        old_ns = self.driven.track.stamps_ns if self.driven else None
        kept = [track for track in tracks if track.stamps_ns is not old_ns]
        return TransformBuffer(static, [*new, *kept], self._sensor, others, self.choice)

    def stand_still(self, stamps_ns: Times) -> None:
        """Replaces the vehicle's motion with one constant pose that covers all of these times."""
        world, pose = "standstill", np.eye(4)
        if self.track and self.viewpoint != self._sensor:
            world, self.ego, self.viewpoint = self.track.parent, self._sensor, self._sensor
            pose = self.mount(world, self._sensor, int(np.median(self.track.stamps_ns)))
        self._stay(world, pose, stamps_ns)

    def fix_in_map(self, stamps_ns: Times, *, is_optical: bool) -> None:
        """Makes a stationary vehicle frame for a sensor that tf fixes in the map. The frame is
        level and lies below the sensor, at the height of the nearest point of the real vehicle's
        path."""
        route = self.links.routes(self._sensor).get(MAP_FRAME)
        if not route or not all(link.is_fixed for link, _ in route):
            return
        map_from_sensor = self.mount(MAP_FRAME, self._sensor, 0)
        place_m, road_m = map_from_sensor[:2, 3], 0.0
        if self.track and self.track.parent == MAP_FRAME:
            path_m = self.track.xyz_xyzw[:, :3]
            road_m = path_m[np.linalg.norm(path_m[:, :2] - place_m, axis=1).argmin(), 2]
        x, y = map_from_sensor[:2, 2 if is_optical else 0]
        half_yaw_rad = np.arctan2(y, x) / 2
        self.ego, self.viewpoint, self.is_fixed = f"{self._sensor}_ground", self._sensor, True
        xyzw = (0, 0, np.sin(half_yaw_rad), np.cos(half_yaw_rad))
        ground = StaticTransform(MAP_FRAME, self.ego, (*place_m, road_m), xyzw)
        self.links.add(Link(MAP_FRAME, self.ego, [ground]))
        self._stay(MAP_FRAME, ground.parent_from_child, stamps_ns)

    def _stay(self, world: str, pose: Array, stamps_ns: Times) -> None:
        times_ns = np.unique(np.unique(stamps_ns // 10**9)[:, None] + np.arange(-1, 3)) * 10**9
        poses = np.tile(pose, (len(times_ns), 1, 1))
        self.driven = None
        self.follow(PoseTrack.of(world, self.ego, "a fixed sensor", times_ns, poses))

    def rotate_vehicle(self, ego_from_level: Array) -> None:
        """Replaces the vehicle's frame with a level one at the same origin. `ego_from_level` is the
        new frame's pose in the old."""
        parent, self.ego = self.ego, f"{self.ego or 'lidar'}_level"
        mount = StaticTransform(parent, self.ego, (0, 0, 0), tuple(quaternion_xyzw(ego_from_level)))
        self.links.add(Link(parent, self.ego, [mount]))

    @property
    def has_world_as_base(self) -> bool:
        """Says whether the user chose a frame such as odom or map as the vehicle's."""
        return stem(self.choice.base or "") in WORLD_NAMES

    def connects(self, one: str, other: str) -> bool:
        return self.links.connects(one, other)

    def is_world(self, frame: str) -> bool:
        """Says whether a frame belongs to the world, rather than moving with the vehicle."""
        route = self.links.routes(self.driven.parent).get(frame) if self.driven else None
        return route is not None and not any(map(goes_down_tf, route))

    def mount(self, target: str, source: str, stamp_ns: int) -> Array:
        """Returns the 4 x 4 transform from `source` to `target` at one time. They must connect."""
        return self.links.between(target, source, np.array([stamp_ns]))[0]

    def world_from(self, frame: str, stamps_ns: ArrayLike) -> Array:
        """Returns a frame's poses in the world at N times, as N x 4 x 4."""
        if not self.track or not self._motion:
            raise NoPose("the source has no poses")
        times_ns = np.atleast_1d(np.asarray(stamps_ns, np.int64))
        if self.driven:
            if self.driven.dispute:
                raise BadInputError(self.driven.dispute.sentence)
            before_ns, after_ns = self.driven.jumps_ns.T
            is_brief = len(before_ns) and len(times_ns) and np.ptp(times_ns) < _ONE_MOTION_NS
            if is_brief and ((times_ns.min() < after_ns) & (before_ns < times_ns.max())).any():
                raise NoPose("the poses jump at that time")
        return self._motion.at(times_ns) @ self.links.between(self.track.child, frame, times_ns)

    def rates(self, frame: str, stamp_ns: int) -> tuple[Array, Array]:
        """Returns a frame's velocity in m/s and angular velocity in rad/s, in its own axes."""
        problem = NoPose()
        for back, on in ((1, 1), (0, 1), (1, 0)):  # one-sided at the ends of the poses
            try:
                times_ns = [stamp_ns - back * _RATE_STEP_NS, stamp_ns + on * _RATE_STEP_NS]
                before, after = self.world_from(frame, times_ns)
            except NoPose as error:
                problem = error
                continue
            rate = inverse(before) @ after / ((back + on) * _RATE_STEP_NS / 1e9)
            return rate[:3, 3], (rate - rate.T)[(2, 0, 1), (1, 2, 0)] / 2
        raise problem

    def _require_connected(self, sensor: str) -> None:
        for option, frame in (("base_frame", self.choice.base), ("world_frame", self.choice.world)):
            if frame and not self.connects(sensor, frame):
                known = ", ".join(sorted(self.links.routes(sensor)))
                raise BadInputError(
                    f"No transform links {frame} to {sensor or 'the sensor'}. The frames that are "
                    f"linked to the sensor are: {known or 'none'}.",
                    Option(option),
                )

    def _track_in(self, world: str) -> PoseTrack:
        """Returns the vehicle's poses in the frame `world`, sampled at the stamps of whichever tf
        link between the two has the most poses."""
        route = self.links.routes(self.ego)[world]
        tracks = [link.track for link, _ in route if isinstance(link, TrackedLink)]
        densest = max(tracks, key=lambda track: len(track.stamps_ns), default=None)
        found = list(self._covered(world, densest.stamps_ns)) if densest else []
        if not densest or not found:
            raise BadInputError(
                f"No poses of {self.ego} in {world} are recorded; choose a world frame that the "
                "vehicle moves in, such as odom or map.",
                Option("world_frame"),
            )
        stamps_ns, poses = map(np.concatenate, zip(*found, strict=True))
        return PoseTrack.of(world, self.ego, densest.topic, stamps_ns, poses)

    def _covered(self, world: str, stamps_ns: Times) -> Iterator[tuple[Times, Array]]:
        """Yields the runs of these stamps at which every link has a pose, found by bisection."""
        with suppress(NoPose):
            yield stamps_ns, self.links.between(world, self.ego, stamps_ns)
            return
        if len(stamps_ns) > 1:
            for half in np.array_split(stamps_ns, 2):
                yield from self._covered(world, half)
