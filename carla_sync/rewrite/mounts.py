"""Works out the new values of a bag's static transforms from extrinsics files.

Only the frames that a file names move. Every other sensor keeps its pose relative to the LiDAR, so
a link whose parent has moved changes too.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.dataset.catalogue import SENSOR_KINDS, Catalogue, Role
from carla_sync.dataset.formats.other_calibrators import KIT_LINKS, read_content
from carla_sync.dataset.transforms.bag_transforms import BagTransforms
from carla_sync.dataset.transforms.links import (
    BODY_NAMES,
    Link,
    LinkTree,
    StaticTransform,
    agree,
    stem,
)
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw
from carla_sync.messages import cdr, motion
from carla_sync.messages.cdr import frame_name
from carla_sync.rewrite.extrinsics_files import Mount, read_mounts

_ENDS_NS = np.array([0, np.iinfo(np.int64).max])

# Maps each (parent, child) pair of frames to its 4 x 4 parent_from_child.
Links = dict[tuple[str, str], Array]


@dataclass
class LinkChanges:
    """Holds the static transforms to change and to add, and the poses that they came from."""

    changed: Links = field(default_factory=dict)
    added: Links = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)

    def applied_to(self, data: bytes, *, with_added: bool) -> bytes:
        """Returns a TFMessage with the changes applied, or the same bytes if none applies."""
        if not with_added and not any(child.encode() in data for _, child in self.changed):
            return data
        message, is_changed = cdr.deserialise(data, cdr.TF), with_added
        for link in message.transforms:
            frames = frame_name(link.header.frame_id), frame_name(link.child_frame_id)
            if frames in self.changed:
                (new,), is_changed = _stamped({frames: self.changed[frames]}, 0), True
                link.transform = new.transform
        if with_added:
            stamps_ns = (cdr.stamp_ns_of(link.header) for link in message.transforms)
            message.transforms += _stamped(self.added, next(stamps_ns, 0))
        return cdr.serialise(message) if is_changed else data


def _stamped(links: Links, stamp_ns: int) -> list[Any]:
    placed = ((*names, motion.Placement.of(pose)) for names, pose in links.items())
    return list(cdr.deserialise(motion.encode_transforms(stamp_ns, placed), cdr.TF).transforms)


def link_changes(catalogue: Catalogue, paths: Sequence[Path]) -> LinkChanges:
    changes, sensors = LinkChanges(), catalogue.of_kind(*SENSOR_KINDS)
    if not paths:
        return changes
    if not sensors:
        raise BadInputError(f"{catalogue.bag.path} has no sensor that the extrinsics could be for.")
    lead = next(iter(catalogue.of_role(Role.LIDAR)), sensors[0])
    transforms = BagTransforms(catalogue.bag, lead.topic)
    frames = {s.frame_id for s in sensors if s.role is not Role.ODOMETRY} - {""}
    static = transforms.static()
    tree = LinkTree(static, (t for t in transforms.tracks(frames, static) if t.is_on_tf))
    if kits := {path: c[KIT_LINKS] for path in paths if KIT_LINKS in (c := read_content(path))}:
        return _changes_of_kits(kits, paths, tree)
    changes.mounts = [
        mount for path in paths for mount in read_mounts(path, catalogue, tree.frames)
    ]
    mounts = _in_order([m for m in changes.mounts if not _repeats_vehicle(m, changes.mounts)])
    rig = _Rig(tree.recorded)
    for mount in mounts:
        changes.added |= rig.connect(mount, tree)
    corrected = rig.corrected(mounts, frames)
    for names, pose in corrected.items():
        (changes.added if names in changes.added else changes.changed)[names] = pose
    _require_in_force(mounts, static, rig.links, changes)
    return changes


def _changes_of_kits(
    kits: Mapping[Path, Links], paths: Sequence[Path], tree: LinkTree
) -> LinkChanges:
    """Returns the changes from Autoware sensor kit files, which list the links directly."""
    if others := [path for path in paths if path not in kits]:
        raise BadInputError(
            f"{others[0]} cannot be applied together with an Autoware sensor kit's file; run "
            "`carla-sync rewrite` once for each."
        )
    changes = LinkChanges()
    for path, links in kits.items():
        for (parent, child), pose in links.items():
            recorded = [link for link in tree.recorded if link.child == child]
            if any(link.parent != parent or not link.is_fixed for link in recorded):
                raise BadInputError(
                    f"{path} fixes {child} to {parent}, but on tf it moves or has another parent; "
                    "give the file of this vehicle's sensor kit."
                )
            (changes.changed if recorded else changes.added)[parent, child] = pose
    return changes


def _repeats_vehicle(mount: Mount, mounts: Sequence[Mount]) -> bool:
    """Says whether a sensor's extrinsics file gives the same transform between the same two frames
    as the vehicle's file, as happens when an IMU uses the vehicle's frame."""
    return not mount.is_vehicle and any(
        other.is_vehicle
        and (other.moved, other.fixed) == (mount.moved, mount.fixed)
        and agree(other.fixed_from_moved, mount.fixed_from_moved)
        for other in mounts
    )


def _in_order(mounts: Sequence[Mount]) -> list[Mount]:
    """Sorts the files' transforms so that a LiDAR comes before the sensors calibrated against
    it."""
    waiting, done = list(mounts), list[Mount]()
    while waiting:
        moved = [mount.moved for mount in waiting]
        ready = [m for m in waiting if m.fixed not in moved and moved.count(m.moved) == 1]
        if not ready:
            raise BadInputError(
                f"{' and '.join(str(mount.path) for mount in waiting)} give one tf frame two "
                "different poses; leave one of them out."
            )
        done += ready
        waiting = [mount for mount in waiting if all(mount is not other for other in ready)]
    return done


class _Rig:
    """Holds a bag's static transforms as a tree, using the first recorded value of each."""

    def __init__(self, recorded: Sequence[Link]) -> None:
        self.links: Links = {
            (link.parent, link.child): link.at(_ENDS_NS)[0] for link in recorded if link.is_fixed
        }
        self._driven = {link.child for link in recorded if not link.is_fixed}
        self._parents: dict[str, str] = {}
        for parent, child in self.links:
            if child not in self._parents and child not in self._chain(parent):
                self._parents[child] = parent

    @property
    def frames(self) -> set[str]:
        return {frame for names in self.links for frame in names}

    def connect(self, mount: Mount, tree: LinkTree) -> Links:
        """Adds and returns a link between a file's two frames, unless they are already
        connected."""
        if self._root(mount.moved) == self._root(mount.fixed):
            return {}
        ways = [
            (mount.fixed, mount.moved, mount.fixed_from_moved),
            (mount.moved, mount.fixed, inverse(mount.fixed_from_moved)),
        ]
        for parent, frame, parent_from_frame in ways[:: -1 if mount.is_vehicle else 1]:
            root = self._root(frame)
            if root not in self._driven and parent not in tree.routes(frame):
                link = {(parent, root): parent_from_frame @ inverse(self._pose(frame))}
                self.links |= link
                self._parents[root] = parent
                return link
        raise BadInputError(
            f"{mount.fixed} and {mount.moved} are not joined by fixed links, so the fixed "
            f"transform in {mount.path} cannot be right at all times; correct the node that "
            "publishes the joint between them."
        )

    def corrected(self, mounts: Sequence[Mount], sensors: Collection[str]) -> Links:
        """Returns the links that change. A sensor's frame moves only if a file gives its pose, and
        the vehicle's other frames move rigidly with the frame that the vehicle's file names."""
        bodies = [frame for frame in self.frames if stem(frame) in BODY_NAMES]
        still = {*sensors, *(mount.fixed for mount in mounts)}
        moves = {frame: np.eye(4) for frame in (*still, *bodies)}
        for mount in mounts:
            wanted = moves[mount.fixed] @ self._pose(mount.fixed) @ mount.fixed_from_moved
            moves[mount.moved] = wanted @ inverse(self._pose(mount.moved))
            if mount.is_vehicle:
                for frame in {*self._chain(mount.moved), *bodies} - still:
                    if self._root(frame) == self._root(mount.moved):
                        moves[frame] = moves[mount.moved]

        def move_of(frame: str) -> Array:
            """Returns the transform by which the correction moves a tf frame. An ancestor of
            exactly one calibrated frame, such as a sensor's housing, moves with that frame. Any
            other frame moves with its parent."""
            if frame in moves:
                return moves[frame]
            below = [anchor for anchor in moves if frame in self._chain(anchor)]
            if len(below) == 1:
                return moves[below[0]]
            return move_of(self._parents[frame]) if frame in self._parents else np.eye(4)

        return {
            (parent, child): inverse(move_of(parent) @ self._pose(parent))
            @ move_of(child)
            @ self._pose(child)
            for parent, child in self.links
            if self._root(parent) == self._root(child)
            and abs(move_of(parent) - move_of(child)).max() > 1e-12
        }

    def _chain(self, frame: str) -> Iterator[str]:
        """Yields a frame and then its ancestors."""
        yield frame
        while frame in self._parents:
            yield (frame := self._parents[frame])

    def _root(self, frame: str) -> str:
        return [*self._chain(frame)][-1]

    def _pose(self, frame: str) -> Array:
        """Returns a frame's pose in the root of its tree."""
        pose = np.eye(4)
        for child, parent in pairwise(self._chain(frame)):
            pose = self.links[parent, child] @ pose
        return pose


def _require_in_force(
    mounts: Sequence[Mount], static: Sequence[StaticTransform], links: Links, changes: LinkChanges
) -> None:
    """Raises BadInputError unless each file's transform would hold throughout the rewritten bag. It
    would not if another link between its two frames changed during the bag, or had two
    publishers."""
    new = changes.changed | changes.added
    kept = [link for link in static if (link.parent, link.child) not in new]
    recorded = {(link.parent, link.child) for link in kept}
    kept += [
        StaticTransform(*names, tuple(pose[:3, 3]), tuple(quaternion_xyzw(pose)))
        for names, pose in (links | new).items()
        if names not in recorded
    ]
    tree = LinkTree(kept, [])
    for mount in mounts:
        poses = tree.between(mount.fixed, mount.moved, _ENDS_NS)
        if not all(agree(pose, mount.fixed_from_moved) for pose in poses):
            raise BadInputError(
                f"A transform between {mount.fixed} and {mount.moved} changes during the bag, so "
                f"the calibration in {mount.path} cannot apply to all of it; split the bag where "
                "that transform changes, and rewrite each part."
            )
