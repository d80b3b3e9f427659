"""Checks that a camera's intrinsics describe its images."""

from collections.abc import Iterator

from carla_sync.dataset.cameras.model import camera_model_of
from carla_sync.dataset.cameras.rectification import says_rectified
from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.checks.sensor import Sensor
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.errors import BadInputError, Option


def camera_info(camera: Sensor) -> Iterator[Finding]:
    """Refuses a camera_info that is ambiguous, describes no camera, or is for another size."""
    stream, frames = camera.stream, camera.frames
    if not stream.intrinsics and not stream.doubt:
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
    """Says where the images and their calibration overrule the topic's name."""
    stream = camera.stream
    is_moot = stream.is_simulated or not stream.intrinsics or stream.intrinsics.has_one_lens
    if is_moot or camera.rectified is not None:
        return
    if stream.is_rectified != says_rectified(camera.topic):
        verdict = "rectified, so P is used" if stream.is_rectified else "raw, so K and D are used"
        message = (
            f"Despite its name, the images and calibration of {stream} show it to be {verdict}."
        )
        yield warning("rectification", camera.topic, message, Option("rectified"))
