"""Encodes Image and CameraInfo messages, and decodes raw and compressed images."""

import re
from typing import Any, NamedTuple

import cv2
import numpy as np

from carla_sync.errors import Option
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import COMPRESSED_IMAGE, DecodeError, Payload, frame_name
from carla_sync.messages.compressed_depth import decode_depth, decode_file


def encode_image(stamp_ns: int, frame_id: str, pixels: Array, encoding: str) -> bytes:
    height, width = pixels.shape[:2]
    image = cdr.make(
        cdr.IMAGE,
        header=cdr.header(stamp_ns, frame_id),
        height=height,
        width=width,
        encoding=encoding,
        is_bigendian=0,
        step=pixels.nbytes // height,
        data=cdr.NO_BYTES,
    )
    return cdr.serialise_around(image, pixels)


def encode_calibration(
    stamp_ns: int,
    frame_id: str,
    size: tuple[int, int],
    distortion: tuple[str, Array],
    k_r_p: tuple[Array, Array, Array],
) -> bytes:
    """Encodes a CameraInfo from the image's (width, height), the distortion model and coefficients,
    and the K, R and P matrices."""
    k, r, p = (matrix.astype(float).flatten() for matrix in k_r_p)
    info = cdr.make(
        cdr.CAMERA_INFO,
        header=cdr.header(stamp_ns, frame_id),
        height=size[1],
        width=size[0],
        distortion_model=distortion[0],
        d=distortion[1].astype(float).flatten(),
        k=k,
        r=r,
        p=p,
        binning_x=0,
        binning_y=0,
        roi=cdr.make("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False),
    )
    return cdr.serialise(info)


# OpenCV names a Bayer pattern from its second row and column, and ROS from its first.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2BGR,
    "bggr": cv2.COLOR_BayerRG2BGR,
    "gbrg": cv2.COLOR_BayerGR2BGR,
    "grbg": cv2.COLOR_BayerGB2BGR,
}
_COLOURS = {
    "mono": (1, None),
    "bgr": (3, None),
    "bgra": (4, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGRA),
    **{f"bayer_{pattern}": (1, conversion) for pattern, conversion in _BAYER.items()},
}
# As in `rgb8; jpeg compressed rgb8`, whose last word is the order that the encoder was given.
_FED_AS_RGB = re.compile(r";.*compressed\s+rgb")
_SIGNATURES = {b"\xff\xd8\xff": ".jpg", b"\x89PNG": ".png", b"II*\0": ".tiff", b"MM\0*": ".tiff"}


class _Layout(NamedTuple):
    number: str
    channels: int
    conversion: int | None = None


_LAYOUTS = {
    **{
        f"{name}{8 * size}": _Layout(f"u{size}", *colour)
        for name, colour in _COLOURS.items()
        for size in (1, 2)
    },
    **dict.fromkeys(("yuv422", "uyvy"), _Layout("u1", 2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), _Layout("u1", 2, cv2.COLOR_YUV2BGR_YUY2)),
    "nv12": _Layout("u1", 1, cv2.COLOR_YUV2BGR_NV12),
    "nv21": _Layout("u1", 1, cv2.COLOR_YUV2BGR_NV21),
    "nv24": _Layout("u1", 1),
}
# These have a plane of brightness and then one of colour. Their size is this many half planes.
_HALF_PLANES = {"nv12": 3, "nv21": 3, "nv24": 6}
# BT.601 with video's range of values, which OpenCV takes for all the other YUV encodings.
_BGR_FROM_YUV = np.array([[1.164, 2.018, 0], [1.164, -0.391, -0.813], [1.164, 0, 1.596]])
_BLACK_YUV = 16, 128, 128
_GENERIC = re.compile(r"((?:8|16|32|64)[US]|(?:16|32|64)F)C([1-9]\d{0,2})?")


class DecodedImage(NamedTuple):
    """Holds an image from a message, either as pixels or as the bytes of an image file."""

    frame_id: str
    # As the message gives it: an encoding, or a compressed image's format.
    encoding: str
    # The pixels, or the bytes of an image file if there is a suffix.
    content: Array
    suffix: str = ""

    def pixels(self) -> Array:
        return decode_image_file(self.content, self.encoding) if self.suffix else self.content


def decode_image(payload: Payload, encoding: str | None = None) -> DecodedImage:
    """Decodes an Image or a CompressedImage. `encoding` overrides the one that a raw image
    declares."""
    image = payload.message()
    frame_id = frame_name(image.header.frame_id)
    if payload.type != COMPRESSED_IMAGE:
        encoding = encoding or image.encoding
        return DecodedImage(frame_id, encoding, _raw_pixels(image, encoding))
    if "compressedDepth" in image.format:
        return DecodedImage(frame_id, image.format.strip(), *decode_depth(image.data, image.format))
    start = image.data[:4].tobytes()
    for signature, suffix in _SIGNATURES.items():
        if start.startswith(signature):
            stored = DecodedImage(frame_id, image.format.strip(), image.data, suffix)
            if not _FED_AS_RGB.search(stored.encoding):
                return stored
            # The file itself has red and blue swapped, so it cannot be passed on as it is.
            return DecodedImage(frame_id, stored.encoding.partition(";")[0], stored.pixels())
    raise DecodeError(
        f"its format {image.format!r} is not JPEG, PNG or TIFF, so republish it as raw images first"
    )


def decode_image_file(data: Array, image_format: str = "") -> Array:
    pixels = decode_file(data)
    mosaic = re.match(r"bayer_(\w{4})\d+;", image_format)
    if mosaic and mosaic[1] in _BAYER and pixels.ndim == 2:
        return cv2.cvtColor(pixels, _BAYER[mosaic[1]])
    if _FED_AS_RGB.search(image_format) and pixels.ndim == 3:
        pixels[..., [0, 2]] = pixels[..., [2, 0]]
    return pixels


def _layout(encoding: str) -> _Layout:
    if generic := _GENERIC.fullmatch(encoding.upper()):
        kind = {"U": "u", "S": "i", "F": "f"}[generic[1][-1]]
        return _Layout(f"{kind}{int(generic[1][:-1]) // 8}", int(generic[2] or 1))
    if encoding.lower() not in _LAYOUTS:
        raise DecodeError(
            f"the encoding {encoding!r} is unknown, so name the true encoding", Option("encodings")
        )
    return _LAYOUTS[encoding.lower()]


def _raw_pixels(image: Any, encoding: str) -> Array:
    layout = _layout(encoding)
    number = np.dtype((">" if image.is_bigendian else "<") + layout.number)
    width, size = image.width, len(image.data)
    rows = image.height * _HALF_PLANES.get(encoding.lower(), 2) // 2
    row_bytes = width * layout.channels * number.itemsize
    # Where the data is exactly one unpadded image, a step that disagrees is a bug in the driver.
    step = row_bytes if rows * row_bytes == size else image.step
    if not rows or not width or step < row_bytes or rows * step > size:
        raise DecodeError(
            f"{width} x {image.height} pixels of {encoding} need {row_bytes:,} bytes per row, "
            f"but its step is {image.step:,} and it has {size:,} bytes, so name the true "
            "encoding",
            Option("encodings"),
        )
    if encoding.lower() == "nv24":
        return _from_nv24(image.data[: rows * step].reshape(rows, step), width)
    strides = (step, layout.channels * number.itemsize, number.itemsize)
    pixels: Array = np.ndarray((rows, width, layout.channels), number, image.data, strides=strides)
    pixels = np.require(pixels, layout.number, ["C", "A"])
    if layout.conversion is None:
        return pixels[..., 0] if layout.channels == 1 else pixels
    try:
        return cv2.cvtColor(pixels, layout.conversion)
    except cv2.error:
        raise DecodeError(f"{encoding} cannot be {width} x {image.height} pixels") from None


def _from_nv24(rows: Array, width: int) -> Array:
    """Converts NV24 to BGR. Each pixel has its own U and V, in a second plane whose rows are twice
    as long."""
    height = len(rows) // 3
    colour = rows[height:].reshape(height, -1)[:, : 2 * width].reshape(height, width, 2)
    affine = np.column_stack([_BGR_FROM_YUV, -_BGR_FROM_YUV @ _BLACK_YUV])
    return cv2.transform(np.dstack([rows[:height, :width], colour]), affine)
