"""Turns a camera's `distortion` into a camera model, and finds the wider pinhole view that a
simulator must render so that the distorted image has no empty corner."""

import math

import numpy as np

from carla_sync.geometry.camera_model import CameraModel, Pinhole
from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import ATTRIBUTES, AttributeValue
from carla_sync.rig.model import Sensor

_BORDER_SAMPLES = 129


def camera_model_of(camera: Sensor) -> CameraModel:
    """Returns a camera's intrinsics and distortion. The focal length is the one that `fov` gives a
    pinhole camera."""
    ideal, given = camera.pinhole, camera.distortion
    k = np.array([[ideal.fx, 0, ideal.cx], [0, ideal.fy, ideal.cy], [0, 0, 1]])
    if given is None:
        return CameraModel(ideal.width, ideal.height, k, d=np.zeros(5))
    return CameraModel(ideal.width, ideal.height, k, given.model, np.array(given.coefficients))


def _border_rays(camera: Sensor) -> Array:
    """Returns the N x 3 directions, with z = 1, along the image's border. They are NaN where the
    distortion cannot be inverted."""
    lens = camera_model_of(camera)
    across, down = (np.linspace(-0.5, n - 0.5, _BORDER_SAMPLES) for n in (lens.width, lens.height))
    u, v = np.meshgrid(across, down)
    outline = np.ones(u.shape, bool)
    outline[1:-1, 1:-1] = False
    return lens.rays(np.column_stack([u[outline], v[outline]]))


def rendered_view(camera: Sensor) -> dict[str, AttributeValue]:
    """Returns the image size and `fov` that a simulator must render to cover the distorted image.
    The focal length stays the same, so no detail is lost. Raises ValueError, with the cause and the
    fix, if no pinhole view can cover it."""
    given = {name: camera.attributes[name] for name in ("image_size_x", "image_size_y", "fov")}
    if camera.distortion is None:
        return given
    ideal, slopes = camera.pinhole, abs(_border_rays(camera)[:, :2]).max(axis=0)
    if not np.isfinite(slopes).all():
        raise ValueError(
            "with this fov, these distortion coefficients fold the image over, or put its corners "
            "more than 90 degrees off the optical axis; lower fov, which sets the focal length, or "
            "use smaller coefficients"
        )
    # A margin of whole pixels on each side, and one more to interpolate in.
    width, height = (
        size + 2 * math.ceil(slope * ideal.fx - size / 2 + 1)
        for size, slope in zip((ideal.width, ideal.height), slopes.tolist(), strict=True)
    )
    fov_deg = round(math.degrees(2 * math.atan(width / 2 / ideal.fx)), 4)
    view = {"image_size_x": width, "image_size_y": height, "fov": fov_deg}
    if any(value > ATTRIBUTES[camera.type][name].high for name, value in view.items()):
        raise ValueError(
            "to fill the distorted image's corners, the simulator would have to render "
            f"{width}x{height} pixels over {fov_deg:.0f} degrees, which is past a camera's limits; "
            "lower fov or the image's size"
        )
    return view


def rendered_pinhole(camera: Sensor) -> Pinhole:
    return camera.model_copy(update={"attributes": rendered_view(camera)}).pinhole
