"""Where each frame of a vehicle is at a given time, from tf and odometry."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.datasets.poses import Link, PoseTrack
from carla_sync.geometry.trajectories import NoPose, Trajectory
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.messages.topics import EGO_FRAME

_BODY_NAMES = (EGO_FRAME, "base_link", "base_footprint")
_WORLD_NAMES = ("map", "odom", "world")
_RATE_STEP_NS = 10_000_000


class FrameTree:
    """The frames around one sensor. Methods raise NoPose for a time that poses do not cover."""

    def __init__(self, static: Sequence[Link], tracks: Sequence[PoseTrack], sensor: str) -> None:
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
