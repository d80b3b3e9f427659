"""Checks that a camera's intrinsics describe its images, and that its frame is optical."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.cameras.intrinsics import FAR_OFF_CENTRE
from carla_sync.dataset.cameras.model import camera_model_of, load_image_for
from carla_sync.dataset.cameras.rectification import says_rectified
from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.checks.sensor import Sensor, samples
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.transforms.links import BODY_NAMES, stem
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL, InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points

# Wider than any fisheye's paraxial focal length implies, and narrower than any telephoto lens.
_WIDEST_DEG, _NARROWEST_DEG = 175.0, 1.0
_FRAMES, _MOST_POINTS, _LEAST_STEPS = 3, 6000, 20
# Neighbouring points lie on different objects if their depths differ by this factor.
_DEPTH_STEP = 1.3
# An image fits the points if it changes this many times more across such steps than elsewhere.
_FITTING_CONTRAST = 1.6


def camera_info(camera: Sensor) -> Iterator[Finding]:
    """Reports an error if a camera's camera_info is ambiguous, has invalid intrinsics, or is for
    another image size."""
    stream, frames = camera.stream, camera.frames
    if not stream.intrinsics and not stream.camera_info_conflict:
        return
    try:
        camera_model_of(stream, camera.rectified)
    except BadInputError as problem:
        yield error("camera-info", camera.topic, problem.sentence)
    history = frames.catalogue.cameras.get(stream.topic) if isinstance(frames, BagFrames) else None
    if history and history.misfit:
        message = (
            f"The {history.misfit} ({stream}). They may have been resized or cropped; set binning "
            "or roi in the camera_info, or calibrate at this size."
        )
        yield error("camera-info", camera.topic, message)


def rectification(camera: Sensor) -> Iterator[Finding]:
    """Warns if the topic's name says that the images are rectified and they are not, or the other
    way round."""
    stream = camera.stream
    is_moot = (
        stream.is_simulated or not stream.intrinsics or stream.intrinsics.is_raw_same_as_rectified
    )
    if is_moot or camera.rectified is not None:
        return
    if stream.is_rectified != says_rectified(camera.topic):
        verdict = "rectified, so P is used" if stream.is_rectified else "raw, so K and D are used"
        message = (
            f"Despite its name, the images and calibration of {stream} show it to be {verdict}."
        )
        yield warning("rectification", camera.topic, message, Option("rectified"))


def principal_point(camera: Sensor) -> Iterator[Finding]:
    """Reports an error if the principal point is far off centre, which means that the camera was
    calibrated at another image size. Cutting off the sky or the bonnet moves the principal point
    too, but only up or down, and so is allowed."""
    info = camera.stream.intrinsics
    if not info or camera.stream.is_simulated:
        return
    if info.is_corrected:
        message = (
            f"The binning or roi of {camera.stream} is stated wrongly: as stated, the principal "
            "point would be far from the image's centre. So the binning and roi are applied to "
            "the intrinsics only if that centres the principal point."
        )
        yield warning("binning", camera.topic, message)
    is_rectified = camera.stream.is_rectified if camera.rectified is None else camera.rectified
    # Rectifying a pair of cameras that converge moves P's principal point, but not K's.
    matrices = (info.k, info.p) if is_rectified else (info.k,)
    if info.is_cropped or camera.trusts("principal-point"):
        return
    if all(_is_far_off(*info.off_centre(matrix)) for matrix in matrices):
        x_px, y_px = matrices[-1][:2, 2]
        message = (
            f"The principal point of {camera.stream} is at ({x_px:.0f}, {y_px:.0f}), far from the "
            f"centre of {info.width} x {info.height}. If the images were resized or binned after "
            "calibration, correct the intrinsics. If the images were only cropped, turn this "
            "check off."
        )
        yield error("principal-point", camera.topic, message, Option("trust", "principal-point"))


def _is_far_off(across: float, down: float) -> bool:
    is_scaled = across * down > 0 and min(abs(across), abs(down)) > 2 / 3 * FAR_OFF_CENTRE
    return is_scaled or abs(across) > FAR_OFF_CENTRE or abs(down) >= 0.5


def focal_length(camera: Sensor) -> Iterator[Finding]:
    """Reports an error if the focal length gives an implausible field of view, as when it is in
    millimetres, or was computed with degrees in place of radians."""
    info = camera.stream.intrinsics
    if not info or not info.k[0, 0] > 0 or camera.trusts("focal-length"):
        return
    view_deg = 2 * math.degrees(math.atan2(info.width / 2, info.k[0, 0]))
    if not (_NARROWEST_DEG < view_deg < _WIDEST_DEG or info.is_cropped):
        message = (
            f"The focal length of {camera.stream} is {info.k[0, 0]:,.1f} pixels, which means a "
            f"field of view of {view_deg:.1f} degrees; correct its intrinsics."
        )
        yield error("focal-length", camera.topic, message, Option("trust", "focal-length"))


def optical_axes(camera: Sensor) -> Iterator[Finding]:
    """Checks that a camera's `frame_id` is an optical frame, with z forward. If z points up, either
    the frame has x forward and is marked to be rotated, or the camera really looks up. Projecting a
    few LiDAR sweeps shows which."""
    stream, lidar = camera.stream, camera.lidar
    if lidar is None:
        return
    if said := lidar.tree.choice.camera_axes:
        camera.has_x_forward = said == "body"
        return
    if stream.is_simulated or not _has_z_up(camera, lidar):
        return
    verdict = _has_x_forward(camera, lidar)
    if verdict is None:
        message = (
            f"{stream} has the frame_id {stream.frame_id}, whose z points up. Either the camera "
            "looks up, or this is its body frame with x forward and not its optical frame. The "
            "images do not show which; specify the camera's axes."
        )
        yield error("not-optical", camera.topic, message, Option("camera_axes"))
    elif verdict and stem(stream.frame_id) in BODY_NAMES:
        message = (
            f"The frame_id of {stream} is the vehicle's frame, {stream.frame_id}, not the "
            "camera's optical frame; correct the driver, or give an extrinsics file."
        )
        yield error("not-optical", camera.topic, message, Option("extrinsics"))
    elif verdict:
        camera.has_x_forward = True
        message = (
            f"{stream} has the frame_id {stream.frame_id}, which has x forward and z up, so it is "
            "rotated to the optical frame that REP 103 asks for, with z forward."
        )
        yield warning("not-optical", camera.topic, message, Option("camera_axes"))


def _has_z_up(camera: Sensor, lidar: Sensor) -> bool:
    tree = lidar.tree
    for frame in samples(range(len(camera.frames)), _FRAMES):
        time_ns = time_ns_of(camera.frames[frame].captures[camera.frames.reference]) or 0
        with suppress(NoPose):
            _, y_up, z_up = tree.mount(camera.stream.frame_id, tree.ego, time_ns)[:3, 2]
            return bool(z_up >= max(0.3, 2 * abs(y_up)))
    return False


def _has_x_forward(camera: Sensor, lidar: Sensor) -> bool | None:
    """Says whether a camera's frame has x forward rather than z, by projecting a few sweeps both
    ways. Returns None if that does not decide."""
    tree, names = lidar.tree, (camera.stream.name, lidar.stream.name)
    counts, contrasts = np.zeros(2), np.zeros((2, 2, 2))
    indices = camera.frames.indices_with(camera.stream.name)
    frames = (camera.frames[index] for index in samples(indices, _FRAMES))
    for frame in (frame for frame in frames if lidar.stream.name in frame.captures):
        image, cloud = (frame.captures[name] for name in names)
        with suppress(NoPose, BadInputError):
            lens, lens_from_frame = camera_model_of(image.stream, camera.rectified)
            mount = tree.mount(image.frame_id, tree.viewpoint, time_ns_of(image) or 0)
            xyz = lidar.points(cloud, tree.viewpoint)
            pixels = as_bgr(load_image_for(image, lens))
            for reading, turn in enumerate((np.eye(4), inverse(BODY_FROM_OPTICAL))):
                seen = lens.in_view(transform_points(lens_from_frame @ turn @ mount, xyz))
                counts[reading] += len(seen.indices)
                contrasts[reading] += _contrasts(seen, pixels)
    as_given, turned = (
        steps[0] / steps[1] / (rest[0] / rest[1] + 1) if min(steps[1], rest[1]) else 0
        for steps, rest in contrasts
    )
    if max(as_given, turned) > _FITTING_CONTRAST * max(min(as_given, turned), 1):
        return bool(turned > as_given)
    if counts.max() > 10 * counts.min():
        return bool(counts.argmax())
    if "optical" in camera.stream.frame_id.lower():
        return False
    return None if counts.any() else True


def _contrasts(seen: InView, pixels: Array) -> Array:
    """Measures how well projected LiDAR points line up with an image. Returns two rows, each with
    the summed colour difference between neighbouring points and the number of such pairs: first for
    pairs across a jump in depth, and then for the other pairs."""
    from scipy.spatial import cKDTree

    if len(seen.indices) < 2 * _LEAST_STEPS:
        return np.zeros((2, 2))
    some = np.random.default_rng(0).permutation(len(seen.indices))[:_MOST_POINTS]
    places, depths_m = seen.pixels[some], seen.depth_m[some]
    columns, rows = places.round().clip(0, np.array(pixels.shape[1::-1]) - 1).astype(int).T
    colours = pixels[rows, columns].astype(float)
    nearest = cKDTree(places).query(places, 5)[1][:, 1:]
    differences = abs(colours[nearest] - colours[:, None]).mean(axis=2)
    is_step = abs(np.log(depths_m[nearest] / depths_m[:, None])) > math.log(_DEPTH_STEP)
    if is_step.sum() < _LEAST_STEPS:
        return np.zeros((2, 2))
    return np.array([(differences[part].sum(), part.sum()) for part in (is_step, ~is_step)])
