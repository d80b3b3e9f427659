"""Solves a rig's calibrations together, so that no tf frame gets two different poses.

A tf frame is defined by the data that is published in it. If an IMU or the recorded poses use the
vehicle's frame, they fix its axes, and the road's plane counts only as a rough estimate of them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from carla_sync.alignment.camera_poses import DELAY, TRANSLATION, angle_deg, corrected
from carla_sync.alignment.search import DELAY_LIMIT_S
from carla_sync.calibration.lidar import LidarCalibration
from carla_sync.calibration.results import ExtrinsicCalibration, undetermined_notes
from carla_sync.calibration.rig.adjustment import Link, Member, adjust, frame_links
from carla_sync.calibration.rig.parts import RigPart
from carla_sync.calibration.rig.travel import fit_to_poses
from carla_sync.calibration.scene import SceneCalibration
from carla_sync.calibration.uncertainty import Estimate, Uncertainty, change_between, jacobian
from carla_sync.dataset.catalogue import SENSOR_KINDS, Role, Stream
from carla_sync.dataset.lidars.odometry import LidarTrajectory
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import Note
from carla_sync.geometry.transforms import Array, inverse, rigid

# How far from level and from straight ahead a sensor is bolted on, as a standard deviation.
_MOUNTING_DEG = 1.0
# The standard deviations of a position and of a time offset that nothing is known of.
_UNKNOWN_M, _UNKNOWN_S = 3.0, 1.0
# The kinds of part that are calibrated against the reference LiDAR.
_JOINT = "vehicle", "camera", "lidar", "imu"
_OWN_FRAME = "give its driver a frame of its own, and calibrate again"


class JointCalibration:
    """Solves all sensors' separate calibrations (`RigPart`) together, and updates them in place.
    The first is that of the reference LiDAR against the vehicle."""

    def __init__(self, parts: Sequence[RigPart], lidar_frame: str) -> None:
        self._vehicle, self._parts = parts[0], dict[Member, RigPart]()
        self._without_result = [part for part in parts[1:] if part.outcome == "undetermined"]
        self._poses: Member | None = None
        self._are_poses_planar = False
        for part in parts:
            if not part.calibration or part.outcome == "undetermined" or part.kind not in _JOINT:
                continue
            if part.frame_id and part.frame_id != lidar_frame:
                self._parts[_member(part, part.calibration)] = part
            else:
                has = f"the LiDAR's frame, {lidar_frame}" if part.frame_id else "no frame"
                _keep_off_tf(
                    part, f"This sensor has {has}, so tf cannot hold its transform; {_OWN_FRAME}."
                )

    def placed_camera(self, part: RigPart) -> Member | None:
        """Returns a camera's estimate in the joint solution, or None unless the part is a camera
        whose rotation and position are both known."""
        if part.kind != "camera" or not part.calibration or part.calibration.uncertainty.unknown:
            return None
        return next((member for member, own in self._parts.items() if own is part), None)

    def add_poses(
        self, tree: TransformBuffer, trajectories: Sequence[LidarTrajectory], streams: list[Stream]
    ) -> None:
        """Adds the recorded poses as evidence of where the vehicle's frame is. Poses of another
        sensor's frame do not count, as they stay true if the vehicle's frame moves."""
        vehicle, frame = self._vehicle, self._vehicle.frame_id
        sensors = (s for s in streams if s.kind in SENSOR_KINDS and s.role is not Role.ODOMETRY)
        others = {sensor.frame_id for sensor in sensors} - {frame}
        if not vehicle.calibration or not tree.track or tree.track.child in others:
            return
        guess = vehicle.calibration.estimate().sensor_from_lidar
        if found := fit_to_poses(tree, frame, trajectories, guess):
            estimate, self._are_poses_planar = found
            if vehicle.recorded is not None:  # a tape measure knows the position better
                estimate = _without_position(estimate, guess[:3, 3])
            self._poses = Member(f"the poses on {tree.track.topic}", frame, estimate)

    def solve(self, camera_links: Sequence[Link]) -> None:
        members = [*self._parts, *filter(None, [self._poses])]
        road = next((m for m, part in self._parts.items() if part is self._vehicle), None)
        if road and (sharing := [m for m in members[1:] if m.frame_id == road.frame_id]):
            # Planar poses are level with the road by definition.
            is_level = self._are_poses_planar and sharing == [self._poses]
            mounting = math.radians(_MOUNTING_DEG) * np.array([not is_level] * 2 + [1] + [0] * 4)
            covariance = road.estimate.covariance + np.diag(mounting**2)
            road.estimate = road.estimate._replace(covariance=covariance)
        solution = adjust(members, [*frame_links(members), *camera_links])
        for member, estimate in solution.estimates.items():
            if part := self._parts.get(member):
                group = solution.groups[member]
                part.solved_with = [other.name for other in group if other is not member]
                self._adopt(member, estimate, group)
        for link in solution.contradicted:
            self._explain(link)
        if road in solution.estimates and road:
            self._compare_with_road(road, solution.estimates[road])
        for part, other in product(self._without_result, self._parts.values()):
            if part.frame_id == other.frame_id and other.fits_on_tf and other.outcome != "kept":
                sentence = (
                    f"This sensor has the same tf frame as {other.name}, so that sensor's new "
                    "transform moves this one too."
                )
                part.warnings.append(Note("shared-frame", sentence))

    def _adopt(self, member: Member, estimate: Estimate, group: list[Member]) -> None:
        """Replaces a sensor's own calibration with its estimate from the joint solution."""
        part, found = self._parts[member], self._parts[member].calibration
        assert found
        sharing = [other for other in group if other.frame_id == member.frame_id]
        is_placed = any(
            m.estimate.covariance[TRANSLATION, TRANSLATION].min() < _UNKNOWN_M**2 for m in sharing
        )
        unknown = [] if is_placed else found.uncertainty.unknown
        pose = estimate.sensor_from_lidar
        if pose is not sharing[0].recorded:
            # Along what is undetermined, the position stays where the frame's first part has it.
            only_position = np.diag([0, 0, 0, 1, 1, 1])
            covariance = only_position @ estimate.covariance[:6, :6] @ only_position
            open_to = Uncertainty(covariance, unknown=unknown)
            pose = open_to.where_determined(pose, sharing[0].estimate.sensor_from_lidar)
        estimate = estimate._replace(sensor_from_lidar=pose)
        estimate = _inverted(estimate) if part.kind == "lidar" else estimate
        found.sensor_from_lidar = estimate.sensor_from_lidar
        found.uncertainty = replace(
            found.uncertainty, covariance=estimate.covariance[:6, :6], unknown=unknown
        )
        part.take(found)
        found.set_improved(part.outcome == "corrected")
        if unknown:
            return
        notes = undetermined_notes(found.uncertainty, found.AXES, "record more turns and stops")
        if isinstance(found, SceneCalibration):
            deviation_s = math.sqrt(estimate.covariance[DELAY, DELAY])
            is_timed = deviation_s <= DELAY_LIMIT_S
            found.time_offset_s = estimate.offset_s if is_timed else None
            found.time_offset_deviation_s = deviation_s if is_timed else None
            found.translation_refined = part.outcome != "kept"
        if isinstance(found, SceneCalibration | LidarCalibration) and found.time_offset_s is None:
            sentence = "The time offset is undetermined; it takes a drive with turns or stops."
            notes.append(Note("undetermined", sentence))
        found.warnings[:] = [*(n for n in found.warnings if n.code != "undetermined"), *notes]

    def _explain(self, link: Link) -> None:
        """Warns that the calibrations contradict a constraint between two sensors. A shared clock
        gets no warning, as cameras with equal stamps may well differ in delay."""
        first, second = link.first, link.second
        apart = (
            f"{angle_deg(link.difference):.1f} degrees and "
            f"{np.linalg.norm(link.difference[TRANSLATION]):.2f} m"
        )
        if link.kind == "view":
            sentence = (
                f"The overlap of this camera's images with those of {first.name} gives a transform "
                f"that is {apart} from the one found through the LiDAR, so the overlap is not "
                "used; check both cameras' intrinsics."
            )
            self._parts[second].warnings.append(Note("views-disagree", sentence))
        elif second is self._poses:
            sentence = (
                f"The result is {angle_deg(link.difference):.1f} degrees from the mount that "
                f"{second.name} imply; if those poses were computed from this LiDAR, compute them "
                "again with the new mount."
            )
            self._vehicle.warnings.append(Note("poses-disagree", sentence))
        elif link.kind == "frame":
            sentence = (
                f"{first.name} and {second.name} both have the frame {first.frame_id}, but are "
                f"{apart} apart, so tf is left as it is; give {second.name} a frame of its own, "
                "and calibrate again."
            )
            for member, part in self._parts.items():
                if member.frame_id == first.frame_id:
                    _keep_off_tf(part, sentence)

    def _compare_with_road(self, road: Member, solved: Estimate) -> None:
        assert self._vehicle.calibration
        own = self._vehicle.calibration.estimate()
        change = change_between(own.sensor_from_lidar, solved.sensor_from_lidar)
        if Uncertainty(own.covariance[:6, :6], unknown=["translation"]).rules_out(change):
            sentence = (
                f"The frame {road.frame_id} takes its axes from "
                f"{' and '.join(self._vehicle.solved_with)}, whose data is in that frame. They are "
                f"{angle_deg(change):.2f} degrees from the axes that the road and the direction of "
                "travel give."
            )
            self._vehicle.warnings.append(Note("frame-not-level", sentence))


def _member(part: RigPart, found: ExtrinsicCalibration) -> Member:
    found.fit = estimate = found.estimate()
    if "translation" in found.uncertainty.unknown:
        estimate = _without_position(estimate, found.sensor_from_lidar[:3, 3])
    if not estimate.covariance[DELAY, DELAY]:
        covariance = estimate.covariance + np.diag(_UNKNOWN_S**2 * np.eye(7)[DELAY])
        estimate = estimate._replace(covariance=covariance)
    if part.kind == "lidar":  # its calibration runs the other way
        recorded = None if part.recorded is None else inverse(part.recorded)
        return Member(part.name, part.frame_id, _inverted(estimate), recorded)
    return Member(part.name, part.frame_id, estimate, part.recorded, part.kind == "camera")


def _without_position(estimate: Estimate, position_m: Array) -> Estimate:
    """Returns the estimate with its translation replaced by `position_m`, and with so large a
    variance that the translation counts as unknown."""
    covariance = estimate.covariance.copy()
    covariance[TRANSLATION], covariance[:, TRANSLATION] = 0, 0
    covariance[TRANSLATION, TRANSLATION] = _UNKNOWN_M**2
    pose = rigid(estimate.sensor_from_lidar[:3, :3], position_m)
    return Estimate(pose, covariance, estimate.offset_s)


def _inverted(estimate: Estimate) -> Estimate:
    pose, slopes = estimate.sensor_from_lidar, np.eye(7)
    slopes[:6, :6] = jacobian(
        lambda change: change_between(inverse(pose), inverse(corrected(pose, change))), np.zeros(6)
    )
    return Estimate(inverse(pose), slopes @ estimate.covariance @ slopes.T, estimate.offset_s)


def _keep_off_tf(part: RigPart, sentence: str) -> None:
    part.fits_on_tf = False
    part.warnings.append(Note("shared-frame", sentence))
