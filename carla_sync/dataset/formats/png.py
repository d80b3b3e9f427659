"""Encodes PNG with ISA-L's deflate, which is twice as fast as OpenCV for the same file size."""

import struct

import cv2
import numpy as np
from isal import isal_zlib

from carla_sync.geometry.transforms import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# By the number of channels.
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_TO_RGB = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}
_FILTER_SUB = 1
# A photo repeats little, so the smallest window is both the fastest and the tightest.
_LEVEL, _WINDOW_BITS = 2, 9


def encode_png(pixels: Array) -> bytes:
    """Encodes an 8-bit or 16-bit grey, BGR or BGRA image as a PNG file."""
    height, width, channels = np.atleast_3d(pixels).shape
    if channels in _TO_RGB:
        pixels = cv2.cvtColor(pixels, _TO_RGB[channels])
    big_endian = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">"))
    rows = big_endian.view(np.uint8).reshape(height, -1)
    # Each pixel is stored as its difference from the one to its left.
    filtered, step = np.empty((height, 1 + rows.shape[1]), np.uint8), channels * pixels.itemsize
    filtered[:, 0], filtered[:, 1 : 1 + step] = _FILTER_SUB, rows[:, :step]
    np.subtract(rows[:, step:], rows[:, :-step], out=filtered[:, 1 + step :])
    depth = 8 * pixels.itemsize
    header = struct.pack(">IIBBxxx", width, height, depth, _COLOUR_TYPES[channels])
    pieces = [_SIGNATURE]
    packed = isal_zlib.compress(filtered.data, _LEVEL, _WINDOW_BITS)
    for name, data in ((b"IHDR", header), (b"IDAT", packed), (b"IEND", b"")):
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(name))
        pieces += [struct.pack(">I", len(data)), name, data, struct.pack(">I", checksum)]
    return b"".join(pieces)
