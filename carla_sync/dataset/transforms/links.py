"""Builds one tree from the recorded links between frames.

tf2 gives a frame one parent, and with two it answers by whichever came last. Here a link can be
walked both ways, so two parents are a fault only where they contradict each other.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from carla_sync.errors import BadInputError, Note
from carla_sync.geometry.trajectories import Trajectory, flips_between_two, travel_and_jumps
from carla_sync.geometry.transforms import Array, from_quaternion, quaternion_xyzw
from carla_sync.messages.topics import EGO_FRAME
from carla_sync.sync.clocks import Times

BODY_NAMES = (EGO_FRAME, "base_link", "base_footprint")
WORLD_NAMES = ("map", "odom", "world")
# A link that goes less far may be a joint, a suspension or noise.
LEAST_TRAVEL_M = 0.5
# The unit is metres or radians. Two files that give the same mount differ by their rounding.
_ROUNDING = 5e-3
# As long as tf2 keeps a transform.
_CACHE_NS = 10_000_000_000


@dataclass(frozen=True)
class StaticTransform:
    """Holds the fixed pose of a child frame in its parent."""

    parent: str
    child: str
    xyz: tuple[float, ...]
    xyzw: tuple[float, ...]
    # The stamp from which it replaces the link's earlier value. None for the first.
    since_ns: int | None = None

    @property
    def parent_from_child(self) -> Array:
        return from_quaternion(self.xyzw, self.xyz)


@dataclass(frozen=True, eq=False)
class PoseTrack:
    """Holds the poses of a child frame in its parent over time, in recorded order."""

    parent: str
    child: str
    topic: str
    stamps_ns: Times
    # N x 7.
    xyz_xyzw: Array
    # Whether it is a link of the tf tree that was recorded under another name, such as /tf_old.
    is_remapped_tf: bool = False

    @staticmethod
    def of(parent: str, child: str, topic: str, stamps_ns: Times, poses: Array) -> "PoseTrack":
        """Makes a track from N x 4 x 4 poses."""
        xyz_xyzw = np.column_stack([poses[:, :3, 3], quaternion_xyzw(poses)])
        return PoseTrack(parent, child, topic, stamps_ns, xyz_xyzw)

    def turned(self, world_from_parent: Array, child_from_new: Array) -> "PoseTrack":
        """Returns the same track, expressed between a new parent frame and a new child frame. Both
        transforms are 4 x 4."""
        poses = from_quaternion(self.xyz_xyzw[:, 3:], self.xyz_xyzw[:, :3])
        poses = world_from_parent @ poses @ child_from_new
        return replace(self, xyz_xyzw=np.column_stack([poses[:, :3, 3], quaternion_xyzw(poses)]))

    def around(self, stamps_ns: Times) -> "PoseTrack":
        """Returns a track with only the poses just before and just after each of these stamps."""
        order = np.argsort(self.stamps_ns, kind="stable")
        after = np.searchsorted(self.stamps_ns[order], stamps_ns)
        kept = np.unique(order[np.clip(np.append(after - 1, after), 0, len(order) - 1)])
        return replace(self, stamps_ns=self.stamps_ns[kept], xyz_xyzw=self.xyz_xyzw[kept])

    def with_vehicle_as_child(self) -> "PoseTrack":
        """Returns the track with the vehicle as the child frame. A track that was published the
        other way round, as in base_link -> odom, is inverted."""
        if not is_inverted(self.parent, self.child):
            return self
        from scipy.spatial.transform import Rotation

        back = Rotation.from_quat(self.xyz_xyzw[:, 3:]).inv()
        poses = np.column_stack([-back.apply(self.xyz_xyzw[:, :3].copy()), back.as_quat()])
        return replace(self, parent=self.child, child=self.parent, xyz_xyzw=poses)

    @property
    def is_on_tf(self) -> bool:
        return self.is_remapped_tf or stem(self.topic) == "tf"


def stem(name: str) -> str:
    """Returns a frame's or a topic's name without its namespace."""
    return name.rpartition("/")[2]


def is_vehicle(frame: str) -> bool:
    """Says whether a frame is named as a vehicle's, by ROS's conventions or by FAST-LIO's."""
    return stem(frame) in (*BODY_NAMES, "body")


def is_inverted(parent: str, child: str) -> bool:
    """Says whether a tf link has a world frame as the child of the vehicle, as in base_link ->
    odom. Some robots publish that so as not to give the vehicle a second parent. It is judged by
    the names, since by its motion the world would look like a tracked object."""
    return stem(parent) in BODY_NAMES and stem(child).startswith(WORLD_NAMES)


def agree(one: Array, other: Array) -> bool:
    """Says whether two transforms are equal apart from rounding."""
    return bool(abs(one - other).max() < _ROUNDING)


class Link:
    """Holds a link of /tf_static, with each value that it takes over time."""

    def __init__(self, parent: str, child: str, values: Sequence[StaticTransform] = ()) -> None:
        self.parent, self.child, self._values = parent, child, values
        self.is_fixed = True
        # If the link has conflicting values, this says so, and no look-up may use it.
        self.dispute: Note | None = None
        if sum(value.since_ns is None for value in values) > 1:
            self.dispute = two_publishers(self, "/tf_static")

    def at(self, stamps_ns: Times) -> Array:
        """Returns the child's poses in the parent at N times, as N x 4 x 4."""
        since_ns = sorted(value.since_ns for value in self._values if value.since_ns is not None)
        return self._matrices[np.searchsorted(np.array(since_ns, np.int64), stamps_ns, "right")]

    @cached_property
    def _matrices(self) -> Array:
        return np.array([value.parent_from_child for value in self._values])


class TrackedLink(Link):
    """Holds a link of /tf or odometry, whose poses are interpolated."""

    def __init__(self, track: PoseTrack) -> None:
        super().__init__(track.parent, track.child)
        self.track, stamps_ns, poses = track, track.stamps_ns, track.xyz_xyzw
        self.is_fixed = bool((poses == poses[0]).all())
        # The jumps are N x 2: the stamps before and after each that is too long for noise.
        self.travel_m, self.jumps_ns = travel_and_jumps(stamps_ns, poses[:, :3])
        if not self.is_fixed and flips_between_two(stamps_ns, poses):
            self.dispute = two_publishers(self, track.topic)
        self._path = Trajectory(stamps_ns, poses, _CACHE_NS)

    def at(self, stamps_ns: Times) -> Array:
        """Returns the child's poses in the parent, as N x 4 x 4. A link that never moves is valid
        at any time, since ROS 1 repeats fixed mounts on /tf."""
        first_ns = np.full(len(stamps_ns), self.track.stamps_ns[0])
        return self._path.at(first_ns if self.is_fixed else stamps_ns)

    @property
    def rank(self) -> tuple[bool, bool, bool, int]:
        """Returns a sort key that puts the best of several links that give the same frame's poses
        first."""
        is_odom = stem(self.parent) == "odom"
        return bool(self.dispute), not is_odom, len(self.jumps_ns) > 0, -len(self.track.stamps_ns)


def two_publishers(link: Link, topic: str) -> Note:
    return Note(
        "two-publishers",
        f"Two publishers on {topic} disagree on {link.parent} -> {link.child}, so it jumps between "
        "their values; turn one of them off, or filter it out of the bag.",
    )


# A link, and whether it is walked from its child to its parent.
Step = tuple[Link, bool]


class LinkTree:
    """Joins links into a tree, and finds the transforms between its frames. Fixed links are added
    first, so that a look-up between two sensors does not depend on odometry."""

    def __init__(self, static: Sequence[StaticTransform], tracks: Iterable[PoseTrack]) -> None:
        values: dict[tuple[str, str], list[StaticTransform]] = {}
        for value in static:
            values.setdefault((value.parent, value.child), []).append(value)
        tracked = sorted(map(TrackedLink, tracks), key=lambda link: (not link.is_fixed, link.rank))
        self.recorded = [*(Link(*names, history) for names, history in values.items()), *tracked]
        self._parents = Counter(child for _, child in {(x.parent, x.child) for x in self.recorded})
        self._steps: dict[str, dict[str, Step]] = {}
        self._routes: dict[str, dict[str, list[Step]]] = {}
        for link in self.recorded:
            self.add(link)

    @property
    def frames(self) -> list[str]:
        return list(self._steps)

    def add(self, link: Link) -> None:
        is_known = link.child in self._steps and link.parent in self._steps
        loop = self.routes(link.child).get(link.parent) if is_known else None
        if loop is None or (loop and self._replaces_in_loop(loop, link)):
            self._steps.setdefault(link.child, {})[link.parent] = link, True
            self._steps.setdefault(link.parent, {})[link.child] = link, False
            self._routes = {}

    def routes(self, start: str) -> dict[str, list[Step]]:
        """Returns the steps from `start` to each frame that connects to it, the nearest first."""
        if start not in self._routes:
            routes: dict[str, list[Step]] = {start: []}
            queue = [start]
            for frame in queue:
                for beside, step in self._steps.get(frame, {}).items():
                    if beside not in routes:
                        routes[beside] = [*routes[frame], step]
                        queue.append(beside)
            self._routes[start] = routes
        return self._routes[start]

    def connects(self, one: str, other: str) -> bool:
        return other in self.routes(one)

    def between(self, target: str, source: str, stamps_ns: Times) -> Array:
        """Returns the transforms from `source` to `target` at N times, as N x 4 x 4. Raises NoPose,
        and BadInputError for a disputed link."""
        route = self.routes(source)[target]
        for link, _ in route:
            if link.dispute:
                raise BadInputError(link.dispute.sentence)
        return _along(route, stamps_ns)

    def parents_of(self, child: str) -> list[str]:
        return list(dict.fromkeys(link.parent for link in self.recorded if link.child == child))

    def _replaces_in_loop(self, loop: list[Step], link: Link) -> bool:
        """Handles a new tf link between two frames that the fixed links in `loop` already connect.
        Returns True if the new link replaces one of them, which is then removed. Otherwise, if it
        contradicts them, they are marked as disputed."""
        if not all(other.is_fixed for other, _ in loop):
            return False
        nearest, is_upward = loop[0]
        moves = isinstance(link, TrackedLink) and link.travel_m >= LEAST_TRAVEL_M
        # tf2 receives a latched link once and a moving one all the time, so the moving one wins.
        if is_upward and not link.is_fixed and (moves or len(loop) == 1):
            del self._steps[nearest.child][nearest.parent]
            del self._steps[nearest.parent][nearest.child]
            return True
        ends_ns = np.array([0, np.iinfo(np.int64).max])
        times_ns = link.track.stamps_ns[[0, -1]] if isinstance(link, TrackedLink) else ends_ns
        if agree(_along(loop, times_ns), link.at(times_ns)):
            return False
        links = [other for other, _ in loop]
        for other in [other for other in links if self._parents[other.child] > 1] or links:
            other.dispute = self._contradiction(other)
        return False

    def _contradiction(self, link: Link) -> Note:
        parents = self.parents_of(link.child)
        if len(parents) == 1:
            return two_publishers(link, "tf")
        return Note(
            "two-parents",
            f"{link.child} has two parents, {' and '.join(parents)}, which put it in different "
            "places; publish only one of them, or filter the other out of the bag.",
        )


def _along(route: Sequence[Step], stamps_ns: Times) -> Array:
    poses: Array = np.tile(np.eye(4), (len(stamps_ns), 1, 1))
    for link, is_upward in route:
        step = link.at(stamps_ns)
        poses = step @ poses if is_upward else np.linalg.solve(step, poses)
    return poses
