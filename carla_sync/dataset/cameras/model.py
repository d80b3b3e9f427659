"""The camera model that fits a stream's images."""

from dataclasses import replace

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.extrinsics import Extrinsics
from carla_sync.dataset.sources.frames import Capture
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, rigid


def camera_model_of(stream: Stream, rectified: bool | None = None) -> tuple[CameraModel, Array]:
    """Also gives the camera from its optical frame. As in ROS's image_geometry, that frame is the
    rectified one: P moves the camera along the baseline, and R turns it back for a raw image."""
    name, info = str(stream), stream.intrinsics
    if info is None:
        cause = f", as {stream.doubt}" if stream.doubt else ""
        raise BadInputError(
            f"{name} has no intrinsics{cause}; record its camera_info, or unpack the bag and add "
            f"calibration/{stream.name}.yaml."
        )
    rectified = stream.is_rectified if rectified is None else rectified
    try:
        lens = info.lens(rectified=rectified)
        if not rectified and not stream.frame_id:  # a transform can then only be to the lens itself
            return lens, np.eye(4)
        turn = np.eye(3) if rectified else info.r.T
        return lens, rigid(turn, turn @ (info.baseline_m - (stream.baseline_in_frame_m or 0)))
    except ValueError as error:
        raise BadInputError(f"Cannot project into {name}: {error}; calibrate it again.") from None


def mount_in_file(file: Extrinsics, stream: Stream, rectified: bool | None = None) -> Array:
    """The image's frame from the LiDAR, as tf would have it."""
    if file.is_like_tf or not stream.intrinsics:
        return file.camera_from_lidar
    frameless = replace(stream, frame_id="", baseline_in_frame_m=None)
    from_frame, from_file = (camera_model_of(one, rectified)[1] for one in (stream, frameless))
    if file.kitti_rig:
        is_rectified = stream.is_rectified if rectified is None else rectified
        from_file = file.kitti_rig.lens_from_first(stream, is_rectified=is_rectified)
    return np.linalg.solve(from_frame, from_file @ file.camera_from_lidar)


def needs_like_tf(stream: Stream, rectified: bool | None = None) -> bool:
    """Whether a file that leads to this image's frame has to say so."""
    return not np.allclose(mount_in_file(Extrinsics(np.eye(4)), stream, rectified), np.eye(4))


def load_image_for(capture: Capture, lens: CameraModel) -> Array:
    image = capture.load()
    if image.shape[1::-1] != (lens.width, lens.height):
        raise BadInputError(
            f"{capture.file or capture.stream.topic} is {' x '.join(map(str, image.shape[1::-1]))}"
            f", but its intrinsics are for {lens.width} x {lens.height}; calibrate at this size."
        )
    return image
