"""Finds where a camera was when it took an image, under any correction of its mount and time.

A correction is seven numbers in the camera's axes: a rotation vector in radians, which rotates the
LiDAR about its own origin, a translation in metres, and seconds added to the camera's time.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.cameras.projection import Projector, View
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.frames import AlignedFrame
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid

ROTATION, TRANSLATION, DELAY = [0, 1, 2], [3, 4, 5], 6
AS_GIVEN = np.zeros(7)
# The standard deviation that is assumed of a given translation, along each axis.
TAPE_MEASURE_M = 0.06
_STILL_M_S, _STILL_DEG_S = 0.3, 1.0


def corrected(a_from_b: Array, correction: Array) -> Array:
    """Applies a correction's rotation and translation, in the axes of frame a, to a transform."""
    rotation = cv2.Rodrigues(correction[ROTATION].astype(float))[0]
    return rigid(rotation @ a_from_b[:3, :3], a_from_b[:3, 3] + correction[TRANSLATION])


def distance_moved_m(before: Array, after: Array) -> float:
    """Returns how far a sensor moved between two values of its sensor_from_lidar. Their own
    translations cannot show this, as those also change when the sensor only rotates."""
    return float(np.linalg.norm((inverse(after) - inverse(before))[:3, 3]))


def angle_deg(correction: Array) -> float:
    """Returns the angle of a correction's rotation, in degrees."""
    return math.degrees(np.linalg.norm(correction[ROTATION]))


class NoMount(BadInputError):
    """Raised when a camera is on a moving joint, and tf has no transform for that joint at the
    image's time."""


class Velocity(NamedTuple):
    """Holds a camera's linear and angular velocity, in its own axes."""

    linear_m_s: Array
    angular_rad_s: Array

    @property
    def speed_m_s(self) -> float:
        return float(np.linalg.norm(self.linear_m_s))

    @property
    def is_moving(self) -> bool:
        angular_deg_s = math.degrees(np.linalg.norm(self.angular_rad_s))
        return self.speed_m_s > _STILL_M_S or angular_deg_s > _STILL_DEG_S


@dataclass(frozen=True, eq=False)
class Exposure:
    """Holds everything needed to project a LiDAR sweep into one image: camera model, mount, poses
    and times."""

    lens: CameraModel
    # Camera from LiDAR at one instant.
    mount: Array
    tree: TransformBuffer
    lidar_frame: str
    # The times are None in a folder with no timestamps.
    sweep_ns: int | None
    image_ns: int | None
    # How well the mount's translation is known before the fit.
    position_deviation_m: float = TAPE_MEASURE_M

    @property
    def after_sweep_s(self) -> float | None:
        if self.sweep_ns is None or self.image_ns is None:
            return None
        return (self.image_ns - self.sweep_ns) / 1e9

    @cached_property
    def velocity(self) -> Velocity | None:
        """Returns the camera's velocity at the image's time, or None where there are no poses."""
        if self.image_ns is not None:
            with suppress(NoPose):
                rates = self.tree.rates(self.lidar_frame, self.image_ns)
                linear_m_s, angular_rad_s = (self.mount[:3, :3] @ rate for rate in rates)
                lever_m_s = np.cross(angular_rad_s, self.mount[:3, 3])
                return Velocity(linear_m_s - lever_m_s, angular_rad_s)
        return None

    @property
    def is_moving(self) -> bool:
        return bool(self.velocity and self.velocity.is_moving)

    def view(self, correction: Array = AS_GIVEN) -> View:
        """Returns the projection from sweep to image under a correction, with motion
        compensated."""
        mounted = View(self.lens, corrected(self.mount, correction), "")
        if self.sweep_ns is None or self.image_ns is None:
            return mounted._replace(uncompensated="the source has no stamps")
        image_ns = self.image_ns + round(correction[DELAY] * 1e9)
        return mounted.through_motion(self.tree, self.lidar_frame, self.sweep_ns, image_ns)


def exposure_of(projector: Projector, frame: AlignedFrame, camera: str) -> Exposure:
    """Returns the camera model, mount, poses and times needed to project a frame's sweep into one
    camera's image. Raises NoMount if tf lacks the camera's transform at that time."""
    lidar = projector.lidar
    sweep_ns, image_ns = (time_ns_of(frame.captures[name]) for name in (lidar.name, camera))
    image = frame.captures[camera]
    try:
        lens, mount = projector.lens(camera, image), projector.mount(camera, image_ns or 0, image)
    except NoPose as error:
        raise NoMount(
            f"{camera} has no transform to the LiDAR in frame {frame.name}: {error}."
        ) from None
    return Exposure(lens, mount, projector.tree, lidar.frame_id, sweep_ns, image_ns)


def picture_of(projector: Projector, frame: AlignedFrame, camera: str) -> Array:
    """Loads a camera's image as 8-bit BGR that the caller may draw on, or raises BadInputError."""
    is_labels = projector.cameras[camera].role is Role.LABELS
    return as_bgr(projector.image(frame, camera), is_labels=is_labels)
