"""Converts any image to an 8-bit colour picture for display."""

from functools import cache

import cv2
import numpy as np

from carla_sync.geometry.transforms import Array


def as_bgr(image: Array, *, is_labels: bool = False) -> Array:
    """Returns a new 8-bit BGR picture of a colour, grey, depth or id image."""
    pixels = np.atleast_3d(image)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.ndim == 2 and (is_labels or pixels.dtype == np.int32):
        return coloured(pixels.astype(np.uint8), _class_colours())
    if pixels.dtype != np.uint8:
        # Depth and raw sensor counts span more than a screen can show.
        levels = np.log1p(np.nan_to_num(pixels.astype(np.float32), posinf=0).clip(min=0))
        pixels = ((levels - levels.min()) * (255 / (np.ptp(levels) or 1))).astype(np.uint8)
    return pixels.copy() if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)


def coloured(levels: Array, palette: Array) -> Array:
    """Colours an 8-bit image by looking each pixel up in a 256 x 3 palette."""
    return cv2.LUT(cv2.cvtColor(levels, cv2.COLOR_GRAY2BGR), np.ascontiguousarray(palette[:, None]))


@cache
def _class_colours() -> Array:
    """Returns a 256 x 3 palette for class ids. Each colour is as far as possible from all earlier
    ones, so the low ids differ most. None is fully saturated, so that LiDAR points drawn on top
    stay visible."""
    choices = (40 + 30 * np.indices((7, 7, 7)).reshape(3, -1).T).astype(np.uint8)
    looks = cv2.cvtColor(choices[None] / np.float32(255), cv2.COLOR_BGR2Lab)[0]
    chosen, distance = [], np.full(len(choices), np.inf)
    for _ in range(256):
        chosen.append(distance.argmax())
        distance = np.minimum(distance, np.linalg.norm(looks - looks[chosen[-1]], axis=1))
    return choices[chosen]
