"""Every encoding that sensor_msgs/image_encodings.hpp names."""

import numpy as np
import pytest

from carla_sync.api import open_dataset
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Payload
from carla_sync.messages.images import decode_image
from support.foreign_bags import MS, T0, inspected, messages, run, write_bag

HEIGHT, WIDTH = 6, 8
NUMBERS = {"8U": "u1", "8S": "i1", "16U": "u2", "16S": "i2", "32S": "i4", "32F": "f4", "64F": "f8"}
# An orange, and the same in BT.601's Y, U and V.
RED, GREEN, BLUE, Y, U, V = 200, 100, 50, 123, 91, 175


def flat(*values, number="u1"):
    return np.tile(np.array(values, number), (HEIGHT, WIDTH, 1))


def planes(rows, *chroma):
    luma = np.full((HEIGHT, WIDTH), Y, np.uint8)
    return np.vstack([luma, np.tile(np.uint8(chroma), (rows, WIDTH // 2))])


def cases():
    """Yields each encoding, its data by rows, and the pixels that it stands for."""
    by_letter, rng = {"r": RED, "g": GREEN, "b": BLUE, "a": 255}, np.random.default_rng(0)
    for bits, number in ((8, "u1"), (16, "u2")):
        orange = flat(BLUE, GREEN, RED, number=number)
        yield f"mono{bits}", orange[..., 0], orange[..., 0]
        for order in ("rgb", "bgr", "rgba", "bgra"):
            expected = flat(*map(by_letter.get, "bgra"[: len(order)]), number=number)
            yield f"{order}{bits}", flat(*map(by_letter.get, order), number=number), expected
        for pattern in ("rggb", "bggr", "gbrg", "grbg"):
            cell = np.array([by_letter[letter] for letter in pattern], number).reshape(2, 2)
            yield f"bayer_{pattern}{bits}", np.tile(cell, (HEIGHT // 2, WIDTH // 2)), orange
    orange = flat(BLUE, GREEN, RED)
    for names, order in (
        (("yuv422", "uyvy"), (U, Y, V, Y)),
        (("yuv422_yuy2", "yuyv"), (Y, U, Y, V)),
    ):
        yield from (
            (name, np.tile(np.uint8(order), (HEIGHT, WIDTH // 2)), orange) for name in names
        )
    yield "nv12", planes(HEIGHT // 2, U, V), orange
    yield "nv21", planes(HEIGHT // 2, V, U), orange
    yield "nv24", planes(2 * HEIGHT, U, V), orange
    for prefix, number in NUMBERS.items():
        for channels in ("", 1, 2, 3, 4, 10):
            values = rng.uniform(0, 100, (HEIGHT, WIDTH, channels or 1)).astype(number).squeeze()
            yield f"{prefix}C{channels}", values, values


def image(stamp_ns, encoding, rows):
    message = messages().image(stamp_ns, rows, encoding, frame=encoding)
    message.height, message.width = HEIGHT, WIDTH
    return message


def assert_shows(pixels, expected, encoding):
    is_yuv = encoding[0] in "yun"
    assert pixels.dtype == expected.dtype and pixels.shape == expected.shape, encoding
    assert abs(pixels.astype(float) - expected).max() <= is_yuv, encoding


def test_each_is_inspected_unpacked_and_read_back(tmp_path):
    stored = [
        (f"/e{encoding}/image", time_ns, image(time_ns, encoding, rows))
        for time_ns in (T0, T0 + 100 * MS)
        for encoding, rows, _ in cases()
    ]
    bag = write_bag(tmp_path, stored)
    assert "undecodable" not in [finding["code"] for finding in inspected(bag)["findings"]]
    topics = [word for encoding, _, _ in cases() for word in ("--topic", f"/e{encoding}/image")]
    run("unpack", bag, "-o", tmp_path / "out", "--reference", "ergb8", *topics)
    with open_dataset(tmp_path / "out") as dataset:
        for encoding, _, expected in cases():
            assert_shows(dataset[1].image(f"e{encoding}_image"), expected, encoding)


@pytest.mark.parametrize("pad", [0, 3])
def test_nv24_has_a_colour_for_each_pixel_and_may_pad_its_rows(pad):
    luma, chroma = flat(Y)[..., 0], flat(U, V)
    luma[1, 2], chroma[1, 2] = 235, 128
    rows = [
        np.pad(luma, [(0, 0), (0, pad)]),
        np.pad(chroma.reshape(HEIGHT, -1), [(0, 0), (0, 2 * pad)]),
    ]
    message = image(T0, "nv24", np.vstack([plane.reshape(-1, WIDTH + pad) for plane in rows]))
    expected = flat(BLUE, GREEN, RED)
    expected[1, 2] = 255
    decoded = decode_image(Payload(cdr.IMAGE, "cdr", messages().serialise(message)))
    assert_shows(decoded.pixels(), expected, "nv24")
