"""Reads a bag's transforms, poses and robot description, less what tf2 would ignore."""

import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from carla_sync.bags.bag import Bag, Topic
from carla_sync.dataset.transforms.links import (
    LEAST_TRAVEL_M,
    Link,
    LinkTree,
    PoseTrack,
    StaticTransform,
    TrackedLink,
    agree,
    is_inverted,
    is_vehicle,
)
from carla_sync.dataset.transforms.urdf import fixed_joints
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload, frame_name
from carla_sync.messages.kinds import Kind

# Latched messages reach a recorder this close together, in an order that means nothing.
_BURST_NS = 250_000_000
# A link that has gone back to an earlier value this often has two publishers.
_MOST_RETURNS = 2
_ROS1_NORM_TOLERANCE = 0.01
_STAMPED_POSES = tuple(
    f"geometry_msgs/msg/{name}Stamped" for name in ("Pose", "PoseWithCovariance", "Transform")
)
# Those types also say where a vehicle should go, and are then often sent only now and then.
_NOT_MEASURED = re.compile("goal|target|set_?point|waypoint|initial|desired|command|cmd|predict")
_LONGEST_POSE_STEP_NS = 1_100_000_000
# A link that is published on /tf shows within this many of its messages.
_FIRST_TF_MESSAGES = 500


class _ReceivedTransform(NamedTuple):
    parent: str
    child: str
    stamp_ns: int
    arrival_ns: int
    xyz_xyzw: tuple[float, ...]


class _Samples:
    def __init__(self) -> None:
        self.stamps_ns, self.numbers = array("q"), array("d")

    def add(self, sent: _ReceivedTransform) -> None:
        self.stamps_ns.append(sent.stamp_ns)
        self.numbers.extend(sent.xyz_xyzw)


class BagTransforms:
    """Reads the transforms and poses of a bag that apply to one sensor's robot."""

    def __init__(self, bag: Bag, sensor_topic: str, pose_topic: str | None = None) -> None:
        """Chooses the topics. `pose_topic` is read even if it does not look like vehicle poses."""
        self._bag, self._sensor = bag, bag.topics[sensor_topic]
        # By topic, how many of the transforms read so far tf2 would ignore.
        self.ignored: Counter[str] = Counter()
        # The topics of the robot descriptions that gave a mount which tf lacks.
        self.descriptions: set[str] = set()
        topics = [t for t in bag.of_kind(*Kind) if _has_poses(t, pose_topic) or _is_urdf(t)]
        # Robots that each have a /tf of their own use the same frame names.
        spaces = {t.name.rpartition("/")[0] + "/" for t in topics if t.type == cdr.TF} - {"/"}
        others = tuple(space for space in spaces if not sensor_topic.startswith(space))
        is_one_of_many = len(others) < len(spaces)
        topics = [t for t in topics if not (is_one_of_many and t.name.startswith(others))]
        self._topics = [topic for topic in topics if not _is_urdf(topic)]
        self._urdfs = [topic for topic in topics if _is_urdf(topic)]

    def static(self) -> list[StaticTransform]:
        """Returns each static transform as first sent, and again wherever it changes."""
        everything = (sent for t in self._topics if _is_static(t) for sent in self._read(t))
        by_link: dict[tuple[str, str], list[_ReceivedTransform]] = {}
        for sent in sorted(everything, key=lambda sent: sent.arrival_ns):
            history = by_link.setdefault((sent.parent, sent.child), [])
            if not history or history[-1].xyz_xyzw != sent.xyz_xyzw:
                history.append(sent)
        links = [link for history in by_link.values() for link in self._in_time(history)]
        return links + self._only_in_urdf(links) if self._urdfs else links

    def tracks(
        self, frame_ids: Collection[str], static: Collection[StaticTransform]
    ) -> list[PoseTrack]:
        """Returns the poses of every odometry topic, and of each /tf link that is an ancestor of
        one of these frames or of a vehicle's frame."""
        # This maps each frame to those that its pose depends on. A fixed link counts both ways.
        above: dict[str, set[str]] = {}
        for link in static:
            above.setdefault(link.child, set()).add(link.parent)
            above.setdefault(link.parent, set()).add(link.child)
        wanted: set[str] = set()

        def want(*frames: str) -> None:
            new = set(frames)
            while new := new - wanted:
                wanted.update(new)
                new = {parent for frame in new for parent in above.get(frame, ())}

        want(*frame_ids)
        tracks: dict[tuple[str, str, str], _Samples] = {}
        for topic in (topic for topic in self._topics if not _is_static(topic)):
            for sent in self._read(topic):
                names = sent.parent, sent.child, topic.name
                if names not in tracks:
                    above.setdefault(sent.child, set()).add(sent.parent)
                    is_body = is_vehicle(sent.child)
                    is_body |= is_inverted(sent.parent, sent.child)
                    if sent.child in wanted or is_body or topic.type != cdr.TF:
                        want(sent.child, sent.parent)
                # A link may prove to be wanted later, so its newest pose is kept meanwhile.
                if sent.child not in wanted or names not in tracks:
                    tracks[names] = _Samples()
                tracks[names].add(sent)
        found = [
            PoseTrack(*names, np.asarray(kept.stamps_ns), np.asarray(kept.numbers).reshape(-1, 7))
            for names, kept in tracks.items()
            if names[1] in wanted
        ]
        return list(self._with_remapped_tf(found, static))

    def _with_remapped_tf(
        self, tracks: list[PoseTrack], static: Collection[StaticTransform]
    ) -> Iterator[PoseTrack]:
        """Yields the tracks, marking those from a remapped tf topic as part of the tf tree. If /tf
        or /tf_static already has the child frame, the remapped track is an older or a second
        estimate of its pose. Such a track is kept as odometry if it travels, and is otherwise left
        out."""
        placed_by = {link.child: "" for link in static}
        placed_by |= {track.child: track.topic for track in tracks if track.is_on_tf}
        for track in tracks:
            if track.is_on_tf or self._bag.topics[track.topic].type != cdr.TF:
                yield track
            elif placed_by.setdefault(track.child, track.topic) == track.topic:
                yield replace(track, is_remapped_tf=True)
            elif TrackedLink(track).travel_m >= LEAST_TRAVEL_M:
                yield track

    def _only_in_urdf(self, static: list[StaticTransform]) -> list[StaticTransform]:
        """Returns the fixed joints that tf lacks. Where both have a frame, tf is the one that the
        robot ran with, and it may hold a calibration."""
        on_tf = (t for t in self._topics if t.type == cdr.TF and not _is_static(t))
        moving = [sent for t in on_tf for sent in self._read(t, _FIRST_TF_MESSAGES)]
        tree = LinkTree(static, [])
        for parent, child in {(sent.parent, sent.child) for sent in moving}:
            if child not in tree.routes(parent):
                tree.add(Link(parent, child))

        def nearness(topic: Topic) -> int:
            space = topic.name.rpartition("/")[0] + "/"
            return len(space) if self._sensor.name.startswith(space) else 0

        found = []
        for topic in sorted(self._urdfs, key=nearness, reverse=True):
            with suppress(DecodeError):
                for joint in fixed_joints(self._bag.read(topic.name, 0).message().data):
                    if joint.child not in tree.routes(joint.parent):
                        tree.add(Link(joint.parent, joint.child))
                        found.append(joint)
                        self.descriptions.add(topic.name)
        return found

    def _in_time(self, history: list[_ReceivedTransform]) -> list[StaticTransform]:
        """Returns a static link's values, each with the time from which it applies. Values that
        cannot be put in order all apply from the start, which marks the link as disputed."""
        values = {sent.xyz_xyzw: sent for sent in history}
        if len(history) - len(values) > _MOST_RETURNS:
            return [_static(sent, None) for sent in values.values()]
        first = _static(history[0], None)
        links = [first]
        for sent in history[1:]:
            if sent.arrival_ns > history[0].arrival_ns + _BURST_NS:
                links.append(_static(sent, self._on_sensor_clock(sent)))
            elif not agree(_static(sent, None).parent_from_child, first.parent_from_child):
                links.append(_static(sent, None))
        return links

    def _on_sensor_clock(self, sent: _ReceivedTransform) -> int:
        """Returns when a static transform takes effect, on the sensor's clock. As in tf2, that is
        when it arrives, since its stamp is often zero or stale."""
        stamps_ns, arrival_ns = self._sensor.timing.stamps_ns, self._sensor.arrival_ns
        nearest = int(abs(arrival_ns - sent.arrival_ns).argmin())
        heard_ns = sent.arrival_ns + int(stamps_ns[nearest] - arrival_ns[nearest])
        return sent.stamp_ns if abs(sent.stamp_ns - heard_ns) < _BURST_NS else heard_ns

    def _read(self, topic: Topic, count: int | None = None) -> Iterator[_ReceivedTransform]:
        ignored = 0
        payloads = islice(self._bag.messages(topic.name), count)
        for payload, arrival_ns in zip(payloads, topic.arrival_ns.tolist(), strict=False):
            with suppress(DecodeError):
                for sent in transforms_in(payload, arrival_ns):
                    if is_valid(sent, payload):
                        yield sent
                    else:
                        ignored += 1
        self.ignored[topic.name] = ignored


def transforms_in(payload: Payload, arrival_ns: int) -> Iterator[_ReceivedTransform]:
    """Reads the links in one tf, odometry or pose message. Raises DecodeError."""
    message = payload.message()
    for item in message.transforms if payload.type == cdr.TF else [message]:
        frames = frame_name(item.header.frame_id), frame_name(getattr(item, "child_frame_id", ""))
        yield _ReceivedTransform(*frames, cdr.stamp_ns_of(item.header), arrival_ns, _numbers(item))


def _static(sent: _ReceivedTransform, since_ns: int | None) -> StaticTransform:
    return StaticTransform(sent.parent, sent.child, sent.xyz_xyzw[:3], sent.xyz_xyzw[3:], since_ns)


def _has_poses(topic: Topic, chosen: str | None) -> bool:
    if topic.type not in _STAMPED_POSES:
        return topic.type in (cdr.TF, cdr.ODOMETRY)
    if chosen and chosen.strip("/") == topic.name.strip("/"):
        return True
    steps_ns = np.diff(topic.timing.stamps_ns)
    is_steady = len(steps_ns) > 1 and 0 < np.median(steps_ns) <= _LONGEST_POSE_STEP_NS
    return bool(is_steady) and not _NOT_MEASURED.search(topic.name.lower())


def _is_urdf(topic: Topic) -> bool:
    return topic.type == cdr.STRING and topic.name.endswith("description")


def _is_static(topic: Topic) -> bool:
    return topic.name.endswith("tf_static")


def is_valid(sent: _ReceivedTransform, payload: Payload) -> bool:
    """Says whether tf2 would accept a transform. ROS 2 normalises a quaternion, whereas ROS 1 drops
    one that is not normalised."""
    norm = sum(part * part for part in sent.xyz_xyzw[3:])
    if not (norm > 0 and abs(norm + sum(sent.xyz_xyzw)) < np.inf):
        return False
    if payload.type != cdr.TF:
        return True
    is_named = bool(sent.parent and sent.child) and sent.parent != sent.child
    return is_named and (payload.encoding != "ros1" or abs(norm - 1) < _ROS1_NORM_TOLERANCE)


def _numbers(item: Any) -> tuple[float, ...]:
    if hasattr(item, "transform"):
        place, turn = item.transform.translation, item.transform.rotation
    else:
        pose = getattr(item.pose, "pose", item.pose)
        place, turn = pose.position, pose.orientation
    return place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w
