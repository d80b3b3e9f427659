"""Decodes image files, and image_transport's `compressedDepth`, which is a 12-byte header followed
by PNG or RVL."""

import re
import struct
from contextlib import suppress

import cv2
import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError

_HEADER = struct.Struct("<iff")
# A few kilobytes can claim any size, and a decoder would make room for it.
MAX_PIXELS = 1 << 27
# The markers that have a length, and those of them that start a frame.
_JPEG_MARKER = re.compile(b"\xff([\xc0-\xcf\xda-\xfe])")
_JPEG_FRAMES = bytes(set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC})


def decode_depth(data: Array, image_format: str) -> tuple[Array, str]:
    """Decodes a compressedDepth image, and returns its content and a file suffix. A 16-bit PNG is
    returned as the file's bytes with `.png`. Otherwise the suffix is empty, and the pixels are
    16-bit millimetres, or float metres with NaN for no reading."""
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
    """Decodes the bytes of an image file at its full bit depth, ignoring any EXIF rotation."""
    width, height = _claimed_size(data.data)
    if width * height > MAX_PIXELS:
        raise DecodeError(
            f"it claims {width:,} x {height:,} pixels, which is over the limit of {MAX_PIXELS:,}"
        )
    try:
        pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DecodeError("its image data is damaged")
    return pixels


def _claimed_size(file: memoryview) -> tuple[int, int]:
    """Returns the width and height in an image file's header, or zeros if they cannot be read."""
    start = file[:4].tobytes()
    with suppress(struct.error, IndexError):
        if start == b"\x89PNG":
            return struct.unpack_from(">II", file, 16)
        if start[:2] == b"BM":
            width, height = struct.unpack_from("<ii", file, 18)
            return abs(width), abs(height)
        if start[:2] == b"\xff\xd8":
            return _jpeg_size(file)
        if start in (b"II*\0", b"MM\0*"):
            return _tiff_size(file)
    return 0, 0


def _jpeg_size(file: memoryview) -> tuple[int, int]:
    at = 2
    while marker := _JPEG_MARKER.search(file, at):
        at = marker.end()
        if marker[1] in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", file, at + 3)
            return width, height
        at += struct.unpack_from(">H", file, at)[0]
    return 0, 0


def _tiff_size(file: memoryview) -> tuple[int, int]:
    order = "<" if file[0] == ord("I") else ">"
    (start,) = struct.unpack_from(f"{order}I", file, 4)
    values = {}
    for entry in range(struct.unpack_from(f"{order}H", file, start)[0]):
        tag, kind = struct.unpack_from(f"{order}HH", file, at := start + 2 + 12 * entry)
        (values[tag],) = struct.unpack_from(order + ("H" if kind == 3 else "I"), file, at + 8)
    return values.get(256, 0), values.get(257, 0)


def _decode_rvl(body: Array) -> Array:
    """Decodes an RVL depth image. RVL alternates a run of zeros with a run of differences, each run
    after its length."""
    width, height = struct.unpack("<II", body[:8].tobytes())
    numbers = _rvl_numbers(body[8:])
    if not 0 < width * height <= MAX_PIXELS:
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
    """Decodes RVL's variable-length integers. Each nibble gives three bits, lowest first, and its
    top bit says that more follow."""
    octets = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1].ravel()
    nibbles = np.column_stack([octets >> 4, octets & 15]).ravel().astype(np.int64)
    ends = np.flatnonzero(nibbles < 8) + 1
    if not len(ends):
        return ends
    starts = np.append(0, ends[:-1])
    places = np.arange(ends[-1]) - np.repeat(starts, ends - starts)
    return np.add.reduceat((nibbles[: ends[-1]] & 7) << np.minimum(3 * places, 33), starts)
