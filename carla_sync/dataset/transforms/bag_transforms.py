"""Reads a bag's transforms and odometry, less those that tf2 would ignore."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from carla_sync.bags.bag import Bag, Topic
from carla_sync.dataset.transforms.links import (
    BODY_NAMES,
    PoseTrack,
    StaticTransform,
    agree,
    is_inverted,
    stem,
)
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload, frame_name
from carla_sync.messages.kinds import Kind

# Latched messages reach a recorder this close together, in an order that means nothing.
_BURST_NS = 250_000_000
# A link that has gone back to an earlier value this often has two publishers.
_MOST_RETURNS = 2
_ROS1_NORM_TOLERANCE = 0.01


class _Sent(NamedTuple):
    parent: str
    child: str
    stamp_ns: int
    arrival_ns: int
    xyz_xyzw: tuple[float, ...]


class _Samples:
    def __init__(self) -> None:
        self.stamps_ns, self.numbers = array("q"), array("d")

    def add(self, sent: _Sent) -> None:
        self.stamps_ns.append(sent.stamp_ns)
        self.numbers.extend(sent.xyz_xyzw)


class BagTransforms:
    """As a node beside one sensor would hear them."""

    def __init__(self, bag: Bag, sensor_topic: str) -> None:
        self._bag, self._sensor = bag, bag.topics[sensor_topic]
        # By topic, how many of the transforms read so far tf2 would ignore.
        self.ignored: Counter[str] = Counter()
        topics = [t for t in bag.of_kind(Kind.TRANSFORMS, Kind.SAMPLE) if _has_poses(t)]
        # Robots that each have a /tf of their own use the same frame names.
        spaces = {t.name.rpartition("/")[0] + "/" for t in topics if t.type == cdr.TF} - {"/"}
        others = tuple(space for space in spaces if not sensor_topic.startswith(space))
        is_one_of_many = len(others) < len(spaces)
        self._topics = [t for t in topics if not (is_one_of_many and t.name.startswith(others))]

    def static(self) -> list[StaticTransform]:
        """Each link as first sent, and again wherever it changes."""
        everything = (sent for t in self._topics if _is_static(t) for sent in self._read(t))
        by_link: dict[tuple[str, str], list[_Sent]] = {}
        for sent in sorted(everything, key=lambda sent: sent.arrival_ns):
            history = by_link.setdefault((sent.parent, sent.child), [])
            if not history or history[-1].xyz_xyzw != sent.xyz_xyzw:
                history.append(sent)
        return [link for history in by_link.values() for link in self._in_time(history)]

    def tracks(
        self, frame_ids: Collection[str], static: Collection[StaticTransform]
    ) -> list[PoseTrack]:
        """All odometry, and the links of /tf that lie above these frames or a vehicle."""
        # By frame, those that its place depends on. A fixed link counts in both directions.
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
                    is_body = stem(sent.child) in (*BODY_NAMES, "body")
                    is_body |= is_inverted(sent.parent, sent.child)
                    if sent.child in wanted or is_body or topic.type == cdr.ODOMETRY:
                        want(sent.child, sent.parent)
                # A link may prove to be wanted later, so its newest pose is kept meanwhile.
                if sent.child not in wanted or names not in tracks:
                    tracks[names] = _Samples()
                tracks[names].add(sent)
        return [
            PoseTrack(*names, np.asarray(kept.stamps_ns), np.asarray(kept.numbers).reshape(-1, 7))
            for names, kept in tracks.items()
            if names[1] in wanted
        ]

    def _in_time(self, history: list[_Sent]) -> list[StaticTransform]:
        """Values that cannot be put in order all hold from the start, and so contradict."""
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

    def _on_sensor_clock(self, sent: _Sent) -> int:
        """tf2 takes a static link on arrival, since its stamp is often zero or stale."""
        stamps_ns, arrival_ns = self._sensor.timing.stamps_ns, self._sensor.arrival_ns
        nearest = int(abs(arrival_ns - sent.arrival_ns).argmin())
        heard_ns = sent.arrival_ns + int(stamps_ns[nearest] - arrival_ns[nearest])
        return sent.stamp_ns if abs(sent.stamp_ns - heard_ns) < _BURST_NS else heard_ns

    def _read(self, topic: Topic) -> Iterator[_Sent]:
        ignored = 0
        for payload, arrival_ns in zip(
            self._bag.messages(topic.name), topic.arrival_ns.tolist(), strict=True
        ):
            with suppress(DecodeError):
                for sent in transforms_in(payload, arrival_ns):
                    if is_valid(sent, payload):
                        yield sent
                    else:
                        ignored += 1
        self.ignored[topic.name] = ignored


def transforms_in(payload: Payload, arrival_ns: int) -> Iterator[_Sent]:
    """Reads the links in one tf or odometry message. Raises DecodeError."""
    message = payload.message()
    for item in message.transforms if payload.type == cdr.TF else [message]:
        frames = frame_name(item.header.frame_id), frame_name(item.child_frame_id)
        yield _Sent(*frames, cdr.stamp_ns_of(item.header), arrival_ns, _numbers(item, payload.type))


def _static(sent: _Sent, since_ns: int | None) -> StaticTransform:
    return StaticTransform(sent.parent, sent.child, sent.xyz_xyzw[:3], sent.xyz_xyzw[3:], since_ns)


def _has_poses(topic: Topic) -> bool:
    return topic.type in (cdr.TF, cdr.ODOMETRY)


def _is_static(topic: Topic) -> bool:
    return topic.name.endswith("tf_static")


def is_valid(sent: _Sent, payload: Payload) -> bool:
    """ROS 2 normalises a quaternion, and ROS 1 drops one that needs it."""
    norm = sum(part * part for part in sent.xyz_xyzw[3:])
    if not (norm > 0 and abs(norm + sum(sent.xyz_xyzw)) < np.inf):
        return False
    if payload.type != cdr.TF:
        return True
    is_named = bool(sent.parent and sent.child) and sent.parent != sent.child
    return is_named and (payload.encoding != "ros1" or abs(norm - 1) < _ROS1_NORM_TOLERANCE)


def _numbers(item: Any, type_name: str) -> tuple[float, ...]:
    if type_name == cdr.TF:
        place, turn = item.transform.translation, item.transform.rotation
    else:
        place, turn = item.pose.pose.position, item.pose.pose.orientation
    return place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w
