"""Looks up transforms between frames, and the vehicle's pose, at any time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.dataset.transforms.links import (
    BODY_NAMES,
    LEAST_TRAVEL_M,
    WORLD_NAMES,
    Link,
    LinkTree,
    PoseTrack,
    StaticTransform,
    Step,
    TrackedLink,
    is_vehicle,
    stem,
)
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.trajectories import NoPose, Trajectory
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw
from carla_sync.messages.topics import MAP_FRAME
from carla_sync.sync.clocks import Times

# No joint of a vehicle goes further.
_LONGEST_JOINT_M = 2.0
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
    """Holds the user's choices of frames, poses and axes, which `Matching` describes."""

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
        """Builds the tree, and finds the vehicle. `others` are the frames of its other sensors."""
        self._recorded = static, tracks, others
        self.choice, self._sensor = choice, sensor
        tracks = [track.upright() for track in tracks if len(track.stamps_ns)]
        self.links = LinkTree(static, (track for track in tracks if track.is_on_tf))
        named = [TrackedLink(track) for track in tracks if track.child and not track.is_on_tf]
        # Poses that name no child frame. They may be the vehicle's, if nothing else is.
        self.guessed = [
            TrackedLink(replace(track, child=child))
            for track in tracks
            if not track.child and (child := self._likely_child(track, others)) is not None
        ]
        self._odometry = sorted(
            (*named, *self.guessed),
            key=lambda link: (link.parent not in (choice.world, sensor), link.rank),
        )
        aboard = self._frame_aboard(others)
        self.unconnected_odometry = [
            link.track for link in self._odometry if not self.connects(link.child, aboard)
        ]
        # The recorded link that carries the vehicle.
        self.driven = driven = self._vehicle_link(choice.base or aboard)
        if driven and not driven.track.is_on_tf and not self.connects(driven.parent, driven.child):
            self.links.add(driven)
        self._require_connected(sensor)
        self.ego = choice.base or self._body(aboard)
        # Where the sensor's data is seen from: the vehicle, if its own frame is the world's.
        self.viewpoint = sensor if aboard == sensor else self.ego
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
        """Takes the vehicle's motion from this track."""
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

    def turn_vehicle(self, ego_from_level: Array) -> None:
        """Replaces the vehicle's frame with one of the same origin that is rotated by this much."""
        parent, self.ego = self.ego, f"{self.ego or 'lidar'}_level"
        mount = StaticTransform(parent, self.ego, (0, 0, 0), tuple(quaternion_xyzw(ego_from_level)))
        self.links.add(Link(parent, self.ego, [mount]))

    def connects(self, one: str, other: str) -> bool:
        return other in self.links.routes(one)

    def is_world(self, frame: str) -> bool:
        """Says whether a frame belongs to the world, rather than moving with the vehicle."""
        route = self.links.routes(self.driven.parent).get(frame) if self.driven else None
        return route is not None and not any(map(_leads_aboard, route))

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
                raise NoPose("the poses jump there")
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

    def _likely_child(self, track: PoseTrack, others: Collection[str]) -> str | None:
        """Guesses the child frame of poses that name none. Returns the vehicle's frame, or None if
        tf already links every sensor to their world."""
        bodies = [frame for frame in self.links.frames if stem(frame) in BODY_NAMES]
        for frame in [self.choice.base] if self.choice.base else [self._sensor, *others, *bodies]:
            if not self.connects(frame, track.parent):
                body = self._named_body(frame)
                return body if self.choice.base or stem(body) in BODY_NAMES else self._root(frame)
        return None

    def _root(self, frame: str) -> str:
        routes = self.links.routes(frame)
        return [top for top, route in routes.items() if all(up for _, up in route)][-1]

    def _frame_aboard(self, others: Collection[str]) -> str:
        """Returns a frame that moves with the vehicle. That is the sensor's own, unless its data is
        given in a world frame."""
        bodies = [frame for frame in self.links.frames if is_vehicle(frame)]
        followed = [link.child for link in self._odometry]
        for frame in filter(None, (self.choice.base, *others, *bodies, *followed)):
            link = self._vehicle_link(frame)
            if not link or link.child == self._sensor:
                continue
            is_sure = link.travel_m >= LEAST_TRAVEL_M or stem(link.parent) in WORLD_NAMES
            is_sure |= not link.track.is_on_tf or link.parent == self.choice.world
            beyond = self.links.routes(link.parent).get(self._sensor)
            if is_sure and beyond is not None and not any(map(_leads_aboard, beyond)):
                return frame
        return self._sensor

    def _vehicle_link(self, frame: str) -> TrackedLink | None:
        """Returns the link that carries the vehicle: the lowest one above a frame that travels.
        Links below it are joints, and those above correct it in jumps that are not motion. Names
        decide only if nothing travels."""
        above = dict(self._links_above(frame))
        below_body = {link for link, _ in self.links.routes(frame)[self._named_body(frame)]}
        free = [x for x in above if x not in below_body or x.travel_m >= _LONGEST_JOINT_M]
        furthest_m = max((link.travel_m for link in free), default=0)
        enough_m = min(furthest_m / 4, _LONGEST_JOINT_M) if furthest_m >= LEAST_TRAVEL_M else np.inf
        travelling = {link for link in free if link.travel_m >= enough_m}
        lowest = [link for link in free if link in travelling and not travelling & above[link]]
        named = [link for link in free if stem(link.parent) in WORLD_NAMES]
        if not named and stem(self._named_body(frame)) in BODY_NAMES:
            named = [link for link in free if stem(link.parent) not in BODY_NAMES]
        odometry = [link for link in self._odometry if self.connects(link.child, frame)]
        guessed = [link for link in odometry if link in self.guessed]
        odometry = [x for x in odometry if x not in guessed or x.parent == self.choice.world]
        candidates = [
            *(link for link in odometry if link.parent == self.choice.world),
            *sorted(lowest, key=lambda link: link.rank),
            *(link for link in odometry if link.travel_m >= LEAST_TRAVEL_M),
            *sorted(named, key=lambda link: stem(link.parent) != "odom"),
            *odometry,
            *sorted(guessed, key=lambda link: link.travel_m < LEAST_TRAVEL_M),
            *(link for link in free if link.travel_m),
            *(link for link in reversed(free) if not link.is_fixed),
        ]
        if candidates and candidates[0].dispute:  # an odometry topic has only one of the two
            return next((link for link in odometry if not link.dispute), candidates[0])
        return next(iter(candidates), None)

    def _links_above(self, frame: str) -> Iterator[tuple[TrackedLink, set[object]]]:
        """Yields the /tf links above a frame, nearest first, each with the links on the way to
        it."""
        for route in self.links.routes(frame).values():
            if not route or any(not is_upward and not link.is_fixed for link, is_upward in route):
                continue
            link, is_upward = route[-1]
            if is_upward and isinstance(link, TrackedLink) and link.track.is_on_tf:
                yield link, {link for link, _ in route[:-1]}

    def _named_body(self, frame: str) -> str:
        """Returns the connected frame that is named like a vehicle's, or else the frame itself."""
        if self.choice.base and self.connects(frame, self.choice.base):
            return self.choice.base
        for body, route in self.links.routes(frame).items():
            if stem(body) in BODY_NAMES and not any(map(_leads_aboard, route)):
                return body
        return frame

    def _body(self, aboard: str) -> str:
        routes, body = self.links.routes(aboard), self._named_body(aboard)
        if stem(body) in BODY_NAMES and (self.driven, True) not in routes[body]:
            return body
        return self.driven.child if self.driven else self._root(aboard)

    def _require_connected(self, sensor: str) -> None:
        for option, frame in (("base_frame", self.choice.base), ("world_frame", self.choice.world)):
            if frame and not self.connects(sensor, frame):
                known = ", ".join(sorted(self.links.routes(sensor)))
                raise BadInputError(
                    f"No transform links {frame} to {sensor or 'the sensor'}; choose one of "
                    f"{known or 'its frames, of which the source names none'}.",
                    Option(option),
                )

    def _track_in(self, world: str) -> PoseTrack:
        """Returns the vehicle's poses in a chosen world, at the stamps of its fastest link."""
        route = self.links.routes(self.ego)[world]
        tracks = [link.track for link, _ in route if isinstance(link, TrackedLink)]
        densest = max(tracks, key=lambda track: len(track.stamps_ns), default=None)
        found = list(self._covered(world, densest.stamps_ns)) if densest else []
        if not densest or not found:
            raise BadInputError(
                f"No poses of {self.ego} in {world} are recorded; choose a frame that the vehicle "
                "moves in.",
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


def _leads_aboard(step: Step) -> bool:
    """Says whether a step goes down a link of /tf, to something that may move on its own."""
    link, is_upward = step
    return isinstance(link, TrackedLink) and not is_upward
