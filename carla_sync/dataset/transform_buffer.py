"""The transforms that a bag recorded, and look-ups between their frames at any time."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.bags.bag import Bag, Topic
from carla_sync.geometry.trajectories import NoPose, Trajectory
from carla_sync.geometry.transforms import Array, from_quaternion, inverse
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, frame_name
from carla_sync.messages.kinds import Kind
from carla_sync.messages.topics import EGO_FRAME
from carla_sync.sync.clocks import Times


@dataclass(frozen=True)
class StaticTransform:
    """The child frame's fixed place in the parent."""

    parent: str
    child: str
    xyz: tuple[float, ...]
    xyzw: tuple[float, ...]

    @property
    def parent_from_child(self) -> Array:
        return from_quaternion(self.xyzw, self.xyz)


@dataclass(frozen=True, eq=False)
class PoseTrack:
    """The child frame's place in the parent over time, in recorded order."""

    parent: str
    child: str
    topic: str
    stamps_ns: Times
    # N x 7.
    xyz_xyzw: Array

    def around(self, stamps_ns: Times) -> "PoseTrack":
        """Only the poses just before and just after each of these stamps."""
        order = np.argsort(self.stamps_ns, kind="stable")
        after = np.searchsorted(self.stamps_ns[order], stamps_ns)
        kept = np.unique(order[np.clip(np.append(after - 1, after), 0, len(order) - 1)])
        return replace(self, stamps_ns=self.stamps_ns[kept], xyz_xyzw=self.xyz_xyzw[kept])


class _Samples:
    def __init__(self) -> None:
        self.stamps_ns, self.numbers = array("q"), array("d")

    def add(self, stamp_ns: int, numbers: tuple[float, ...]) -> None:
        self.stamps_ns.append(stamp_ns)
        self.numbers.extend(numbers)


def static_transforms(bag: Bag) -> list[StaticTransform]:
    """From every publisher and the whole bag. The last word on a frame stands."""
    links = {
        child: StaticTransform(parent, child, numbers[:3], numbers[3:])
        for topic in bag.of_kind(Kind.TRANSFORMS)
        if _is_static(topic)
        for parent, child, _, numbers in _poses(bag, topic)
    }
    return list(links.values())


def pose_tracks(
    bag: Bag, frame_ids: Collection[str], static: Collection[StaticTransform]
) -> list[PoseTrack]:
    """All odometry, and the links of /tf that lie above these frames."""
    parents = {link.child: link.parent for link in static}
    wanted = _with_ancestors(frame_ids, parents)
    tracks: dict[tuple[str, str, str], _Samples] = {}
    for topic in bag.of_kind(Kind.TRANSFORMS, Kind.SAMPLE):
        if topic.type not in (cdr.TF, cdr.ODOMETRY) or _is_static(topic):
            continue
        for parent, child, stamp_ns, numbers in _poses(bag, topic):
            if topic.type == cdr.ODOMETRY:
                wanted.add(child)
            if parents.setdefault(child, parent) not in wanted and child in wanted:
                wanted = _with_ancestors(wanted, parents)
            # A link may prove to be wanted later, so its newest pose is kept meanwhile.
            if child not in wanted or (parent, child, topic.name) not in tracks:
                tracks[parent, child, topic.name] = _Samples()
            tracks[parent, child, topic.name].add(stamp_ns, numbers)
    return [
        PoseTrack(*names, np.asarray(samples.stamps_ns), np.asarray(samples.numbers).reshape(-1, 7))
        for names, samples in tracks.items()
        if names[1] in wanted
    ]


def _is_static(topic: Topic) -> bool:
    return topic.name.endswith("tf_static")


def _with_ancestors(frame_ids: Collection[str], parents: dict[str, str]) -> set[str]:
    found = set(frame_ids)
    while more := {parents[frame] for frame in found if frame in parents} - found:
        found |= more
    return found


def _poses(bag: Bag, topic: Topic) -> Iterator[tuple[str, str, int, tuple[float, ...]]]:
    """Leaves out, as tf does, poses that are not numbers or have no rotation."""
    for payload in bag.messages(topic.name):
        with suppress(DecodeError):
            message = payload.message()
            for item in message.transforms if topic.type == cdr.TF else [message]:
                numbers = _numbers(item, topic.type)
                if any(numbers[3:]) and abs(sum(numbers)) < np.inf:
                    frames = frame_name(item.header.frame_id), frame_name(item.child_frame_id)
                    yield *frames, cdr.stamp_ns_of(item.header), numbers


def _numbers(item: Any, type_name: str) -> tuple[float, ...]:
    if type_name == cdr.TF:
        place, turn = item.transform.translation, item.transform.rotation
    else:
        place, turn = item.pose.pose.position, item.pose.pose.orientation
    return place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w


_BODY_NAMES = (EGO_FRAME, "base_link", "base_footprint")
_WORLD_NAMES = ("map", "odom", "world")
_RATE_STEP_NS = 10_000_000


class TransformBuffer:
    """The frames around one sensor. Methods raise NoPose for a time that poses do not cover."""

    def __init__(
        self, static: Sequence[StaticTransform], tracks: Sequence[PoseTrack], sensor: str
    ) -> None:
        # By child: its parent, and its place there.
        self._links: dict[str, tuple[str, Array | Trajectory]] = {
            link.child: (link.parent, link.parent_from_child) for link in static
        }
        tracks = sorted(tracks, key=lambda track: -len(track.stamps_ns))
        on_tf = [t for t in tracks if t.topic.rpartition("/")[2] == "tf" and len(t.stamps_ns)]
        for track in on_tf:
            self._links.setdefault(track.child, (track.parent, _place(track)))
        chain = self._chain(sensor)
        moving = [f for f in chain[:-1] if isinstance(self._links[f][1], Trajectory)]
        # Localisation corrects the links above `odom` in jumps, which are not motion.
        moving = [f for f in moving if _stem(self._links[f][0]) == "odom"] or moving
        bodies = [frame for frame in chain if _stem(frame) in _BODY_NAMES]
        # A link that moves below the body is a gimbal or a joint, not the vehicle's motion.
        driven = [f for f in moving if not bodies or chain.index(f) >= chain.index(bodies[0])]
        odometry = [t for t in tracks if t not in on_tf and len(t.stamps_ns)]
        usable = [t for t in odometry if self.connects(t.child, sensor)]
        followed = next((t for t in on_tf if [t.child] == driven[-1:]), None)
        # What gives the vehicle's motion, if anything does.
        self.track = followed or next(iter(usable), None)
        self.unconnected_odometry = [t for t in odometry if t not in usable]
        self._motion = self.track and Trajectory(self.track.stamps_ns, self.track.xyz_xyzw)
        self.ego = bodies[0] if bodies else self.track.child if self.track else chain[-1]

    def connects(self, one: str, other: str) -> bool:
        return self._chain(one)[-1] == self._chain(other)[-1]

    def mount(self, target: str, source: str, stamp_ns: int) -> Array:
        """Target from source at one time, for frames that connect."""
        return self._between(target, source, np.array([stamp_ns]))[0]

    def world_from(self, frame: str, stamps_ns: ArrayLike) -> Array:
        """N x 4 x 4 at N times."""
        if not self.track or not self._motion:
            raise NoPose("the source has no poses")
        times_ns = np.atleast_1d(np.asarray(stamps_ns, np.int64))
        return self._motion.at(times_ns) @ self._between(self.track.child, frame, times_ns)

    def rates(self, frame: str, stamp_ns: int) -> tuple[Array, Array]:
        """A frame's velocity in m/s and angular velocity in rad/s, in its own axes."""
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

    def _chain(self, frame: str) -> list[str]:
        """The frame and its ancestors."""
        chain = [frame]
        while chain[-1] in self._links and self._links[chain[-1]][0] not in chain:
            chain.append(self._links[chain[-1]][0])
        return chain

    def _between(self, target: str, source: str, stamps_ns: Array) -> Array:
        chains = self._chain(target), self._chain(source)
        shared = set(chains[0]) & set(chains[1])
        poses = [np.tile(np.eye(4), (len(stamps_ns), 1, 1))] * 2
        for side, chain in enumerate(chains):
            for place in (self._links[frame][1] for frame in chain if frame not in shared):
                step = place.at(stamps_ns) if isinstance(place, Trajectory) else place
                poses[side] = step @ poses[side]
        return np.linalg.solve(*poses)


def _place(track: PoseTrack) -> Array | Trajectory:
    """ROS 1 repeats fixed mounts on /tf, and those hold at any time."""
    motion = Trajectory(track.stamps_ns, track.xyz_xyzw)
    is_mount = _stem(track.child) not in _BODY_NAMES and _stem(track.parent) not in _WORLD_NAMES
    if is_mount and (track.xyz_xyzw == track.xyz_xyzw[0]).all():
        return motion.at(track.stamps_ns[0])[0]
    return motion


def _stem(frame: str) -> str:
    return frame.rpartition("/")[2]
