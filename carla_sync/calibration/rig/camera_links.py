"""Finds the constraints between two cameras of a rig: a view that they share, or a clock.

Two images of one corner match to a fraction of a pixel, far better than either matches a LiDAR's
edge. The LiDAR only has to say how far away the corner is.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import cv2
import numpy as np

from carla_sync.alignment.camera_poses import DELAY, Exposure, exposure_of, picture_of
from carla_sync.alignment.fitting import MAX_DELAY_S
from carla_sync.alignment.search import LEAST_FRAMES
from carla_sync.calibration.rig.adjustment import EXACT, Link, Member
from carla_sync.calibration.uncertainty import (
    at_least,
    jackknife_covariance,
    jacobian,
    robust_deviation,
)
from carla_sync.dataset.cameras.projection import Projector
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, inverse, transform_points

_FRAMES, _MOST_CORNERS, _LEAST_MATCHES = 12, 150, 10
# A patch and the reach of its search, in steps each way. A step is a pixel, or this if larger.
_PATCH, _REACH, _LEAST_STEP_RAD = 6, 8, math.radians(0.08)
# A patch whose points differ more in depth lies across an outline, and looks different from aside.
_DEPTH_RATIO = 1.3
_LEAST_CORRELATION = 0.8
_STRIPS = 6
# The standard deviations of what all matches share, so that no test between them can show it: where
# a lens has its axis and its centre, and how long it is exposed.
_SHARED = np.array([*[math.radians(0.025)] * 3, *[0.005] * 3, 0.0005])
# These only keep a direction that the matches leave open from running off.
_PRIOR = np.array([*[1.0] * 3, *[1.0] * 3, MAX_DELAY_S])
# Cameras whose stamps are this close were triggered together, or stamped by one driver.
_SAME_STAMP_NS = 100_000


class LinkedCamera:
    """Gives access to one camera's images, with the transform and the time offset that its
    calibration against the LiDAR found."""

    def __init__(self, member: Member, frames: AlignedFrames, projector: Projector, name: str):
        self.member, self._frames, self._projector, self._name = member, frames, projector, name
        self.indices = np.array(frames.indices_with(name), int)
        captures = [frames[index].captures[name] for index in self.indices]
        self.stamps_ns = np.array([capture.stamp_ns or 0 for capture in captures])
        # The frames already have the offset that the user gave.
        given_ns = frames.streams[name].offset_ns - projector.lidar.offset_ns
        delay_ns = round(member.estimate.offset_s * 1e9) - given_ns
        self.times_ns = np.array([(time_ns_of(capture) or 0) + delay_ns for capture in captures])
        self.grey = lru_cache(_FRAMES)(self._grey)

    def exposure(self, number: int) -> Exposure:
        exposure = exposure_of(self._projector, self._frames[self.indices[number]], self._name)
        return replace(exposure, image_ns=int(self.times_ns[number]))

    def points(self, number: int) -> Array:
        return self._projector.sweep(self._frames[self.indices[number]]).xyz

    def _grey(self, number: int) -> Array:
        picture = picture_of(self._projector, self._frames[self.indices[number]], self._name)
        return cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)


def camera_links(cameras: Sequence[LinkedCamera]) -> Iterator[Link]:
    for first, second in combinations((one for one in cameras if len(one.indices)), 2):
        if link := _view_link(first, second):
            yield link
        slower, faster = sorted((first.stamps_ns, second.stamps_ns), key=len)
        gaps_ns = [abs(faster - stamp_ns).min() for stamp_ns in spread(slower.tolist(), _FRAMES)]
        if np.median(gaps_ns) < _SAME_STAMP_NS:
            apart_s = first.member.estimate.offset_s - second.member.estimate.offset_s
            yield Link("clock", first.member, second.member, apart_s * np.eye(7)[DELAY], EXACT)


def _view_link(first: LinkedCamera, second: LinkedCamera) -> Link | None:
    frames = []
    for number in spread(range(len(first.indices)), _FRAMES):
        other = int(abs(second.times_ns - first.times_ns[number]).argmin())
        with suppress(BadInputError):
            if len(matches := _matches(first, number, second, other)) >= _LEAST_MATCHES:
                frames.append(matches.reshape(-1, 9))
    if len(frames) < LEAST_FRAMES:
        return None
    return Link("view", first.member, second.member, *_fit(frames))


def _fit(frames: Sequence[Array]) -> tuple[Array, Array]:
    """Fits the correction of the second camera's pose that explains the corners matched between two
    cameras' images, and returns it with its covariance."""
    rows = np.vstack(frames)
    slopes, errors, sideways = rows[:, :7], rows[:, 7], rows[:, 8]

    def solve(weights: Array) -> tuple[Array, Array]:
        covariance = np.linalg.inv(slopes.T * weights @ slopes + np.diag(_PRIOR**-2))
        return covariance @ (slopes.T * weights @ errors), covariance

    change = np.zeros(7)
    for _ in range(10):  # Cauchy weights, for matches that are false or on moving things
        left = errors - slopes @ change
        weights = 1 / (max(float(robust_deviation(left)), 1e-6) ** 2 + left**2 / 4)
        change, covariance = solve(weights)
    # The matches of one frame share the error of its pose, and those of one upright strip of the
    # images share that of the lenses there.
    frame = np.repeat(range(len(frames)), [len(one) for one in frames])
    strip = sideways.argsort().argsort() * _STRIPS // len(rows)
    spreads = (
        jackknife_covariance([solve(weights * (part != one))[0] for one in np.unique(part)])
        for part in (frame, strip)
    )
    return change, at_least(covariance, np.sum(list(spreads), axis=0)) + np.diag(_SHARED**2)


def _matches(first: LinkedCamera, number: int, second: LinkedCamera, other: int) -> Array:
    """Finds corners of the first camera's image again in the second camera's.

    The result is N x 2 x 9. For both coordinates of each corner, it has the seven derivatives by a
    correction of the second camera, the residual, and the corner's column, all in radians.
    """
    ours = first.exposure(number)
    theirs = replace(second.exposure(other), sweep_ns=ours.sweep_ns)
    (lens, pose, unknown), (their_lens, their_pose, their_unknown) = ours.view(), theirs.view()
    if unknown or their_unknown:
        return np.zeros((0, 2, 9))
    step_rad = max(1 / min(lens.focal_px, their_lens.focal_px), _LEAST_STEP_RAD)
    xyz = first.points(number)
    xyz = xyz[their_lens.in_view(transform_points(their_pose, xyz)).indices]
    xyz = transform_points(pose, xyz)
    if len(lens.in_view(xyz).indices) < _LEAST_MATCHES:
        return np.zeros((0, 2, 9))
    xyz = _corners(first.grey(number), lens, xyz, step_rad)

    # Both images are sampled on a small plane that faces the first camera, so that neither their
    # lenses nor a rotation between them matter.
    right = np.cross((0, 1, 0), xyz)
    right *= step_rad * (np.linalg.norm(xyz, axis=1) / np.linalg.norm(right, axis=1))[:, None]
    down = np.cross(xyz / np.linalg.norm(xyz, axis=1)[:, None], right)
    steps = np.indices([2 * (_PATCH + _REACH) + 1] * 2)[..., None, None] - _PATCH - _REACH
    planes = np.moveaxis(xyz + steps[0] * down + steps[1] * right, 2, 0)
    inner = planes[:, _REACH:-_REACH, _REACH:-_REACH]
    seen = planes @ (their_pose @ inverse(pose))[:3, :3].T + (their_pose @ inverse(pose))[:3, 3]
    patches = _sampled(first.grey(number), lens, inner, step_rad)
    surroundings = _sampled(second.grey(other), their_lens, seen, step_rad)
    shifts = np.array(list(map(_shift, patches, surroundings))).reshape(-1, 2)
    found = xyz + shifts[:, :1] * down + shifts[:, 1:] * right
    xyz, found = (
        transform_points(inverse(pose), points[np.isfinite(shifts[:, 0])])
        for points in (xyz, found)
    )

    def angles(change: Array, points: Array = xyz) -> Array:
        pixels = their_lens.project(transform_points(theirs.view(change)[1], points))
        return pixels.ravel() / their_lens.focal_px

    expected, slopes = angles(np.zeros(7)), jacobian(angles, np.zeros(7), 1e-4)
    errors = angles(np.zeros(7), found) - expected
    return np.column_stack([slopes, errors, expected[::2].repeat(2)]).reshape(-1, 2, 9)


def _corners(grey: Array, lens: CameraModel, xyz: Array, step_rad: float) -> Array:
    """Returns the LiDAR points, in the camera's frame, that project onto the image's strongest
    corner features. Each is the strongest in its neighbourhood, and is away from any jump in
    depth."""
    seen, size_px = lens.in_view(xyz), round(2 * _PATCH * step_rad * lens.focal_px) | 1
    u, v = np.floor(seen.pixels + 0.5).astype(int).T

    def most_around(values: Array) -> Array:
        image = np.zeros(grey.shape, np.float32)
        image[v, u] = values
        return cv2.dilate(image, np.ones((size_px, size_px), np.uint8))[v, u]

    is_flat = most_around(seen.depth_m) * most_around(1 / seen.depth_m) < _DEPTH_RATIO
    strength = cv2.cornerMinEigenVal(grey, size_px)[v, u] * is_flat
    best = np.flatnonzero((strength > 0) & (strength >= most_around(strength)))
    return xyz[seen.indices[best[np.argsort(-strength[best])[:_MOST_CORNERS]]]].astype(float)


def _sampled(grey: Array, lens: CameraModel, planes: Array, step_rad: float) -> Array:
    """Projects N patches of S x S points from the camera's frame, and returns the image's grey
    level at each point."""
    if not len(planes):
        return np.zeros(planes.shape[:3], np.float32)
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), step_rad * lens.focal_px / 2)
    pixels = lens.project(planes).astype(np.float32).reshape(len(planes), -1, 2)
    values = cv2.remap(smooth, pixels, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return values.reshape(planes.shape[:3])


def _shift(patch: Array, surroundings: Array) -> Array:
    """Finds a patch in its surroundings by template matching. Returns its sub-pixel shift down and
    to the right, or NaN if there is no good match."""
    scores = cv2.matchTemplate(surroundings, patch, cv2.TM_CCOEFF_NORMED)
    row, column = best = np.array(divmod(int(scores.argmax()), len(scores)))
    if scores.max() < _LEAST_CORRELATION or (abs(best - _REACH) == _REACH).any():
        return np.full(2, np.nan)
    before, peak, after = np.column_stack(
        [scores[row - 1 : row + 2, column], scores[row, column - 1 : column + 2]]
    )
    return best - _REACH + (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6)
