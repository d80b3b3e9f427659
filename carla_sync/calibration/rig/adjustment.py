"""Combines the sensors' separate calibrations into one consistent solution.

Each sensor's own fit is a Gaussian estimate of seven numbers: a change of its transform, as in
`uncertainty`, and of its time offset. A link says how two sensors' changes must differ, because
they share a frame, a view or a clock. Least squares then finds the changes that suit all of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats
from scipy.linalg import block_diag
from scipy.sparse.csgraph import connected_components

from carla_sync.alignment.camera_poses import DELAY, ROTATION, TRANSLATION, corrected
from carla_sync.alignment.search import SOUND_COVARIANCE
from carla_sync.calibration.uncertainty import Estimate, Uncertainty, at_least, change_between
from carla_sync.geometry.transforms import Array

POSE = ROTATION + TRANSLATION
# The covariance of a link that holds exactly. Zero would make a loop of such links singular.
EXACT = 1e-12 * np.eye(7)
# A link that is true is taken for a contradiction this often.
_FALSE_CONTRADICTION = 0.001


@dataclass(eq=False)
class Member:
    """Holds one estimate of a tf frame's pose relative to the reference LiDAR."""

    name: str
    frame_id: str
    estimate: Estimate
    recorded: Array | None = None
    # Cameras are all fitted to the same LiDAR's edges, and so may all make the same error.
    is_camera: bool = False


class Link(NamedTuple):
    """Constrains two sensors' estimates: the correction of the second minus the correction of the
    first, in the second's axes, should equal `difference`."""

    kind: Literal["frame", "view", "clock"]
    first: Member
    second: Member
    difference: Array
    covariance: Array


@dataclass
class Solution:
    # These are only for the members that a link joins to another.
    estimates: dict[Member, Estimate] = field(default_factory=dict)
    groups: dict[Member, list[Member]] = field(default_factory=dict)
    # The links that were left out, as the members' own fits rule them out.
    contradicted: list[Link] = field(default_factory=list)


def frame_links(members: Sequence[Member]) -> Iterator[Link]:
    """Returns constraints that make all estimates of one tf frame agree, by linking each to the
    first."""
    firsts: dict[str, Member] = {}
    for member in members:
        first = firsts.setdefault(member.frame_id, member)
        if member.frame_id and first is not member:
            poses = member.estimate.sensor_from_lidar, first.estimate.sensor_from_lidar
            yield Link("frame", first, member, np.append(change_between(*poses), 0), EXACT)


def adjust(members: Sequence[Member], links: Sequence[Link]) -> Solution:
    """Solves the sensors' estimates (`members`) together, under the constraints between them
    (`links`). A recorded transform that the whole solution does not rule out is kept, and the
    members that are linked to it are fitted to the kept transform."""
    if not links:
        return Solution()
    state, solution, used = _State(members), Solution(), []
    is_linked = np.eye(len(members))
    for link in links:
        if state.apply(link):
            used.append(link)
            is_linked[members.index(link.first), members.index(link.second)] = 1
        else:
            solution.contradicted.append(link)
    labels = connected_components(is_linked, directed=False)[1]
    for member, label in zip(members, labels, strict=True):
        if len(group := [members[i] for i in np.flatnonzero(labels == label).tolist()]) > 1:
            solution.groups[member] = group

    leaders = {link.second: link.first for link in used if link.kind == "frame"}
    free = {member: state.estimate(member) for member in solution.groups}
    kept = state.keep_recorded([member for member in free if member not in leaders])
    for member, before in free.items():
        after, leader = state.estimate(member), leaders.get(member, member)
        pose = kept.get(leader, state.estimate(leader).sensor_from_lidar)
        # However far keeping a recorded transform moved the result is added to its uncertainty.
        moved = change_between(before.sensor_from_lidar, pose)
        moved = np.append(moved, after.offset_s - before.offset_s)
        covariance = before.covariance + np.outer(moved, moved)
        solution.estimates[member] = Estimate(pose, covariance, after.offset_s)
    return solution


def _axes(member: Member) -> Array:
    """Returns the 7 x 7 matrix that takes a change from the reference LiDAR's axes to a
    member's."""
    rotation = member.estimate.sensor_from_lidar[:3, :3]
    return block_diag(rotation, rotation, 1)


class _State:
    """Holds the corrections to all sensors' estimates and their covariance, and applies one
    constraint (`Link`) at a time, as a Kalman filter does."""

    def __init__(self, members: Sequence[Member]) -> None:
        rows = np.eye(7 * len(members))
        self._rows = {member: rows[7 * i : 7 * i + 7] for i, member in enumerate(members)}
        self._changes = np.zeros(7 * len(members))
        self._covariance = block_diag(*(member.estimate.covariance for member in members))
        # The part of the errors that the cameras would have in common, if they had all of them.
        self._common = np.zeros((len(self._changes), 7))
        for member in (member for member in members if member.is_camera):
            axes = _axes(member)
            root = np.linalg.cholesky(axes.T @ member.estimate.covariance @ axes)
            self._common += self._rows[member].T @ axes @ root

    def estimate(self, member: Member) -> Estimate:
        """Returns a sensor's current estimate. Cameras that see the same edges may have the same
        errors, so combining cameras does not shrink the covariance below what those shared errors
        allow."""
        rows, own = self._rows[member], member.estimate
        change, common = rows @ self._changes, rows @ self._common
        covariance = at_least(rows @ self._covariance @ rows.T, common @ common.T)
        pose = corrected(own.sensor_from_lidar, change)
        return Estimate(pose, covariance, own.offset_s + change[DELAY])

    def apply(self, link: Link) -> bool:
        """Applies one constraint between two sensors. Returns False, and changes nothing, if the
        constraint differs significantly from the current estimates."""
        of = {"frame": POSE, "view": [*POSE, DELAY], "clock": [DELAY]}[link.kind]
        rotation = _axes(link.second) @ _axes(link.first).T if link.kind == "view" else np.eye(7)
        rows = (self._rows[link.second] - rotation @ self._rows[link.first])[of]
        noise, innovation = (
            link.covariance[np.ix_(of, of)],
            link.difference[of] - rows @ self._changes,
        )
        distance = innovation @ np.linalg.solve(
            rows @ self._covariance @ rows.T + noise, innovation
        )
        if distance > stats.chi2.isf(_FALSE_CONTRADICTION, len(of)):
            return False
        self._update(rows, innovation, noise)
        return True

    def keep_recorded(self, members: Sequence[Member]) -> dict[Member, Array]:
        """Fixes each sensor at its recorded transform unless that differs significantly from the
        solution, starting with the sensor that agrees best. Returns the transforms that were
        kept."""

        def to_recorded(member: Member) -> tuple[Array, Uncertainty]:
            pose, covariance, _ = self.estimate(member)
            return change_between(pose, recorded[member]), Uncertainty(
                covariance[:6, :6] + SOUND_COVARIANCE
            )

        def distance(member: Member) -> float:
            change, uncertainty = to_recorded(member)
            return float(change @ np.linalg.solve(uncertainty.covariance, change))

        recorded = {member: member.recorded for member in members if member.recorded is not None}
        kept = {}
        for member in sorted(recorded, key=distance):
            change, uncertainty = to_recorded(member)
            if not uncertainty.rules_out(change):
                self._update(self._rows[member][POSE], change, EXACT[:6, :6])
                kept[member] = recorded[member]
        return kept

    def _update(self, rows: Array, innovation: Array, noise: Array) -> None:
        seen = rows @ self._covariance
        gain = np.linalg.solve(seen @ rows.T + noise, seen).T
        left = np.eye(len(gain)) - gain @ rows
        self._changes += gain @ innovation
        self._covariance = left @ self._covariance @ left.T + gain @ noise @ gain.T
        self._common = left @ self._common
