"""Defines the RGB colours of classes and points, which the video and Rerun share."""

import cv2
import numpy as np

from carla_sync.alignment.drawing import depth_colours
from carla_sync.dataset.cameras.image_display import as_bgr, coloured
from carla_sync.dataset.catalogue import Role
from carla_sync.geometry.transforms import Array
from carla_sync.messages.markers import Colour
from carla_sync.recording.sidecar import Sidecar
from carla_sync.rig.labels import CITYSCAPES_COLOURS

BACKGROUND: Colour = (14, 16, 22)
EGO: Colour = (255, 255, 255)
PATH: Colour = (90, 170, 255)
ROAD_LINE: Colour = (150, 150, 160)
RADAR: Colour = (255, 80, 255)
# People who work with street scenes know these colours from Cityscapes.
_CLASSES = CITYSCAPES_COLOURS | {"unlabelled": (0, 0, 0)}
# The vehicle's frame may be on the road or on its roof, so the scale reaches below it.
_LOWEST_M, _HIGHEST_M = -2.5, 3.5
_LEVELS = np.arange(256, dtype=np.uint8)
# The darkest fifth of the colour map would not show on the background.
HEIGHTS = cv2.applyColorMap(
    np.linspace(50, 255, 256).astype(np.uint8), cv2.COLORMAP_VIRIDIS
).reshape(-1, 3)[:, ::-1]


def height_levels(z_m: Array) -> Array:
    """Returns each height's row in the `HEIGHTS` colour map. Row 0 is never used."""
    return ((z_m - _LOWEST_M) * (255 / (_HIGHEST_M - _LOWEST_M))).clip(1, 255).astype(np.uint8)


def class_names(sidecar: Sidecar | None) -> dict[int, str]:
    return sidecar.labels if sidecar else {}


def class_colours(sidecar: Sidecar | None) -> Array:
    """Returns the 256 x 3 colours of a source's class ids."""
    colours = as_bgr(_LEVELS[None], is_labels=True)[0, :, ::-1]
    for class_id, name in class_names(sidecar).items():
        colours[class_id] = _CLASSES.get(name, colours[class_id])
    return colours


def readable_bgr(pixels: Array, role: Role, classes: Array) -> Array:
    """Converts a colour, grey, depth or label image to a new 8-bit BGR picture for display.
    `classes` holds the colour of each class id."""
    if pixels.ndim == 2 and role is Role.LABELS:
        return coloured(pixels.astype(np.uint8), classes[:, ::-1])
    if pixels.ndim == 2 and role is Role.DEPTH and pixels.dtype != np.uint8:
        depth_m = pixels / np.float32(units_per_metre(pixels))
        is_known = depth_m > 0
        return depth_colours(np.where(is_known, depth_m, 0)) * is_known[..., None]
    return as_bgr(pixels)


def units_per_metre(depth: Array) -> int:
    """Returns 1000 for integer depth images and 1 for float ones, as REP 118 specifies."""
    return 1 if depth.dtype.kind == "f" else 1000
