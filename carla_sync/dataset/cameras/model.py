"""Finds the camera model that fits a camera's images."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.extrinsics import Extrinsics
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, rigid


def camera_model_of(stream: Stream, rectified: bool | None = None) -> tuple[CameraModel, Array]:
    """Returns a camera's model, and the transform from its images' `frame_id` to the coordinates
    that the model projects from.

    As in ROS's image_geometry, the optical frame is the rectified one: P moves the camera along the
    baseline, and R rotates it back for a raw image.
    """
    name, info = str(stream), stream.intrinsics
    if info is None:
        cause = f", as {stream.camera_info_conflict}" if stream.camera_info_conflict else ""
        raise BadInputError(
            f"{name} has no intrinsics{cause}; record its camera_info, or unpack the bag and add "
            f"calibration/{stream.name}.yaml."
        )
    _refuse_native_carla_focal_length(name, info.width, info.k[0, 0])
    rectified = stream.is_rectified if rectified is None else rectified
    try:
        lens = info.lens(rectified=rectified)
        if not rectified and not stream.frame_id:  # a transform can then only be to the lens itself
            return lens, np.eye(4)
        turn = np.eye(3) if rectified else info.r.T
        return lens, rigid(turn, turn @ (info.baseline_m - (stream.baseline_in_frame_m or 0)))
    except ValueError as error:
        raise BadInputError(f"Cannot project into {name}: {error}; calibrate it again.") from None


def _refuse_native_carla_focal_length(name: str, width: int, focal_px: float) -> None:
    """Raises BadInputError for the wrong focal length that CARLA's native ROS 2 output publishes,
    up to release 0.10. CARLA takes the tangent of the field of view in degrees, and only then
    converts to radians. Only a field of view of whole degrees is recognised."""
    fovs_deg = np.arange(1.0, 180.0)
    published_px = width / np.radians(np.tan(fovs_deg))
    matches_deg = fovs_deg[np.abs(published_px - focal_px) < 1e-7 * abs(focal_px)]
    if len(matches_deg):
        true_px = width / 2 / np.tan(np.radians(matches_deg[0]) / 2)
        raise BadInputError(
            f"The focal length of {name} is {focal_px:,.1f} pixels, which is what a bug in CARLA's "
            f"native ROS 2 output gives for a fov of {matches_deg[0]:g} degrees; set fx and fy to "
            f"width / (2 tan(fov / 2)) = {true_px:.3f} with `carla-sync rewrite --intrinsics`."
        )


def mount_in_file(file: Extrinsics, stream: Stream, rectified: bool | None = None) -> Array:
    """Converts an extrinsics file's transform to the one that tf would have, from the LiDAR to the
    images' `frame_id`."""
    if file.is_like_tf or not stream.intrinsics:
        return file.camera_from_lidar
    frameless = replace(stream, frame_id="", baseline_in_frame_m=None)
    from_frame, from_file = (camera_model_of(one, rectified)[1] for one in (stream, frameless))
    if file.kitti_rig:
        is_rectified = stream.is_rectified if rectified is None else rectified
        from_file = file.kitti_rig.lens_from_first(stream, is_rectified=is_rectified)
    return np.linalg.solve(from_frame, from_file @ file.camera_from_lidar)


def needs_like_tf(stream: Stream, rectified: bool | None = None) -> bool:
    """Says whether an extrinsics file for this camera must set `like_tf`, because its images'
    `frame_id` is not at the camera's own pose, as in a stereo pair."""
    return not np.allclose(mount_in_file(Extrinsics(np.eye(4)), stream, rectified), np.eye(4))


def load_image_for(capture: Capture, lens: CameraModel) -> Array:
    """Loads a capture's image. Raises BadInputError if its size is not the camera model's."""
    image = capture.load()
    if image.shape[1::-1] != (lens.width, lens.height):
        raise BadInputError(
            f"{capture.file or capture.stream.topic} is {' x '.join(map(str, image.shape[1::-1]))}"
            f", but its intrinsics are for {lens.width} x {lens.height}; calibrate at this size."
        )
    return image


def share_a_view(camera: Stream, other: Stream, tree: TransformBuffer, time_ns: int) -> bool:
    """Says whether two cameras have the same pose and intrinsics, so that their images line up
    pixel for pixel."""
    lenses = [s.intrinsics and s.intrinsics.as_yaml("") for s in (camera, other)]
    if lenses[0] and lenses[0] == lenses[1] and tree.connects(camera.frame_id, other.frame_id):
        with suppress(NoPose):
            between = tree.mount(camera.frame_id, other.frame_id, time_ns)
            return bool(np.allclose(between, np.eye(4), atol=1e-5))
    return False
