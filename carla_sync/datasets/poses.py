"""Mounts and motion, as a bag recorded them. Nothing is interpolated."""

from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from carla_sync.bags.reading.bag import Bag, Topic
from carla_sync.geometry.transforms import Array, from_quaternion
from carla_sync.messages import cdr
from carla_sync.messages.decoding.payload import DecodeError, frame_name
from carla_sync.messages.decoding.types import Kind
from carla_sync.sync.clocks import Times


@dataclass(frozen=True)
class Link:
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


def static_links(bag: Bag) -> list[Link]:
    """From every publisher and the whole bag. The last word on a frame stands."""
    links = {
        child: Link(parent, child, numbers[:3], numbers[3:])
        for topic in bag.of_kind(Kind.TRANSFORMS)
        if _is_static(topic)
        for parent, child, _, numbers in _poses(bag, topic)
    }
    return list(links.values())


def pose_tracks(bag: Bag, frame_ids: Collection[str], static: Collection[Link]) -> list[PoseTrack]:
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
