"""Writes and reads images and clouds as files: PNG, JPEG, PCD, NumPy's and KITTI's."""

import io
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import cv2
import numpy as np

from carla_sync.dataset.formats.pcd import parse_pcd
from carla_sync.dataset.formats.png import encode_png
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.images import DecodedImage, decode_image_file

CALIBRATION = "calibration"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".npy")
CLOUD_SUFFIXES = (".pcd", ".npy", ".bin")
# A point is a decimal one, unless there are several in a row, as in the time 12.30.05.
_NUMBER = re.compile(r"((?<![0-9]\.)[0-9]+\.[0-9]+(?![0-9]|\.[0-9])|[0-9]+)")
_JPEG_QUALITY = 95
_MAX_JPEG_SIDE = 65_500

# A suffix, and the pieces of the file.
Encoded = tuple[str, list[bytes | memoryview]]


def files_in(folder: Path, suffixes: Sequence[str]) -> tuple[dict[str, Path], list[Path]]:
    """Lists a folder's files with these suffixes, by name in natural order, and then its other
    files. If two files share a name, the one with the earlier suffix is used."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    paths = [path for path in entries if path.name[0] != "." and not path.is_dir()]
    known = [path for path in paths if path.suffix.lower() in suffixes]
    known.sort(key=lambda path: -suffixes.index(path.suffix.lower()))
    files = {name_of(path): path for path in known}
    others = [path for path in paths if files.get(name_of(path)) != path]
    return {name: files[name] for name in sorted(files, key=in_name_order)}, others


def name_of(file: Path) -> str:
    """Returns a file's name without its suffix, which in nuScenes is `.pcd.bin`."""
    return file.stem.removesuffix(".pcd")


def in_name_order(name: str) -> tuple[list[str | Decimal], str]:
    """Returns a sort key for natural order, in which numbers count by value. So `9` comes before
    `10`, `7_50` before `7_150`, and `1.25` before `1.5`."""
    parts = _NUMBER.split(name)
    return [Decimal(part) if at % 2 else part for at, part in enumerate(parts)], name


def numbers_in(name: str, *, is_decimal: bool) -> tuple[Decimal, ...]:
    """Returns the numbers in a name. Unless `is_decimal`, the digits after a point are a number of
    their own."""
    return tuple(map(Decimal, _NUMBER.findall(name if is_decimal else name.replace(".", "_"))))


def image_file(image: DecodedImage, *, as_jpeg: bool) -> Encoded:
    """Encodes an image as a file. A compressed image is kept as it is, and one that PNG cannot hold
    exactly, such as float depth or 32-bit ids, becomes `.npy`."""
    pixels = image.content
    if image.suffix:
        return image.suffix, [pixels.data]
    channels = 1 if pixels.ndim == 2 else pixels.shape[2]
    if pixels.dtype not in (np.uint8, np.uint16) or channels not in (1, 3, 4):
        return _as_npy(pixels)
    if as_jpeg and pixels.dtype == np.uint8 and max(pixels.shape) <= _MAX_JPEG_SIDE:
        return ".jpg", [jpeg(pixels)]
    return ".png", [encode_png(pixels)]


def jpeg(pixels: Array) -> bytes:
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def encode_points(points: Array, *, as_npy: bool) -> Encoded:
    """Encodes a cloud as a binary PCD or a NumPy file. `points` must be packed and little-endian,
    as decoding leaves them."""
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
        if path.suffix.lower() == ".npy":
            return _named(np.load(path))
        return _read_bin(path) if path.suffix.lower() == ".bin" else parse_pcd(path.read_bytes())
    except (OSError, EOFError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise BadInputError(
            f"Cannot read the cloud {path} ({cause}); replace it or move it away."
        ) from None


def _pcd_names(names: Sequence[str]) -> list[str]:
    """Makes field names distinct single words, as PCD needs. Valid names stay as they are, except
    `_`, which would mean padding."""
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


def _read_bin(path: Path) -> Array:
    """Reads headerless float32 rows, of four values as in KITTI or five as in nuScenes. The wrong
    width is recognised because it puts negative coordinates among the intensities."""
    size, values = path.stat().st_size, np.fromfile(path, "<f4")
    for width in (5, 4):
        if size % (4 * width) == 0 and not ((rows := values.reshape(-1, width))[:, 3] < 0).any():
            if width == 4:
                return _named(rows)
            if (rows[:, 4] % 1 == 0).all():
                names = "x", "y", "z", "intensity", "ring"
                return values.view([(name, "<f4") for name in names])
    raise ValueError(
        "it is not rows of float32 x, y, z and intensity, as in KITTI, or those and ring, as in "
        "nuScenes"
    )
