"""Writes and reads images and clouds as files: PNG, JPEG, PCD and NumPy's."""

import io
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.images import DecodedImage, decode_image_file

CALIBRATION = "calibration"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".npy")
CLOUD_SUFFIXES = (".pcd", ".npy")
_JPEG_QUALITY = 95
_MAX_JPEG_SIDE = 65_500

# A suffix, and the pieces of the file.
Encoded = tuple[str, list[bytes | memoryview]]


def image_file(image: DecodedImage, *, as_jpeg: bool) -> Encoded:
    """What PNG cannot hold exactly, such as float depth or 32-bit ids, goes into `.npy`."""
    pixels = image.content
    if image.suffix:
        return image.suffix, [pixels.data]
    channels = 1 if pixels.ndim == 2 else pixels.shape[2]
    if pixels.dtype not in (np.uint8, np.uint16) or channels not in (1, 3, 4):
        return _as_npy(pixels)
    if as_jpeg and pixels.dtype == np.uint8 and max(pixels.shape) <= _MAX_JPEG_SIDE:
        return ".jpg", [jpeg(pixels)]
    return ".png", [cv2.imencode(".png", pixels)[1].data]


def jpeg(pixels: Array) -> bytes:
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def encode_points(points: Array, *, as_npy: bool) -> Encoded:
    """`points` must be packed and little-endian, as decoding leaves them."""
    if as_npy:
        return _as_npy(points)
    names = points.dtype.names or ()
    types = [points.dtype[name] for name in names]
    height, width = points.shape if points.ndim == 2 else (1, len(points))
    header: dict[str, Sequence[object]] = {
        "VERSION": ["0.7"],
        "FIELDS": _pcd_names(names),
        "SIZE": [number.base.itemsize for number in types],
        "TYPE": [number.base.kind.upper() for number in types],
        "COUNT": [number.itemsize // number.base.itemsize for number in types],
        "WIDTH": [width],
        "HEIGHT": [height],
        "VIEWPOINT": [0, 0, 0, 1, 0, 0, 0],
        "POINTS": [points.size],
        "DATA": ["binary"],
    }
    text = "".join(f"{key} {' '.join(map(str, values))}\n" for key, values in header.items())
    return ".pcd", [text.encode(), points.reshape(-1).view(np.uint8).data]


def load_image(path: Path, image_format: str = "") -> Array:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path)
        return decode_image_file(np.fromfile(path, np.uint8), image_format)
    except (OSError, EOFError, ValueError, DecodeError) as error:
        raise BadInputError(
            f"Cannot read the image {path} ({error}); replace it or move it away."
        ) from None


def load_points(path: Path) -> Array:
    try:
        return _named(np.load(path)) if path.suffix.lower() == ".npy" else _read_pcd(path)
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
        struct.error,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise BadInputError(
            f"Cannot read the cloud {path} ({cause}); replace it or move it away."
        ) from None


def _pcd_names(names: Sequence[str]) -> list[str]:
    """Distinct single words. A name that needs no change keeps it, and `_` would mean padding."""
    spelt: list[str] = []
    for name in names:
        word = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
        while word == "_" or word in spelt or (word != name and word in names):
            word += "_"
        spelt.append(word)
    return spelt


def _as_npy(values: Array) -> Encoded:
    file = io.BytesIO()
    np.save(file, values)
    return ".npy", [file.getbuffer()]


def _named(points: Array) -> Array:
    if points.dtype.names:
        return points
    if points.ndim != 2 or points.shape[1] not in (3, 4):
        raise ValueError("it is neither structured nor N x 3 or N x 4")
    names = ("x", "y", "z", "intensity")[: points.shape[1]]
    return np.ascontiguousarray(points).view([(name, points.dtype) for name in names])[:, 0]


def _read_pcd(path: Path) -> Array:
    from pypcd4.pypcd4 import PointCloud

    cloud = PointCloud.from_path(path)
    about, points = cloud.metadata, np.atleast_1d(cloud.pc_data)
    if len(points) != about.points:
        raise ValueError(f"it has {len(points):,} of its {about.points:,} points")
    # pypcd4 splits a field with a count into several, and gives padding a name that starts with #.
    layout = np.dtype(
        [
            (name, f"<{kind.lower()}{size}", (count,) if count > 1 else ())
            for name, kind, size, count in zip(
                about.fields, about.type, about.size, about.count, strict=True
            )
        ]
    )
    names = [name for name in about.fields if not name.startswith("#")]
    points = points.view(layout)[names].astype([(name, layout[name]) for name in names])
    is_organised = about.height > 1 and about.height * about.width == len(points)
    return points.reshape(about.height, about.width) if is_organised else points
