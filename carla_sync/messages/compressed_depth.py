"""image_transport's `compressedDepth`: a 12-byte header, then PNG or RVL."""

import struct

import cv2
import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError

_HEADER = struct.Struct("<iff")
_MAX_PIXELS = 1 << 27


def decode_depth(data: Array, image_format: str) -> tuple[Array, str]:
    """16-bit millimetres, as a PNG file with its suffix where the message holds one; or float
    metres, NaN where there is no reading."""
    body = data[_HEADER.size :]
    if len(body) < 8:
        raise DecodeError("its compressed depth image is empty")
    is_png, is_float = body[:4].tobytes() == b"\x89PNG", image_format.startswith("32F")
    if is_png and not is_float:
        return body, ".png"
    values = decode_file(body) if is_png else _decode_rvl(body)
    if not is_float:
        return values, ""
    _, a, b = _HEADER.unpack(data[: _HEADER.size].tobytes())
    with np.errstate(divide="ignore"):
        metres = np.float32(a) / (values.astype(np.float32) - np.float32(b))
    metres[values == 0] = np.nan
    return metres, ""


def decode_file(data: Array) -> Array:
    """At its full bit depth, and not turned by any EXIF tag."""
    try:
        pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DecodeError("its image data is damaged")
    return pixels


def _decode_rvl(body: Array) -> Array:
    """RVL alternates a run of zeros with a run of differences, each run after its length."""
    width, height = struct.unpack("<II", body[:8].tobytes())
    numbers = _rvl_numbers(body[8:])
    if not 0 < width * height <= _MAX_PIXELS:
        raise DecodeError("its RVL depth data is damaged")
    has_depth, is_difference = np.zeros(width * height, bool), np.zeros(len(numbers), bool)
    pixel = at = 0
    while pixel < width * height and at + 2 <= len(numbers):
        pixel, run, at = pixel + int(numbers[at]), int(numbers[at + 1]), at + 2
        has_depth[pixel : pixel + run] = is_difference[at : at + run] = True
        pixel, at = pixel + run, at + run
    if pixel != width * height or at > len(numbers):
        raise DecodeError("its RVL depth data is damaged")
    zigzag = numbers[is_difference]
    depth = np.zeros(width * height, np.uint16)
    depth[has_depth] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    return depth.reshape(height, width)


def _rvl_numbers(data: Array) -> Array:
    """Each nibble gives three bits, lowest first, and its top bit says that more follow."""
    octets = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1].ravel()
    nibbles = np.column_stack([octets >> 4, octets & 15]).ravel().astype(np.int64)
    ends = np.flatnonzero(nibbles < 8) + 1
    if not len(ends):
        return ends
    starts = np.append(0, ends[:-1])
    places = np.arange(ends[-1]) - np.repeat(starts, ends - starts)
    return np.add.reduceat((nibbles[: ends[-1]] & 7) << np.minimum(3 * places, 33), starts)
